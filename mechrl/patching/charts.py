"""Charts of patching results."""

import altair as alt
import pandas as pd

from mechrl.core.charts import signed_scale

PARTS_IN_A_ROW, MOST_ROWS = 32, 16


def effects_chart(frame: pd.DataFrame, by: str) -> alt.TopLevelMixin:
    """A grid of parts for each site, on one colour scale. A very wide site shows its strongest."""
    colour = alt.Color(
        "effect:Q", title="Mean effect", scale=signed_scale(frame["effect"].abs().max())
    )
    grids = []
    for site, parts in frame.groupby("site", sort=False):
        most, title = PARTS_IN_A_ROW * MOST_ROWS, str(site)
        if len(parts) > most:
            title += f": the {most} strongest of {len(parts):,}, in order"
            parts = parts.sort_values("effect", key=abs, ascending=False)[:most]
        cells = parts[["effect"]].reset_index(drop=True)
        cells["column"], cells["row"] = cells.index % PARTS_IN_A_ROW, cells.index // PARTS_IN_A_ROW
        cells["row"] *= PARTS_IN_A_ROW
        is_last = site == frame["site"].iloc[-1]
        axis = alt.Axis(labelAngle=0, values=list(range(0, PARTS_IN_A_ROW, 4)))
        columns = alt.X(
            "column:O",
            title=f"{by.capitalize()} (row + column)" if is_last else None,
            scale=alt.Scale(domain=list(range(PARTS_IN_A_ROW))),
            axis=axis if is_last else None,
        )
        grid = alt.Chart(cells, title=alt.Title(title, anchor="start", fontSize=12))
        grid = grid.mark_rect(stroke="white").encode(columns, alt.Y("row:O", title=None), colour)
        grids.append(grid.properties(width=alt.Step(18), height=alt.Step(16)))
    return alt.vconcat(*grids, spacing=10).configure_view(stroke=None)
