"""Clean and corrupt pairs mined from a rollout."""

import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.rollouts.rollout import Rollout

CANDIDATES = 1024


def pairs_by_action(rollout: Rollout, pairs: int = 64, *, seed: int = 0) -> tuple[Rollout, Rollout]:
    """Random steps, each with the most alike step at which the agent acts otherwise.

    Returns `(clean, corrupt)`. Continuous actions differ if they are further apart than is typical.
    """
    require_positive(pairs=pairs)
    order = torch.randperm(len(rollout), generator=torch.Generator().manual_seed(seed))
    sample = rollout[order[: max(CANDIDATES, pairs)]]
    differs = _act_differently(sample)
    corrupt = differs.any(1).nonzero()[:pairs, 0]
    if not len(corrupt):
        raise NotApplicableError(
            "The agent takes the same action throughout, so there is nothing to pair."
        )
    distances = _distances(sample, corrupt).masked_fill(~differs[corrupt], torch.inf)
    return sample[distances.argmin(1)], sample[corrupt]


def _act_differently(sample: Rollout) -> Tensor:
    scores = sample.outputs.scores
    actions = (sample.actions if scores is None else scores.argmax(-1)).reshape(len(sample), -1)
    apart = torch.cdist(actions.double(), actions.double(), p=1)
    return apart > (apart.mean() if actions.is_floating_point() else 0)


def _distances(sample: Rollout, rows: Int[Tensor, " pair"]) -> Tensor:
    """Squared distances between observations, in which a vector's entries count alike."""
    total = torch.zeros(len(rows), len(sample))
    for leaf in tree.leaves(sample.obs):
        flat = leaf.reshape(len(leaf), -1).float()
        flat = flat - flat.mean(0)
        variance = flat.square().mean(0) if leaf.ndim <= 2 else flat.square().mean()
        flat = flat / (variance * flat.shape[1]).sqrt().clamp_min(1e-12)
        total += torch.cdist(flat[rows], flat).square()
    return total
