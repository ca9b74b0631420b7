"""A bounded sample of a recording, and a site's mean over it."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.engine.blocks import row_blocks, run_rows
from mechrl.engine.moments import mean_and_spread
from mechrl.rollouts.rollout import Rollout


def sample(states: Any, most: int, seed: int) -> Any:
    """At most `most` random rows of a rollout, in order. Anything else is in memory already."""
    if not isinstance(states, Rollout):
        return states
    drawn = torch.randperm(len(states), generator=torch.Generator().manual_seed(seed))[:most]
    return states[drawn.sort().values]


def site_mean(agent: Agent, inputs: Inputs, site: str) -> Float[Tensor, "*site"]:
    outputs = (run_rows(agent, inputs, rows, [site]) for rows in row_blocks(agent, len(inputs)))
    return mean_and_spread((output.cache or {})[site] for output in outputs)[0]
