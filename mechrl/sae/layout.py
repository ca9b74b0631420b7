"""How the rows of a site become the vectors that a dictionary works on, and back."""

from dataclasses import dataclass

import torch
from jaxtyping import Shaped
from torch import Tensor

from mechrl.core.files import Stored


@dataclass(frozen=True)
class SiteLayout(Stored):
    """A site's shape, and the axis along which it holds a vector for each position.

    With no `axis`, the whole row is one vector. Activations that came as a tensor have no `site`.
    """

    site: str | None
    shape: tuple[int, ...]
    axis: int | None = None

    @property
    def width(self) -> int:
        return torch.Size(self.shape).numel() if self.axis is None else self.shape[self.axis]

    @property
    def positions(self) -> torch.Size:
        others = (size for axis, size in enumerate(self.shape) if axis != self.axis)
        return torch.Size(() if self.axis is None else others)

    def found_at(self, site: str, shape: torch.Size, channel_axis: int) -> "SiteLayout":
        """The way to read vectors like these from a site, which need not be their first."""
        if shape == self.shape and self.site is not None:
            return SiteLayout(site, self.shape, self.axis)
        if len(shape) > 1 and shape[channel_axis] == self.width:
            return SiteLayout(site, tuple(shape), channel_axis)
        if shape.numel() == self.width:
            return SiteLayout(site, tuple(shape))
        raise ValueError(
            f"This dictionary works on vectors of {self.width}, which do not fit {site!r}, of shape "
            f"{tuple(shape)}."
        )

    def holding(self, width: int) -> "SiteLayout":
        """The same positions, with vectors of another width."""
        if self.axis is None:
            return SiteLayout(None, (width,))
        return SiteLayout(
            None, (*self.shape[: self.axis], width, *self.shape[self.axis + 1 :]), self.axis
        )

    def vectors(self, rows: Shaped[Tensor, "row *site"]) -> Shaped[Tensor, "row *position entry"]:
        if self.axis is None:
            return rows if rows.ndim == 2 else rows.reshape(len(rows), self.width)
        return rows if self.axis == len(self.shape) - 1 else rows.movedim(self.axis + 1, -1)

    def rows(self, vectors: Shaped[Tensor, "row *position entry"]) -> Shaped[Tensor, "row *site"]:
        if self.axis is None:
            return vectors if len(self.shape) == 1 else vectors.reshape(len(vectors), *self.shape)
        return vectors if self.axis == len(self.shape) - 1 else vectors.movedim(-1, self.axis + 1)
