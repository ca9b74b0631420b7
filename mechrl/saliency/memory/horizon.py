"""The result of the temporal methods: a memory-horizon curve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

USUAL_SHARE, MOSTLY = 0.9, 0.5
# Two of the methods do not measure an effect on the target.
MEASURED = {"attention_rollout": "the attention", "gate_analysis": "what is stored"}


@dataclass(frozen=True, eq=False, repr=False)
class Horizon(Result):
    """How much each decision rests on the step that came `lag` steps before it. Lag 0 is its own.

    `values` are sizes, which are never negative, and NaN before the episode's start. `control` is
    the same for an untrained copy, which shows what the architecture does by itself. From
    `gate_analysis`, `half_lives` has for each layer's units the steps in which half is lost.
    """

    values: Float[Tensor, "row lag"]
    control: Float[Tensor, "row lag"]
    episode: Int[Tensor, " row"]
    step: Int[Tensor, " row"]
    half_lives: dict[str, Float[Tensor, " unit"]] | None = None

    @property
    def curve(self) -> Float[Tensor, " lag"]:
        """Each lag's share of the total over all rows and lags."""
        return self._shares(self.values)[0]

    @property
    def older(self) -> float:
        """The effect of replacing all steps beyond the curve, over that of replacing every step."""
        return float(self.settings.get("older", 0.0))

    @property
    def strongest_lag(self) -> int | None:
        """The lag of 1 or more with the largest share; None if the past has no effect."""
        return int(self.curve[1:].argmax()) + 1 if self.curve[1:].any() else None

    @property
    def strongest_step(self) -> Int[Tensor, " row"]:
        """For each row, the earlier step of its episode that counts most, or -1 if none counts."""
        past = self.values[:, 1:].nan_to_num()
        # A stack that is not yet full is padded, which is a part of step 0.
        return torch.where(past.any(1), (self.step - 1 - past.argmax(1)).clamp(min=0), -1)

    def reach(self, share: float = USUAL_SHARE) -> int:
        """The memory horizon: the least lag that, with all shorter ones, holds `share` of the total."""
        if not 0 < share <= 1:
            raise ValueError(f"share is above 0 and at most 1, but got {share!r}.")
        if self.older > MOSTLY:
            raise ValueError(self.summary())
        return _reach(self.curve, share)

    def summary(self) -> str:
        lag, last = self.strongest_lag, self.values.shape[1] - 1
        older = f"replacing them moves the target {self.older:.0%} as far as replacing every step"
        if self.older > MOSTLY:
            return (
                f"The target rests mostly on steps more than {last} back, which were not examined: "
                f"{older}. Raise lags=."
            )
        cut = f" Steps more than {last} back were not examined: {older}."
        cut *= self.settings.get("cut", False)
        if lag is None:
            return f"None of the last {last} steps has a share of {self._measured}.{cut}"
        own, untrained = self._shares(self.values), self._shares(self.control)[0]
        share = Estimate(*(float(part[lag].clamp(0, 1)) for part in own))
        return (
            f"{USUAL_SHARE:.0%} of {self._measured} comes from the present and the {self.reach()} "
            f"step(s) before it ({_reach(untrained, USUAL_SHARE)} in an untrained copy). Of the "
            f"earlier steps, the one {lag} back counts most, with {share:.0%} against "
            f"{untrained[lag]:.0%} untrained.{cut}"
        )

    def to_frame(self) -> "pd.DataFrame":
        """Each lag's share with its interval, the untrained copy's, and how many rows reach it."""
        import pandas as pd

        share, low, high = self._shares(self.values)
        columns = {
            "lag": torch.arange(len(share)),
            "share": share,
            "low": low.clamp(min=0),
            "high": high.clamp(max=1),
            "untrained": self._shares(self.control)[0],
            "rows": self.values.isfinite().sum(0),
        }
        return pd.DataFrame({name: column.numpy() for name, column in columns.items()})

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        from mechrl.core.charts import CONTROL, FINDING

        frame = self.to_frame().rename(columns={"share": "agent"})
        lag = alt.X("lag:Q", title="Steps back", axis=alt.Axis(format="d", tickMinStep=1))
        title, names = f"Share of {self._measured}", ["agent", "untrained"]
        band = alt.Chart(frame).mark_area(color=FINDING, opacity=0.2)
        lines = alt.Chart(frame.melt("lag", names)).mark_line(point=True)
        colour = alt.Color(
            "variable:N", title=None, scale=alt.Scale(domain=names, range=[FINDING, CONTROL])
        )
        layers = band.encode(lag, alt.Y("low:Q", title=title), y2="high:Q") + lines.encode(
            lag, alt.Y("value:Q", title=title, axis=alt.Axis(format="%")), colour
        )
        method = str(self.settings.get("method", "")).replace("_", " ")
        return layers.properties(width=420, height=220, title=f"Memory horizon by {method}")

    @property
    def _measured(self) -> str:
        return MEASURED.get(self.settings.get("method", ""), "the effect")

    def _shares(self, values: Float[Tensor, "row lag"]) -> tuple[Tensor, Tensor, Tensor]:
        sums = sum_by(values.nan_to_num().double(), self.episode)
        return jackknife(sums, lambda total: (total / total.sum(-1, keepdim=True)).nan_to_num())


def _reach(curve: Float[Tensor, " lag"], share: float) -> int:
    return int((curve.cumsum(0) < share * curve.sum() * (1 - 1e-9)).sum())
