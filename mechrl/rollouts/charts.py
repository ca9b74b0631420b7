"""Charts of returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING

if TYPE_CHECKING:
    from mechrl.rollouts.evaluation import Evaluation


def returns_chart(evaluations: "Mapping[str, Evaluation]") -> alt.TopLevelMixin:
    """Each episode's return, under the mean and its interval."""
    episodes = pd.concat(each.to_frame().assign(agent=name) for name, each in evaluations.items())
    episodes["episode"] = episodes["cut"].map({False: "finished", True: "cut short"})
    means = pd.DataFrame(
        [{"agent": name, **e.estimate._asdict()} for name, e in evaluations.items()]
    )
    agent = alt.Y("agent:N", title=None, sort=None)
    axis = alt.X("return:Q", title="Return", scale=alt.Scale(zero=False))
    points = alt.Chart(episodes).mark_point(color=CONTROL).encode(axis, agent, shape="episode:N")
    summary = alt.Chart(means).encode(agent)
    interval = summary.mark_rule(color=FINDING, size=3).encode(x="low:Q", x2="high:Q")
    mean = summary.mark_tick(color=FINDING, thickness=3).encode(x="mean:Q")
    return (points + interval + mean).properties(width=420, height=alt.Step(36))
