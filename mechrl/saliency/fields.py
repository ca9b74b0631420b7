"""Where in the observation each cell of a feature map looks.

Unpadded convolutions leave a margin that no cell is centred on. A map that is simply stretched
ignores that, and on the Atari network it is off by 12 of 84 pixels at the edges.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn.modules.utils import _pair

from mechrl.core import tree
from mechrl.core.network import Network
from mechrl.engine.capture import capture
from mechrl.engine.graph import Node
from mechrl.saliency.masking import Masker


class Grid(NamedTuple):
    """Along one axis, the pixel on which the first cell is centred, and the distance to the next."""

    first: float
    spacing: float

    def through(self, other: "Grid") -> "Grid":
        return Grid(other.first + other.spacing * self.first, other.spacing * self.spacing)


Centres: TypeAlias = tuple[Grid, Grid, bool] | None

_KNOWN: WeakKeyDictionary[Network, dict[Any, Centres]] = WeakKeyDictionary()


def cell_centres(masker: Masker, site: str) -> Centres:
    """The grids of a site's lines and columns, and whether the network swaps those two axes.

    None where anything but convolution and pooling has changed the picture's size.
    """
    known = _KNOWN.setdefault(masker.question.agent.network, {})
    key = (site, masker.name, masker.axes)
    if key not in known:
        known[key] = _trace(masker, site)
    return known[key]


def _trace(masker: Masker, site: str) -> Centres:
    question = masker.question
    graph = capture(question.agent.network, question.inputs, [site])
    if graph is None or masker.axes is None:
        return None
    leaf = list(tree.named_leaves("obs", question.inputs.obs)).index(masker.name)
    from_picture, index = graph.downstream(leaf), graph.sites[site]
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
    wanted = [axis + 1 for axis in masker.axes]
    return (grids[0], grids[1], axes != wanted) if sorted(axes) == sorted(wanted) else None


def _order(node: Node, rank: int) -> list[int]:
    given = [axis % rank for axis in tree.leaves(node.args[1:])]
    if node.name == "permute":
        return given
    return [dict(zip(given, given[::-1], strict=True)).get(axis, axis) for axis in range(rank)]


def _grids(kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Grid]:
    if padding == "same":
        return [Grid(0, 1), Grid(0, 1)]
    pairs = map(_pair, (kernel, stride or kernel, 0 if padding == "valid" else padding, dilation))
    return [
        Grid(gap * (size - 1) / 2 - pad, step) for size, step, pad, gap in zip(*pairs, strict=True)
    ]


def _convolution(
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> list[Grid]:
    return _grids(weight.shape[2:], stride, padding, dilation) if isinstance(weight, Tensor) else []


def _pool(kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any) -> list[Grid]:
    return _grids(kernel_size, stride, padding)


WINDOWS: dict[str, Callable[..., list[Grid]]] = {
    "conv2d": _convolution,
    "max_pool2d": _pool,
    "avg_pool2d": _pool,
}
