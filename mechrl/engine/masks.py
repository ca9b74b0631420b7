"""Sets of masks over a picture, each made only when and where it is needed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.engine.kernels import any_along

# Masks that are drawn at once to be summed or measured.
DRAWN_AT_ONCE = 256


class Masks(Protocol):
    """Weights from 0, which keeps an entry, to 1, which replaces it."""

    @property
    def boxes(self) -> Int[Tensor, "mask 4"]:
        """The top, left, bottom and right, outside which each mask is zero."""

    def crop(
        self, masks: Int[Tensor, " mask"], rows: slice, ys: slice, xs: slice
    ) -> Float[Tensor, "mask #row y x"]: ...


@dataclass(frozen=True, eq=False)
class Separable:
    """Masks that all rows share, each a sum of products of a column and a line."""

    down: Float[Tensor, "mask term y"]
    across: Float[Tensor, "mask term x"]

    @cached_property
    def boxes(self) -> Int[Tensor, "mask 4"]:
        return _boxes((self.down != 0).any(1), (self.across != 0).any(1))

    def crop(self, masks: Tensor, rows: slice, ys: slice, xs: slice) -> Tensor:
        return (self.down[masks, :, ys].mT @ self.across[masks, :, xs])[:, None]

    def weighted_sum(self, weights: Float[Tensor, "batch mask"]) -> Float[Tensor, "batch y x"]:
        total = weights.new_zeros(len(weights), self.down.shape[2] * self.across.shape[2])
        for masks in torch.arange(len(self.down)).split(DRAWN_AT_ONCE):
            drawn = (self.down[masks].mT @ self.across[masks]).flatten(1)
            total.addmm_(weights[:, masks], drawn.to(weights))
        return total.unflatten(1, (self.down.shape[2], -1))


@dataclass(frozen=True, eq=False)
class Drawn:
    """Masks as they are given: one set for all rows, or one for each."""

    masks: Shaped[Tensor, "#batch mask y x"]

    @cached_property
    def boxes(self) -> Int[Tensor, "mask 4"]:
        anywhere = any_along(self.masks.bool(), 0)
        return _boxes(anywhere.any(2), anywhere.any(1))

    def crop(self, masks: Tensor, rows: slice, ys: slice, xs: slice) -> Tensor:
        chosen = self.masks[rows if len(self.masks) > 1 else slice(1), :, ys, xs]
        return chosen[:, masks].transpose(0, 1)


@dataclass(frozen=True, eq=False)
class Enlarged:
    """Coarse masks for each row, stretched over a picture by two matrices."""

    masks: Float[Tensor, "batch mask coarse_y coarse_x"]
    down: Float[Tensor, "y coarse_y"]
    across: Float[Tensor, "x coarse_x"]

    @property
    def boxes(self) -> Int[Tensor, "mask 4"]:
        return torch.tensor([0, 0, len(self.down), len(self.across)]).expand(self.masks.shape[1], 4)

    def crop(self, masks: Tensor, rows: slice, ys: slice, xs: slice) -> Tensor:
        return self.down[ys] @ (self.masks[rows, masks].transpose(0, 1) @ self.across[xs].T)


def _boxes(down: Shaped[Tensor, "mask y"], across: Shaped[Tensor, "mask x"]) -> Tensor:
    starts = [used.byte().argmax(1) for used in (down, across)]
    stops = [
        (used.shape[1] - used.flip(1).byte().argmax(1)) * used.any(1) for used in (down, across)
    ]
    return torch.stack([*starts, *stops], dim=1).cpu()
