"""Charts of patching results."""

from collections.abc import Mapping

import altair as alt
import pandas as pd

from mechrl.core.charts import signed_scale

PARTS_IN_A_ROW, MOST_ROWS = 32, 16


def effects_chart(frame: pd.DataFrame, by: str, widths: Mapping[str, int]) -> alt.TopLevelMixin:
    """A grid of parts for each site, on one colour scale. A site in `widths` is drawn as a map."""
    colour = alt.Color(
        "effect:Q", title="Mean effect", scale=signed_scale(frame["effect"].abs().max())
    )
    grids = []
    for site, parts in frame.groupby("site", sort=False):
        is_map, most, title = site in widths, PARTS_IN_A_ROW * MOST_ROWS, str(site)
        if len(parts) > most and not is_map:
            title += f": the {most} strongest of {len(parts):,}, in order"
            parts = parts.sort_values("effect", key=abs, ascending=False)[:most]
        width = widths.get(site, PARTS_IN_A_ROW)
        cells = parts[["effect"]].reset_index(drop=True)
        cells["column"], cells["row"] = (
            cells.index % width,
            cells.index // width * (1 if is_map else width),
        )
        is_labelled = is_map or site == frame["site"].iloc[-1]
        name = by.capitalize() + (" (row + column)" if len(frame) > width and not is_map else "")
        axis = alt.Axis(labelAngle=0, values=list(range(0, width, 4)), title=name)
        columns = alt.X(
            "column:O",
            scale=alt.Scale(domain=list(range(width))),
            axis=axis if is_labelled else None,
        )
        grid = alt.Chart(cells, title=alt.Title(title, anchor="start", fontSize=12))
        grid = grid.mark_rect(stroke="white").encode(columns, alt.Y("row:O", title=None), colour)
        side = alt.Step(min(18, 600 // width))
        grids.append(grid.properties(width=side, height=side))
    return alt.vconcat(*grids, spacing=10).configure_view(stroke=None)
