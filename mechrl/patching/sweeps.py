"""Patching each part of each site in turn."""

from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError, require_memory
from mechrl.core.sites import Site, SiteInfo
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import run_in_blocks, run_rows
from mechrl.engine.variants import Variants
from mechrl.patching.effects import Effects

By: TypeAlias = Literal["channel", "unit", "site"]


def sweep(
    agent: Agent,
    clean: Any,
    corrupt: Any,
    sites: SiteNames | None = None,
    *,
    by: By = "channel",
    target: Target | None = None,
    state: Tree = None,
    carry: bool = False,
) -> Effects:
    """Run `corrupt` with each part of each site taken from `clean`, and score the change.

    Parts that back each other up can all score near zero, and effects need not add up.

    Args:
        clean, corrupt: Paired batches: observations, `rollout[rows]` or `mechrl.Inputs`.
        sites: By default, the hidden layers.
        by: "channel" (a unit of a vector, a head of attention), "unit" or the whole "site".
        target: By default, the agent's preference for its action on `clean` over that on `corrupt`.
        state: A recurrent agent's state for both batches, where they are bare observations.
        carry: Whether a patch at a recurrent layer shows in the state that the target sees.
    """
    episode = getattr(corrupt, "episode", None)
    clean, corrupt = agent.inputs(clean, state), agent.inputs(corrupt, state)
    if len(clean) != len(corrupt):
        raise ValueError(
            f"Patching pairs states one to one, but got {len(clean)} clean and {len(corrupt)} "
            "corrupt observations. pairs_by_action(rollout) builds both."
        )
    parts = {site: _parts(site, agent.sites.info(site.name), by) for site in agent.resolve(sites)}
    size = 4 * len(clean) * sum(entries[..., 0].numel() for entries in parts.values())
    require_memory(size, "This sweep's result", "Use fewer pairs, or by='channel'.")

    target = target or targets.toward(run_in_blocks(agent, clean))
    names = {site: agent.sites.info(site.name).name for site in parts}
    effects: dict[Site, list[Tensor]] = {site: [] for site in parts}
    gaps = []
    for block in Variants(agent, corrupt, target, list(names.values()), carry).blocks():
        read = [*names.values(), *targets.sites_read_by(target)]
        on_clean = run_rows(agent, clean, block.rows, read)
        gaps.append(block.effect_of(on_clean))
        for site, entries in parts.items():
            source = (on_clean.cache or {})[names[site]]
            effect = block.replace_each(names[site], entries.flatten(0, -2), source)
            effects[site].append(effect.unflatten(1, entries.shape[:-1]))
    values = {str(site): torch.cat(blocks).cpu() for site, blocks in effects.items()}
    settings = {"agent": agent.name, "by": by, "target": getattr(target, "__name__", "custom")}
    return Effects(values, torch.cat(gaps).cpu(), episode, settings=settings | {"carry": carry})


def _parts(site: Site, info: SiteInfo, by: By) -> Int[Tensor, "*part entry"]:
    """The flat positions of each part that is to be patched."""
    if by not in get_args(By):
        raise UnknownNameError("kind of part", by, get_args(By))
    entries = site.entries(info.shape)
    if by == "site":
        return entries.reshape(1, -1)
    if by == "unit" or len(info.shape) < 2:
        return torch.atleast_1d(entries).unsqueeze(-1)
    stride = info.shape[info.channel_axis + 1 :].numel()
    entries = entries.flatten()
    channels, order = (entries // stride % info.shape[info.channel_axis]).sort(stable=True)
    sizes = channels.unique_consecutive(return_counts=True)[1]
    if (sizes != sizes[0]).any():
        raise ValueError(f"{site} takes more of some channels than of others. Use by='unit'.")
    by_channel = entries[order].view(len(sizes), -1)
    # The channels stay in the order in which the index names them.
    return by_channel[order.view(len(sizes), -1)[:, 0].argsort()]
