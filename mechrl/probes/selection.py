"""Sparse probes: greedy selection of the few units that carry a concept."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.engine.moments import Moments
from mechrl.probes import metrics
from mechrl.probes.crossfit import Folds, Task, cross_fit
from mechrl.probes.features import Features, Read
from mechrl.probes.labels import Concept, Kind, Split, one_concept
from mechrl.probes.probe import likeliest
from mechrl.probes.sparse_scores import SparseScores
from mechrl.rollouts.rollout import Rollout

# Per sample and in units of a feature's variance: enough to make a unit's copy worthless.
PENALTY = 1e-5
ROWS_SCORED_AT_ONCE = 2048


@torch.no_grad()
def sparse(
    rollout: Rollout,
    site: str,
    concept: Any,
    *,
    units: int = 16,
    kind: Kind | None = None,
    read: Read = "pooled",
    controls: int = 10,
    folds: int = 5,
    seed: int = 0,
) -> SparseScores:
    """Add units one at a time, each the most useful beside those before it, and score each set.

    Units are chosen within each training fold, so the held-out scores owe nothing to the choice.
    Of units that copy each other only one is named, so others may carry the concept as well.

    `concept` is a name in `rollout.concepts`, or labels, with NaN or None for a missing one; `kind`
    is as in `fit`. At most `units` are chosen. In a feature map they are channels if `read` is
    "pooled" or "position", and single entries if it is "flat". Beside them stand `controls` random
    sets, drawn from the units that vary.
    """
    require_positive(units=units, controls=controls, folds=folds)
    if folds < 2:
        raise ValueError(f"Probes need folds >= 2, but got {folds}.")
    features = Features.of(rollout, site, read)
    remedy = "Choose channels with read='pooled', or a narrower site."
    require_memory(8 * (2 * folds + 6) * features.width**2, f"Choosing units of {site}", remedy)
    target = one_concept(rollout, concept, kind, features.positions)
    episode = rollout.episode.repeat_interleave(features.positions.numel())
    split = Split.of(episode, ~target.values.isnan(), folds, seed)
    batches, is_class = Folds(features, split), target.classes is not None
    labels = target.values if is_class else target.values - target.values.nanmean()
    labels = torch.stack([labels, labels[split.donor]], dim=1)
    moments = batches.moments(_columns(labels, target))
    total = sum(moments[1:], moments[0])
    live = (total.x_variance > 0).nonzero()[:, 0]
    if not len(live):
        raise NotApplicableError(f"No unit of {site!r} varies in the labelled steps.")
    count, generator = min(units, len(live)), torch.Generator().manual_seed(seed)
    drawn = [live[torch.randperm(len(live), generator=generator)[:count]] for _ in range(controls)]
    scale = batches.scale().square()
    penalty = PENALTY * (total.x_variance / scale).mean() * scale

    tallies = metrics.Tallies(split.episodes, (2 + controls) * count, len(target.classes or ()))
    by_fold = []
    for fold, held_out in enumerate(moments):
        real, shuffled = Regression.pair(total - held_out, penalty, is_class)
        by_fold.append(real.select(live, count))
        arms = [(real, by_fold[-1]), (shuffled, shuffled.select(live, count))]
        arms += [(real, order) for order in drawn]
        orders = torch.stack([order for _, order in arms])
        weights, bias = map(
            torch.stack, zip(*(fit.nested(order) for fit, order in arms), strict=True)
        )
        label_of = torch.tensor([0, 1] + [0] * controls).repeat_interleave(count)
        for samples, x in batches.of(fold):
            size = ROWS_SCORED_AT_ONCE
            for part, rows in zip(samples.split(size), x.split(size), strict=True):
                scores = torch.einsum("rau,asuo->raso", rows[:, orders].double(), weights) + bias
                guess, truth = likeliest(scores) if is_class else scores[..., 0], labels[part]
                truth = truth.long() if is_class else truth
                tallies.add(split.episode[part], truth[:, label_of], guess.flatten(1))
    return SparseScores(
        site=site,
        concept=target.name,
        metric=metrics.BALANCED_ACCURACY if is_class else metrics.R2,
        order=Regression.pair(total, penalty, is_class)[0].select(live, count),
        order_by_fold=torch.stack(by_fold),
        tallies=tallies.sums.unflatten(1, (-1, count)),
        full_tally=cross_fit(features, Task([target], split), False)[target.name].tally,
        settings={
            **rollout.settings,
            "steps": len(rollout),
            "read": features.description,
            "folds": folds,
            "probe_seed": seed,
        },
    )


class Regression:
    """Least squares on some of the units, from a training set's moments and its label `columns`.

    For classes the columns are one-hot, and the read-out is a linear discriminant with equal priors.
    """

    def __init__(self, moments: Moments, columns: slice, penalty: Tensor, is_class: bool) -> None:
        self.moments, self.is_class = moments, is_class
        self.penalty, self.y_mean = penalty, moments.y_mean[columns]
        self.cross = moments.xy_scatter()[:, columns] / moments.count

    @classmethod
    def pair(cls, moments: Moments, penalty: Tensor, is_class: bool) -> Sequence["Regression"]:
        """For the real labels and for the shuffled ones."""
        half = len(moments.y) // 2
        return [cls(moments, part, penalty, is_class) for part in (slice(half), slice(half, None))]

    def select(self, among: Int[Tensor, " candidate"], count: int) -> Int[Tensor, " unit"]:
        """Each next unit explains the most once the earlier ones are regressed out of everything.

        This is a pivoted Cholesky factorisation, which needs one column of covariances for each unit.
        """
        cross = self.cross[among] * self._per_share().sqrt()
        left, floor = (self.moments.x_variance + self.penalty)[among], self.penalty[among]
        factor, order = cross.new_zeros(len(among), count), list[int]()
        for step in range(count):
            gain = cross.square().sum(1) / left
            gain[order] = -1
            order.append(best := int(gain.argmax()))
            column = self._covariance(among, among[best, None])[:, 0] - factor @ factor[best]
            factor[:, step] = column / left[best].sqrt()
            cross = cross - factor[:, step].outer(cross[best] / left[best].sqrt())
            left = (left - factor[:, step].square()).maximum(floor)
        return among[order]

    def nested(
        self, order: Int[Tensor, " unit"]
    ) -> tuple[Float[Tensor, "size unit output"], Float[Tensor, "size output"]]:
        """The weights and biases of read-outs from the first unit, the first two, and so on."""
        covariance, cross = self._covariance(order, order), self.cross[order]
        if self.is_class:
            means = cross * self._per_share()
            covariance, cross = covariance - means @ cross.T, means
        used = torch.ones_like(covariance).tril()
        matrices = covariance * used[:, :, None] * used[:, None] + self.penalty[order].diag()
        weights = torch.linalg.solve(matrices, cross * used[:, :, None])
        offset = self.y_mean
        if self.is_class:  # A class that this training set lacks is never predicted.
            offset = (-(weights * cross).sum(1) / 2).where(self.y_mean > 0, -torch.inf)
        return weights, offset - self.moments.x_mean[order] @ weights

    def _covariance(self, rows: Tensor, columns: Tensor) -> Tensor:
        mean = self.moments.x_mean
        products = self.moments.xx[rows[:, None], columns] / self.moments.count
        return products - mean[rows].outer(mean[columns])

    def _per_share(self) -> Float[Tensor, " output"]:
        """One over each class's share of the samples, so that a rare class counts too."""
        if not self.is_class:
            return torch.ones_like(self.y_mean)
        return self.y_mean.reciprocal().where(self.y_mean > 0, 0.0)


def _columns(labels: Float[Tensor, "sample arm"], concept: Concept) -> Tensor:
    if concept.classes is None:
        return labels
    return (labels[..., None] == torch.arange(len(concept.classes))).flatten(1)
