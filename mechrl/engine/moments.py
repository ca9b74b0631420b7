"""Sums of products from one streaming pass, which serve every concept, penalty and control."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.engine.kernels import gram, linear

WIDEST_IN_DOUBLE = 256


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over some rows of features x and labels y. Those of disjoint rows add and subtract.

    Products are formed in the features' own precision and summed in double, so x should be near zero
    mean already.
    """

    count: Float[Tensor, ""]
    x: Float[Tensor, " feature"]
    y: Float[Tensor, " label"]
    xx: Float[Tensor, "feature feature"]
    xy: Float[Tensor, "feature label"]
    yy: Float[Tensor, " label"]

    @classmethod
    @torch.no_grad()
    def of(
        cls, batches: Iterable[tuple[Float[Tensor, "row feature"], Float[Tensor, "row label"]]]
    ) -> Self:
        total: list[Tensor] = []
        for x, y in batches:
            with_ones = torch.cat([y.to(x.dtype), x.new_ones(len(x), 1)], dim=1)
            xy, y = (with_ones.T @ x).T, y.double()
            sums = [
                y.new_tensor(len(x)),
                xy[:, -1],
                y.sum(0),
                gram(x),
                xy[:, :-1],
                y.square().sum(0),
            ]
            total = (
                [a.add_(b) for a, b in zip(total, sums, strict=True)]
                if total
                else [s.double() for s in sums]
            )
        return cls(*total)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(self._sums(), other._sums(), strict=True)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(a - b for a, b in zip(self._sums(), other._sums(), strict=True)))

    def _sums(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    @property
    def x_mean(self) -> Float[Tensor, " feature"]:
        return self.x / self.count

    @property
    def y_mean(self) -> Float[Tensor, " label"]:
        return self.y / self.count

    @property
    def x_variance(self) -> Float[Tensor, " feature"]:
        return (self.xx.diagonal() / self.count - self.x_mean.square()).clamp_min(0)

    def x_scatter(self) -> Float[Tensor, "feature feature"]:
        """The covariance of x, times the count."""
        return self.xx.addr(self.x, self.x_mean, alpha=-1)

    def xy_scatter(self) -> Float[Tensor, "feature label"]:
        return self.xy.addr(self.x, self.y_mean, alpha=-1)

    def squared_error(
        self, weights: Float[Tensor, "*model feature label"], bias: Float[Tensor, "*model label"]
    ) -> Float[Tensor, "*model label"]:
        """The sum over these rows of (y - x @ weights - bias) squared."""
        by_label = weights.mT.contiguous()  # So that all models take one matrix product.
        is_large = len(self.x) > WIDEST_IN_DOUBLE
        dtype = (
            torch.float if is_large else by_label.dtype
        )  # That is all the precision of the sums.
        spread = linear(by_label.to(dtype), self.xx.to(dtype))
        quadratic = torch.linalg.vecdot(by_label, spread - 2 * self.xy.T)
        return self.yy + quadratic + bias * (2 * (self.x @ weights - self.y) + self.count * bias)


@torch.no_grad()
def mean_and_spread(batches: Iterable[Float[Tensor, "row *site"]]) -> tuple[Tensor, float]:
    """The rows' mean, and their root-mean-square distance from it."""
    count, origin, total, squares = 0, torch.zeros(()), torch.zeros(()), 0.0
    for rows in batches:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float))
        origin = origin if count else rows.mean(0)
        rows = rows - origin
        count, total = count + len(rows), total + rows.sum(0).double()
        squares += float(rows.square().sum())
    shift = total / count
    variance = max(squares / count - float(shift.square().sum()), 0.0)
    return (origin + shift).to(origin.dtype), variance**0.5
