"""Charts of sharing groups and of concept gaps."""

from collections.abc import Mapping, Sequence

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING

CELL = 34


def sharing_chart(pairs: pd.DataFrame, order: Sequence[str]) -> alt.TopLevelMixin:
    """Each pair's disagreement, with the agents in the order of their groups."""
    both = pd.concat([pairs, pairs.rename(columns={"agent": "other", "other": "agent"})])
    both["decision"] = both["share"].map({True: "share", False: "keep apart"})
    top = max(0.25, both["disagreement"].fillna(0).max())
    base = alt.Chart(both).encode(
        alt.X("other:N", title=None, scale=alt.Scale(domain=list(order))),
        alt.Y("agent:N", title=None, scale=alt.Scale(domain=list(order))),
    )
    shade = alt.Scale(scheme="oranges", domain=[0, top], clamp=True)
    cells = base.mark_rect().encode(alt.Color("disagreement:Q", title="Disagreement", scale=shade))
    shapes = alt.Scale(domain=["share", "keep apart"], range=["circle", "M-1,-1L1,1M-1,1L1,-1"])
    marks = base.mark_point(color="black", size=60).encode(
        alt.Shape("decision:N", title=None, scale=shapes)
    )
    return (cells + marks).properties(width=alt.Step(CELL), height=alt.Step(CELL))


def gaps_chart(scores: pd.DataFrame, weights: Mapping[str, float]) -> alt.TopLevelMixin:
    """Each concept's score in each task, beside the tasks' weights and a line at equal ones."""
    tasks = alt.Scale(domain=list(weights))
    caption = "In brackets: untrained" if scores["untrained"].notna().any() else None
    base = alt.Chart(scores).encode(
        alt.X("concept:N", title=caption, sort=None), alt.Y("task:N", title=None, scale=tasks)
    )
    shade = alt.Scale(scheme="blues", domain=[0, 1], clamp=True)
    cells = base.mark_rect().encode(alt.Color("score:Q", title="Probe score", scale=shade))
    ink = alt.when(alt.datum.score > 0.6).then(alt.value("white")).otherwise(alt.value("black"))
    numbers = base.mark_text(dy=-6).encode(alt.Text("score:Q", format=".2f"), color=ink)
    controls = (
        base.transform_filter("isValid(datum.untrained)")
        .transform_calculate(control="'(' + format(datum.untrained, '.2f') + ')'")
        .mark_text(dy=8, fontSize=9)
        .encode(alt.Text("control:N"), color=ink)
    )
    shares = pd.DataFrame({"task": list(weights), "weight": list(weights.values())})
    bars = alt.Chart(shares).mark_bar(color=FINDING)
    bars = bars.encode(
        alt.X("weight:Q", title="Share of episodes", axis=alt.Axis(format="%")),
        alt.Y("task:N", axis=None, scale=tasks),
    )
    equal = alt.Chart(pd.DataFrame({"weight": [1 / len(weights)]}))
    line = equal.mark_rule(color=CONTROL, strokeDash=[4, 3]).encode(x="weight:Q")
    return alt.hconcat(
        (cells + numbers + controls).properties(width=alt.Step(48), height=alt.Step(CELL)),
        (bars + line).properties(width=160, height=CELL * len(weights)),
    )
