"""Patterns: the way in which activations move with a concept.

A probe's weights say how to read a concept, and so also cancel whatever gets in the way. The pattern
says how the concept is written (Haufe et al., 2014), which is what an intervention must change.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.probes.features import ROWS_FOR_ORIGIN, Features, Samples
from mechrl.probes.labels import Concept, one_concept
from mechrl.rollouts.rollout import Rollout


def cav(rollout: Rollout, site: str, concept: Any) -> Direction:
    """The concept activation vector: the activations' covariance with a quantity or a yes-or-no.

    `concept` is a name in `rollout.concepts`, or one label per step. The vector also holds whatever
    is correlated with the concept in this rollout.
    """
    features, label = Features.of(rollout, site), as_one_column(one_concept(rollout, concept))
    samples = (~label.isnan()).nonzero()[:, 0]
    vector, spread = _pattern_and_spread(features, samples, standardised(label[:, None]))
    return Direction.along(site, vector.view(features.shape).float(), spread)


@torch.no_grad()
def _pattern_and_spread(
    features: Features, samples: Samples, label: Float[Tensor, "sample label"]
) -> tuple[Float[Tensor, " feature"], float]:
    """Both from one pass. The label sums to zero over `samples`, so a rough mean is enough."""
    few = features.take(samples[:: max(len(samples) // ROWS_FOR_ORIGIN, 1)])
    rough = few[0] + (few - few[0]).mean(0)  # Exact for a feature that is constant.
    with_ones = torch.cat([label, torch.ones_like(label)], dim=1).to(few)
    sums, squares = torch.zeros(2, features.width, dtype=torch.float64), 0.0
    for part, x in features.batches(samples):
        sums += with_ones[part].T @ x.sub_(rough)
        squares += float(x.square_().sum())
    features.require_finite(sums)
    vector, shift = sums / len(samples)
    return vector, max(squares / len(samples) - float(shift.square().sum()), 0.0) ** 0.5


def pattern(
    features: Features,
    samples: Samples,
    labels: Float[Tensor, "sample label"],
    mean: Float[Tensor, " feature"],
) -> Float[Tensor, "label feature"]:
    """How far the features move from `mean` per standard deviation of each standardised label."""
    total = torch.zeros(labels.shape[1], features.width, dtype=torch.float64)
    for part, x in features.batches(samples):
        total += labels[part].to(x).T @ x.sub_(mean)
    features.require_finite(total)
    return total / len(samples)


def standardised(labels: Float[Tensor, "sample label"]) -> Float[Tensor, "sample label"]:
    centred = labels - labels.nanmean(0)
    return centred / centred.square().nanmean(0).sqrt().clamp_min(1e-30)


def as_one_column(concept: Concept) -> Float[Tensor, " sample"]:
    if len(concept.classes or ()) > 2:
        raise ValueError(
            f"{concept.name!r} has {len(concept.classes or ())} classes, so it has no one direction. "
            "Pass labels == one_class, or the labels as floats if they are a quantity."
        )
    return concept.values
