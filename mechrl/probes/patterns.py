"""Patterns: the way in which activations move with a concept.

A probe's weights say how to read a concept, and so also cancel whatever gets in the way. The pattern
says how the concept is written (Haufe et al., 2014), which is what an intervention must change.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.engine.moments import mean_and_spread
from mechrl.probes.features import Features, Samples
from mechrl.probes.labels import Concept, one_concept
from mechrl.rollouts.rollout import Rollout


def cav(rollout: Rollout, site: str, concept: Any) -> Direction:
    """The concept activation vector: the activations' covariance with a quantity or a yes-or-no.

    `concept` is a name in `rollout.concepts`, or one label per step. The vector also holds whatever
    is correlated with the concept in this rollout.
    """
    features, label = Features.of(rollout, site), as_one_column(one_concept(rollout, concept))
    samples = (~label.isnan()).nonzero()[:, 0]
    mean, spread = mean_and_spread(x for _, x in features.batches(samples))
    vector = pattern(features, samples, standardised(label[:, None]), mean)
    return Direction.along(site, vector.view(features.shape).float(), spread)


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
