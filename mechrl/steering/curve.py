"""The result of a steering sweep."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.intervals import Estimate, mean_estimate
from mechrl.core.result import Result
from mechrl.rollouts.arms import NEVER

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("steered", "random")
UNKNOWN = Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True, eq=False, repr=False)
class SteeringCurve(Result):
    """Each episode's return, measure and mean KL per step: steered (arm 0) and in the control (1).

    Episode i has the same seed throughout. `cut` marks episodes that were stopped by `max_steps`.
    `diverged_at` is the step at which an episode reached NaN, or -1. A point with such an episode has
    no mean, since the episodes that survive are not a fair sample.
    """

    strengths: Float[Tensor, " strength"]
    returns: Float[Tensor, "arm strength episode"]
    cut: Bool[Tensor, "arm strength episode"]
    measured: Float[Tensor, "arm strength episode"] | None = None
    kl: Float[Tensor, "arm strength episode"] | None = None
    diverged_at: Int[Tensor, "arm strength episode"] | None = None

    @property
    def values(self) -> Float[Tensor, "arm strength episode"]:
        """The measured behaviour, or the return if none was measured."""
        return self.returns if self.measured is None else self.measured

    @property
    def diverged(self) -> Bool[Tensor, "arm strength"]:
        return self.returns.isnan().any(-1)

    @property
    def notes(self) -> list[str]:
        """A sentence for each point that has no mean."""
        return [*self._divergence_notes(), *self._unmeasured_notes()]

    def _unmeasured_notes(self) -> list[str]:
        missing = self.values.isnan().sum(-1) * ~self.diverged
        return [
            f"Unmeasured: the {ARMS[arm]} agent at strength {self.strengths[level]:g} has no value of "
            f"the measure in {missing[arm, level]} of {self.returns.shape[-1]} episodes."
            for arm, level in missing.nonzero().tolist()
        ]

    def _divergence_notes(self) -> list[str]:
        rows = (self._row(arm, level) for arm, level in self.diverged.nonzero().tolist())
        return [
            f"Diverged: the {row['direction']} agent at strength {row['strength']:g} reached NaN or "
            f"infinity in {row['diverged']} of {self.returns.shape[-1]} episodes, first at step "
            f"{row['diverged_at']}."
            for row in rows
        ]

    def change(
        self, values: Float[Tensor, "arm strength episode"], arm: int, level: int
    ) -> Estimate:
        """The paired change from strength 0 in `returns`, `measured` or `kl`, at one level."""
        if self.diverged[arm, level]:
            return UNKNOWN
        return _estimate(values[arm, level] - values[arm, self.strengths.tolist().index(0)])

    def slopes(self) -> Float[Tensor, "arm episode"]:
        """Each episode's least-squares change in `values` per unit of strength.

        A strength at which either arm diverged is left out.
        """
        kept = ~self.diverged.any(0)
        centred = self.strengths[kept] - self.strengths[kept].mean()
        return (self.values[:, kept] * centred[:, None]).sum(1) / centred.square().sum()

    def slope_over_control(self) -> Estimate:
        """How much steeper the curve is than a random direction's, whichever way that one slopes."""
        if len(self.returns) < len(ARMS):
            raise ValueError("This sweep has no control. Run it with control=True.")
        steered, random = self.slopes()
        return _estimate(steered * steered.nanmean().sign() - random.abs())

    def to_frame(self) -> "pd.DataFrame":
        """Means by arm and strength, and the paired change from strength 0 with its interval."""
        import pandas as pd

        arms, levels = self.diverged.shape
        return pd.DataFrame(self._row(arm, level) for arm in range(arms) for level in range(levels))

    def _row(self, arm: int, level: int) -> dict[str, Any]:
        row: dict[str, Any] = {"direction": ARMS[arm], "strength": float(self.strengths[level])}
        quantities = {"return": self.returns, "measured": self.measured, "kl": self.kl}
        for quantity, values in quantities.items():
            if values is not None:
                mean = math.nan if self.diverged[arm, level] else values[arm, level].mean()
                names = [f"{quantity}_{part}" for part in ("change", "low", "high")]
                row[quantity] = float(mean)
                row |= dict(zip(names, self.change(values, arm, level), strict=True))
        row["cut"] = int(self.cut[arm, level].sum())
        if self.diverged_at is not None:
            steps = [step for step in self.diverged_at[arm, level].tolist() if step != NEVER]
            row |= {"diverged": len(steps), "diverged_at": min(steps, default=math.nan)}
        return row

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.steering.charts import curve_chart

        return curve_chart(self)

    def __repr__(self) -> str:
        """The table's main columns. Each interval is that of the change from strength 0."""
        frame = self.to_frame()
        shown = frame.filter(regex="^(direction|strength|measured.*|return.*|kl|cut)$")
        shown = shown.rename(columns=lambda name: name.rpartition("_")[2])
        shown = shown.rename(columns={"measured": self.settings.get("measure")})
        table = shown.to_string(index=False, float_format="{:.3g}".format, na_rep="-")
        return "\n".join([table, *self.notes])


def _estimate(samples: Float[Tensor, " episode"]) -> Estimate:
    """The episodes that have a measure are not a fair sample, so there is no mean unless all do."""
    return UNKNOWN if samples.isnan().any() else mean_estimate(samples)
