"""Ridge regression for every label, fold and penalty, from moments alone."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.engine.moments import Moments
from mechrl.probes.models import Models, choose_penalties

# Per sample and in units of a feature's variance, from nearly the mean to nearly least squares.
PENALTIES = torch.logspace(3, -6, 10, dtype=torch.float64)


def fit_ridge(
    folds: Sequence[Moments], scale: Float[Tensor, " feature"], penalty: float | None = None
) -> Models:
    """Minimise the squared error plus `penalty` times the squared norm of `weights * scale`."""
    total = sum(folds[1:], folds[0])
    unit = (total.x_variance / scale.square()).mean() * total.count
    penalties = (
        PENALTIES * (unit if unit > 0 else 1)
        if penalty is None
        else torch.tensor([penalty]).double()
    )
    paths = [solve(total - fold, scale, penalties) for fold in folds]
    losses = [fold.squared_error(*path) for fold, path in zip(folds, paths, strict=True)]
    chosen = choose_penalties(torch.stack(losses))
    needed, among_needed = chosen[-1].unique(return_inverse=True)
    paths.append(solve(total, scale, penalties[needed]))
    labels, picks = torch.arange(len(total.y)), [*chosen[:-1], among_needed]
    weights = [path[0][pick, :, labels] for path, pick in zip(paths, picks, strict=True)]
    bias = [path[1][pick, labels] for path, pick in zip(paths, picks, strict=True)]
    return Models(
        torch.stack(weights)[:, :, None], torch.stack(bias)[:, :, None], penalties[chosen]
    )


def solve(
    moments: Moments, scale: Float[Tensor, " feature"], penalties: Float[Tensor, " penalty"]
) -> tuple[Float[Tensor, "penalty feature label"], Float[Tensor, "penalty label"]]:
    """Weights and biases at each penalty; NaN at one too weak to make up for rounding.

    Ten Cholesky factorisations take less time than one eigendecomposition.
    """
    scatter, cross = moments.x_scatter(), moments.xy_scatter()
    diagonal, solutions = scatter.diagonal().clone(), []
    for penalty in penalties:
        scatter.diagonal().copy_(diagonal + penalty * scale.square())
        factor, failed = torch.linalg.cholesky_ex(scatter)
        solutions.append(cross * torch.nan if failed else torch.cholesky_solve(cross, factor))
    weights = torch.stack(solutions)
    return weights, moments.y_mean - moments.x_mean @ weights
