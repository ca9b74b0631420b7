"""Ridge regression for every label, fold and penalty, from moments alone."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.engine.moments import Moments
from mechrl.probes.models import Models, choose_penalties
from mechrl.rollouts.workers import thread_pools

# Per sample and in units of a feature's variance, from nearly the mean to nearly least squares.
PENALTIES = torch.logspace(3, -6, 10, dtype=torch.float64)
# Up to either of these, a factorisation for each penalty is quick, and more exact.
FEW_PENALTIES, NARROW = 3, 256


def fit_ridge(
    folds: Sequence[Moments],
    scale: Float[Tensor, " feature"],
    penalty: float | None = None,
    refit: int | None = None,
) -> Models:
    """Minimise the squared error plus `penalty` times the squared norm of `weights * scale`.

    Only the first `refit` labels, by default all, get a tuned penalty in the fit to everything.
    """
    total = sum(folds[1:], folds[0])
    unit = (total.x_variance / scale.square()).mean() * total.count
    penalties = (
        PENALTIES * (unit if unit > 0 else 1)
        if penalty is None
        else PENALTIES.new_tensor([penalty])
    )
    paths = [solve(total - fold, scale, penalties) for fold in folds]
    losses = [fold.squared_error(*path) for fold, path in zip(folds, paths, strict=True)]
    by_fold = torch.stack(losses)
    chosen, bold = choose_penalties(by_fold), choose_penalties(by_fold, bold=True)[:-1]
    if refit is not None:
        chosen[-1, refit:] = chosen[-1, 0]
    needed, among_needed = chosen[-1].unique(return_inverse=True)
    whole = solve(total, scale, penalties[needed])
    return Models(
        *_picked([*paths, whole], [*chosen[:-1], among_needed]),
        penalties[chosen],
        bold=Models(*_picked(paths, list(bold)), penalties[bold]),
    )


def _picked(
    paths: Sequence[tuple[Tensor, Tensor]], picks: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """From each path, the weights and biases at the penalty that is picked for each label."""
    labels = torch.arange(len(picks[0]))
    weights = [path[0][pick, :, labels] for path, pick in zip(paths, picks, strict=True)]
    bias = [path[1][pick, labels] for path, pick in zip(paths, picks, strict=True)]
    return torch.stack(weights)[:, :, None], torch.stack(bias)[:, :, None]


def solve(
    moments: Moments, scale: Float[Tensor, " feature"], penalties: Float[Tensor, " penalty"]
) -> tuple[Float[Tensor, "penalty feature label"], Float[Tensor, "penalty label"]]:
    """Weights and biases at each penalty; NaN at one too weak to make up for rounding."""
    scatter, cross = moments.x_scatter(), moments.xy_scatter()
    if (scale != 1).any():
        scatter, cross = scatter / scale.outer(scale), cross / scale[:, None]
    is_slow = len(penalties) > FEW_PENALTIES and len(scale) > NARROW
    weights = (_by_tridiagonal if is_slow else _by_cholesky)(scatter, cross, penalties)
    weights = weights / scale[:, None]
    return weights, moments.y_mean - moments.x_mean @ weights


def _by_cholesky(scatter: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    diagonal, solutions = scatter.diagonal().clone(), []
    for penalty in penalties:
        scatter.diagonal().copy_(diagonal + penalty)
        factor, failed = torch.linalg.cholesky_ex(scatter)
        solutions.append(cross * torch.nan if failed else torch.cholesky_solve(cross, factor))
    return torch.stack(solutions)


def _by_tridiagonal(scatter: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    """One reduction for all penalties, in the single precision that the sums were formed in.

    It is the first and cheaper part of an eigendecomposition, and torch does not offer it alone.
    """
    from scipy.linalg import lapack

    unit = scatter.diagonal().max().clamp_min(torch.finfo(torch.float).tiny)
    # SciPy's threads would fight torch's for the cores.
    with thread_pools().limit(limits=1, user_api="blas"):
        work = 64 * max(len(scatter), cross.shape[1] * len(penalties))
        reduced = lapack.ssytrd(
            (scatter / unit).float().numpy().T, lower=1, lwork=work, overwrite_a=1
        )
        reflectors, diagonal, beside, factors, _ = reduced
        reflectors = np.asfortranarray(reflectors[1:, :-1])

        def rotated(columns: np.ndarray, way: str) -> np.ndarray:
            columns[1:] = lapack.sormqr("L", way, reflectors, factors, columns[1:], work)[0]
            return columns

        sizes = cross.norm(dim=0).clamp_min(torch.finfo(torch.double).tiny)
        right, solutions = rotated((cross / sizes).float().numpy(), "T"), []
        for penalty in (penalties / unit).tolist():
            *_, solution, failed = lapack.sptsv(diagonal + penalty, beside, right)
            solutions.append(solution * np.nan if failed else solution)
        weights = torch.from_numpy(rotated(np.concatenate(solutions, axis=1), "N"))
    return weights.unflatten(1, (len(penalties), -1)).transpose(0, 1) * (sizes / unit)
