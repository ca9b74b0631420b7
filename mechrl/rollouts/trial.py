"""An intervention's effect on return, beside its controls."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import Estimate, jackknife, mean_estimate
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Trial(Result):
    """Returns on the same seeds for the intact agent, then the intervention, then each control."""

    arms: list[str]
    returns: Float[Tensor, "arm episode"]
    cut: Bool[Tensor, "arm episode"]

    @property
    def values(self) -> Float[Tensor, "arm episode"]:
        return self.returns

    def change(self, arm: str, against: str | None = None) -> Estimate:
        """An arm's return minus the intact agent's, or minus another arm's, paired by seed."""
        return mean_estimate(self._returns(arm) - self._returns(against or self.arms[0]))

    @property
    def matters(self) -> bool:
        """Whether the intervention surely costs return, and surely more than every control does."""
        intact, tested, *controls = self.arms
        return all(self.change(tested, other).high < 0 for other in (intact, *controls))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"arm": arm, "return": float(returns.mean())}
            | dict(zip(("change", "low", "high"), self.change(arm), strict=True))
            | {"cut": int(cut.sum())}
            for arm, returns, cut in zip(self.arms, self.returns, self.cut, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart

        return samples_chart(dict(zip(self.arms, self.returns, strict=True)), "Return", self.cut)

    def _returns(self, arm: str) -> Tensor:
        if arm not in self.arms:
            raise UnknownNameError("arm", arm, self.arms)
        return self.returns[self.arms.index(arm)]


@dataclass(frozen=True, eq=False, repr=False)
class KeptTrial(Trial):
    """A trial of something that should keep the agent's skill. Its last arm is a random policy."""

    def kept(self, arm: str | None = None) -> Estimate:
        """An arm's share of the gap between random and intact play; NaN without a sure gap."""
        intact, random = self.returns[0], self.returns[-1]
        gap = intact - random
        if not gap.mean() > 0 or self.change(self.arms[0], self.arms[-1]).low <= 0:
            return Estimate(*[float("nan")] * 3)
        sums = torch.stack([self._returns(arm or self.arms[1]) - random, gap], dim=-1)
        return Estimate(*map(float, jackknife(sums, lambda total: total[..., 0] / total[..., 1])))

    def to_frame(self) -> "pd.DataFrame":
        kept, low, high = zip(*map(self.kept, self.arms), strict=True)
        return super().to_frame().assign(kept=kept, kept_low=low, kept_high=high)
