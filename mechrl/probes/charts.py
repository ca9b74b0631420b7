"""Charts of probe scores."""

import altair as alt
import pandas as pd

PANELS = {
    "score": "Trained",
    "untrained": "Untrained copies",
    "shuffled": "Shuffled episodes",
    "observation": "Raw",
}


def scores_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """A site-by-concept map beside the same map for each control."""
    panels: list[alt.LayerChart] = []
    for arm, title in PANELS.items():
        cells = frame[["site", "concept"]].assign(value=frame[arm]).dropna()
        if arm == "observation":
            cells = cells.drop_duplicates("concept").assign(site="obs")
        if len(cells):
            panels.append(score_map(cells, "site", title, with_names=not panels))
    return alt.hconcat(*panels, spacing=14).resolve_scale(y="shared").configure_view(stroke=None)


def score_map(cells: pd.DataFrame, across: str, title: str, with_names: bool) -> alt.LayerChart:
    """Scores from 0 to 1 as labelled cells. The colour stops at 0, and the number does not."""
    label = cells["value"].map(lambda x: "<-1" if x < -1 else f"{round(x, 2) + 0:.2f}")
    grid = alt.Chart(cells.assign(label=label)).encode(
        alt.X(f"{across}:N", sort=None, title=None, axis=alt.Axis(labelAngle=-40)),
        alt.Y("concept:N", sort=None, title=None, axis=alt.Axis() if with_names else None),
    )
    scale = alt.Scale(scheme="blues", domain=[0, 1], clamp=True)
    colours = grid.mark_rect(stroke="white").encode(alt.Color("value:Q", scale=scale, legend=None))
    ink = alt.when(alt.datum.value > 0.6).then(alt.value("white")).otherwise(alt.value("black"))
    numbers = grid.mark_text(fontSize=11).encode(text="label:N", color=ink)
    return (colours + numbers).properties(title=title, width=alt.Step(40), height=alt.Step(24))
