"""Integrating a gradient along the straight path from a baseline to a point."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.tree import Tree
from mechrl.engine.gradients import value_and_gradient

# A function of some points, and of the row of the batch that each of them belongs to.
PointFunction: TypeAlias = Callable[[Tree, Int[Tensor, " point"]], Float[Tensor, " point"]]


def mean_gradient(fn: PointFunction, start: Tree, end: Tree, steps: int, at_once: int) -> Tree:
    """Each row's mean gradient between `start` and `end`, by the midpoint rule.

    Times `end - start`, that is integrated gradients. Both are trees of floats with the same
    shapes, and `fn` is called with `at_once` points at most.
    """
    totals = tree.map_leaves(torch.zeros_like, end)
    points = torch.arange(tree.row_count(end) * steps, device=tree.leaves(end)[0].device)
    for chunk in points.split(at_once):
        rows, shares = chunk // steps, (chunk % steps + 0.5) / steps
        between = tree.map_leaves(partial(_between, rows, shares), start, end)
        _, found = value_and_gradient(lambda point, rows=rows: fn(point, rows), between)
        tree.map_leaves(partial(_add_to_rows, rows), totals, found)
    return tree.map_leaves(lambda total: total / steps, totals)


def _between(rows: Tensor, shares: Tensor, start: Tensor, end: Tensor) -> Tensor:
    return torch.lerp(start[rows], end[rows], shares.to(end).view(-1, *[1] * (end.ndim - 1)))


def _add_to_rows(rows: Tensor, total: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        total.index_add_(0, rows, gradient)
