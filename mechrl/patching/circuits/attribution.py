"""Estimating from gradients what removing each node or edge does."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from mechrl.core import tree
from mechrl.core.edits import Edit
from mechrl.core.errors import (
    DivergedError,
    NotApplicableError,
    UnknownNameError,
    require_memory,
    require_positive,
)
from mechrl.core.inputs import Context
from mechrl.core.sites import SiteInfo
from mechrl.core.step import tracking_gradients
from mechrl.core.targets import Target
from mechrl.engine.backward import FastKernels
from mechrl.engine.blocks import row_blocks
from mechrl.engine.gradients import value_and_gradient
from mechrl.patching.circuits.nodes import OUTPUT, input_sites
from mechrl.patching.circuits.runs import Pairs, Run
from mechrl.patching.circuits.stages import Stage, Values
from mechrl.patching.parts import along, by_part

Level: TypeAlias = Literal["edge", "node"]

# Attributions that add up to less than this share of the gap are rounding errors.
FLAT = 1e-4
NO_GRADIENT = "The target has no gradient. It must not be an argmax or be detached."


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
    require_room(1 if sizes else len(pairs), count)
    blocks, gaps = list[dict[Any, Tensor]](), []
    for run in pairs.runs(count):
        total: dict[Any, Tensor] = {}
        for inputs in _path(run, steps):
            values = run.with_nodes({}, inputs) if inputs else run.live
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
    return _checked(joined(blocks), torch.cat(gaps))


def node_attributions(
    pairs: Pairs, target: Target, steps: int | None
) -> tuple[dict[Any, Float[Tensor, "batch part"]], Float[Tensor, " batch"]]:
    """`attributions` by node, from whole passes. Only tokens need the graph, which is slow to find."""
    require_positive(steps=steps)
    agent, blocks, gaps = pairs.agent, [], []
    inputs = tree.leaves((pairs.clean.obs, pairs.clean.state))
    if not all(x.is_floating_point() or x.dtype == torch.uint8 for x in inputs):
        return attributions(pairs, target, "node", steps)
    everything = Stage(agent, OUTPUT, pairs.sites, pairs.read, {})
    for rows in row_blocks(agent, len(pairs)):
        with FastKernels():
            run = Run(pairs, rows)
            emptied = run.corrupt_output
            # A mask or an edit belongs to the clean row, and no ablation removes it.
            if emptied is None or pairs.clean.mask is not None or agent.edits:
                emptied = everything.compute(run.inputs, run.ablated)
            gaps.append(run.effect(target, emptied).cpu())
        total = dict.fromkeys(pairs.sites, torch.zeros(()))
        for point in _path(run, steps):
            for site, slope in _slopes(run, target, point).items():
                effect = slope * (run.ablated[site] - run.live[site])
                total[site] = total[site] + by_part(effect, agent.sites.info(site)).sum(2).cpu()
        blocks.append({site: x / (steps or 1) for site, x in total.items()})
    return _checked(joined(blocks), torch.cat(gaps))


def _slopes(run: Run, target: Target, inputs: Values) -> Values:
    """The target's gradient at every site, with `inputs` in place of the clean ones."""
    agent = run.pairs.agent

    def shift(offset: Tensor, instead: Tensor | None, rows: Tensor, context: Context) -> Tensor:
        own = slice(None) if agent.network.batched else context.rows  # Indexing would copy.
        return (
            rows.to(offset.dtype).add_(offset[own])
            if instead is None
            else instead[own] + offset[own]
        )

    def measure(offsets: Values) -> Tensor:
        shifts = {site: partial(shift, x, inputs.get(site)) for site, x in offsets.items()}
        edits = (Edit(site, fn, carry=not agent.window) for site, fn in shifts.items())
        return run.measure(target, agent.edited(*edits).run(run.inputs, run.pairs.read))

    zeros = {site: torch.zeros_like(x) for site, x in run.live.items()}
    found = value_and_gradient(measure, zeros)[1]
    if all(x is None for x in found.values()):
        raise ValueError(NO_GRADIENT)
    return {site: zeros[site] if x is None else x for site, x in found.items()}


def _checked(found: dict[Any, Tensor], gap: Tensor) -> tuple[dict[Any, Tensor], Tensor]:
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
    """The inputs at midpoints of the line to the corrupt ones, or none for the clean run."""
    if steps is None:
        yield {}
        return
    inputs = input_sites(run.pairs.agent)
    lines = [site for site in inputs if run.live[site].is_floating_point()]
    differing = {site for site in inputs if not torch.equal(run.live[site], run.ablated[site])}
    if not lines or (differing and differing.isdisjoint(lines)):
        raise NotApplicableError(
            "Integrated gradients move along a line between the inputs, and these differ only in "
            "whole numbers such as tokens. Use plain attribution or ACDC."
        )
    for step in range(steps):
        share = (step + 0.5) / steps
        yield {site: run.live[site].lerp(run.ablated[site], share) for site in lines}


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
            raise ValueError(NO_GRADIENT)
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
    changed = run.without_each_part(stage, sender, values)
    if stage.receiver == OUTPUT:
        return torch.stack([run.measure(target, x) - before for x in changed], dim=1)[..., None]
    info = stage.agent.sites.info(stage.receiver)
    return torch.stack([by_part((x - before) * weight, info).sum(2) for x in changed], dim=1)


def require_room(rows: int, scores: int) -> None:
    require_memory(12 * rows * scores, "Scoring every edge", "Use fewer pairs or sites.")


def joined(blocks: list[dict[Any, Tensor]]) -> dict[Any, Tensor]:
    return {key: torch.cat([block[key] for block in blocks]) for key in blocks[0]}
