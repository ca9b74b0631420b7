"""Following a change to one channel or unit through the graph without touching the others.

A change stays within its channel through activations, pooling and reshapes. The first linear or
convolutional layer spreads it, at the cost of that one channel's weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core.tap import ACTIVATIONS
from mechrl.engine.graph import Node, take_rows
from mechrl.engine.kernels import Convolution

ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "abs"}
ELEMENTWISE = ACTIVATIONS | ARITHMETIC | {"clamp", "dropout"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
COPIES = {"site", "clone", "contiguous", "detach"}
POOLS = {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d"}


@dataclass(frozen=True, eq=False)
class Sparse:
    """Copies of rows of `base`, each with one block of its flattened entries replaced.

    Variant i is row `rows[i]` with `values[i]` in block number `blocks[i]`. Variants of one block
    are next to each other.
    """

    base: Tensor
    rows: Int[Tensor, " variant"]
    blocks: Int[Tensor, " variant"]
    values: Float[Tensor, "variant entry"]

    @property
    def is_by_channel(self) -> bool:
        """Whether the value is a feature map and a block is one of its channels."""
        return self.base.ndim == 4 and self.values.shape[1] == self.base.shape[2:].numel()

    def blocks_of(self, other: Tensor) -> Float[Tensor, "variant entry"]:
        """The same blocks of a tensor that is laid out like the base."""
        if self.is_by_channel and other.shape == self.base.shape:
            return other[self.rows, self.blocks].flatten(1)
        return other.reshape(len(other), -1, self.values.shape[1])[self.rows, self.blocks]

    def delta(self) -> Float[Tensor, "variant entry"]:
        return self.values - self.blocks_of(self.base)

    def runs(self) -> Iterator[tuple[int, slice]]:
        """Each block, with the variants that change it."""
        blocks, counts = self.blocks.unique_consecutive(return_counts=True)
        ends = counts.cumsum(0)
        return zip(
            blocks.tolist(), map(slice, (ends - counts).tolist(), ends.tolist()), strict=True
        )

    def dense(self) -> Tensor:
        dense = take_rows(self.base, self.rows)
        variants = torch.arange(len(dense), device=dense.device)
        if self.is_by_channel:
            dense[variants, self.blocks] = self.values.view(-1, *dense.shape[2:])
            return dense
        dense = dense.contiguous()
        dense.view(len(variants), -1, self.values.shape[1])[variants, self.blocks] = self.values
        return dense


def follow(
    node: Node, change: Sparse, args: Any, kwargs: Any, base: Tensor
) -> Sparse | Tensor | None:
    """A node's value when its first argument is `change`; None if that must be made dense first.

    `args` and `kwargs` are the other arguments, and `base` is the node's value without the change.
    """
    if node.layout is None or not node.layout.batch_first or not base.is_floating_point():
        return None
    if node.name in SPREADS:
        return SPREADS[node.name](change, base, *args, **kwargs)
    values = _values_after(node, change, args, kwargs, base)
    return None if values is None else replace(change, base=base, values=values)


def _values_after(
    node: Node, change: Sparse, args: Any, kwargs: Any, base: Tensor
) -> Tensor | None:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if node.name in RESHAPES | COPIES and base.dtype == change.values.dtype:
        return change.values
    if node.name in ELEMENTWISE and not tensors:
        return node.fn(change.values, *args, **kwargs)
    if node.name in POOLS and change.is_by_channel:
        maps = change.values.view(-1, 1, *change.base.shape[2:])
        return node.fn(maps, *args, **kwargs).flatten(1)
    if node.name == "add" and base.shape == change.base.shape:
        return change.blocks_of(base) + change.delta()
    if node.name == "batch_norm" and change.values.shape[1] == base.shape[2:].numel():
        scale = _batch_norm_scale(*args, **kwargs)
        if scale is not None:
            return change.blocks_of(base) + change.delta() * scale[change.blocks, None]
    return None


def _batch_norm_scale(
    mean: Any, variance: Any, weight: Any = None, training: Any = True, eps: float = 0, **_: Any
) -> Tensor | None:
    return None if training else (1 if weight is None else weight) * (variance + eps).rsqrt()


def _through_linear(
    change: Sparse, base: Tensor, weight: Tensor, bias: Any = None
) -> Tensor | None:
    if weight.ndim != 2 or weight.shape[1] != change.base[0].numel():
        return None
    out, delta = base.flatten(1).index_select(0, change.rows), change.delta()
    columns = weight.unflatten(1, (-1, delta.shape[1]))
    if delta.shape[1] == 1:
        blocks, which = change.blocks.unique_consecutive(return_inverse=True)
        out.addcmul_(delta, weight.T[blocks].index_select(0, which))
    else:
        for block, variants in change.runs():
            out[variants].addmm_(delta[variants], columns[:, block].T)
    return out.view(-1, *base.shape[1:])


def _through_conv2d(change: Sparse, base: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    conv = Convolution(*args, **kwargs)
    if not change.is_by_channel or conv.groups != 1 or conv.padding == "same":
        return None
    weight, (pad_y, pad_x) = conv.weight, conv.margins
    windows = functional.pad(
        change.delta().view(-1, *change.base.shape[2:]), (pad_x, pad_x, pad_y, pad_y)
    )
    for axis, size, step, gap in zip((1, 2), conv.kernel, conv.steps, conv.gaps, strict=True):
        windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    windows = rearrange(windows, "variant y x dy dx -> variant (y x) (dy dx)")
    out = take_rows(base.contiguous(memory_format=torch.channels_last), change.rows)
    positions = out.permute(0, 2, 3, 1)
    for channel, variants in change.runs():
        kernel = weight[:, channel].flatten(1).T
        positions[variants].view(-1, len(weight)).addmm_(windows[variants].flatten(0, 1), kernel)
    return out


SPREADS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _through_linear,
    "conv2d": _through_conv2d,
}
