"""Removing a concept from a site, so that no linear probe can read it."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.edits import Edit, When
from mechrl.core.errors import NotApplicableError
from mechrl.core.files import Stored
from mechrl.core.sites import SiteInfo
from mechrl.engine.moments import Moments, mean_and_spread
from mechrl.probes.features import Features, Samples
from mechrl.probes.labels import Kinds, as_choice, read_concepts
from mechrl.probes.patterns import pattern, standardised
from mechrl.rollouts.rollout import Rollout

# A wider site's covariance is too large to invert, so its pattern is projected out orthogonally.
WIDEST_WHITENED = 4096
# As a share of the site's spread, a pattern smaller than this is only rounding.
SMALLEST_PATTERN = 1e-5


@dataclass(frozen=True, eq=False)
class Eraser(Stored):
    """The map `x - (x - mean) @ reads.T @ writes`. `writes` is an orthonormal basis of the pattern."""

    site: str
    mean: Float[Tensor, "*site"]
    reads: Float[Tensor, "rank feature"]
    writes: Float[Tensor, "rank feature"]

    def __call__(self, rows: Float[Tensor, "batch *site"]) -> Float[Tensor, "batch *site"]:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float))
        amounts = (rows - self.mean.to(rows)).flatten(1) @ self.reads.to(rows).T
        return rows - (amounts @ self.writes.to(rows)).view(rows.shape)


class Erase(Edit):
    """The edit that applies an `Eraser` at its site. `carry` and `when` are as for any `Edit`."""

    def __init__(self, eraser: Eraser, *, carry: bool = False, when: When = None) -> None:
        super().__init__(eraser.site, eraser, carry=carry, when=when)
        self.eraser = eraser

    def check(self, info: SiteInfo) -> None:
        if self.eraser.mean.shape != info.shape:
            raise ValueError(
                f"The eraser was fitted to rows of shape {tuple(self.eraser.mean.shape)}, but "
                f"{info.name!r} has {tuple(info.shape)}. Record the site whole, not pooled."
            )


@torch.no_grad()
def leace(
    rollout: Rollout, site: str, concept: Any, *, kind: Kinds = None, shrinkage: float = 1e-4
) -> Eraser:
    """The smallest change that leaves a site uncorrelated with a concept (Belrose et al., 2023).

    A later layer may still recover the concept non-linearly, and whatever is correlated with it in
    this rollout is partly erased too.

    `concept` is a name in `rollout.concepts`, labels, or several of either as a list or dict.
    `shrinkage` is a share of the mean variance to add to each feature's. Without it, a unit that
    hardly varies here can make the edit huge in other states. The erasure is exact anyway.
    """
    if not shrinkage >= 0:
        raise ValueError(f"shrinkage must be at least 0, but got {shrinkage}.")
    features = Features.of(rollout, site)
    concepts, _ = read_concepts(rollout, as_choice(concept), kind)
    labels = torch.cat([each.columns() for each in concepts], dim=1)
    labels[labels.isnan().any(1)] = torch.nan
    samples = (~labels[:, 0].isnan()).nonzero()[:, 0]
    if len(samples) < 2:
        raise NotApplicableError("The concepts are never labelled at the same steps.")
    mean, spread = mean_and_spread(x for _, x in features.batches(samples))
    patterns = pattern(features, samples, standardised(labels), mean)
    _, sizes, basis = torch.linalg.svd(patterns, full_matrices=False)
    writes = basis[sizes > SMALLEST_PATTERN * spread]
    is_whitened = len(writes) and features.width <= WIDEST_WHITENED
    reads = _least_squares_reads(features, samples, writes, shrinkage) if is_whitened else writes
    return Eraser(site, (mean + features.origin).view(features.shape), reads, writes)


def _least_squares_reads(
    features: Features, samples: Samples, writes: Float[Tensor, "rank feature"], shrinkage: float
) -> Float[Tensor, "rank feature"]:
    """Any reads with `reads @ writes.T = 1` erase the pattern. These have the least variance."""
    scatter = Moments.of((x, x[:, :0]) for _, x in features.batches(samples)).x_scatter()
    scatter.diagonal().add_(shrinkage * scatter.diagonal().mean())
    # The products were summed in single precision, which bounds the variances that can be told.
    whitened = writes @ torch.linalg.pinv(scatter, hermitian=True, rtol=1e-7)
    return torch.linalg.solve(whitened @ writes.T, whitened)
