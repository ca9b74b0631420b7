"""Correlations of many columns with a concept, and with every range of its values."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.engine.correlation import pearson

BINS = 16


class Range(NamedTuple):
    """What a column is scored against: being between `ends`, or without them the concept's value."""

    concept: str
    ends: tuple[float, float] | None
    column: int
    reversed: bool

    def of(self, labels: Float[Tensor, " step"]) -> Float[Tensor, " step"]:
        if self.ends is not None:
            inside = (labels >= self.ends[0]) & (labels <= self.ends[1])
            labels = labels.where(labels.isnan(), inside.double())
        return -labels if self.reversed else labels

    def __str__(self) -> str:
        if self.ends is None:
            return f"{'low' if self.reversed else 'high'} {self.concept}"
        low, high = self.ends
        values = f"at {low:.4g}" if low == high else f"from {low:.4g} to {high:.4g}"
        return f"{self.concept} {'not ' * self.reversed}{values}"


class Correlations:
    """Sums by bin of each concept, from which those of any run of bins follow. NaN is no label."""

    def __init__(self, labels: Mapping[str, Float[Tensor, " step"]]) -> None:
        self.labels = labels
        self.bins = {name: _bins(x[~x.isnan()]) for name, x in labels.items()}
        self.sums: dict[str, list[Tensor]] = {}

    def add(self, steps: Int[Tensor, " step"], columns: Float[Tensor, "step column"]) -> None:
        squares = columns.square()
        for name, labels in self.labels.items():
            y, (lows, highs) = labels[steps], self.bins[name].T
            inside = ((y >= lows[:, None]) & (y <= highs[:, None])).double()
            weights = torch.cat([inside, y.nan_to_num()[None]])
            new = [weights @ columns, inside.sum(0) @ squares, weights.sum(1), y.square().nansum()]
            old = self.sums.get(name, [torch.zeros(())] * len(new))
            self.sums[name] = [a + b for a, b in zip(old, new, strict=True)]

    def of(self, name: str) -> Float[Tensor, "range column"]:
        """The first row is for the concept's value, and the others are for its ranges."""
        by_bin, xx, counts, value_squares = self.sums[name]
        first, last = self._runs(name)
        bins = torch.arange(len(counts) - 1)
        runs = ((bins >= first[:, None]) & (bins <= last[:, None])).double()
        xy = torch.cat([by_bin[-1:], runs @ by_bin[:-1]])
        y = torch.cat([counts[-1:], runs @ counts[:-1]])[:, None]
        yy = torch.cat([value_squares.view(1, 1), y[1:]])
        return pearson(counts[:-1].sum(), by_bin[:-1].sum(0), y, xx, yy, xy)

    def range(self, name: str, row: int, column: int, reversed: bool) -> Range:
        if row == 0:
            return Range(name, None, column, reversed)
        first, last = self._runs(name)[:, row - 1].tolist()
        bins = self.bins[name]
        if reversed and first == 0:  # Not being low is being high.
            first, last, reversed = last + 1, len(bins) - 1, False
        elif reversed and last == len(bins) - 1:
            first, last, reversed = 0, first - 1, False
        return Range(name, (float(bins[first, 0]), float(bins[last, 1])), column, reversed)

    def _runs(self, name: str) -> Int[Tensor, "2 range"]:
        """The first and last bin of each range."""
        return torch.triu_indices(len(self.bins[name]), len(self.bins[name]))


def _bins(values: Float[Tensor, " step"]) -> Float[Tensor, "bin 2"]:
    """The least and the greatest value in each of about equally full bins, or each of a few values."""
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) <= BINS:
        return torch.stack([distinct, distinct], dim=1)
    place = (counts.cumsum(0) - counts / 2) * BINS // len(values)
    sizes = place.unique_consecutive(return_counts=True)[1]
    ends = sizes.cumsum(0)
    return torch.stack([distinct[ends - sizes], distinct[ends - 1]], dim=1)
