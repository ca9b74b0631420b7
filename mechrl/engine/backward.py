"""Faster kernels for passes that need the input's gradient and not the weights'."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mechrl.core import unfused
from mechrl.engine import kernels

# oneDNN works on this many channels at once, and wastes the difference on fewer.
CHANNELS_AT_ONCE = 16
VIEWS = (Tensor.view, Tensor.view_as)
CELLS: dict[Any, Any] = {torch.gru_cell: unfused.gru_cell, torch.lstm_cell: unfused.lstm_cell}


class FastKernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return faster(func, args)(*args, **(kwargs or {}))


def faster(func: Any, args: Sequence[Any]) -> Any:
    """A torch function's equal that multiplies with oneDNN and keeps feature maps channels-last."""
    if func is functional.conv2d:
        return _conv2d
    if func is functional.linear:
        return _linear
    if func in VIEWS and not args[0].is_contiguous():
        return kernels.FASTER[func]
    return func


def unfused_cell(func: Any, args: Sequence[Any]) -> Any:
    """A recurrent kernel written out, if the batch is large enough for oneDNN to gain on it."""
    if func not in CELLS or not args[0].is_cpu or len(args[0]) < kernels.USUAL_BATCH:
        return None
    return partial(CELLS[func], lambda _, x: x)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_large = (
        input.is_cpu and weight.ndim == 2 and input.numel() * len(weight) >= kernels.ONEDNN_FROM
    )
    if is_large and _are_fixed(weight, bias):
        return kernels.FixedLinear.apply(
            input, weight, lambda rows: kernels.linear(rows, weight, bias)
        )
    return functional.linear(input, weight, bias)


def _are_fixed(*weights: Tensor | None) -> bool:
    """A weight that another layer computed, as in a hypernetwork, needs its own gradient."""
    return all(isinstance(each, nn.Parameter | None) for each in weights)


def _conv2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    conv = kernels.Convolution(*args, **kwargs)
    is_narrow = input.ndim == 4 and input.shape[1] < CHANNELS_AT_ONCE and min(conv.steps) > 1
    is_wanted = is_narrow and input.requires_grad and input.is_cpu
    if is_wanted and conv.is_plain and _are_fixed(conv.weight, conv.bias):
        return _StridedConv.apply(input, conv.weight, conv.bias, conv.steps, conv.margins)
    return kernels.conv2d(input, *conv)


class _StridedConv(torch.autograd.Function):
    """A first layer, whose gradient is a plain convolution with a channel for each pixel of a stride.

    On four Atari frames that is several times as fast as oneDNN's own.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
        ctx.weight, ctx.geometry, ctx.size = weight, geometry, input.shape[2:]
        return kernels.conv2d(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (step_y, step_x), (top, left) = ctx.geometry
        height, width = ctx.weight.shape[2:]
        weight = functional.pad(ctx.weight, (0, -width % step_x, 0, -height % step_y))
        # "o c (y i) (x j) -> (i j c) o y x", without the time that einops takes to read that.
        weight = weight.unflatten(3, (-1, step_x)).unflatten(2, (-1, step_y))
        weight = weight.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
        margins = weight.shape[2] - 1, weight.shape[3] - 1
        cells = kernels.conv2d(gradient, weight, None, 1, margins)
        # "b (i j c) y x -> b (y i) (x j) c"
        pixels = cells.unflatten(1, (step_y, step_x, -1)).permute(0, 4, 1, 5, 2, 3)
        pixels = pixels.reshape(len(cells), -1, cells.shape[3] * step_x, ctx.weight.shape[1])
        bottom, right = (ctx.size[0] + top - pixels.shape[1], ctx.size[1] + left - pixels.shape[2])
        if any(edges := (0, 0, -left, right, -top, bottom)):
            pixels = functional.pad(pixels, edges)
        return pixels.permute(0, 3, 1, 2), None, None, None, None
