"""Cutting channels out of a module's layers, in place."""

from functools import reduce
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn

Kept = Bool[Tensor, " channel"]
# The float32 numbers in an AVX-512 register.
LANES = 16


class BiasMap(nn.Module):
    """A convolution with a further bias at each position: what its removed inputs used to add."""

    def __init__(self, conv: nn.Module, bias: Float[Tensor, "channel *position"]) -> None:
        super().__init__()
        self.conv, self.bias = conv, nn.Parameter(bias)

    def forward(self, x: Float[Tensor, "batch *input"]) -> Float[Tensor, "batch *output"]:
        return self.conv(x).add_(self.bias)


class PackedConv(nn.Module):
    """A narrow convolution as a wider one with a smaller kernel, whose results are shifted and added.

    A processor computes `LANES` channels in the time of one, so fewer than that save nothing. Here
    each stride-sized tile of the kernel is a channel of its own, which puts the idle lanes to use.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.stride, self.padding = conv.stride, conv.padding
        self.down, self.across = (
            k // s for k, s in zip(conv.kernel_size, conv.stride, strict=True)
        )
        pattern = "o i (down y) (across x) -> (down across o) i y x"
        weight = rearrange(conv.weight.detach(), pattern, down=self.down, across=self.across)
        bias = weight.new_zeros(len(weight))
        bias[: conv.out_channels] = 0 if conv.bias is None else conv.bias.detach()
        self.weight, self.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if type(layer) is not nn.Conv2d or isinstance(layer.padding, str):
            return False
        (tall, wide), (down, across) = layer.kernel_size, layer.stride
        is_plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
        tiles = 0 if tall % down or wide % across else tall // down * wide // across
        return is_plain and 1 < tiles <= LANES / layer.out_channels

    def forward(self, x: Float[Tensor, "batch input y x"]) -> Float[Tensor, "batch output y x"]:
        tiles = nn.functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        for axis, count in ((2, self.down), (3, self.across)):
            size = tiles.shape[axis] - count + 1
            shifted = (part.narrow(axis, by, size) for by, part in enumerate(tiles.chunk(count, 1)))
            tiles = reduce(torch.add, shifted)
        return tiles


@torch.no_grad()
def drop_inputs(layer: Any, kept: Kept, row: Float[Tensor, "1 *input"]) -> Tensor | None:
    """Remove a layer's inputs, whose constant values `row` holds, and fold them into its bias.

    What they add to a convolution may vary by position, and is then returned instead.
    """
    kept = _spread(kept, row.shape[1])
    removed = row.masked_fill(kept.view(-1, *[1] * (row.ndim - 2)), 0)
    if isinstance(layer, nn.Linear):
        added = nn.functional.linear(removed, layer.weight)[0]
    else:
        added = layer._conv_forward(removed, layer.weight, None)[0]
    _replace(layer, "weight", layer.weight[:, kept])
    by_channel = added.reshape(len(added), -1)
    if not torch.allclose(by_channel, by_channel[:, :1]):
        return added
    if added.any():
        _replace(layer, "bias", by_channel[:, 0] + (0 if layer.bias is None else layer.bias))
    return None


@torch.no_grad()
def drop_outputs(layer: Any, kept: Kept) -> None:
    """Remove the channels that a layer makes or a batch norm passes on."""
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (values := getattr(layer, name, None)) is not None:
            _replace(layer, name, values[_spread(kept, len(values))])


def swap(module: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put `new` wherever `old` is registered."""
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if layer is old:
            module.set_submodule(name, new.train(old.training))


def _spread(kept: Kept, width: int) -> Bool[Tensor, " width"]:
    """Once a map is flattened, each channel is a run of entries."""
    return kept.repeat_interleave(width // len(kept))


def _replace(layer: Any, name: str, values: Tensor) -> None:
    values = values.contiguous()
    if name in layer._parameters:
        values = nn.Parameter(values, requires_grad=layer.weight.requires_grad)
    setattr(layer, name, values)
    if hasattr(layer, "num_features"):
        layer.num_features = len(values)
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    else:
        layer.out_channels, layer.in_channels = layer.weight.shape[:2]
