"""What removing each node or edge does: exactly by path patching, or estimated from gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError
from mechrl.core.sites import Site
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.variants import Variants
from mechrl.patching.circuits.attribution import (
    Level,
    attributions,
    joined,
    node_attributions,
    require_room,
)
from mechrl.patching.circuits.edge_effects import EdgeEffects
from mechrl.patching.circuits.nodes import OUTPUT, edge_name
from mechrl.patching.circuits.runs import Pairs, Run
from mechrl.patching.effects import Effects
from mechrl.patching.parts import cut


def path_patch(
    agent: Agent,
    clean: Any,
    corrupt: Any = "mean",
    sites: SiteNames | None = None,
    *,
    senders: SiteNames | None = None,
    receivers: SiteNames | None = None,
    target: Target | None = None,
    state: Tree = None,
) -> EdgeEffects:
    """Remove each edge alone from the clean run, and score the change exactly.

    The receiver alone sees the sender's corrupt value, along every path that passes no other of
    `sites`; all that follows the receiver is recomputed. Edges that back each other up score low.

    `clean` and `corrupt` are paired batches, as for `sweep`; `corrupt` may also be "mean" or "zero".
    The nodes are the parts of `sites`: by default the hidden layers, or heads and MLP neurons.
    `senders` and `receivers` keep only the edges from and to some sites, of which the last is called
    "(output)". `target` is by default the preference for the corrupt action over the clean one or,
    without corrupt states, `targets.preference`.
    """
    pairs = Pairs(agent, clean, corrupt, sites, target, state)
    target = target or pairs.usual_target()
    froms, tos = (
        _among(pairs, senders, pairs.sites),
        _among(pairs, receivers, [*pairs.hidden, OUTPUT]),
    )
    wanted = [
        (s, stage)
        for stage in pairs.stages
        for s in stage.links
        if s in froms and stage.receiver in tos
    ]
    if not wanted:
        known = ", ".join(edge_name(*link) for link in pairs.links)
        raise ValueError(
            f"None of those senders feeds those receivers directly. There are: {known}."
        )
    require_room(len(pairs), sum(stage.links[sender].numel() for sender, stage in wanted))
    variants = Variants(agent, pairs.clean, target, pairs.hidden, carry=not agent.window)
    blocks, gaps = [], []
    for block in variants.blocks():
        run, effects = Run(pairs, block.rows), {}
        for sender, stage in wanted:
            changed = run.without_each_part(stage, sender, run.live)
            if stage.receiver == OUTPUT:
                each = [run.effect(target, output)[:, None] for output in changed]
            else:
                parts = cut(Site(stage.receiver), agent.sites.info(stage.receiver), "channel")
                each = [block.replace_each(stage.receiver, parts, source) for source in changed]
            effects[sender, stage.receiver] = (torch.stack(each, dim=1) * stage.links[sender]).cpu()
        blocks.append(effects)
        gaps.append(run.gap(target).cpu())
    return _edge_effects(pairs, joined(blocks), torch.cat(gaps), pairs.settings(target))


def attribute(
    agent: Agent,
    clean: Any,
    corrupt: Any = "mean",
    sites: SiteNames | None = None,
    *,
    by: Level = "edge",
    steps: int | None = None,
    target: Target | None = None,
    state: Tree = None,
) -> Effects:
    """Estimate from gradients what removing each edge, or each node, does to the clean run.

    This is attribution patching (Syed et al. 2023). It misses what lies behind a closed ReLU or a
    saturated gate. With `steps`, gradients are averaged over that many inputs between clean and
    corrupt (Hanna et al. 2024), which helps there and is needed for a KL target. The other options
    are `path_patch`'s.
    """
    pairs = Pairs(agent, clean, corrupt, sites, target, state)
    target = target or pairs.usual_target()
    values, gap = (
        node_attributions(pairs, target, steps)
        if by == "node"
        else attributions(pairs, target, by, steps)
    )
    settings = pairs.settings(target) | {"steps": steps}
    if by == "edge":
        return _edge_effects(pairs, values, gap, settings)
    settings["by"] = "channel"
    return Effects(values, gap, pairs.episode, partner=pairs.partner, settings=settings)


def _among(pairs: Pairs, chosen: SiteNames | None, known: list[str]) -> list[str]:
    if chosen is None:
        return known
    names = [str(chosen)] if isinstance(chosen, str | Site) else list(map(str, chosen))
    names = [name if name == OUTPUT else pairs.agent.sites.info(name).name for name in names]
    for name in set(names) - set(known):
        raise UnknownNameError("site of this graph", name, known, "Add it to sites=.")
    return names


def _edge_effects(
    pairs: Pairs, values: Mapping[tuple[str, str], Tensor], gap: Tensor, settings: dict[str, Any]
) -> EdgeEffects:
    links = {edge_name(*sites): pairs.links[sites].cpu() for sites in values}
    named = dict(zip(links, values.values(), strict=True))
    settings = settings | {"by": "edge"}
    return EdgeEffects(named, gap, pairs.episode, links, partner=pairs.partner, settings=settings)
