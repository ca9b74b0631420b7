"""Charts of sub-teams and of shared strategies."""

from typing import TYPE_CHECKING

import altair as alt
import pandas as pd

from mechrl.teams.charts import colours, titled

if TYPE_CHECKING:
    from mechrl.teams.structure.subteams import Subteams

MOST_WINDOWS = 100


def groups_chart(found: "Subteams") -> alt.TopLevelMixin:
    frame, windows = found.to_frame(), min(len(found.values), MOST_WINDOWS)
    frame = frame[frame["window"] < windows].assign(group=lambda x: x["group"].astype(str))
    axis = None
    if "step" in frame:
        frame["window"] = [f"{x.episode}: {x.step}" for x in frame.itertuples()]
        axis = alt.Axis(title="Episode: first step", labelOverlap=True)
    return (
        alt.Chart(frame, title=titled(found.settings["method"]))
        .mark_rect(stroke="white")
        .encode(
            alt.X("window:N", sort=None, axis=axis),
            alt.Y("teammate:N", sort=None, title=None),
            colours(frame["group"].unique().tolist(), "group").legend(title="Group"),
        )
        .properties(width=alt.Step(min(40, 600 // windows)), height=alt.Step(20))
    )


def strategies_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    frame = frame.assign(strategy=frame["strategy"].astype(str))
    return (
        alt.Chart(frame, title=titled("Relevance clusters"))
        .mark_bar(stroke="white")
        .encode(
            alt.X("share:Q", title="Share of decisions", axis=alt.Axis(format="%")),
            alt.Y("teammate:N", sort=None, title=None),
            colours(frame["strategy"].unique().tolist(), "strategy").legend(title="Strategy"),
        )
        .properties(width=420, height=alt.Step(26))
    )
