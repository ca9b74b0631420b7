"""Probes as scikit-learn estimators, on the solvers behind `probes.fit`."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from torch import Tensor

from mechrl.engine.moments import Moments
from mechrl.probes import ridge
from mechrl.probes.crossfit import Folds, final_probe
from mechrl.probes.estimator_base import ProbeEstimator, as_array
from mechrl.probes.features import Features
from mechrl.probes.labels import Concept
from mechrl.probes.logistic import ClassWeight, fit_logistic
from mechrl.probes.models import Models
from mechrl.probes.probe import Probe

# For the logistic fit that is kept: as tight as each precision reliably allows.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5}


class RidgeProbe(RegressorMixin, ProbeEstimator):  # type: ignore[misc]
    """Ridge regression from activations to one quantity or several.

    `alpha` is as in scikit-learn's `Ridge`. By default it is tuned for each target, over `folds` of
    held-out `groups` (episodes) or, without those, of contiguous blocks of rows. `site` says where
    the activations come from, for `direction` and `save`. Unlike `fit`, it runs no control.
    """

    def __init__(
        self, alpha: float | None = None, *, folds: int = 5, site: str = "activations"
    ) -> None:
        self.alpha, self.folds, self.site = alpha, folds, site

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        _require_penalty("alpha", self.alpha)
        features, y = self._read(X, y, y_numeric=True)
        labels = torch.from_numpy(y.astype(float, order="C")).view(len(y), -1)
        centre, scale = labels.mean(0), torch.ones(features.width).double()
        folds = Folds(features, self._split(len(y), groups, tuned=self.alpha is None), keep=False)
        moments = folds.moments(labels - centre)
        total = sum(moments[1:], moments[0])

        def solve(targets: Tensor, alpha: float) -> Models:
            weights, bias = ridge.solve(total, scale, scale.new_tensor([alpha]))
            if not weights.isfinite().all():
                raise ValueError(
                    f"alpha={alpha:.3g} is too weak to make up for rounding in these features, which "
                    "depend on each other. Raise it, or pass them in float64."
                )
            bias = (bias + centre)[:, targets]
            return Models(
                weights.mT[:, targets, None], bias[..., None], torch.full_like(bias, alpha)
            )

        alphas = self.alpha or ridge.fit_ridge(moments, scale).penalty[-1]
        self.probes_ = _probes(features, total, labels, None, alphas, solve)
        return self

    @property
    def alpha_(self) -> np.ndarray:
        return self._by_target(np.array([probe.penalty for probe in self._fitted()]))

    def predict(self, X: Any) -> np.ndarray:
        return self._by_target(self._scores(X).T).T

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        return super().score(X, as_array(y), as_array(sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _by_target(self, values: np.ndarray) -> np.ndarray:
        return values[0] if len(values) == 1 else values


class LogisticProbe(ClassifierMixin, ProbeEstimator):  # type: ignore[misc]
    """Logistic regression from activations to classes, or to a column of 0 and 1 for each concept.

    Many concepts in one fit share each pass over the data, which is much faster than a fit for each.

    `C` is as in scikit-learn's `LogisticRegression`. By default it is tuned for each concept, over
    `folds` of held-out `groups` (episodes) or, without those, of contiguous blocks of rows.
    `class_weight` is None, "balanced" as in `fit`, or a weight for each class. `site` says where the
    activations come from, for `direction` and `save`. Unlike `fit`, it runs no control.
    """

    def __init__(
        self,
        C: float | None = None,
        *,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        folds: int = 5,
        site: str = "activations",
    ) -> None:
        self.C, self.class_weight, self.folds, self.site = C, class_weight, folds, site

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        _require_penalty("C", self.C)
        features, y = self._read(X, y)
        classes, labels = _class_indices(y)
        weight = self._class_weight(classes, y)
        split = self._split(len(y), groups, tuned=self.C is None)
        folds, scale = Folds(features, split), torch.ones(features.width).double()
        moments = folds.moments(labels[:, :0])
        total = sum(moments[1:], moments[0])
        self.converged_ = True

        def solve(targets: Tensor, penalty: float | None, **options: float) -> Models:
            own, tuned = labels[:, targets], penalty is None
            parts = [own[rows] for rows in split.folds] if tuned else [own]

            def passes() -> Iterator[tuple[int, Tensor, Tensor]]:
                return ((fold if tuned else -1, x, own[rows]) for fold, rows, x in folds)

            counts = torch.stack([_counts(part, len(classes)) for part in parts])
            models, converged = fit_logistic(
                passes, counts, total, scale, penalty, class_weight=weight, **options
            )
            self.converged_ &= converged
            return models

        penalties = 1 / self.C if self.C else solve(torch.arange(labels.shape[1]), None).penalty[-1]
        tightly = partial(solve, tolerance=TOLERANCES[features.origin.dtype])
        self.probes_ = _probes(features, total, labels, classes.tolist(), penalties, tightly)
        return self

    @property
    def classes_(self) -> np.ndarray:
        """The classes; for several concepts, the numbers of their columns."""
        probes = self._fitted()
        return np.array(probes[0].classes) if len(probes) == 1 else np.arange(len(probes))

    @property
    def C_(self) -> np.ndarray:
        return np.array([1 / probe.penalty for probe in self._fitted()])

    def decision_function(self, X: Any) -> np.ndarray:
        logits = self._scores(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._scores(X)
        if len(self.probes_) > 1:
            return expit(logits)
        return expit(np.hstack([-logits, logits])) if logits.shape[1] == 1 else softmax(logits, 1)

    def predict(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X)
        is_binary = logits.ndim == 1 or len(self.probes_) > 1
        index = (logits > 0).astype(int) if is_binary else logits.argmax(1)
        return np.array(self.probes_[0].classes)[index]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. With several concepts, a row counts only if all of them are right."""
        return super().score(X, as_array(y), as_array(sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _class_weight(self, classes: np.ndarray, y: np.ndarray) -> ClassWeight:
        if self.class_weight == "balanced":
            return "balanced"
        weights = compute_class_weight(self.class_weight, classes=classes, y=y.ravel())
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError(f"Class weights must be above zero, but got {self.class_weight}.")
        return torch.from_numpy(weights)


def _probes(
    features: Features,
    moments: Moments,
    labels: Tensor,
    classes: list[Any] | None,
    penalties: float | Float[Tensor, " target"],
    solve: Callable[[Tensor, float], Models],
) -> list[Probe]:
    """A probe for each target, fitted to all rows. Targets with one penalty are solved together."""
    each, probes = torch.as_tensor(penalties, dtype=torch.float64).expand(labels.shape[1]), {}
    for penalty in each.unique().tolist():
        targets = (each == penalty).nonzero()[:, 0]
        models = solve(targets, penalty)
        for index, target in enumerate(targets.tolist()):
            concept = Concept("y", labels[:, target], classes)
            probes[target] = final_probe(features, moments, models, index, concept, 0.0)
    return [probes[target] for target in sorted(probes)]


def _require_penalty(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(
            f"{name} must be a number above zero, or None to tune it, but is {value!r}."
        )


def _class_indices(y: np.ndarray) -> tuple[np.ndarray, Int[Tensor, "row label"]]:
    check_classification_targets(y)
    if type_of_target(y) != "multilabel-indicator":
        y = column_or_1d(y, warn=True)
    classes, index = np.unique(y, return_inverse=True)
    labels = torch.from_numpy(index.reshape(len(y), -1))
    if constant := (labels == labels[0]).all(0).nonzero()[:, 0].tolist():
        raise ValueError(f"A probe needs two classes, but y has one class in column(s) {constant}.")
    return classes, labels


def _counts(labels: Int[Tensor, "row label"], classes: int) -> Int[Tensor, "label classes"]:
    return torch.stack([column.bincount(minlength=classes) for column in labels.T])
