"""What removing each node or edge does: exactly by path patching, or estimated from gradients."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import DivergedError, UnknownNameError, require_memory, require_positive
from mechrl.core.sites import Site, SiteInfo
from mechrl.core.step import tracking_gradients
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.variants import Variants
from mechrl.patching.circuits.edge_effects import EdgeEffects
from mechrl.patching.circuits.nodes import OUTPUT, edge_name, input_sites
from mechrl.patching.circuits.runs import Pairs, Run
from mechrl.patching.circuits.stages import Stage, Values
from mechrl.patching.effects import Effects
from mechrl.patching.parts import along, by_part, cut

Level: TypeAlias = Literal["edge", "node"]

# Attributions that add up to less than this share of the gap are rounding errors.
FLAT = 1e-4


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
    _require_room(len(pairs), sum(stage.links[sender].numel() for sender, stage in wanted))
    variants = Variants(agent, pairs.clean, target, pairs.hidden, carry=not agent.window)
    blocks, gaps = [], []
    for block in variants.blocks():
        run, effects = Run(pairs, block.rows), {}
        for sender, stage in wanted:
            changed = _one_part_ablated(run, stage, sender, run.live)
            if stage.receiver == OUTPUT:
                each = [run.effect(target, output)[:, None] for output in changed]
            else:
                parts = cut(Site(stage.receiver), agent.sites.info(stage.receiver), "channel")
                each = [block.replace_each(stage.receiver, parts, source) for source in changed]
            effects[sender, stage.receiver] = (torch.stack(each, dim=1) * stage.links[sender]).cpu()
        blocks.append(effects)
        gaps.append(run.gap(target).cpu())
    return _edge_effects(pairs, _joined(blocks), torch.cat(gaps), pairs.settings(target))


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
    values, gap = attributions(pairs, target, by, steps)
    settings = pairs.settings(target) | {"steps": steps}
    if by == "edge":
        return _edge_effects(pairs, values, gap, settings)
    settings["by"] = "channel"
    return Effects(values, gap, pairs.episode, partner=pairs.partner, settings=settings)


def attributions(
    pairs: Pairs, target: Target, by: Level, steps: int | None, sizes: bool = False
) -> tuple[dict[Any, Float[Tensor, "batch *part"]], Float[Tensor, " batch"]]:
    """Each pair's scores by site or by two sites, and its gap.

    With `sizes` the scores' sizes are summed into one row, so memory does not grow with the pairs.
    Nodes then come with the edges into the output, which cost nothing more.
    """
    if by not in get_args(Level):
        raise UnknownNameError("part of a circuit", by, get_args(Level))
    require_positive(steps=steps)
    count = sum(x.numel() if by == "edge" else len(x) for x in pairs.links.values())
    _require_room(1 if sizes else len(pairs), count)
    blocks, gaps = list[dict[Any, Tensor]](), []
    for run in pairs.runs(count):
        total: dict[Any, Tensor] = {}
        for values in _path(run, steps):
            for (sender, receiver), scores in _backward(run, values, target, by):
                new: dict[Any, Tensor] = {(sender, receiver) if by == "edge" else sender: scores}
                if sizes and by == "node" and receiver == OUTPUT:
                    new[sender, receiver] = scores[..., None]
                total |= {k: total.get(k, 0) + x.cpu() / (steps or 1) for k, x in new.items()}
        if sizes:
            earlier = blocks.pop() if blocks else {}
            total = {k: x.abs().sum(0, keepdim=True) + earlier.get(k, 0) for k, x in total.items()}
        blocks.append({key: total[key] for key in [*pairs.links, *pairs.sites] if key in total})
        gaps.append(run.gap(target).cpu())
    found, gap = _joined(blocks), torch.cat(gaps)
    size = sum(float(x.abs().sum()) for x in found.values())
    if not torch.tensor(size).isfinite():
        raise DivergedError("The target's gradient is NaN or infinite.")
    if size < FLAT * gap.abs().sum() and gap.abs().mean() > FLAT:
        raise ValueError(
            "The ablation changes the target, but its gradient is zero, as that of a KL divergence "
            "is on the clean run. Use integrated gradients (steps=5), or a target such as logit_gap."
        )
    return found, gap


def _path(run: Run, steps: int | None) -> Iterator[Values]:
    """Every site's values on the clean run, or at midpoints of the line to the corrupt inputs."""
    if steps is None:
        yield run.live
        return
    inputs = input_sites(run.pairs.agent)
    lines = [site for site in inputs if run.live[site].is_floating_point()]
    differing = {site for site in inputs if not torch.equal(run.live[site], run.ablated[site])}
    if not lines or (differing and differing.isdisjoint(lines)):
        raise ValueError(
            "Integrated gradients move along a line between the inputs, and these differ only in "
            "whole numbers such as tokens. Use plain attribution or ACDC."
        )
    for step in range(steps):
        share = (step + 0.5) / steps
        yield run.with_nodes({}, {s: run.live[s].lerp(run.ablated[s], share) for s in lines})


def _backward(
    run: Run, values: Values, target: Target, by: Level
) -> Iterator[tuple[tuple[str, str], Tensor]]:
    """From the output to the inputs: each sender's scores through each receiver."""
    info, gradient = run.pairs.agent.sites.info, dict[str, Tensor]()
    for stage in reversed(run.pairs.stages):
        site = stage.receiver
        leaves = {
            s: values[s].detach().requires_grad_()
            for s in stage.links
            if values[s].is_floating_point()
        }
        with tracking_gradients():
            computed = stage.compute(run.inputs, {**values, **leaves})
            computed = run.measure(target, computed) if site == OUTPUT else computed
        if site == OUTPUT and not computed.requires_grad:
            raise ValueError("The target has no gradient. It must not be an argmax or be detached.")
        weight = (
            torch.ones_like(computed)
            if site == OUTPUT
            else gradient.get(site, torch.zeros_like(computed))
        )
        change = {s: run.ablated[s] - run.live[s] for s in leaves}

        def scored(pulled: Values, change: Values = change) -> dict[str, Tensor]:
            return {s: by_part(x * change[s], info(s)).sum(2) for s, x in pulled.items()}

        pulled = _pull_back(computed, leaves, weight)
        gradient |= {sender: gradient.get(sender, 0) + x for sender, x in pulled.items()}
        each = {sender: x[..., None] for sender, x in scored(pulled).items()}
        if by == "edge" and stage.parts > 1:
            each = {s: x.new_zeros(*x.shape[:2], stage.parts) for s, x in each.items()}
            for part in _receivers(computed, leaves, weight, info(site)):
                alone = along(one_hot(part, stage.parts), info(site))
                for sender, x in scored(_pull_back(computed, leaves, weight * alone)).items():
                    each[sender][torch.arange(len(part)), :, part] = x
        for sender, links in stage.links.items():
            if sender in leaves:
                scores = each[sender]
            else:
                scores = _by_differences(run, stage, sender, values, target, computed, weight)
            yield (sender, site), scores * links if by == "edge" else scores.sum(2)


def _receivers(
    computed: Tensor, leaves: Values, weight: Tensor, info: SiteInfo
) -> Int[Tensor, "turn batch"]:
    """The part that each row pulls back at each turn, until all that pass a gradient have been.

    Rows are independent, so each can take its own: a sparse dictionary then needs as many turns as
    it has features firing. That the silent parts pass nothing is checked, since a sum can be zero.
    """
    fires = by_part(computed != 0, info).any(2)
    noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)
    leaked = _pull_back(computed, leaves, weight * noise * along(~fires, info))
    if any(x.any() for x in leaked.values()):
        fires = torch.ones_like(fires)
    return fires.argsort(dim=1, descending=True, stable=True).T[: int(fires.sum(1).max())]


def _pull_back(computed: Tensor, leaves: Values, weight: Tensor) -> dict[str, Tensor]:
    if not (leaves and computed.requires_grad):
        return {sender: torch.zeros_like(leaf) for sender, leaf in leaves.items()}
    found = torch.autograd.grad(
        computed, list(leaves.values()), weight, retain_graph=True, materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


@torch.no_grad()
def _by_differences(
    run: Run,
    stage: Stage,
    sender: str,
    values: Values,
    target: Target,
    before: Tensor,
    weight: Tensor,
) -> Float[Tensor, "batch sender receiver"]:
    """Tokens have no gradient, so their effect on the receiver is computed outright."""
    changed = _one_part_ablated(run, stage, sender, values)
    if stage.receiver == OUTPUT:
        return torch.stack([run.measure(target, x) - before for x in changed], dim=1)[..., None]
    info = stage.agent.sites.info(stage.receiver)
    return torch.stack([by_part((x - before) * weight, info).sum(2) for x in changed], dim=1)


@torch.no_grad()
def _one_part_ablated(run: Run, stage: Stage, sender: str, values: Values) -> Iterator[Any]:
    parts = torch.arange(len(stage.links[sender]), device=stage.agent.device)
    for part in parts:
        yield stage.seen_by(run.inputs, values, run.ablated, {sender: parts != part})


def _among(pairs: Pairs, chosen: SiteNames | None, known: list[str]) -> list[str]:
    if chosen is None:
        return known
    names = [str(chosen)] if isinstance(chosen, str | Site) else list(map(str, chosen))
    names = [name if name == OUTPUT else pairs.agent.sites.info(name).name for name in names]
    for name in set(names) - set(known):
        raise UnknownNameError("site of this graph", name, known, "Add it to sites=.")
    return names


def _require_room(rows: int, scores: int) -> None:
    require_memory(12 * rows * scores, "Scoring every edge", "Use fewer pairs or sites.")


def _joined(blocks: list[dict[Any, Tensor]]) -> dict[Any, Tensor]:
    return {key: torch.cat([block[key] for block in blocks]) for key in blocks[0]}


def _edge_effects(
    pairs: Pairs, values: Mapping[tuple[str, str], Tensor], gap: Tensor, settings: dict[str, Any]
) -> EdgeEffects:
    links = {edge_name(*sites): pairs.links[sites].cpu() for sites in values}
    named = dict(zip(links, values.values(), strict=True))
    settings = settings | {"by": "edge"}
    return EdgeEffects(named, gap, pairs.episode, links, partner=pairs.partner, settings=settings)
