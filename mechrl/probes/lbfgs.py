"""L-BFGS for many independent convex problems that share each pass over the data."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

Points: TypeAlias = Float[Tensor, "problem parameter"]


class Local(NamedTuple):
    """Some problems around their points. `curvature` is a guess at the Hessian's diagonal."""

    loss: Float[Tensor, " problem"]
    gradient: Points
    curvature: Points


# Given some problems' points and their indices.
Objective: TypeAlias = Callable[[Points, Int[Tensor, " problem"]], Local]
# Earlier steps, oldest first: the move, the gradient's turn, and one over their product.
History: TypeAlias = list[tuple[Points, Points, Float[Tensor, "problem 1"]]]

HISTORY = 16
# Losses come from single-precision products, so a change smaller than this share may be rounding.
ROUNDING = 1e-5
# The tolerance is relative to the loss down to this one. With one class, a loss falls for ever.
SMALLEST_LOSS = 1e-4


def minimise(
    objective: Objective, start: Points, tolerance: float, most_passes: int
) -> tuple[Points, bool]:
    """The minima, and whether each positive loss seems within `tolerance` squared of its own.

    That is a share of the loss, since on separable data all gradients are small long before the
    minimum. A problem whose step overshoots tries a shorter one in the next pass, while the others
    move on.
    """
    found, active, point = start.clone(), torch.arange(len(start)), start
    here, history = objective(start, active), History()
    step_size = torch.ones_like(here.loss)
    for _ in range(most_passes):
        left_to_gain = _dot(here.gradient, here.gradient / here.curvature)[:, 0] / 2
        going = ~(left_to_gain <= tolerance**2 * here.loss.clamp_min(SMALLEST_LOSS))
        if not going.all():
            active, point, step_size = active[going], point[going], step_size[going]
            here = Local(*(part[going] for part in here))
            history = [(move[going], turn[going], weight[going]) for move, turn, weight in history]
        if not len(active):
            return found, True
        move = -step_size[:, None] * _inverse_hessian_times_gradient(here, history)
        there = objective(point + move, active)
        accepted = _is_progress(here, there, move)
        turn = (there.gradient - here.gradient).where(accepted[:, None], 0.0)
        bend = _dot(move, turn)
        history = [*history[1 - HISTORY :], (move, turn, bend.reciprocal().where(bend > 0, 0.0))]
        point, step_size = (
            _pick(accepted, point + move, point),
            (step_size / 4).where(~accepted, 1.0),
        )
        here = Local(*(_pick(accepted, new, old) for new, old in zip(there, here, strict=True)))
        found[active] = point
    return found, False


def _is_progress(here: Local, there: Local, move: Points) -> Tensor:
    """Armijo's test. Where rounding hides the change, the slopes at both ends estimate it."""
    slope, end_slope = _dot(here.gradient, move)[:, 0], _dot(there.gradient, move)[:, 0]
    change = there.loss - here.loss
    change = change.where(~(change.abs() <= ROUNDING * here.loss), (slope + end_slope) / 2)
    return change <= 1e-4 * slope


def _inverse_hessian_times_gradient(here: Local, history: History) -> Points:
    """Nocedal's two loops. A step that showed no curvature has no effect."""
    direction, shares = here.gradient.clone(), []
    for move, turn, weight in reversed(history):
        shares.append(weight * _dot(move, direction))
        direction.addcmul_(shares[-1], turn, value=-1)
    direction /= here.curvature
    if history:
        _, turn, weight = history[-1]
        direction /= (weight * _dot(turn, turn / here.curvature)).where(weight > 0, 1.0)
    for move, turn, weight in history:
        direction.addcmul_(shares.pop() - weight * _dot(turn, direction), move)
    return direction


def _pick(accepted: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new if accepted.all() else new.where(accepted.view(-1, *[1] * (new.ndim - 1)), old)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b).unsqueeze(-1)
