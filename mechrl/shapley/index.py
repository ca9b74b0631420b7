"""Finding the visited states that agree with a state on some features, without a scan."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from mechrl.core.errors import require_memory
from mechrl.engine.kernels import linear
from mechrl.shapley.population import Population

# Queries times states, in one block.
BLOCK = 2_000_000
BITS = torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)).float()


class Index:
    """A bitmap of the states for each value of each feature. A query is a few ANDs."""

    def __init__(self, population: Population) -> None:
        self.population, codes = population, population.codes.numpy()
        counts = codes.max(0) + 1
        size = -(-len(codes) // 64) * 8
        remedy = "Use smaller groups of features, or fewer states."
        require_memory(int(counts.sum()) * size, "An index of these states", remedy)
        # The last bitmap is that of a hidden feature, which every state matches.
        self._bitmap_of = codes + counts.cumsum() - counts
        bitmaps = np.zeros((counts.sum() + 1, size), dtype=np.uint8)
        states = np.arange(len(codes))
        for column in (*self._bitmap_of.T, np.full(len(codes), -1)):
            np.bitwise_or.at(bitmaps, (column, states // 8), (128 >> states % 8).astype(np.uint8))
        self._bitmaps = bitmaps.view(np.uint64)
        # A state of no weight still answers for itself.
        weights = population.weights.float().clamp_min(1e-30)
        self._weights = torch.nn.functional.pad(weights, (0, 8 * size - len(codes)))

    def mean(
        self, states: Int[Tensor, " game"], present: Bool[Tensor, "#game coalition player"]
    ) -> Float[Tensor, "game coalition value"]:
        """The mean quantity of the matching states."""
        count, parts = len(self.population), []
        for matches in self._matches(states, present, BLOCK // count):
            flags = torch.from_numpy(np.unpackbits(matches, axis=1, count=count)).float()
            with torch.no_grad():
                sums = linear(flags, self._weighted)
            parts.append(sums[:, 1:] / sums[:, :1])
        return torch.cat(parts).unflatten(0, (len(states), -1))

    def draw(
        self,
        states: Int[Tensor, " game"],
        present: Bool[Tensor, "#game coalition player"],
        generator: torch.Generator,
    ) -> Int[Tensor, "game coalition"]:
        """One matching state, drawn by its weight: first a byte of the bitmap, then a bit of that."""
        by_byte, parts = self._weights.view(-1, 8), []
        offsets = 256 * torch.arange(len(by_byte))
        for matches in self._matches(states, present, BLOCK // len(by_byte)):
            found = torch.from_numpy(matches).long()
            byte = pick(self._byte_weights.take(found + offsets), generator)
            bit = pick(BITS[found.gather(1, byte)[:, 0]] * by_byte[byte[:, 0]], generator)
            parts.append(8 * byte + bit)
        return torch.cat(parts).view(len(states), -1)

    def _matches(
        self, states: Tensor, present: Tensor, block: int
    ) -> Iterator[UInt8[np.ndarray, "query byte"]]:
        wanted = np.where(present.numpy(), self._bitmap_of[states.numpy(), None], -1)
        wanted = wanted.reshape(-1, wanted.shape[-1])
        for start in range(0, len(wanted), max(block, 1)):
            first, *others = wanted[start : start + max(block, 1)].T
            matches = self._bitmaps[first]
            for column in others:
                matches &= self._bitmaps[column]
            yield matches.view(np.uint8)

    @cached_property
    def _weighted(self) -> Float[Tensor, "1+value state"]:
        quantity = self.population.quantity.float().T
        weights = self._weights[None, : quantity.shape[1]]
        return torch.cat([weights, weights * quantity])

    @cached_property
    def _byte_weights(self) -> Float[Tensor, "byte 256"]:
        return self._weights.view(-1, 8) @ BITS.T


def pick(weights: Float[Tensor, "row choice"], generator: torch.Generator) -> Int[Tensor, "row 1"]:
    """A choice for each row. `torch.multinomial` draws a random number for every entry."""
    running = weights.cumsum(1)
    uniform = 1 - torch.rand(len(weights), 1, generator=generator)
    return torch.searchsorted(running, uniform * running[:, -1:])
