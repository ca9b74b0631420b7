"""The result of a sparse probe."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.probes.metrics import score
from mechrl.probes.scores import SMALLEST_GAP

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class SparseScores(Result):
    """Held-out scores against the number of units, and the units themselves.

    `order` lists units as they were chosen on all the data, and `order_by_fold` as they were on each
    training fold. The arms of `tallies` are the chosen units, units chosen and scored on the labels
    of other episodes, and each random set. `full_tally` is that of `probes.fit` on all units.
    """

    site: str
    concept: str
    metric: str
    order: Int[Tensor, " size"]
    order_by_fold: Int[Tensor, "fold size"]
    tallies: Float[Tensor, "episode arm size statistic"]
    full_tally: Float[Tensor, "episode statistic"]

    @property
    def values(self) -> Float[Tensor, " size"]:
        """The held-out score of one unit, of two, and so on."""
        return score(self.tallies[:, 0].sum(0), self.metric)

    @property
    def units(self) -> list[int]:
        """The fewest units that score within 0.01, or about a standard error, of the best set.

        It is empty unless a set surely beats chance and the shuffled labels, allowing for having
        tried every size. If they score well below the full probe, they are only the best few of many.
        """

        def over_controls(totals: Tensor) -> Tensor:
            own, shuffled = score(totals, self.metric).unbind(-2)
            return torch.stack([own, own - shuffled], dim=-1)

        gap, surely, _ = jackknife(self.tallies[:, :2], over_controls, tests=len(self.order))
        decodable = ((surely > 0) & (gap > SMALLEST_GAP)).all(-1)
        if not decodable.any():
            return []
        best = int(self.values.where(decodable, -torch.inf).argmax())

        def behind_best(totals: Tensor) -> Tensor:
            own = score(totals, self.metric)
            return own[..., best, None] - own

        behind, low, _ = jackknife(self.tallies[:, 0], behind_best)
        enough = decodable & (behind <= ((behind - low) / 2).clamp_min(SMALLEST_GAP))
        return self.order[: int(enough.nonzero()[0]) + 1].tolist()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each number of units, with the `unit` that was added last.

        `named` marks those in `.units`. `stability` is the share of folds that also had the unit
        among as many as are named, or, for a later unit, among as many as its row has.
        """
        import pandas as pd

        value, low, high = jackknife(self.tallies[:, 0], lambda sums: score(sums, self.metric))
        by_arm, named = score(self.tallies.sum(0), self.metric), len(self.units)
        stability = [
            float((self.order_by_fold[:, : max(size, named)] == unit).any(1).double().mean())
            for size, unit in enumerate(self.order, start=1)
        ]
        return pd.DataFrame(
            {
                "site": self.site,
                "concept": self.concept,
                "units": range(1, len(self.order) + 1),
                "unit": self.order.numpy(),
                "named": [index < named for index in range(len(self.order))],
                "stability": stability,
                "score": value.numpy(),
                "low": low.numpy(),
                "high": high.clamp_max(1).numpy(),
                "random": by_arm[2:].mean(0).numpy(),
                "shuffled": by_arm[1].numpy(),
                "full": float(score(self.full_tally.sum(0), self.metric)),
                "metric": self.metric,
            }
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.sparse_chart import sparse_chart

        return sparse_chart(self.to_frame())
