"""Gradients of a target with respect to sites."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.core.inputs import Context, Inputs
from mechrl.core.step import tracking_gradients
from mechrl.core.targets import Target, checked, sites_read_by
from mechrl.core.tree import Tree
from mechrl.engine.backward import faster, unfused_cell
from mechrl.engine.blocks import row_blocks, run_in_blocks


def gradients(
    agent: Agent, inputs: Inputs, sites: Sequence[str], target: Target
) -> Iterator[tuple[slice, dict[str, Float[Tensor, "batch *site"]]]]:
    """For each block of rows, the gradient of each row's target at each site.

    It is zero at a site that the target does not depend on. The weights get no gradient.
    """
    measure, context = checked(target), agent.context(inputs)
    baseline = cache(torch.no_grad()(partial(run_in_blocks, agent, inputs)))

    def run(rows: slice, block: Context, offsets: Mapping[str, Tensor]) -> Float[Tensor, " batch"]:
        carry = not agent.window
        edits = [
            Edit(site, partial(_add, x, rows.start), carry=carry) for site, x in offsets.items()
        ]
        output = agent.edited(*edits).run(inputs[rows], sites_read_by(target), block)
        return measure(output, replace(block, read_unedited=baseline))

    for rows in row_blocks(agent, len(inputs)):
        block = replace(context, rows=context.rows[rows])
        with torch.inference_mode(False), tracking_gradients():
            offsets = {site: _zeros(agent, site, len(block.rows)) for site in sites}
            with ThroughDetach():
                total = run(rows, block, offsets).sum()
            found: Sequence[Tensor | None] = [None] * len(offsets)
            if total.requires_grad:
                found = torch.autograd.grad(total, list(offsets.values()), allow_unused=True)
        by_site = {}
        for (site, zeros), gradient in zip(offsets.items(), found, strict=True):
            by_site[site] = torch.zeros_like(zeros) if gradient is None else gradient
            if gradient is None:
                require_no_effect(partial(run, rows, block), site, zeros.detach())
            if not by_site[site].isfinite().all():
                raise DivergedError(f"The target's gradient at {site!r} is NaN or infinite.")
        yield rows, by_site


def require_no_effect(
    fn: Callable[[Mapping[str, Tensor]], Tensor], site: str, values: Tensor, remedy: str = ""
) -> None:
    """Where no gradient arrives, zero is the answer only if `fn({site: values})` ignores them."""
    jolt = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values)
    jolt *= 10 * (1 + values.abs().max())
    usual, *moved = (fn({site: values + sign * jolt}) for sign in (0, 1, -1))
    if not all(torch.equal(usual, each) for each in moved):
        raise NotApplicableError(
            f"The target depends on {site!r}, but no gradient gets there. Something on the way is an "
            f"argmax, runs under no_grad, or leaves torch. {remedy}".strip()
        )


def value_and_gradient(
    fn: Callable[[Tree], Float[Tensor, " batch"]], point: Tree
) -> tuple[Float[Tensor, " batch"], Tree]:
    """`fn(point)`, and each row's gradient. A leaf that no gradient reaches is None."""
    (value,), pull_back = values_and_pullback(lambda at: [fn(at)], point)
    return value, pull_back([1.0])


def values_and_pullback(
    fn: Callable[[Tree], Sequence[Tensor]], point: Tree
) -> tuple[list[Tensor], Callable[[Sequence[Tensor | float]], Tree]]:
    """`fn(point)`, and a function that takes gradients at those values back to the point, once."""
    with torch.inference_mode(False), tracking_gradients():
        point = tree.map_leaves(as_variable, point)
        with _WithoutWeights():
            values = fn(point)

    def pull_back(gradients: Sequence[Tensor | float]) -> Tree:
        found: Sequence[Tensor | None] = [None] * len(tree.leaves(point))
        with torch.inference_mode(False), torch.enable_grad():
            # One sum, since grad_outputs= makes torch import SymPy.
            total = torch.stack(
                [(x * y).sum() for x, y in zip(values, gradients, strict=True)]
            ).sum()
            if total.requires_grad:
                found = torch.autograd.grad(total, tree.leaves(point), allow_unused=True)
        in_order = iter(found)
        return tree.map_leaves(lambda _: next(in_order), point)

    return [value.detach() for value in values], pull_back


def as_variable(leaf: Tensor) -> Tensor:
    return (leaf.clone() if leaf.is_inference() else leaf.detach()).requires_grad_()


class ThroughDetach(TorchFunctionMode):
    """A network's .detach() shapes its training and not its output, so the true gradient ignores it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.detach, torch.detach) else func(*args, **(kwargs or {}))


class _WithoutWeights(ThroughDetach):
    """With `FastKernels` in the same mode: a second one would double the cost of every call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cell := unfused_cell(func, args):
            with self:
                return cell(*args, **(kwargs or {}))
        return super().__torch_function__(faster(func, args), types, args, kwargs)


def _zeros(agent: Agent, site: str, batch: int) -> Tensor:
    return torch.zeros(batch, *agent.sites[site], device=agent.device, requires_grad=True)


def _add(offsets: Tensor, first_row: int, activations: Tensor, context: Context) -> Tensor:
    return activations + offsets[context.rows - first_row]
