"""Finding a direction to steer along."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.errors import NotApplicableError
from mechrl.core.tree import Tree
from mechrl.engine.acting import acting_sites, spaced
from mechrl.engine.backward import FastKernels
from mechrl.engine.blocks import site_blocks
from mechrl.engine.moments import mean_and_spread
from mechrl.rollouts.rollout import Rollout
from mechrl.steering.tuning import as_mask, as_source

# As a share of the site's spread, a smaller difference of means is only rounding.
ROUNDING = 1e-6


def contrast(rollout: Rollout, site: str, positive: Any, negative: Any = None) -> Direction:
    """From the mean activation at the `negative` steps to that at the `positive` ones.

    Both are boolean masks over the rollout, and `negative` defaults to all other steps. The direction
    also holds whatever else differs between the two sets, so check it with `sweep`.
    """
    positive = _mask("positive", positive, len(rollout))
    negative = _mask("negative", ~positive if negative is None else negative, len(rollout))
    mean, spread = mean_and_spread(x for _, x in rollout.batches(site))
    weights = positive / positive.sum() - negative / negative.sum()
    parts = (
        weights[rows].to(mean) @ (x - mean).view(len(x), -1) for rows, x in rollout.batches(site)
    )
    vector = sum(parts, torch.zeros(())).view_as(mean)
    if vector.norm() <= ROUNDING * spread:
        raise NotApplicableError(
            f"{site!r} has the same mean at the positive and the negative steps."
        )
    return Direction.along(site, vector, spread)


def quartiles(
    rollout: Rollout, concept: str
) -> tuple[Bool[Tensor, " step"], Bool[Tensor, " step"]]:
    """The steps in a concept's highest quarter and in its lowest, to give to `contrast`."""
    values = rollout.concepts[concept].float()
    if values.ndim != 1:
        raise NotApplicableError(f"{concept} is not one number per step, so it has no quartiles.")
    high, low = values >= values.nanquantile(0.75), values <= values.nanquantile(0.25)
    if (high & low).any() or not high.any():
        raise NotApplicableError(f"{concept} has one value in most steps, so there is no contrast.")
    return high, low


def acting_layers(agent: Agent, rollout: Rollout) -> list[str]:
    """The hidden layers that this step's action depends on, in order. A critic's own are not."""
    inputs = agent.inputs(rollout[spaced(len(rollout))])
    return acting_sites(agent, inputs, agent.sites.layers, carry=False)


def last_acting_layer(agent: Agent, rollout: Rollout) -> str:
    if layers := acting_layers(agent, rollout):
        return layers[-1]
    raise NotApplicableError("The action depends on no hidden layer. Name a site.")


def paired(
    agent: Agent,
    site: str,
    with_: Any,
    without: Any,
    *,
    pool: bool = False,
    state: Tree = None,
    typical: Any = None,
) -> Direction:
    """What an object adds to a site: from observations `without` it to the same ones `with_` it.

    `pool` averages over positions, for a direction with one entry per channel. That finds an object
    wherever it stands, which suits `Project`. The site's spread is measured on the `typical`
    observations. Those are by default the pairs themselves, so give some if the pairs are few or all
    alike. The direction also holds whatever else differs within the pairs.
    """
    info = agent.sites.info(site)

    def read(rows: Tensor) -> Tensor:
        by_channel = rows.movedim(info.channel_axis + 1, 1)
        return by_channel.flatten(2).mean(2) if pool and rows.ndim > 2 else rows

    gap, spread = _gap_and_spread(agent, site, with_, without, state)
    vector = read(gap[None])[0]
    if not vector.any():
        raise NotApplicableError(f"{site!r} has the same mean with the object and without it.")
    if typical is not None:
        _, spread = site_spread(
            agent, site, typical, None if isinstance(typical, Rollout) else state
        )
    if not spread:
        raise NotApplicableError(f"{site!r} does not vary in typical=, so it has no spread there.")
    # A pooled vector is added at every position. Together those must be one spread long.
    positions = info.shape.numel() // vector.numel()
    return Direction.along(site, vector, spread / positions**0.5)


def difference(
    agent: Agent, site: str, with_: Any, without: Any, *, state: Tree = None
) -> Float[Tensor, "*site"]:
    """The mean difference within pairs at its own length, which `Steer(site, it, -1)` takes away."""
    return _gap_and_spread(agent, site, with_, without, state)[0]


def _gap_and_spread(
    agent: Agent, site: str, with_: Any, without: Any, state: Tree
) -> tuple[Float[Tensor, "*site"], float]:
    """The difference between the two sets' means, and the spread of both together."""
    counts = [len(as_source(agent, obs, state)) for obs in (with_, without)]
    if counts[0] != counts[1] or not counts[0]:
        raise ValueError(
            f"Observations are paired one to one, but got {counts[0]} with the object and "
            f"{counts[1]} without. For two unrelated sets of steps, use contrast."
        )
    (high, one), (low, other) = (site_spread(agent, site, obs, state) for obs in (with_, without))
    gap = (high - low).cpu()
    return gap, ((one**2 + other**2) / 2 + float(gap.square().sum()) / 4) ** 0.5


def site_spread(agent: Agent, site: str, obs: Any, state: Tree) -> tuple[Tensor, float]:
    """The site's mean and spread on observations, or on a rollout, which is never read whole."""
    blocks = site_blocks(agent, as_source(agent, obs, state), [site])
    with FastKernels():
        return mean_and_spread(cache[site] for cache in blocks)


def _mask(name: str, values: Any, steps: int) -> Bool[Tensor, " step"]:
    mask = as_mask(name, values, steps)
    if not mask.any():
        raise ValueError(f"{name}= picks no steps.")
    return mask
