"""Logistic regression for every label and fold at once, in whitened coordinates."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.engine.kernels import linear
from mechrl.engine.moments import Moments
from mechrl.probes.lbfgs import Local, minimise
from mechrl.probes.models import Models, choose_penalties

# Per sample and in units of a feature's variance.
PENALTIES = torch.logspace(1, -6, 8, dtype=torch.float64)
# A label's path ends when a weaker penalty loses this share of the loss at chance, or when its
# held-out loss is already below that share.
PATH_MARGIN = 0.002
MOST_PASSES = 2000
# The mean of p(1 - p) over the log loss: 0.36 at chance, and 0.30 for a sharp, calibrated probe.
CURVATURE_PER_LOSS = 0.3

# One pass over the data: each batch's fold, features and class indices.
Passes: TypeAlias = Callable[
    [], Iterable[tuple[int, Float[Tensor, "row feature"], Int[Tensor, "row label"]]]
]
ClassWeight: TypeAlias = Literal["balanced"] | Float[Tensor, " classes"] | None


@dataclass(frozen=True, eq=False)
class Problems:
    """One problem for each label and each set of training rows; problem = set * labels + label.

    Set i leaves out fold i, and the last leaves out nothing. A point holds weights along the
    features' principal `axes`, and then a bias.
    """

    passes: Passes
    class_weights: Float[Tensor, "problem classes"]
    labels: int
    mean: Float[Tensor, " feature"]
    axes: Float[Tensor, "axis feature"]
    variances: Float[Tensor, " axis"]
    count: float

    @property
    def outputs(self) -> int:
        classes = self.class_weights.shape[-1]
        return 1 if classes == 2 else classes

    def in_features(
        self, point: Float[Tensor, "*model output axis_and_bias"]
    ) -> tuple[Tensor, Tensor]:
        weights = point[..., :-1] @ self.axes
        return weights, point[..., -1] - weights @ self.mean

    def solve(
        self, start: Tensor, which: Tensor, penalty: float, tolerance: float
    ) -> tuple[Tensor, bool]:
        """Minimise the problems `which`.

        The guess at the Hessian follows the loss. As classes come apart, fewer rows bend it and the
        penalty takes over, so a fixed guess would be wrong by orders of magnitude.
        """
        penalised = functional.pad(torch.full_like(self.variances, penalty / self.count), (0, 1))
        variances = functional.pad(self.variances, (0, 1), value=1.0)

        def objective(flat: Tensor, active: Tensor) -> Local:
            point = flat.view(len(active), self.outputs, -1)
            loss, gradient = self._loss(point, which[active])
            bend = (CURVATURE_PER_LOSS * loss / self.outputs).clamp_min(1e-12)[:, None, None]
            return Local(
                loss + (penalised * point.square()).sum((1, 2)) / 2,
                (gradient + penalised * point).flatten(1),
                (bend * variances + penalised).expand_as(point).flatten(1),
            )

        found, converged = minimise(objective, start.flatten(1), tolerance, MOST_PASSES)
        return found.view(start.shape), converged

    def held_out_loss(self, point: Tensor, which: Tensor) -> Float[Tensor, " problem"]:
        """Each problem's loss on the fold that it leaves out."""
        total, weights = point.new_zeros(len(which)), self.class_weights[-self.labels :]
        for fold, x, y in self.passes():
            own = which // self.labels == fold
            label = which[own] % self.labels
            logits = self._logits(x, *self.in_features(point[own]))
            total[own] += _loss_and_slope(logits, y[:, label], weights[label].to(x))[0]
        return total / self.count

    def _loss(self, point: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        weights, bias = self.in_features(point)
        loss, by_weight, by_bias = (
            bias.new_zeros(len(which)),
            torch.zeros_like(weights),
            torch.zeros_like(bias),
        )
        for fold, x, y in self.passes():
            used = (which // self.labels != fold).nonzero()[:, 0]
            logits = self._logits(x, weights[used], bias[used])
            by_class = self.class_weights[which[used]].to(x)
            part, slope = _loss_and_slope(logits, y[:, which[used] % self.labels], by_class)
            loss[used] += part
            by_bias[used] += slope.sum(0)
            by_weight[used] += linear(slope.flatten(1).T, x.T).view(
                len(used), self.outputs, x.shape[1]
            )
        by_axis = (by_weight - by_bias[..., None] * self.mean) @ self.axes.T
        return loss / self.count, torch.cat([by_axis, by_bias[..., None]], dim=-1) / self.count

    def _logits(
        self, x: Tensor, weights: Tensor, bias: Tensor
    ) -> Float[Tensor, "row problem output"]:
        return linear(x, weights.flatten(0, 1).to(x), bias.flatten().to(x)).view(
            len(x), *bias.shape
        )


@torch.no_grad()
def fit_logistic(
    passes: Passes,
    counts: Float[Tensor, "fold label classes"],
    moments: Moments,
    scale: Float[Tensor, " feature"],
    penalty: float | None = None,
    *,
    class_weight: ClassWeight = "balanced",
    tolerance: float = 1e-3,
) -> tuple[Models, bool]:
    """Minimise the log loss plus `penalty` / 2 times the squared norm of `weights * scale`.

    Also says whether the fits converged, and warns if not. "balanced" classes weigh the same in total.
    To hold nothing out, give `penalty`, one fold of `counts`, and -1 as each batch's fold.
    """
    problems = _pose(passes, counts, moments, scale, class_weight)
    sets, labels = len(problems.class_weights) // problems.labels, problems.labels
    unit = float(problems.variances.mean()) * problems.count or 1.0
    penalties = PENALTIES * unit if penalty is None else PENALTIES.new_tensor([penalty])
    point = torch.zeros(sets * labels, problems.outputs, len(scale) + 1).double()
    path, losses = [], torch.full((len(penalties), sets * labels), torch.inf).double()
    going, converged = torch.ones(labels, dtype=torch.bool), True
    margin = PATH_MARGIN * torch.tensor(counts.shape[-1]).log()
    for step, strength in enumerate(penalties.tolist()):
        which = going.repeat(sets).nonzero()[:, 0]
        point = point.clone()
        point[which], done = problems.solve(point[which], which, strength, tolerance)
        losses[step, which], converged = (
            problems.held_out_loss(point[which], which),
            converged and done,
        )
        path.append(point)
        by_label = losses[: step + 1].view(-1, sets, labels).sum(1)
        going &= (by_label[-1] < by_label.amin(0) + margin) & (by_label[-1] > margin)
        if not going.any():
            break
    if not converged:
        _warn_of_no_convergence()
    by_fold, points = losses.view(-1, sets, labels)[:, :-1].transpose(0, 1), torch.stack(path)

    def picked(chosen: Tensor) -> Models:
        best = points[chosen.flatten(), torch.arange(sets * labels)]
        return Models(*problems.in_features(best.unflatten(0, (sets, labels))), penalties[chosen])

    bold = picked(choose_penalties(by_fold, bold=True))
    return picked(choose_penalties(by_fold))._replace(bold=bold), converged


def _warn_of_no_convergence() -> None:
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(
        f"A logistic probe did not converge in {MOST_PASSES:,} passes over the data, so its weights "
        "and score may be off. Use a stronger penalty (a smaller C), or features in float64.",
        ConvergenceWarning,
        stacklevel=2,
    )


def _pose(
    passes: Passes, counts: Tensor, moments: Moments, scale: Tensor, class_weight: ClassWeight
) -> Problems:
    folds, labels, classes = counts.shape
    total = counts.sum(0, keepdim=True)
    training = (torch.cat([total - counts, total]) if folds > 1 else total).double()
    if isinstance(class_weight, str):
        weights = training.sum(-1, keepdim=True) / (classes * training.clamp_min(1))
    else:
        weights = torch.ones_like(training) * (1 if class_weight is None else class_weight)
    variances, axes = torch.linalg.eigh(moments.x_scatter() / (moments.count * scale.outer(scale)))
    return Problems(
        passes,
        weights.flatten(0, 1),
        labels,
        moments.x_mean,
        axes.T / scale,
        variances.clamp_min(0),
        float(moments.count),
    )


def _loss_and_slope(
    logits: Float[Tensor, "row problem output"],
    y: Int[Tensor, "row problem"],
    by_class: Float[Tensor, "problem classes"],
) -> tuple[Float[Tensor, " problem"], Float[Tensor, "row problem output"]]:
    """The weighted log loss summed over rows, and its derivative by the logits."""
    if logits.shape[-1] == 1:
        y = y.to(logits.dtype)
        weight, against = torch.lerp(by_class[:, 0], by_class[:, 1], y), y.mul_(-2).add_(1)
        error = logits[..., 0].mul_(against)
        loss = functional.softplus(error).mul_(weight).sum(0)
        return loss.double(), error.sigmoid_().mul_(weight).mul_(against)[..., None]
    # Rows go last, since a softmax over a short last axis is not vectorised.
    y, log_p = y.long().T[:, None], logits.permute(1, 2, 0).log_softmax(1)
    weight = by_class.gather(1, y[:, 0])[:, None]
    own, others = log_p.gather(1, y), log_p.exp_().scatter_(1, y, 0.0)
    # Summing the other classes keeps the digits that one minus a probability near 1 would lose.
    missed = others.sum(1, keepdim=True)
    loss = -(own.where(missed > 0.5, (-missed).log1p()) * weight).sum((1, 2))
    return loss.double(), others.scatter_(1, y, -missed).mul_(weight).permute(2, 0, 1)
