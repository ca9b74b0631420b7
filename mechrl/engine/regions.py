"""Following a change to one box of a picture through the graph, without touching the rest of it.

The box grows with each layer's receptive field. Linear layers see only the change, and the first
one that reads the whole map needs only the box's share of its weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.engine.fusion import LinearOfMap
from mechrl.engine.graph import Node, Ref, bind
from mechrl.engine.kernels import Convolution, conv2d, max_pool2d, pair
from mechrl.engine.sparse import COPIES, ELEMENTWISE, RESHAPES

# A slice, with both of its ends, for each axis of a row.
Box: TypeAlias = tuple[slice, ...]

CASTS = {"to", "float", "type", "type_as"}


@dataclass(frozen=True, eq=False)
class Region:
    """Several copies of the rows of `base`, one copy after another, each changed within `box`.

    The change is `combine(*terms)`. It is worked out only when a layer asks, and straight into the
    window which that layer reads: these passes over memory cost as much as the layers themselves.
    """

    base: Tensor
    box: Box
    terms: tuple[Float[Tensor, "#copy #batch *box"], ...]
    combine: Callable[..., Tensor] = torch.mul

    @classmethod
    def changed_by(cls, base: Tensor, box: Box, delta: Float[Tensor, "variant *box"]) -> "Region":
        return cls(base, box, (delta.unflatten(0, (-1, len(base))),))

    @classmethod
    def holding(cls, base: Tensor, box: Box, values: Float[Tensor, "variant *box"]) -> "Region":
        return cls(
            base, box, (values.unflatten(0, (-1, len(base))), base[None, :, *box]), torch.sub
        )

    def delta_in(self, box: Box) -> Float[Tensor, "variant *box"]:
        """The change within any box, which may reach outside the picture."""
        first = self.terms[0]
        if box == self.box and len(self.terms) == 1:
            return first.flatten(0, 1)
        is_last = first.ndim == 5 and first.stride(2) == 1
        delta = torch.empty(
            (len(first) * len(self.base), *(span.stop - span.start for span in box)),
            dtype=first.dtype,
            device=first.device,
            memory_format=torch.channels_last if is_last else torch.contiguous_format,
        )
        if box != self.box:
            delta.zero_()
        inside = delta.unflatten(0, (len(first), -1))[:, :, *_shared(self.box, box)]
        terms = [term[:, :, *_shared(box, self.box)] for term in self.terms]
        if len(terms) == 1:
            inside.copy_(terms[0])
        else:
            self.combine(*terms, out=inside)
        return delta

    def values_in(self, box: Box) -> Float[Tensor, "variant *box"]:
        delta = self.delta_in(box).unflatten(0, (-1, len(self.base)))
        return (delta + self.base[:, *box]).flatten(0, 1)

    def dense(self) -> Tensor:
        return self.values_in(whole_box(self.base))

    def scaled(self, base: Tensor, scale: Callable[[Tensor], Tensor]) -> "Region":
        if self.combine is torch.mul:  # The first term is the small one.
            return Region(base, self.box, (scale(self.terms[0]), *self.terms[1:]))
        return Region.changed_by(base, self.box, scale(self.delta_in(self.box)))


def whole_box(rows: Tensor) -> Box:
    return tuple(slice(0, size) for size in rows.shape[1:])


def _shared(other: Box, box: Box) -> Box:
    """The part of `box` that `other` covers, counted from its own corner."""
    return tuple(
        slice(max(theirs.start - own.start, 0), max(theirs.stop - own.start, 0))
        for theirs, own in zip(other, box, strict=True)
    )


def follow_region(
    node: Node, regions: Mapping[int, Region], baseline: Mapping[int, Any], base: Any
) -> Region | Tensor | None:
    """A node's value when the arguments with rows are `regions`; None if they must be made dense.

    `base` is the node's value without the change.
    """
    if node.layout is None or not node.layout.batch_first:
        return None
    if not isinstance(node.args[0], Ref) or node.args[0].node not in regions:
        return None
    change = regions[node.args[0].node]
    args, kwargs = bind((node.args[1:], node.kwargs), {**baseline, **regions}, len(base))
    base = base[: len(change.base)]
    if isinstance(node.fn, LinearOfMap):
        return _through_linear(node.fn, change, base)
    is_float = base.dtype == change.terms[0].dtype
    if node.name in ELEMENTWISE | {"batch_norm", "rsub"} and is_float:
        return _entry_by_entry(node, change, base, args, kwargs)
    if node.name in RESHAPES | COPIES or (node.name in CASTS and is_float):
        return replace(change, base=base) if base.shape == change.base.shape else None
    if node.name in RULES and len(regions) == 1 and base.ndim == change.base.ndim == 4:
        return RULES[node.name](change, base, *args, **kwargs)
    return None


def _entry_by_entry(
    node: Node, change: Region, base: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Region | None:
    others = [x for x in args if isinstance(x, Region)]
    if any(each.base.shape != base.shape for each in (change, *others)):
        return None
    if any(isinstance(x, Region) for x in kwargs.values()):
        return None
    if node.name in ("add", "sub") and not others:
        return replace(change, base=base)
    if any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
        if node.name in ("mul", "div", "truediv") and not kwargs:
            factor = args[0].expand(1, *base.shape[1:])[:, *change.box]
            return change.scaled(base, lambda term: node.fn(term, factor))
        if node.name != "batch_norm" or kwargs.get("training", True):
            return None
    elif node.name in ("mul", "div", "truediv") and not others and not kwargs:
        return change.scaled(base, lambda term: node.fn(term, *args))
    spans = zip(*(each.box for each in (change, *others)), strict=True)
    box = tuple(slice(min(x.start for x in axis), max(x.stop for x in axis)) for axis in spans)
    if node.name == "batch_norm" and box[0] != whole_box(base)[0]:
        return None
    values = [x.values_in(box) if isinstance(x, Region) else x for x in (change, *args)]
    return Region.holding(base, box, node.fn(*values, **kwargs))


def _through_linear(layer: LinearOfMap, change: Region, base: Tensor) -> Tensor:
    box = (whole_box(change.base)[0], *change.box[1:])
    added = layer.of_box(change.delta_in(box), box[1], box[2], change.base.shape[2])
    return added.unflatten(0, (-1, len(base))).add_(base).flatten(0, 1)


def _reach(
    change: Region, base: Tensor, kernel: Sequence[int], stride: Any, padding: Any
) -> tuple[Box, Box]:
    """The outputs of a sliding window that see the change, and the inputs which those read."""
    outputs, inputs = [whole_box(base)[0]], [whole_box(change.base)[0]]
    for span, count, size, step, pad in zip(
        change.box[1:], base.shape[2:], kernel, pair(stride), pair(padding), strict=True
    ):
        first = min(max((span.start + pad - size) // step + 1, 0), count - 1)
        last = max(min((span.stop - 1 + pad) // step, count - 1), first)
        outputs.append(slice(first, last + 1))
        inputs.append(slice(first * step - pad, last * step - pad + size))
    return tuple(outputs), tuple(inputs)


def _through_conv2d(change: Region, base: Tensor, *args: Any, **kwargs: Any) -> Region | None:
    conv = Convolution(*args, **kwargs)
    if conv.padding == "same" or conv.gaps != (1, 1):
        return None
    outputs, inputs = _reach(change, base, conv.kernel, conv.steps, conv.margins)
    delta = conv2d(change.delta_in(inputs), *conv._replace(bias=None, padding=0))
    return Region.changed_by(base, outputs, delta)


def _through_max_pool2d(
    change: Region,
    base: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Region | None:
    if pair(dilation) != (1, 1):
        return None
    stride = stride or kernel_size
    outputs, inputs = _reach(change, base, pair(kernel_size), stride, padding)
    inside = tuple(
        slice(max(span.start, 0), min(span.stop, size))
        for span, size in zip(inputs, change.base.shape[1:], strict=True)
    )
    margins = [
        margin
        for wanted, there in zip(inputs[:0:-1], inside[:0:-1], strict=True)
        for margin in (there.start - wanted.start, wanted.stop - there.stop)
    ]
    values = change.values_in(inside)
    padded = functional.pad(values, margins, value=-torch.inf) if any(margins) else values
    return Region.holding(base, outputs, max_pool2d(padded, kernel_size, stride))


def _through_permute(change: Region, base: Tensor, *order: Any, dims: Any = None) -> Region | None:
    order = tuple(dims or (order if len(order) > 1 else order[0]))
    if order[0] != 0:
        return None
    box = tuple(change.box[axis % len(order) - 1] for axis in order[1:])
    terms = tuple(
        term.permute(0, *(axis % len(order) + 1 for axis in order)) for term in change.terms
    )
    return Region(base, box, terms, change.combine)


RULES: dict[str, Callable[..., Region | None]] = {
    "conv2d": _through_conv2d,
    "max_pool2d": _through_max_pool2d,
    "permute": _through_permute,
}
