"""Finding a direction to steer along."""

from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import as_tensor
from mechrl.engine.moments import mean_and_spread
from mechrl.rollouts.rollout import Rollout


def contrast(rollout: Rollout, site: str, positive: Any, negative: Any = None) -> Direction:
    """From the mean activation at the `negative` steps to that at the `positive` ones.

    Both are boolean masks over the rollout, and `negative` defaults to all other steps. The direction
    also holds whatever else differs between the two sets, so check it with `sweep`.
    """
    positive = _mask("positive", positive, len(rollout))
    negative = _mask("negative", ~positive if negative is None else negative, len(rollout))
    (high, _), (low, _), (_, spread) = (
        mean_and_spread(rows for _, rows in part.batches(site))
        for part in (rollout[positive], rollout[negative], rollout)
    )
    if torch.equal(high, low):
        raise NotApplicableError(
            f"{site!r} has the same mean at the positive and the negative steps."
        )
    return Direction.along(site, high - low, spread)


def _mask(name: str, values: Any, steps: int) -> Bool[Tensor, " step"]:
    mask = as_tensor(values).cpu()
    if mask.dtype != torch.bool or mask.shape != (steps,):
        raise ValueError(
            f"{name}= needs one boolean for each of the {steps} steps, but is {mask.dtype} of shape "
            f"{tuple(mask.shape)}."
        )
    if not mask.any():
        raise ValueError(f"{name}= picks no steps.")
    return mask
