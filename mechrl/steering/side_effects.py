"""Counting the states in which an edited agent acts differently."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.inputs import as_tensor
from mechrl.core.intervals import Estimate, grouped_mean
from mechrl.core.result import Result
from mechrl.engine.backward import FastKernels
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout
from mechrl.steering.tuning import States, as_mask

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Changes(Result):
    """Whether each state's greedy action changed. The states not `meant` to are the control."""

    values: Bool[Tensor, " step"]
    meant: Bool[Tensor, " step"]
    episode: Int[Tensor, " step"]

    def share(self, meant: bool = False) -> Estimate:
        """The share that changed, of the other states or of those that were meant to."""
        rows = self.meant == meant
        if not rows.any():
            raise ValueError(f"No state has meant={meant}.")
        estimate = grouped_mean(self.values[rows].float(), self.episode[rows])
        return Estimate(*(float(each.clamp(0, 1)) for each in estimate))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"states": name, "count": int((self.meant == meant).sum())}
            | dict(zip(("changed", "low", "high"), self.share(meant), strict=True))
            for name, meant in (("meant", True), ("other", False))
            if (self.meant == meant).any()
        )

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        from mechrl.core.charts import FINDING

        base = alt.Chart(self.to_frame()).encode(alt.Y("states:N", title="States"))
        share = alt.X("changed:Q", title="Share whose action changed", scale={"domain": [0, 1]})
        bars = base.mark_bar(color=FINDING).encode(share)
        return (bars + base.mark_rule().encode(x="low:Q", x2="high:Q")).properties(width=420)


def changes(
    agent: Agent, edited: Agent, rollout: Rollout, meant: Any = None, *, tolerance: float = 0.05
) -> Changes:
    """Compare two agents' greedy actions on recorded states, each with the memory that it builds.

    `meant` is a mask of the states whose action the edit should change. A continuous action counts as
    unchanged if no part moves by more than `tolerance`. The states that the edited agent would itself
    visit are not seen: for those, use `mechrl.compare`.
    """
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"Intervals go by episode, so pass a rollout, not {type(rollout).__name__}."
        )
    none = torch.zeros(len(rollout), dtype=torch.bool)
    meant = as_mask("meant", none if meant is None else meant, len(rollout))
    before, after = (_greedy_actions(each, rollout) for each in (agent, edited))
    same = (after - before).abs() <= (tolerance if before.is_floating_point() else 0)
    settings = {"agent": agent.name, "edited": edited.name, "tolerance": tolerance}
    return Changes(~same.reshape(len(same), -1).all(1), meant, rollout.episode, settings=settings)


def _greedy_actions(agent: Agent, rollout: Rollout) -> Tensor:
    """The recorded memory would hide whatever an edit does to memory."""
    own = replay(agent, rollout, sites=[], progress=False) if agent.recurrent else rollout
    batches = States(agent, "rollout", own)
    with FastKernels():
        return torch.cat([as_tensor(agent.run(batch).action).cpu() for batch in batches])
