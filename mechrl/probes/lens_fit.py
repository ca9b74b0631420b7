"""Fitting an affine map from features to a policy, once without each fold of episodes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core.actions import advantages
from mechrl.engine.kernels import linear
from mechrl.engine.moments import Moments
from mechrl.probes.crossfit import Folds
from mechrl.probes.decisions import KL, Decisions
from mechrl.probes.features import Features, Matrix
from mechrl.probes.labels import Split
from mechrl.probes.lbfgs import Local, minimise
from mechrl.probes.logistic import PENALTIES
from mechrl.probes.models import choose_penalties
from mechrl.probes.ridge import fit_ridge

TOLERANCE, MOST_PASSES = 1e-2, 300
# A first guess at the error's second derivative by an output; for a softmax, p(1 - p).
CURVATURE = 0.1
# The path ends once a weaker penalty raises the held-out error by this factor.
WORSE = 1.002
EXACT_KL = 1e-8
# An action that the other folds never take would make the constant guess's error infinite.
RAREST = 1e-6


class Lenses(NamedTuple):
    weights: Float[Tensor, "lens output feature"]
    bias: Float[Tensor, "lens output"]

    def guess(self, x: Matrix, decisions: Decisions) -> Float[Tensor, "row lens part choice"]:
        flat = linear(x, self.weights.flatten(0, 1).to(x), self.bias.flatten().to(x))
        return flat.double().view(len(x), len(self.bias), *decisions.values.shape[1:])


@torch.no_grad()
def held_out_tally(
    features: Features, decisions: Decisions, split: Split
) -> Float[Tensor, "step statistic"]:
    """Each step's tally under a lens that was neither fitted nor tuned to its episode."""
    folds = Folds(features, split)
    labels = _regression_labels(decisions)
    centre, scale = labels.mean(0), folds.scale()
    moments = folds.moments(labels - centre)
    ridge = fit_ridge(moments, scale)
    weights, bias = ridge.weights[:-1, :, 0], ridge.bias[:-1, :, 0] + centre
    # Regression finds an exact linear head, which descent on a saturated softmax only nears.
    regression = _tally(folds, decisions, Lenses(weights, bias))
    is_exact = decisions.metric == KL and regression[:, 1].mean() < EXACT_KL
    is_regression = decisions.metric != KL and decisions.legal.all() and not decisions.clipped.any()
    tallies = []
    if not (is_exact or is_regression):
        for lenses in _descend(folds, decisions, sum(moments[1:], moments[0]), scale, len(bias)):
            tallies.append(_tally(folds, decisions, lenses))
            if tallies[-1][:, 1].sum() > WORSE * min(each[:, 1].sum() for each in tallies):
                break
    by_candidate = torch.stack([*tallies, regression], dim=1)
    errors = torch.stack([by_candidate[fold, :, 1].sum(0) for fold in split.folds])
    chosen = torch.empty_like(split.episode)
    for fold, candidate in zip(split.folds, choose_penalties(errors[..., None]), strict=False):
        chosen[fold] = candidate
    return by_candidate[torch.arange(len(chosen)), chosen]


def constant_tally(decisions: Decisions, split: Split) -> Float[Tensor, "step statistic"]:
    """The best guess that sees nothing: the mean policy, and the commonest greedy action."""
    values = decisions.values

    def by_others(each: Tensor, as_guess: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        """The tally of guessing the mean of `each` over the other folds."""
        tally, total = values.new_empty(len(values), 3), each.sum(0)
        for fold in split.folds:
            guess = as_guess((total - each[fold].sum(0)) / (len(each) - len(fold)))
            tally[fold] = decisions[fold].tally(guess.expand(len(fold), 1, -1, -1))[:, 0]
        return tally

    if decisions.clipped.any() or (decisions.legal != decisions.legal[0]).any():  # No closed form.
        tally = held_out_tally(
            Features("constant", [torch.zeros(len(values), 1)]), decisions, split
        )
    elif decisions.metric == KL:
        tally = by_others(values.softmax(-1), lambda mean: mean.clamp_min(RAREST).log())
    else:
        tally = by_others(values)
    tally[:, 2] = by_others(functional.one_hot(values.argmax(-1), values.shape[-1]).double())[:, 2]
    return tally


def repeated_share(features: Features, split: Split) -> float:
    """The share of steps whose activations also occur in another fold, and could be memorised."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(features.width, 3, generator=generator).double()
    prints = torch.cat([x.double() @ mixing for _, x in features.batches()])
    # Rounded, because the batch that a state was run in changes its last digits.
    rounded = (1e3 * prints / prints.std(0)).nan_to_num(0, 0, 0).round()
    _, state, counts = rounded.unique(dim=0, return_inverse=True, return_counts=True)
    own = [state[fold].bincount(minlength=len(counts)) for fold in split.folds]
    return int(counts[torch.stack(own).amax(0) < counts].sum()) / len(state)


def _regression_labels(decisions: Decisions) -> Float[Tensor, "step output"]:
    values, legal = decisions.values, decisions.legal
    return (advantages(values, legal).where(legal, 0.0) if decisions.discrete else values).flatten(
        1
    )


def _tally(folds: Folds, decisions: Decisions, lenses: Lenses) -> Float[Tensor, "step statistic"]:
    tally = decisions.values.new_empty(len(decisions.values), 3)
    for fold, rows, x in folds:
        own = Lenses(lenses.weights[fold, None], lenses.bias[fold, None])
        tally[rows] = decisions[rows].tally(own.guess(x, decisions))[:, 0]
    return tally


def _descend(
    folds: Folds, decisions: Decisions, moments: Moments, scale: Tensor, count: int
) -> Iterator[Lenses]:
    """Minimise the error itself at ever weaker penalties, along the features' principal axes."""
    variances, axes = torch.linalg.eigh(moments.x_scatter() / (moments.count * scale.outer(scale)))
    variances, axes, mean = variances.clamp_min(0), axes.T / scale, moments.x_mean
    point = torch.zeros(count, decisions.values[0].numel(), len(scale) + 1).double()

    def as_lenses(point: Tensor) -> Lenses:
        weights = point[..., :-1] @ axes
        return Lenses(weights, point[..., -1] - weights @ mean)

    def objective(penalty: float, flat: Tensor, left_out: Tensor) -> Local:
        at = flat.view(len(left_out), *point.shape[1:])
        loss, (by_weight, by_bias) = _training_error(folds, decisions, as_lenses(at), left_out)
        by_axis = (by_weight - by_bias[..., None] * mean) @ axes.T + penalty * at[..., :-1]
        curvature = functional.pad(CURVATURE * variances + penalty, (0, 1), value=CURVATURE)
        return Local(
            loss + penalty * at[..., :-1].square().sum((1, 2)) / 2,
            torch.cat([by_axis, by_bias[..., None]], dim=-1).flatten(1),
            curvature.expand_as(at).flatten(1),
        )

    for penalty in (PENALTIES * (float(variances.mean()) or 1.0)).tolist():
        found, _ = minimise(partial(objective, penalty), point.flatten(1), TOLERANCE, MOST_PASSES)
        point = found.view_as(point)
        yield as_lenses(point)


def _training_error(
    folds: Folds, decisions: Decisions, lenses: Lenses, left_out: Int[Tensor, " lens"]
) -> tuple[Float[Tensor, " lens"], Lenses]:
    """Each lens's error outside its own fold, per step of the rollout, and its gradient."""
    loss, (by_weight, by_bias) = lenses.bias.new_zeros(len(left_out)), map(torch.zeros_like, lenses)
    for fold, rows, x in folds:
        guess = lenses.guess(x, decisions).requires_grad_()
        with torch.enable_grad():
            error = decisions[rows].error(guess).sum(0) * (left_out != fold) / len(decisions.values)
            slope = torch.autograd.grad(error.sum(), guess)[0].flatten(1)
        loss += error
        by_weight += linear(slope.T.to(x), x.T).view_as(by_weight)
        by_bias += slope.sum(0).view_as(by_bias)
    return loss, Lenses(by_weight, by_bias)
