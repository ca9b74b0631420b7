"""Running a large batch a block of rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output

# Entries in all of a block's activations together.
BLOCK_ENTRIES = 20_000_000


def row_blocks(agent: Agent, batch: int) -> Iterator[slice]:
    size = max(BLOCK_ENTRIES // sum(shape.numel() for shape in agent.sites.values()), 2)
    return (slice(start, start + size) for start in range(0, batch, size))


def run_rows(agent: Agent, inputs: Inputs, rows: slice | Tensor, sites: Sequence[str]) -> Output:
    """Some rows of a batch, with each row still known to edits by its place in the whole."""
    context = agent.context(inputs)
    return agent.run(inputs[rows], sites, replace(context, rows=context.rows[rows]))


def with_leaves(inputs: Inputs, leaves: Mapping[str, Tensor], rows: Tensor) -> Inputs:
    """Some rows, which may repeat, with the leaves named like "obs.image" replaced."""

    def pick(name: str, leaf: Tensor) -> Tensor:
        if name not in leaves:
            return leaf.index_select(0, rows)
        # `contiguous` alone leaves one channel looking channels-last, which breaks a later `view`.
        return leaves[name].flatten().view(leaves[name].shape)

    return Inputs(
        tree.map_named(pick, "obs", inputs.obs),
        tree.map_named(pick, "state", inputs.state),
        *tree.take((inputs.mask, inputs.step, inputs.episode), rows),
    )


def run_in_blocks(agent: Agent, inputs: Inputs, sites: Sequence[str] = ()) -> Output:
    blocks = row_blocks(agent, len(inputs))
    return Output.concatenate([run_rows(agent, inputs, rows, sites) for rows in blocks])


def site_blocks(agent: Agent, states: Any, sites: Sequence[str]) -> Iterator[Mapping[str, Tensor]]:
    """The sites' activations on checked `Inputs`, or on a rollout, which is never read whole."""
    for rows in row_blocks(agent, len(states)):
        if isinstance(states, Inputs):
            yield run_rows(agent, states, rows, sites).cache or {}
        else:
            yield agent.run(agent.inputs(states[rows]), sites).cache or {}


def site_means(agent: Agent, states: Any, sites: Sequence[str]) -> dict[str, Tensor]:
    """The mean row of each site."""
    sums = dict.fromkeys(sites, torch.zeros(()))
    for cache in site_blocks(agent, states, sites):
        sums = {site: x + cache[site].sum(0, dtype=torch.float64) for site, x in sums.items()}
    return {site: (total / len(states)).float() for site, total in sums.items()}
