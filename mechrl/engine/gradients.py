"""Gradients of a target with respect to sites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError
from mechrl.core.inputs import Context, Inputs
from mechrl.core.step import tracking_gradients
from mechrl.core.targets import Target, checked, sites_read_by
from mechrl.engine.blocks import row_blocks, run_in_blocks


def gradients(
    agent: Agent, inputs: Inputs, sites: Sequence[str], target: Target
) -> Iterator[tuple[slice, dict[str, Float[Tensor, "batch *site"]]]]:
    """For each block of rows, the gradient of each row's target at each site.

    It is zero at a site that the target does not depend on. The weights get no gradient.
    """
    measure, context = checked(target), agent.context(inputs)
    baseline = cache(torch.no_grad()(partial(run_in_blocks, agent, inputs)))
    for rows in row_blocks(agent, len(inputs)):
        block = replace(context, rows=context.rows[rows])
        offsets = {site: _zeros(agent, site, len(block.rows)) for site in sites}
        edits = [
            Edit(site, partial(_add, zeros, rows.start), carry=not agent.window)
            for site, zeros in offsets.items()
        ]
        with tracking_gradients():
            output = agent.edited(*edits).run(inputs[rows], sites_read_by(target), block)
            total = measure(output, replace(block, read_unedited=baseline)).sum()
        if not total.requires_grad:
            raise ValueError("The target has no gradient. It must not be an argmax or be detached.")
        found = torch.autograd.grad(total, list(offsets.values()), materialize_grads=True)
        if not all(gradient.isfinite().all() for gradient in found):
            raise DivergedError(f"The target's gradient at {', '.join(sites)} is NaN or infinite.")
        yield rows, dict(zip(offsets, found, strict=True))


def _zeros(agent: Agent, site: str, batch: int) -> Tensor:
    return torch.zeros(batch, *agent.sites[site], device=agent.device, requires_grad=True)


def _add(offsets: Tensor, first_row: int, activations: Tensor, context: Context) -> Tensor:
    return activations + offsets[context.rows - first_row]
