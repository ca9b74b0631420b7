"""The moments of a long recording, summed stretch by stretch wherever `n_jobs` sends them."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.engine.moments import Moments
from mechrl.probes.features import Features, Samples
from mechrl.rollouts.rollout import Column, Narrowed
from mechrl.rollouts.workers import spread

# A stretch's moments are large, so it has to be long to be worth sending them back.
STEPS_IN_A_STRETCH = 131_072


class _Stretch(NamedTuple):
    """Some steps' features and labels, fold after fold. On disk, only the rows' places travel."""

    features: Features
    labels: Column
    sizes: list[int]


def fold_moments(
    features: Features, folds: Sequence[Samples], labels: Float[Tensor, "sample label"], n_jobs: int
) -> list[Moments]:
    """Each fold's moments. Stretches are merged in order, so the workers' number does not show."""
    if type(features) is not Features or features.positions:  # These do not divide by step.
        return [Moments.of((x, labels[at]) for at, x in features.batches(fold)) for fold in folds]
    starts = torch.arange(0, features.count, STEPS_IN_A_STRETCH)
    ordered = (fold.sort().values for fold in folds)
    pieces = zip(*(x.tensor_split(torch.searchsorted(x, starts[1:])) for x in ordered), strict=True)
    stretches = [_stretch(features, samples, labels) for samples in pieces]
    totals: dict[int, Moments] = {}
    for found in spread(_sum_up, stretches, n_jobs):
        totals |= {fold: totals[fold] + x if fold in totals else x for fold, x in found.items()}
    return [totals[fold] for fold in range(len(folds))]


def _stretch(features: Features, folds: Sequence[Samples], labels: Tensor) -> _Stretch:
    rows, own = torch.cat(list(folds)), copy.copy(features)
    own.columns, own.count = [Narrowed(column, rows) for column in features.columns], len(rows)
    return _Stretch(own, Narrowed(labels, rows), [len(fold) for fold in folds])


def _sum_up(stretches: Sequence[_Stretch]) -> Iterator[dict[int, Moments]]:
    for features, labels, sizes in stretches:
        yield {
            fold: Moments.of((x, labels[at]) for at, x in features.batches(samples))
            for fold, samples in enumerate(torch.arange(features.count).split(sizes))
            if len(samples)
        }
