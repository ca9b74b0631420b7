"""Fitting probes to one set of features, and tallying them on held-out episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.engine.kernels import linear
from mechrl.engine.moments import Moments
from mechrl.probes import metrics
from mechrl.probes.features import KEPT_ENTRIES, Components, Features, Matrix, Samples
from mechrl.probes.labels import Concept, Split
from mechrl.probes.logistic import fit_logistic
from mechrl.probes.merging import fold_moments
from mechrl.probes.models import Models
from mechrl.probes.probe import Probe, likeliest
from mechrl.probes.ridge import fit_ridge

# A feature is tiny if its range is below this share of the widest one's.
TINY = 0.03


class Fitted(NamedTuple):
    """A probe fitted to all episodes, and the held-out tallies of its cross-validated twins.

    `best_tally` is the better of `tally` and that of the bold choice of penalties.
    """

    probe: Probe
    tally: Float[Tensor, "episode statistic"]
    shuffled_tally: Float[Tensor, "episode statistic"] | None
    best_tally: Float[Tensor, "episode statistic"]


@dataclass(frozen=True, eq=False)
class Task:
    """Concepts that are labelled at the same samples, with their folds."""

    concepts: Sequence[Concept]
    split: Split
    penalty: float | None = None


class Folds:
    """The batches of each fold. They are read once if they are small, and else for each pass.

    A caller that makes only one pass is faster if it does not `keep` them.
    """

    def __init__(self, features: Features, split: Split, keep: bool = True) -> None:
        self._features, self._split = features, split
        keep &= sum(map(len, split.folds)) * features.width <= KEPT_ENTRIES
        self._kept = [list(features.batches(fold)) for fold in split.folds] if keep else None

    def of(self, fold: int) -> Iterator[tuple[Samples, Matrix]]:
        kept = self._kept
        return iter(kept[fold]) if kept else self._features.batches(self._split.folds[fold])

    def __iter__(self) -> Iterator[tuple[int, Samples, Matrix]]:
        for fold in range(len(self._split.folds)):
            yield from ((fold, samples, x) for samples, x in self.of(fold))

    def scale(self) -> Float[Tensor, " feature"]:
        """What each weight is multiplied by before it is penalised: 1, unless its feature is tiny.

        A feature in tiny units would otherwise be penalised out of the probe. Standardising instead
        blows up units that rarely fire: it took one untrained layer's score from 0.80 to 0.08.
        """
        if isinstance(self._features, Components):
            return torch.ones(self._features.width).double()
        reach = torch.stack([x.amax(0).maximum(-x.amin(0)) for _, _, x in self]).amax(0).double()
        return (reach / (TINY * reach.max())).clamp_max(1).where(reach > 0, 1.0)

    def moments(self, labels: Float[Tensor, "sample label"], n_jobs: int = 1) -> list[Moments]:
        if self._kept:
            found = [Moments.of((x, labels[at]) for at, x in fold) for fold in self._kept]
        else:
            found = fold_moments(self._features, self._split.folds, labels, n_jobs)
        self._features.require_finite(torch.stack([each.xx.trace() for each in found]))
        return found


@torch.no_grad()
def cross_fit(features: Features, task: Task, shuffled: bool, n_jobs: int = 1) -> dict[str, Fitted]:
    """Probe `features` for each concept and, if asked, for its labels from other episodes."""
    folds, split = Folds(features, task.split), task.split

    def labels_of(concepts: Sequence[Concept]) -> Float[Tensor, "sample label"]:
        values = [concept.values for concept in concepts]
        labels = torch.stack(values, dim=1) if values else torch.zeros(features.count, 0)
        return torch.cat([labels, labels[split.donor]], dim=1) if shuffled else labels

    by_size = {
        size: list(same) for size, same in groupby(sorted(task.concepts, key=_classes), _classes)
    }
    quantities = labels_of(by_size.get(0, []))
    centre = quantities[split.folds[0]].mean(0)  # Any rough mean keeps the sums precise.
    moments = folds.moments(quantities := quantities - centre, n_jobs)
    total = sum(moments[1:], moments[0])
    scale = folds.scale() if task.penalty is None else torch.ones(features.width).double()
    fitted = {}
    for classes, concepts in by_size.items():
        if classes:
            labels = labels_of(concepts).nan_to_num().to(torch.uint8)
            models = _fit_classes(folds, split, labels, classes, total, scale, task.penalty)
        else:
            labels, models = quantities, fit_ridge(moments, scale, task.penalty, len(concepts))
        tallies = _tally(folds, split, models, labels, classes)
        best = _best_tallies(folds, split, models, labels, classes, tallies[:, : len(concepts)])
        for index, concept in enumerate(concepts):
            offset = 0.0 if classes else float(centre[index])
            probe = final_probe(features, total, models, index, concept, offset)
            twin = tallies[:, index + len(concepts)] if shuffled else None
            fitted[concept.name] = Fitted(probe, tallies[:, index], twin, best[:, index])
    return fitted


def final_probe(
    features: Features,
    moments: Moments,
    models: Models,
    label: int,
    concept: Concept,
    offset: float,
) -> Probe:
    weights = features.lift(models.weights[-1, label]).double()
    return Probe(
        site=features.name,
        shape=tuple(features.shape) if len(features.columns) == 1 else (len(features.origin),),
        weights=weights,
        bias=models.bias[-1, label] + offset - weights @ features.origin.double(),
        penalty=float(models.penalty[-1, label]),
        spread=float(moments.x_variance.sum().sqrt()),
        classes=concept.classes,
        read=features.read,
        channel_axis=features.channel_axis,
    )


def _classes(concept: Concept) -> int:
    return len(concept.classes or ())


def _fit_classes(
    folds: Folds,
    split: Split,
    labels: Tensor,
    classes: int,
    moments: Moments,
    scale: Tensor,
    penalty: float | None,
) -> Models:
    def count(column: Tensor) -> Tensor:
        return torch.bincount(column, minlength=classes)

    def passes() -> Iterator[tuple[int, Matrix, Tensor]]:
        return ((fold, x, labels[samples]) for fold, samples, x in folds)

    counts = [torch.stack([count(column) for column in labels[fold].T]) for fold in split.folds]
    return fit_logistic(passes, torch.stack(counts), moments, scale, penalty)[0]


def _best_tallies(
    folds: Folds, split: Split, models: Models, labels: Tensor, classes: int, tallies: Tensor
) -> Float[Tensor, "episode label statistic"]:
    """For each of the first labels, `tallies` or the bold models', whichever score higher."""
    bold, count, best = models.bold, len(split.folds), tallies.clone()
    if bold is None:
        return best
    differs = (bold.penalty[:count] != models.penalty[:count]).any(0)[: tallies.shape[1]]
    if len(which := differs.nonzero().flatten()):
        others = Models(bold.weights[:, which], bold.bias[:, which], bold.penalty[:, which])
        other = _tally(folds, split, others, labels[:, which], classes)
        metric = metrics.BALANCED_ACCURACY if classes else metrics.R2
        wins = metrics.score(other.sum(0), metric) > metrics.score(best[:, which].sum(0), metric)
        best[:, which[wins]] = other[:, wins]
    return best


def _tally(
    folds: Folds, split: Split, models: Models, labels: Tensor, classes: int
) -> Float[Tensor, "episode label statistic"]:
    tallies = metrics.Tallies(split.episodes, labels.shape[1], classes)
    for fold, samples, x in folds:
        weights, bias = models.weights[fold].to(x), models.bias[fold].to(x)
        scores = linear(x, weights.flatten(0, 1), bias.flatten()).view(len(x), *bias.shape)
        guess = likeliest(scores) if classes else scores[..., 0]
        tallies.add(split.episode[samples], labels[samples], guess)
    return tallies.sums
