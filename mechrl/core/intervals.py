"""95% intervals that treat the episode, not the step, as the independent sample."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where there is only one sample."""

    mean: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        # An end that is next to zero needs no more decimals than the others.
        largest = max((abs(number) for number in self if math.isfinite(number)), default=0.0)
        decimals = 3 - math.floor(math.log10(largest or 1))
        mean, low, high = (format(round(number, decimals) + 0, spec or ".3g") for number in self)
        if self.low == self.high:
            return f"{mean} in every episode"
        return mean if math.isnan(self.low) else f"{mean} (95% interval {low} to {high})"

    def __str__(self) -> str:
        return format(self)


def mean_estimate(samples: Float[Tensor, " episode"]) -> Estimate:
    """Student's t interval for the mean."""
    return Estimate(*map(float, grouped_mean(samples, torch.arange(len(samples)))))


def share_estimate(hits: Bool[Tensor, " episode"]) -> Estimate:
    """Wilson's interval for a share, which stays between 0 and 1 and has a width at both."""
    from scipy.stats import binomtest

    found = binomtest(int(hits.sum()), len(hits))
    return Estimate(found.statistic, *map(float, found.proportion_ci(method="wilson")))


def grouped_mean(
    values: Float[Tensor, "row *values"], episode: Int[Tensor, " row"]
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean over rows, and an interval that allows for rows of one episode being alike."""
    counted = torch.stack([values, torch.ones_like(values)], dim=-1).double()
    return jackknife(sum_by(counted, episode), lambda sums: sums[..., 0] / sums[..., 1])


def sum_by(values: Float[Tensor, "row *values"], episode: Int[Tensor, " row"]) -> Tensor:
    """The sum of the rows of each episode, in the order of the episodes' ids."""
    ids, index = episode.unique(return_inverse=True)
    return values.new_zeros(len(ids), *values.shape[1:]).index_add_(0, index, values)


def jackknife(
    sums: Float[Tensor, "episode *sums"], statistic: Callable[[Tensor], Tensor], tests: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """A statistic of the sums over all episodes, and its interval from leaving out each in turn.

    `statistic` must accept extra leading axes. For a mean this is exactly Student's t interval.
    With several `tests`, it is widened so that all of them hold together (Bonferroni).
    """
    from scipy.special import stdtrit

    count, total = len(sums), sums.sum(0)
    whole = statistic(total)
    if count < 2:
        return whole, whole * math.nan, whole * math.nan
    variance = (count - 1) * statistic(total - sums).var(dim=0, correction=0)
    margin = float(stdtrit(count - 1, 1 - 0.025 / tests)) * variance.sqrt()
    return whole, whole - margin, whole + margin
