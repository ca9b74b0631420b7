"""Charts of returns."""

from collections.abc import Iterable, Sequence

import altair as alt
import pandas as pd
from torch import Tensor

from mechrl.core.charts import CONTROL, FINDING
from mechrl.core.intervals import mean_estimate


def returns_chart(
    names: Sequence[str], returns: Iterable[Tensor], cut: Iterable[Tensor]
) -> alt.TopLevelMixin:
    """For each name, every episode's return under their mean and its interval."""
    episodes, means = [], []
    for name, values, is_cut in zip(names, returns, cut, strict=True):
        ending = ["cut short" if each else "finished" for each in is_cut]
        episodes.append(pd.DataFrame({"name": name, "return": values.numpy(), "episode": ending}))
        means.append({"name": name, **mean_estimate(values)._asdict()})
    row = alt.Y("name:N", title=None, sort=None)
    axis = alt.X("return:Q", title="Return", scale=alt.Scale(zero=False, padding=12))
    points = alt.Chart(pd.concat(episodes)).mark_point(color=CONTROL)
    summary = alt.Chart(pd.DataFrame(means)).encode(row)
    interval = summary.mark_rule(color=FINDING, size=3).encode(x="low:Q", x2="high:Q")
    mean = summary.mark_tick(color=FINDING, thickness=3).encode(x="mean:Q")
    layers = points.encode(axis, row, alt.Shape("episode:N", title="Episode")) + interval + mean
    return layers.properties(width=420, height=alt.Step(36))
