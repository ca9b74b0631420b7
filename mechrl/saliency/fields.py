"""Where in the observation each cell of a feature map looks.

Unpadded convolutions leave a margin that no cell is centred on. A map that is simply stretched
ignores that, and on the Atari network it is off by 12 of 84 pixels at the edges.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.network import Network
from mechrl.engine.capture import capture
from mechrl.engine.graph import Graph, Node
from mechrl.engine.kernels import Convolution, pair
from mechrl.saliency.filters import interpolation
from mechrl.saliency.masking import Masker


class Grid(NamedTuple):
    """Along one axis, the pixel on which the first cell is centred, and the distance to the next."""

    first: float
    spacing: float

    def through(self, other: "Grid") -> "Grid":
        return Grid(other.first + other.spacing * self.first, other.spacing * self.spacing)


Centres: TypeAlias = tuple[Grid, Grid, bool] | None


class Field(NamedTuple):
    """How a feature map lies on the picture that it is computed from.

    `centres` has the grids of its lines and columns, and whether the network swaps those two axes.
    It is None where anything but convolution and pooling has changed the picture's size. A map
    `is_end` unless it leads to a later one.
    """

    centres: Centres
    is_end: bool


_KNOWN: WeakKeyDictionary[Network, dict[Any, dict[str, Field]]] = WeakKeyDictionary()


def fields_of(masker: Masker, maps: Sequence[str]) -> dict[str, Field]:
    """Those of the feature maps that the picture leads to, or may where there is no graph."""
    known = _KNOWN.setdefault(masker.question.agent.network, {})
    key = (*maps, masker.name, masker.axes)
    if key not in known:
        known[key] = _find(masker, maps)
    return known[key]


@lru_cache(maxsize=32)
def laying(grid: Grid, pixels: int, cells: int) -> Float[Tensor, "pixel cell"]:
    """The matrix that spreads a map's cells over the picture, along one axis."""
    with torch.inference_mode(False):
        return interpolation((torch.arange(pixels) - grid.first) / grid.spacing, cells)


def _find(masker: Masker, maps: Sequence[str]) -> dict[str, Field]:
    question = masker.question
    if (graph := capture(question.agent.network, question.inputs, maps)) is None:
        return dict.fromkeys(maps, Field(None, True))
    leaf = list(question.obs_parts).index(masker.name)
    nodes = {name: graph.sites[name] for name in maps}
    return {
        name: Field(
            _centres(graph, leaf, node, masker.axes or ()),
            graph.downstream(node) & {*nodes.values()} == {node},
        )
        for name, node in nodes.items()
        if node in graph.downstream(leaf)
    }


def _centres(graph: Graph, leaf: int, index: int, picture: Sequence[int]) -> Centres:
    from_picture = graph.downstream(leaf)
    grids, axes = [Grid(0, 1), Grid(0, 1)], [2, 3]
    while index != leaf:
        node = graph.nodes[index]
        index = next((read for read in node.reads if read in from_picture), -1)
        before = graph.nodes[index].layout
        if index < 0 or before is None or node.layout is None:
            return None
        if node.name in WINDOWS and (own := WINDOWS[node.name](*node.args[1:], **node.kwargs)):
            grids = list(map(Grid.through, grids, own))
        elif node.name in ("permute", "transpose") and not node.kwargs:
            axes = [_order(node, len(before.shape))[axis] for axis in axes]
        elif len(before.shape) <= max(axes) or any(
            before.shape[axis] != node.layout.shape[axis] for axis in axes
        ):
            return None
    wanted = [axis + 1 for axis in picture]
    return (grids[0], grids[1], axes != wanted) if sorted(axes) == sorted(wanted) else None


def _order(node: Node, rank: int) -> list[int]:
    given = [axis % rank for axis in tree.leaves(node.args[1:])]
    if node.name == "permute":
        return given
    return [dict(zip(given, given[::-1], strict=True)).get(axis, axis) for axis in range(rank)]


def _grids(kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Grid]:
    if padding == "same":
        return [Grid(0, 1), Grid(0, 1)]
    pairs = map(pair, (kernel, stride or kernel, 0 if padding == "valid" else padding, dilation))
    return [
        Grid(gap * (size - 1) / 2 - pad, step) for size, step, pad, gap in zip(*pairs, strict=True)
    ]


def _convolution(*args: Any, **kwargs: Any) -> list[Grid]:
    conv = Convolution(*args, **kwargs)
    is_fixed = isinstance(conv.weight, Tensor)
    return _grids(conv.kernel, conv.stride, conv.padding, conv.dilation) if is_fixed else []


def _pool(kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any) -> list[Grid]:
    return _grids(kernel_size, stride, padding)


WINDOWS: dict[str, Callable[..., list[Grid]]] = {
    "conv2d": _convolution,
    "max_pool2d": _pool,
    "avg_pool2d": _pool,
}
