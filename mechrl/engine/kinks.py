"""A ReLU and the convolution after it, at many points of a straight path for the price of a few.

Along the path each unit switches on or off at most once. So the convolution's output is linear in
the position, but for a correction that each such unit adds from its switch onwards.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.engine.kernels import Convolution, conv2d, linear

# Summing the corrections up costs more with each point, and setting out costs as much as a few.
FEWEST_POINTS, MOST_POINTS = 12, 64


class RectifiedConvolution:
    """`conv(relu(x))` for maps of one shape, where the convolution has one group."""

    def __init__(self, conv: Convolution, shape: torch.Size) -> None:
        self.conv = conv._replace(weight=conv.weight.data, bias=None)
        self.bias = None if conv.bias is None else conv.bias.data
        self.weight_by_tap = self.conv.weight.flatten(1).T.contiguous()
        # Units are numbered channels-last, from 1. Padding is unit 0, which never switches.
        units = torch.arange(1.0, shape.numel() + 1, dtype=torch.double)
        units = units.view(1, *shape[1:], shape[0]).movedim(3, 1)
        windows = functional.unfold(units, conv.kernel, conv.gaps, conv.margins, conv.steps)
        self.unit_at = windows[0].T.long().contiguous()

    def along(
        self,
        start: Float[Tensor, "row channel in_y in_x"],
        move: Float[Tensor, "row channel in_y in_x"],
        shares: Float[Tensor, " point"],
    ) -> Float[Tensor, "point_and_row out y x"]:
        """At `start + share * move`, for evenly rising shares. The gradient is for `start`."""
        is_on, ends_on = (torch.addcmul(start.data, move, share) > 0 for share in shares[[0, -1]])
        level = conv2d(start * is_on, *self.conv._replace(bias=self.bias)).movedim(1, 3)
        slope = conv2d(move * is_on, *self.conv).movedim(1, 3)
        corrections = self._corrections(start, move, shares, ends_on.char() - is_on.char())
        outputs = _SummedUp.apply(level.flatten(), slope.flatten(), *corrections, shares)
        return outputs.view(-1, *level.shape[1:]).movedim(3, 1)

    def _corrections(
        self, start: Tensor, move: Tensor, shares: Tensor, switch: Tensor
    ) -> list[Float[Tensor, "point output"]]:
        """What the units that switch at each point add to the output's level, and to its slope."""
        start, move, switch = (
            functional.pad(x.movedim(1, 3).flatten(1), (1, 0)) for x in (start, move, switch)
        )
        (batch, size), points, (places, taps) = start.shape, len(shares), self.unit_at.shape
        row, place, tap = switch[:, self.unit_at].nonzero().unbind(1)
        unit = row * size + self.unit_at.take(place * taps + tap)
        sign, own_move = switch.take(unit), move.take(unit)
        own_start = start.flatten().index_select(0, unit)
        spacing = (shares[-1] - shares[0]) / max(points - 1, 1)
        before = (-own_start.data / own_move - shares[0]) / spacing
        point = before.long().add_(1).clamp_(1, points - 1)
        sums, order = ((point * batch + row) * places + place).int().sort()
        counts = sums.bincount(minlength=batch * points * places)
        bags = tap.take(order), self.weight_by_tap, counts.cumsum(0) - counts
        return [
            functional.embedding_bag(
                *bags, mode="sum", per_sample_weights=(sign * x).index_select(0, order)
            ).view(points, -1)
            for x in (own_start, own_move)
        ]


class _SummedUp(torch.autograd.Function):
    """Each point's level plus its share of the slope, with all corrections so far in both."""

    @staticmethod
    def forward(
        ctx: Any, level: Tensor, slope: Tensor, to_level: Tensor, to_slope: Tensor, shares: Tensor
    ) -> Tensor:
        to_level.data[0], to_slope[0] = level, slope  # No unit switches at the first point.
        # A product with a triangle of ones is several times as fast as `cumsum`.
        ctx.so_far = so_far = shares.new_ones(len(shares), len(shares)).tril()
        return linear(so_far, to_level.T).add_(linear(so_far * shares[:, None], to_slope.T))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from_here = linear(ctx.so_far.T.contiguous(), gradient.T)
        return from_here[0], None, from_here, None, None
