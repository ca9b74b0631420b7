"""Vectors and subspaces at a site."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.files import Stored


@dataclass(frozen=True, eq=False)
class Direction(Stored):
    """An orthonormal basis at a site: one vector, or several that span a subspace.

    `spread` is the root-mean-square distance of the site's activations from their mean. It is the
    unit of steering strength, so a strength means the same at every site and for every direction.
    """

    site: str
    basis: Float[Tensor, "rank *site"]
    spread: float = 1.0

    def __post_init__(self) -> None:
        flat = self.basis.detach().flatten(1).double()
        if not flat.isfinite().all() or torch.linalg.matrix_rank(flat) < len(flat):
            raise ValueError(
                f"A direction at {self.site!r} needs finite, non-zero, independent vectors."
            )
        orthonormal, triangle = torch.linalg.qr(flat.T)
        # QR may flip a vector, and the sign says which way to steer.
        oriented = (orthonormal * triangle.diagonal().sign()).T
        dtype = self.basis.dtype if self.basis.is_floating_point() else torch.get_default_dtype()
        object.__setattr__(self, "basis", oriented.reshape(self.basis.shape).to(dtype))

    @classmethod
    def along(cls, site: str, vector: Float[Tensor, "*site"], spread: float = 1.0) -> "Direction":
        return cls(site, vector[None], spread)

    @property
    def vector(self) -> Float[Tensor, "*site"]:
        """The unit vector."""
        if len(self.basis) > 1:
            raise ValueError(f"This is a subspace of rank {len(self.basis)}, not one vector.")
        return self.basis[0]

    def coordinates(self, rows: Float[Tensor, "batch *site"]) -> Float[Tensor, "batch rank"]:
        """A direction with one entry per channel reads the mean over positions."""
        basis = self.basis.flatten(1).to(rows.device)
        if self.basis.ndim == 2 and rows.ndim > 2 and rows[0].numel() != basis.shape[1]:
            last_fits = rows.shape[-1] == basis.shape[1]
            is_last = last_fits and (rows.ndim == 3 or rows.shape[1] != basis.shape[1])
            rows = rows.movedim(-1 if is_last else 1, 1).flatten(2).mean(2, dtype=basis.dtype)
        return rows.flatten(1).to(basis.dtype) @ basis.T

    def project(self, rows: Float[Tensor, "batch *site"]) -> Float[Tensor, "batch *site"]:
        """The part of each row that lies along this direction."""
        return (self.coordinates(rows) @ self.basis.flatten(1).to(rows.device)).view(rows.shape)

    def random(self, seed: int) -> "Direction":
        """A control: a uniformly random direction with the same site, rank and spread."""
        generator = torch.Generator().manual_seed(seed)
        return replace(self, basis=torch.randn(self.basis.shape, generator=generator))
