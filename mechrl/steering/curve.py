"""The result of a steering sweep."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.intervals import Estimate, mean_estimate
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("steered", "random")


@dataclass(frozen=True, eq=False, repr=False)
class SteeringCurve(Result):
    """Each episode's return and measured behaviour, when steered (arm 0) and in the control (arm 1).

    Episode i has the same seed throughout. `cut` marks episodes that were stopped by `max_steps`.
    """

    strengths: Float[Tensor, " strength"]
    returns: Float[Tensor, "arm strength episode"]
    cut: Bool[Tensor, "arm strength episode"]
    measured: Float[Tensor, "arm strength episode"] | None = None

    @property
    def values(self) -> Float[Tensor, "arm strength episode"]:
        """The measured behaviour, or the return if none was measured."""
        return self.returns if self.measured is None else self.measured

    def change(
        self, values: Float[Tensor, "arm strength episode"], arm: int, level: int
    ) -> Estimate:
        """The paired change from strength 0 in `returns` or `measured`, at `strengths[level]`."""
        return estimate_present(values[arm, level] - values[arm, self.strengths.tolist().index(0)])

    def slopes(self) -> Float[Tensor, "arm episode"]:
        """Each episode's least-squares change in `values` per unit of strength."""
        centred = self.strengths - self.strengths.mean()
        return (self.values * centred[:, None]).sum(1) / centred.square().sum()

    def slope_over_control(self) -> Estimate:
        """How much steeper the curve is than a random direction's, whichever way that one slopes."""
        steered, random = self.slopes()
        return estimate_present(steered * steered.nanmean().sign() - random.abs())

    def to_frame(self) -> "pd.DataFrame":
        """Means by arm and strength, and the paired change from strength 0 with its interval."""
        import pandas as pd

        rows = []
        quantities = {"return": self.returns, "measured": self.measured}
        for arm, name in enumerate(ARMS):
            for level, strength in enumerate(self.strengths.tolist()):
                row = {"direction": name, "strength": strength}
                for quantity, values in quantities.items():
                    if values is not None:
                        change = self.change(values, arm, level)
                        names = [f"{quantity}_{part}" for part in ("change", "low", "high")]
                        row[quantity] = float(values[arm, level].nanmean())
                        row |= dict(zip(names, change, strict=True))
                rows.append(row | {"cut": int(self.cut[arm, level].sum())})
        return pd.DataFrame(rows)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.steering.charts import curve_chart

        return curve_chart(self.to_frame(), self.settings.get("measure"))


def estimate_present(samples: Float[Tensor, " episode"]) -> Estimate:
    """An episode in which the concept never existed has no measure, and is left out."""
    return mean_estimate(samples[~torch.isnan(samples)])
