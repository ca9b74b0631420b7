"""Faster equals of torch's default kernels."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

# Below this many multiplications, setting oneDNN up costs more than it saves.
ONEDNN_FROM = 4_000_000
USUAL_BATCH, FEW_CHANNELS, GRAM_BLOCK = 256, 4, 128


def linear(
    input: Float[Tensor, "*batch inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "*batch outputs"]:
    """`F.linear`, through oneDNN where it can: on AMD processors that is twice as fast as MKL."""
    suits = input.is_cpu and input.dtype == weight.dtype == torch.float32 and weight.ndim == 2
    if suits and input.numel() * len(weight) >= ONEDNN_FROM and _has_onednn():
        # For any other layout, such as a slice of columns, oneDNN is a thousand times slower.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return functional.linear(input, weight, bias)


def linear_with(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear` for many batches, with the weights laid out for oneDNN once and not in each call.

    The rows have a gradient, and the weights may have none.
    """
    if not (
        weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    ):
        return partial(functional.linear, weight=weight, bias=bias)
    with torch.no_grad():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_BATCH)
    bias = None if bias is None else bias.data

    def forward(rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")

    return lambda rows: (
        FixedLinear.apply(rows, weight, forward) if rows.requires_grad else forward(rows)
    )


class FixedLinear(torch.autograd.Function):
    """`forward(rows)`, a linear layer with this `weight`, and a gradient for the rows alone."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, forward: Any) -> Tensor:
        ctx.weight = weight
        return forward(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), ctx.weight.T), None, None


def gram(x: Float[Tensor, "row feature"]) -> Float[Tensor, "feature feature"]:
    """`x.T @ x`, of which only the blocks up to the diagonal are computed."""
    columns = x.T.contiguous()
    products = x.new_empty(len(columns), len(columns))
    for start in range(0, len(columns), GRAM_BLOCK):
        stop = start + GRAM_BLOCK
        block = linear(columns[start:stop], columns[:stop])
        products[start:stop, :stop], products[:start, start:stop] = block, block[:, :start].T
    return products


class Convolution(NamedTuple):
    """The arguments of `F.conv2d` that follow its input."""

    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    @property
    def kernel(self) -> tuple[int, int]:
        return pair(self.weight.shape[2:])

    @property
    def steps(self) -> tuple[int, int]:
        return pair(self.stride)

    @property
    def gaps(self) -> tuple[int, int]:
        return pair(self.dilation)

    @property
    def margins(self) -> tuple[int, int]:
        """The padding, which must not be "same": that may differ between the two sides."""
        return pair(0 if self.padding == "valid" else self.padding)

    @property
    def is_plain(self) -> bool:
        return self.groups == 1 and self.gaps == (1, 1) and self.padding != "same"


def pair(size: Any) -> tuple[int, int]:
    """A height and a width, from one number or from a sequence of one or two."""
    return (size, size) if isinstance(size, Integral) else (size[0], size[-1])  # type: ignore[return-value]


def conv2d(input: Float[Tensor, "batch channel y x"], *args: Any, **kwargs: Any) -> Tensor:
    """`F.conv2d` in the channels-last format, which spares oneDNN two reorderings."""
    if input.ndim == 4 and not input.is_contiguous(memory_format=torch.channels_last):
        if input.shape[1] <= FEW_CHANNELS and input.is_cpu:  # Twice as fast as `contiguous`.
            input = torch.stack(input.unbind(1), dim=3).permute(0, 3, 1, 2)
        input = input.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(input, *args, **kwargs)


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """`F.max_pool2d` as maxima of shifted slices. torch's own always finds the indices too."""
    windows = list(zip(pair(kernel_size), pair(stride or kernel_size), pair(padding), strict=True))
    is_last = input.ndim == 4 and input.shape[1] > FEW_CHANNELS and input.stride(1) == 1
    is_plain = pair(dilation) == (1, 1) and not ceil_mode and not return_indices
    is_centred = all(size > max(2 * pad, 1) for size, _, pad in windows)
    if not (is_last and is_plain and is_centred and input.is_cpu) or torch.is_grad_enabled():
        options: Any = stride, padding, dilation, ceil_mode, return_indices
        return functional.max_pool2d(input, kernel_size, *options)
    return _max_down(_max_down(input, *windows[0]).mT, *windows[1]).mT


def _max_down(maps: Tensor, size: int, step: int, pad: int) -> Tensor:
    count = (maps.shape[2] + 2 * pad - size) // step + 1
    shifts = [shift for shift in range(-pad, size - pad) if shift]
    most = maps[:, :, ::step][:, :, :count]
    most = most.clone() if pad else most.maximum(maps[:, :, shifts.pop() :: step][:, :, :count])
    for shift in shifts:
        first = max(-(shift // step), 0)
        other = maps[:, :, first * step + shift :: step][:, :, : max(count - first, 0)]
        inside = most[:, :, first : first + other.shape[2]]
        torch.maximum(inside, other, out=inside)
    return most


def view(tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
    """`view` that also takes a channels-last map."""
    if kwargs or isinstance(shape[0], torch.dtype):
        return tensor.contiguous().view(*shape, **kwargs)
    return tensor.reshape(*shape)


def any_along(flags: Bool[Tensor, "*shape"], axis: int) -> Bool[Tensor, "*rest"]:
    """`any`, which is far slower."""
    return flags.view(torch.uint8).amax(axis).bool()


def _has_onednn() -> bool:
    # That kernel has no gradient.
    return torch.backends.mkldnn.is_available() and not torch.is_grad_enabled()


FASTER: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.conv2d: conv2d,
    functional.max_pool2d: max_pool2d,
    Tensor.clone: lambda tensor, **_: tensor,  # No node of a graph changes its arguments.
    Tensor.view: view,
    Tensor.view_as: Tensor.reshape_as,
}
