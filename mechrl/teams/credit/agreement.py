"""How well a critic's credit agrees with the environment's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.engine.correlation import correlation, products
from mechrl.teams.credit.result import Credit

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

OVERALL, AMONG_TEAMMATES, SAME_FIRST = "correlation", "correlation among teammates", "same first"
MEASURES = (OVERALL, AMONG_TEAMMATES, SAME_FIRST)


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
        return self._measure(OVERALL)

    @property
    def among_teammates(self) -> Estimate:
        """The correlation with each row's mean taken out: whether credit goes to the right one."""
        return self._measure(AMONG_TEAMMATES)

    @property
    def same_first(self) -> Estimate:
        """How often both put the same teammate first, where the environment has no tie."""
        return self._measure(SAME_FIRST)

    def to_frame(self) -> "pd.DataFrame":
        """`shuffled` pairs rows of different episodes, and so keeps only lasting differences."""
        import pandas as pd

        shifts = sorted({max(len(self.values) * eighth // 8, 1) for eighth in range(2, 7)})
        rows = []
        for name in MEASURES:
            own, *shifted = (self._measure(name, shift) for shift in (0, *shifts))
            rows.append((name, *own, float(torch.tensor([x.mean for x in shifted]).nanmean())))
        return pd.DataFrame(rows, columns=["measure", "score", "low", "high", "shuffled"])

    def _measure(self, name: str, shift: int = 0) -> Estimate:
        x, y = _rounded(self.values).roll(shift, 0), _rounded(self.truth)
        if name == SAME_FIRST:
            return _same_first(x, y, self.episode)
        over = 1 if name == AMONG_TEAMMATES else (0, 1)
        return _correlated(x - x.mean(over, True), y - y.mean(over, True), self.episode)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.credit.charts import agreement_chart

        return agreement_chart(self)


def agreement(credit: Credit, truth: Credit) -> Agreement:
    """Compare `attribute` on a rollout with `importance` on it, or with `return_shares` on its seed.

    The measures do not depend on the critic's units, which are often not those of the return.
    """
    if not isinstance(credit, Credit) or not isinstance(truth, Credit):
        raise TypeError("agreement() takes two results, such as attribute's and importance's.")
    ours, theirs = (each.settings.get("played") for each in (credit, truth))
    if ours is None or ours != theirs:
        raise ValueError(
            f"Both must be of the same episodes, but they were played as {ours} and as {theirs}. "
            "Give attribute a rollout, and return_shares that rollout's env, seed and act."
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


def _same_first(x: Tensor, y: Tensor, episode: Tensor) -> Estimate:
    """Teammates that the critic ties for first place share the hit."""
    firsts = x == x.amax(1, keepdim=True)
    hits = firsts.gather(1, y.argmax(1, keepdim=True))[:, 0] / firsts.sum(1)
    counts = (y == y.amax(1, keepdim=True)).sum(1) == 1
    sums = sum_by(torch.stack([hits * counts, counts], dim=1).double(), episode)
    mean, *ends = jackknife(sums, lambda sums: sums[..., 0] / sums[..., 1])
    return Estimate(float(mean), *(float(end.clamp(0, 1)) for end in ends))


def _correlated(x: Tensor, y: Tensor, episode: Tensor) -> Estimate:
    sums = sum_by(products(x, y).sum(1), episode)
    mean, *ends = jackknife(sums, partial(correlation, constant=torch.nan))
    return Estimate(float(mean), *(float(end.clamp(-1, 1)) for end in ends))


def _rounded(values: Tensor) -> Tensor:
    """Whole numbers, so that rounding error neither breaks a tie nor passes for variation."""
    return (values.double() / values.abs().max().clamp_min(1e-12) * 1e5).round()
