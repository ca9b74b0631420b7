"""A bounded sample of a recording, and how sites behave over one."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.engine.blocks import site_blocks
from mechrl.patching.parts import by_part
from mechrl.rollouts.rollout import Rollout


def sample(states: Any, most: int, seed: int) -> Any:
    """At most `most` random rows of a rollout, in order. Anything else is in memory already.

    Evenly spaced rows could all be the same step of episodes that have one length.
    """
    if not isinstance(states, Rollout):
        return states
    drawn = torch.randperm(len(states), generator=torch.Generator().manual_seed(seed))[:most]
    return states[drawn.sort().values]


def means_and_varying(
    agent: Agent, states: Any, sites: Sequence[str]
) -> tuple[dict[str, Float[Tensor, "*site"]], dict[str, Bool[Tensor, " part"]]]:
    """From one pass, each site's mean row, and the parts that are not the same in every state."""
    first, sums, varying = None, dict[str, Tensor](), dict[str, Tensor]()
    for cache in site_blocks(agent, states, sites):
        first = first or {site: x[0] for site, x in cache.items()}
        for site, x in cache.items():
            differs = (x.amax(0) != first[site]) | (x.amin(0) != first[site])
            differs = by_part(differs[None], agent.sites.info(site))[0].any(1).cpu()
            varying[site] = differs | varying.get(site, False)
            sums[site] = x.sum(0, dtype=torch.float64) + sums.get(site, 0)
    return {site: (total / len(states)).float() for site, total in sums.items()}, varying
