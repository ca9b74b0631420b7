"""Finding out from the network which sites feed which, and the fastest right way to run each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.engine.blocks import row_blocks
from mechrl.engine.capture import capture
from mechrl.engine.variants import agree
from mechrl.patching.circuits.nodes import OUTPUT, input_sites
from mechrl.patching.circuits.stages import Stage, Values
from mechrl.patching.parts import along, by_part, part_count

ROWS_CHECKED = 4


@torch.no_grad()
def wire(
    agent: Agent,
    hidden: Sequence[str],
    read: Sequence[str],
    inputs: Inputs,
    live: Values,
    ablated: Values,
) -> list[Stage]:
    """A stage for each hidden site and the output, tried out on a sample of `inputs`."""
    sites = [*input_sites(agent), *hidden]
    # Asking for the gates splits a recurrent cell into its linear layers.
    gates = [name for name in agent.sites if agent.sites.info(name).kind == "gate"]
    marked = dict.fromkeys([*sites, *gates, *(agent.sites.info(name).name for name in read)])
    graph = None if agent.edits else capture(agent.network, inputs, list(marked))
    stages = []
    for receiver in [*hidden, OUTPUT]:
        earlier = sites if receiver == OUTPUT else sites[: sites.index(receiver)]
        stage = Stage(agent, receiver, earlier, read, {})
        before = _entries(stage, stage.compute(inputs, live))
        found = {s: _links(stage, s, inputs, live, ablated, before) for s in earlier}
        stage = replace(stage, links={sender: x for sender, x in found.items() if x.any()})
        stages.append(
            stage if graph is None else _fastest(stage, replace(stage, graph=graph), inputs, live)
        )
    return stages


def _links(
    stage: Stage, sender: str, inputs: Inputs, live: Values, ablated: Values, before: Tensor
) -> Bool[Tensor, "sender receiver"]:
    """Where a NaN gets to from each part of the sender, while all other sites are held.

    A NaN passes zero weights and closed ReLUs, so this is the architecture and not the data. It
    stops at a comparison and cannot be an index, so whatever else the ablation moves is linked too.
    """
    parts = part_count(stage.agent.sites.info(sender))
    reached = torch.zeros(parts, stage.parts, dtype=torch.bool, device=stage.agent.device)
    if live[sender].is_floating_point():
        with suppress(RuntimeError, IndexError, ValueError):
            reached = _reached_by_nan(stage, sender, inputs, live)
    if reached.any(0).all():
        return reached
    after = _entries(stage, stage.compute(inputs, {**live, sender: ablated[sender]}))
    moved = ~torch.isclose(before, after, rtol=1e-5, atol=1e-6).all(2).all(0)
    return reached | (moved & ~reached.any(0))


def _reached_by_nan(
    stage: Stage, sender: str, inputs: Inputs, live: Values
) -> Bool[Tensor, "sender receiver"]:
    info = stage.agent.sites.info(sender)
    parts = torch.arange(part_count(info), device=stage.agent.device)

    def reach(tainted: Bool[Tensor, "probe sender"]) -> Bool[Tensor, "probe receiver"]:
        rows = [0] * len(tainted)
        values = tree.take(live, rows)
        values[sender] = values[sender].masked_fill(along(tainted, info), torch.nan)
        return _entries(stage, stage.compute(inputs[rows], values)).isnan().any(2)

    first, last, whole = reach(torch.stack([parts == 0, parts == parts[-1], parts >= 0]))
    if torch.equal(first, whole) and torch.equal(last, whole):  # Dense, or not linked at all.
        return whole.repeat(len(parts), 1)
    return torch.cat(
        [reach(parts[rows, None] == parts) for rows in row_blocks(stage.agent, len(parts))]
    )


def _entries(stage: Stage, computed: Tensor | Output) -> Tensor:
    """As [batch, part, entry]. The output is one part."""
    if isinstance(computed, Tensor):
        return by_part(computed, stage.agent.sites.info(stage.receiver)).float()
    leaves = tree.leaves(computed.parts())
    return torch.cat([leaf.reshape(len(leaf), 1, -1).float() for leaf in leaves], dim=2)


def _fastest(hooked: Stage, fast: Stage, inputs: Inputs, live: Values) -> Stage:
    """Each shortcut is tried on noise, where a silent unit cannot hide a wrong one."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.arange(ROWS_CHECKED) % len(inputs)
    inputs, live = inputs[rows], tree.take(live, rows)

    def noisy(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator).to(x.device)
        return x + noise.to(x) * (x.abs().mean() + 0.1) if x.is_floating_point() else x.roll(1, 0)

    one, other = ({**live, **{s: noisy(live[s]) for s in hooked.links}} for _ in range(2))
    kept = {
        sender: links & (torch.rand(links.shape, generator=generator) < 0.5).to(links.device)
        for sender, links in hooked.links.items()
    }
    best = hooked
    # A shortcut that does not apply may fail on a shape, and noise may not be a valid index.
    with suppress(RuntimeError, IndexError, ValueError, TypeError, KeyError, AttributeError):
        if _agree(fast.compute(inputs, one), hooked.compute(inputs, one)):
            best, weighted = fast, replace(fast, masks_weights=True)
            expected = fast.masked(inputs, one, other, kept)
            is_telling = not _agree(expected, fast.compute(inputs, one))
            if is_telling and _agree(weighted.masked(inputs, one, other, kept), expected):
                best = weighted
    return best


def _agree(*computed: Tensor | Output) -> bool:
    return agree(*(Output(value=x) if isinstance(x, Tensor) else x for x in computed))
