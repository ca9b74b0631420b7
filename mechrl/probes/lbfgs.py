"""L-BFGS for many independent convex problems that share each pass over the data."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

Points: TypeAlias = Float[Tensor, "problem parameter"]
# Given some problems' points and their indices: their losses and gradients.
Objective: TypeAlias = Callable[[Points, Int[Tensor, " problem"]], tuple[Tensor, Points]]

HISTORY = 8
# Losses come from single-precision products, so a rise smaller than this share is only rounding.
ROUNDING = 1e-6


def minimise(
    objective: Objective, start: Points, tolerance: float, most_passes: int
) -> tuple[Points, bool]:
    """The minima, and whether every gradient's norm fell below `tolerance`.

    The problems should be scaled so that their Hessians are near the identity. One whose step
    overshoots tries a shorter one in the next pass, while the others move on.
    """
    found, active = start.clone(), torch.arange(len(start))
    point, (loss, gradient) = start, objective(start, active)
    moves, turns = start.new_zeros(2, HISTORY, *start.shape)
    step_size = torch.ones_like(loss)
    for _ in range(most_passes):
        going = gradient.norm(dim=1) > tolerance
        if not going.all():
            active, point, loss, gradient, step_size = (
                part[going] for part in (active, point, loss, gradient, step_size)
            )
            moves, turns = moves[:, going], turns[:, going]
        if not len(active):
            return found, True
        move = -step_size[:, None] * _inverse_hessian_times(gradient, moves, turns)
        new_loss, new_gradient = objective(point + move, active)
        accepted = new_loss <= loss + 1e-4 * _dot(gradient, move)[:, 0] + ROUNDING * loss.abs()
        taken = accepted[:, None]
        moves = torch.cat([moves[1:], move[None]]).where(taken, moves)
        turns = torch.cat([turns[1:], (new_gradient - gradient)[None]]).where(taken, turns)
        point, gradient = (point + move).where(taken, point), new_gradient.where(taken, gradient)
        loss, step_size = new_loss.where(accepted, loss), (step_size / 4).where(~accepted, 1.0)
        found[active] = point
    return found, False


def _inverse_hessian_times(gradient: Points, moves: Tensor, turns: Tensor) -> Points:
    """Nocedal's two loops. A slot that is empty, or shows no curvature, has no effect."""
    curvature = _dot(moves, turns)
    weights = curvature.reciprocal().where(curvature > 0, 0.0)
    direction, shares = gradient.clone(), []
    for move, turn, weight in zip(moves.flip(0), turns.flip(0), weights.flip(0), strict=True):
        shares.append(weight * _dot(move, direction))
        direction.addcmul_(shares[-1], turn, value=-1)
    direction *= (curvature[-1] / _dot(turns[-1], turns[-1])).where(curvature[-1] > 0, 1.0)
    for move, turn, weight in zip(moves, turns, weights, strict=True):
        direction.addcmul_(shares.pop() - weight * _dot(turn, direction), move)
    return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b).unsqueeze(-1)
