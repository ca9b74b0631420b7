"""A bounded sample of a recording."""

from typing import Any

import torch

from mechrl.rollouts.rollout import Rollout


def sample(states: Any, most: int, seed: int) -> Any:
    """At most `most` random rows of a rollout, in order. Anything else is in memory already.

    Evenly spaced rows could all be the same step of episodes that have one length.
    """
    if not isinstance(states, Rollout):
        return states
    drawn = torch.randperm(len(states), generator=torch.Generator().manual_seed(seed))[:most]
    return states[drawn.sort().values]
