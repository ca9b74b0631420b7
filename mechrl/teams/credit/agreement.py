"""How well a critic's credit agrees with the environment's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.teams.credit.result import Credit

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

MEASURES = ("correlation", "correlation among teammates", "same first")


@dataclass(frozen=True, eq=False, repr=False)
class Agreement(Result):
    """The critic's credit, `values`, beside the environment's for the same steps or episodes."""

    names: Sequence[str]
    values: Float[Tensor, "row teammate"]
    truth: Float[Tensor, "row teammate"]
    episode: Int[Tensor, " row"]

    @property
    def correlation(self) -> Estimate:
        """Over all rows and teammates. Knowing just when the team does well is enough to score."""
        return _measure(MEASURES[0], self.values, self.truth, self.episode)

    @property
    def among_teammates(self) -> Estimate:
        """The correlation with each row's mean taken out: whether credit goes to the right one."""
        return _measure(MEASURES[1], self.values, self.truth, self.episode)

    @property
    def same_first(self) -> Estimate:
        """How often both put the same teammate first, where the environment has no tie."""
        return _measure(MEASURES[2], self.values, self.truth, self.episode)

    def to_frame(self) -> "pd.DataFrame":
        """`shuffled` pairs rows of different episodes, and so keeps only lasting differences."""
        import pandas as pd

        rows = len(self.values)
        shifts = sorted({max(rows * eighth // 8, 1) for eighth in range(2, 7)})

        def shuffled(measure: str) -> float:
            each = (
                _measure(measure, self.values.roll(x, 0), self.truth, self.episode) for x in shifts
            )
            return float(torch.tensor([estimate.mean for estimate in each]).nanmean())

        return pd.DataFrame(
            {"measure": name}
            | dict(
                zip(
                    ("score", "low", "high"),
                    _measure(name, self.values, self.truth, self.episode),
                    strict=True,
                )
            )
            | {"shuffled": shuffled(name)}
            for name in MEASURES
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.credit.charts import agreement_chart

        return agreement_chart(self)


def agreement(credit: Credit, truth: Credit) -> Agreement:
    """Compare `attribute` on a rollout with `importance` on it, or with `return_shares` on its seed.

    The measures do not depend on the critic's units, which are often not those of the return.
    """
    if not isinstance(credit, Credit) or not isinstance(truth, Credit):
        raise TypeError("agreement() takes two results, such as attribute's and importance's.")
    seeds = [each.settings.get("episodes_seed") for each in (credit, truth)]
    if None in seeds or seeds[0] != seeds[1]:
        raise ValueError(
            f"Both must be of the same episodes, but their seeds are {seeds[0]} and {seeds[1]}. Give "
            "attribute a rollout, and return_shares that rollout's seed."
        )
    (keys, values), (true_keys, true_values) = _rows(credit, truth), _rows(truth, credit)
    place = {key: row for row, key in enumerate(true_keys)}
    rows = sorted((row for row, key in enumerate(keys) if key in place), key=keys.__getitem__)
    names = [name for name in credit.names if name in truth.names]
    if len(rows) < 2 or len(names) < 2:
        raise NotApplicableError(
            f"The two have {len(rows)} row(s) and {len(names)} teammate(s) in common, and agreement "
            "needs two of each."
        )
    return Agreement(
        names,
        values[rows][:, [credit.names.index(name) for name in names]],
        true_values[[place[keys[row]] for row in rows]][:, [truth.names.index(n) for n in names]],
        torch.tensor([keys[row][0] for row in rows]),
        settings={"credit": credit.describe(), "truth": truth.describe()},
    )


def _rows(credit: Credit, other: Credit) -> tuple[list[tuple[int, ...]], Tensor]:
    """By step if both have steps, and otherwise by episode."""
    assert credit.episode is not None
    if credit.step is not None and other.step is not None:
        return list(zip(credit.episode.tolist(), credit.step.tolist(), strict=True)), credit.values
    episodes, values = credit.episode.unique(), credit.per_episode
    if credit.step is not None and other.lengths is not None:
        # A return is a sum over steps, and the rows explained may be only some of them.
        played = episodes < len(other.lengths)
        episodes, values = episodes[played], values[played] * other.lengths[episodes[played], None]
    return [(index,) for index in episodes.tolist()], values


def _measure(name: str, values: Tensor, truth: Tensor, episode: Tensor) -> Estimate:
    x, y = _rounded(values), _rounded(truth)
    if name == "same first":
        firsts = x == x.amax(1, keepdim=True)
        hits = firsts.gather(1, y.argmax(1, keepdim=True))[:, 0] / firsts.sum(1)
        counts = (y == y.amax(1, keepdim=True)).sum(1) == 1
        sums = sum_by(torch.stack([hits * counts, counts], dim=1).double(), episode)
        mean, *ends = jackknife(sums, lambda sums: sums[..., 0] / sums[..., 1])
        return Estimate(float(mean), *(float(end.clamp(0, 1)) for end in ends))
    over = 1 if name == MEASURES[1] else (0, 1)
    x, y = x - x.mean(over, keepdim=True), y - y.mean(over, keepdim=True)
    products = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y], dim=2).sum(1)
    mean, *ends = jackknife(sum_by(products, episode), _correlation)
    return Estimate(float(mean), *(float(end.clamp(-1, 1)) for end in ends))


def _rounded(values: Tensor) -> Tensor:
    """Whole numbers, so that rounding error neither breaks a tie nor passes for variation."""
    return (values.double() / values.abs().max().clamp_min(1e-12) * 1e5).round()


def _correlation(sums: Float[Tensor, "*batch 6"]) -> Float[Tensor, "*batch"]:
    _, x, y, xx, yy, xy = (sums / sums[..., :1]).unbind(-1)
    return (xy - x * y) / ((xx - x * x) * (yy - y * y)).sqrt()
