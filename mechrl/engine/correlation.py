"""Pearson's correlation from sums, which add over rows and so give intervals by episode."""

import torch
from jaxtyping import Float
from torch import Tensor


def products(x: Float[Tensor, "*each"], y: Float[Tensor, "*each"]) -> Float[Tensor, "*each 6"]:
    """The terms whose sums give a correlation; zeros where `y` is missing."""
    terms = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y], dim=-1)
    return terms.masked_fill(y.isnan()[..., None], 0)


def correlation(sums: Float[Tensor, "*each 6"], constant: float = 0.0) -> Float[Tensor, "*each"]:
    n, x, y, xx, yy, xy = sums.unbind(-1)
    return pearson(n, x, y, xx, yy, xy, constant)


def pearson(
    n: Tensor, x: Tensor, y: Tensor, xx: Tensor, yy: Tensor, xy: Tensor, constant: float = 0.0
) -> Tensor:
    """It is `constant` where either side does not vary."""
    across, along = n * xx - x * x, n * yy - y * y
    varies = (across > 1e-10 * n * xx) & (along > 1e-10 * n * yy)
    return ((n * xy - x * y) / (across * along).sqrt()).where(varies, constant)
