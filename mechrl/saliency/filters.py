"""Blurring and stretching along one axis, as matrices."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

# In standard deviations, as in SciPy.
GAUSSIAN_REACH = 4


def gaussian(size: int, sigma: float) -> Float[Tensor, "size size"]:
    """The matrix of `scipy.ndimage.gaussian_filter1d`, which reflects at the edges."""
    reach = int(GAUSSIAN_REACH * sigma + 0.5)
    offsets = torch.arange(-reach, reach + 1)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    sources = (torch.arange(size)[:, None] + offsets) % (2 * size)
    sources = torch.minimum(sources, 2 * size - 1 - sources)
    return torch.zeros(size, size).scatter_add_(1, sources, weights.expand(size, -1))


def interpolation(positions: Float[Tensor, "*point"], knots: int) -> Float[Tensor, "*point knot"]:
    """Linear interpolation between knots at 0, 1, 2 and so on, level beyond the ends."""
    return (1 - (positions.clamp(0, knots - 1)[..., None] - torch.arange(knots)).abs()).relu()


def filtered(
    pictures: Shaped[Tensor, "*batch y x"], down: Tensor, across: Tensor
) -> Float[Tensor, "*batch new_y new_x"]:
    return down.to(pictures) @ (pictures @ across.to(pictures).T)
