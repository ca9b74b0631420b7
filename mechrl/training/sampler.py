"""TorchRL's prioritised sampler, without its compiled extension."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torchrl.data import PrioritizedSampler


class PortableSampler(PrioritizedSampler):  # type: ignore[misc]
    """TorchRL's `PrioritizedSampler`, with the same arguments, on any version of torch.

    TorchRL keeps priorities in a C++ extension, which loads only beside the torch that its wheel was
    built for. This keeps them in NumPy, and leaves alpha, beta and the weights to TorchRL.
    """

    def _init(self) -> None:
        self._sum_tree = _Blocks(self._max_capacity, np.add, 0.0, self.dtype)
        self._min_tree = _Blocks(self._max_capacity, np.minimum, np.inf, self.dtype)
        self._max_priority = None

    def _maybe_init_from_storage(self, storage: Any) -> None:
        """The priorities stay on the CPU, wherever the storage is."""


class _Blocks:
    """A segment tree of two wide levels, so that a batch takes a few array operations."""

    device = torch.device("cpu")

    def __init__(self, size: int, combine: np.ufunc, neutral: float, dtype: torch.dtype) -> None:
        # The narrow side is walked for each row of a batch, and the other only once.
        self.width = max(math.isqrt(size) // 8, 1)
        self.leaves = np.full((-(-size // self.width), self.width), neutral)
        self.totals, self.combine, self.dtype = self.leaves[:, 0].copy(), combine, dtype

    def __getitem__(self, index: Any) -> Tensor:
        return torch.as_tensor(self.leaves.reshape(-1)[np.asarray(index)], dtype=self.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        index = np.asarray(index)
        self.leaves.reshape(-1)[index] = np.asarray(values)
        blocks = np.unique(index // self.width)
        self.totals[blocks] = self.combine.reduce(self.leaves[blocks], axis=1)

    def query(self, start: int, stop: int) -> float:
        flat = self.leaves.reshape(-1)
        first, last = -(-start // self.width), stop // self.width
        parts = [flat[start : min(first * self.width, stop)], self.totals[first:last]]
        parts.append(flat[max(first, last) * self.width : stop])
        return float(self.combine.reduce(np.concatenate(parts)))

    def scan_lower_bound(self, mass: Float[Any, " draw"]) -> Int[np.ndarray, " draw"]:
        """For each mass, the first place at which the running sum reaches it."""
        ends, mass = self.totals.cumsum(), np.asarray(mass)
        block = ends[:-1].searchsorted(mass)
        left = mass - (ends[block] - self.totals[block])
        within = (self.leaves[block, :-1].cumsum(1) < left[:, None]).sum(1)
        return block * self.width + within
