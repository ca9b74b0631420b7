"""What the scikit-learn estimators share: reading input, folds, files and directions."""

import math
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.core.errors import require_positive
from mechrl.core.files import PathLike, Stored
from mechrl.probes.features import Features, narrowed, require_room
from mechrl.probes.labels import Split
from mechrl.probes.probe import Probe
from mechrl.probes.probe_set import ProbeSet
from mechrl.rollouts.rollout import Rollout

FLOATS = [np.float64, np.float32]


class ProbeEstimator(BaseEstimator):  # type: ignore[misc]
    """All that was learned is in `probes_`, one for each target."""

    folds: int
    site: str
    probes_: list[Probe]

    @property
    def coef_(self) -> np.ndarray:
        return self._by_target(torch.cat([probe.weights for probe in self._fitted()]).numpy())

    @property
    def intercept_(self) -> np.ndarray:
        return self._by_target(torch.cat([probe.bias for probe in self._fitted()]).numpy())

    def direction(self, target: int | None = None) -> Direction:
        """One target's direction at `site`; by default, the subspace that all of them span."""
        probes = self._fitted() if target is None else [self._fitted()[target]]
        each = [probe.direction() for probe in probes]
        return Direction(each[0].site, torch.cat([one.basis for one in each]), each[0].spread)

    def save(self, path: PathLike) -> None:
        """Write the fitted `Probe` as safetensors, or a `ProbeSet` for several targets."""
        probes = self._fitted()
        (probes[0] if len(probes) == 1 else ProbeSet(probes)).save(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A fitted estimator from a file of `save` or of `Probe.save`. No code in it is run."""
        stored, loaded = Stored.load(path), cls()
        first, *others = stored.probes if isinstance(stored, ProbeSet) else [stored]
        if not isinstance(first, Probe):
            raise ValueError(f"{path} holds a {type(stored).__name__}, not a probe.")
        if (first.classes is not None) != is_classifier(loaded) or first.read == "position":
            raise ValueError(
                f"{path} holds a probe for {'classes' if first.classes else 'a quantity'} with "
                f"read={first.read!r}, which a {cls.__name__} cannot run. Use mechrl.load_result."
            )
        loaded.probes_ = [first, *(probe for probe in others if isinstance(probe, Probe))]
        loaded.site, loaded.n_features_in_ = first.site, math.prod(first.shape)
        return loaded

    def _fitted(self) -> list[Probe]:
        check_is_fitted(self, "probes_")
        return self.probes_

    def _by_target(self, values: np.ndarray) -> np.ndarray:
        return values

    def _read(self, X: Any, y: Any, **checks: Any) -> tuple[Features, np.ndarray]:
        X, shape = _flattened(X)
        X, y = validate_data(self, X, as_array(y), dtype=FLOATS, multi_output=True, **checks)
        if not isinstance(y, np.ndarray):
            raise TypeError(f"y must be a dense array, but is a {type(y).__name__}.")
        require_positive(folds=self.folds)
        features = Features(self.site, [_as_tensor(X, shape)])
        require_room(features, None, self.folds, "Use probes.fit with max_features=.")
        return narrowed(features, None), y

    def _split(self, rows: int, groups: Any, tuned: bool) -> Split:
        """Whole groups in each fold, or else blocks of rows; one fold if nothing is tuned."""
        episode = torch.arange(rows) * self.folds // rows
        if groups is not None:
            groups = column_or_1d(as_array(groups))
            check_consistent_length(episode, groups)
            episode = Rollout.from_tensors({}, groups).episode
        split = Split.of(episode, torch.ones(rows, dtype=torch.bool), self.folds if tuned else 1, 0)
        if tuned and len(split.folds) < 2:
            raise ValueError(
                f"Tuning the penalty needs two groups and two folds, but got n_samples={rows} in "
                f"{split.episodes} group(s) and folds={self.folds}. Give more, or fix the penalty."
            )
        return split

    def _scores(self, X: Any) -> np.ndarray:
        probes, (X, shape) = self._fitted(), _flattened(X)
        X = validate_data(self, X, dtype=FLOATS, reset=False)
        rows = _as_tensor(X, shape or probes[0].shape)
        return torch.cat([probe.scores(rows) for probe in probes], dim=1).numpy()


def as_array(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return (values.float() if is_half else values).numpy(force=True)


def _flattened(X: Any) -> tuple[Any, tuple[int, ...]]:
    """Feature maps as a matrix, with their shape. Anything else is for scikit-learn to check."""
    X = as_array(X)
    if isinstance(X, np.ndarray) and X.ndim > 2:
        return X.reshape(len(X), math.prod(X.shape[1:])), X.shape[1:]
    return X, ()


def _as_tensor(X: np.ndarray, shape: tuple[int, ...]) -> Float[Tensor, "row *site"]:
    return torch.from_numpy(np.require(X, requirements=["C", "W"])).view(len(X), *shape or [-1])
