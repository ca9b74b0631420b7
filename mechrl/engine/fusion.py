"""Cheaper equals of a graph's nodes, for when they are run many times on large batches."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from mechrl.engine.graph import Graph, Node, Ref
from mechrl.engine.in_place import in_place_nodes
from mechrl.engine.kernels import linear, linear_with
from mechrl.engine.sparse import ELEMENTWISE, RESHAPES


def faster_nodes(
    graph: Graph, order: Sequence[int], ends: Collection[int], prepared: dict[int, Any]
) -> dict[int, Node]:
    """Stand-ins for some of the nodes in `order`, of which only the values of `ends` are wanted.

    `prepared` keeps reordered weights by node, for as long as the caller knows them to be current.
    """
    uses = Counter([*ends, *(read for index in order for read in graph.nodes[index].reads)])

    faster = in_place_nodes(graph, order, uses)
    for index in order:
        node = graph.nodes[index]
        if node.name == "linear" and (source := _flattened_map(graph, node)) is not None:
            fn = prepared.setdefault(index, LinearOfMap(*node.args[1:]))
            faster[index] = replace(node, fn=fn, args=(Ref(source),))
    for index, token in _one_token_wanted(graph, order, uses).items():
        node = faster.get(index, graph.nodes[index])
        faster[index] = _on_one_token(node, token)
    return faster


def _one_token_wanted(graph: Graph, order: Sequence[int], uses: Counter[int]) -> dict[int, int]:
    """The nodes of which only one token is ever read, as of a policy's last layer, and that token."""
    asked: dict[int, list[int]] = {}
    narrowed = {}
    for index in reversed(order):
        node, tokens = graph.nodes[index], asked.get(index, [])
        if len(tokens) == uses[index] and len(set(tokens)) == 1 and _is_by_token(graph, node):
            narrowed[index] = tokens[0]
        elif (token := _token_picked(graph, node)) is not None:
            narrowed[index] = token
        for read in node.reads if index in narrowed else ():
            asked.setdefault(read, []).append(narrowed[index])
    return narrowed


def _token_picked(graph: Graph, node: Node) -> int | None:
    """The t of `x[:, t]` or `x[:, t, :]`, for an x of shape [batch, token, feature]."""
    if (
        node.name != "getitem"
        or len(node.reads) != 1
        or not _has_tokens(graph.nodes[node.reads[0]])
    ):
        return None
    index = node.args[1] if isinstance(node.args[1], tuple) else ()
    is_pick = len(index) > 1 and type(index[1]) is int
    return index[1] if is_pick and all(x == slice(None) for x in (index[0], *index[2:])) else None


def _is_by_token(graph: Graph, node: Node) -> bool:
    """Whether each token of the node's value comes from that token of its arguments alone."""
    others = [x for x in (*node.args[1:], *node.kwargs.values()) if not isinstance(x, Ref)]
    if node.site or not all(map(_has_tokens, [node, *(graph.nodes[read] for read in node.reads)])):
        return False
    if node.name in ("mean", "sum"):
        return others[0] in (-1, 2, (-1,), [-1])
    if node.name == "layer_norm":
        return len(others[0]) == 1
    is_elementwise = node.name in ELEMENTWISE | {"clone", "pow", "sqrt", "rsqrt", "square"}
    return node.name == "linear" or (
        is_elementwise and all(getattr(x, "ndim", 0) < 2 for x in others)
    )


def _has_tokens(node: Node) -> bool:
    return node.layout is not None and node.layout.batch_first and len(node.layout.shape) == 3


def _on_one_token(node: Node, token: int) -> Node:
    """An argument may have all of its tokens or be narrowed already."""
    rows = {position for position, argument in enumerate(node.args) if isinstance(argument, Ref)}

    def run(*args: Any, **kwargs: Any) -> Tensor:
        args = tuple(
            x.narrow(1, token, 1) if position in rows and x.shape[1] > 1 else x
            for position, x in enumerate(args)
        )
        return args[0][:, 0] if node.name == "getitem" else node.fn(*args, **kwargs)

    return replace(node, fn=run)


def _flattened_map(graph: Graph, layer: Node) -> int | None:
    """The feature map that a linear layer with fixed weights reads, if that is what it reads."""
    if len(layer.reads) != 1 or layer.args[0] != Ref(layer.reads[0]) or layer.kwargs:
        return None
    flatten = graph.nodes[layer.reads[0]]
    if flatten.name not in RESHAPES or len(flatten.reads) != 1:
        return None
    layouts = graph.nodes[flatten.reads[0]].layout, flatten.layout
    ranks = [len(layout.shape) for layout in layouts if layout and layout.batch_first]
    return flatten.reads[0] if ranks == [4, 2] else None


class LinearOfMap:
    """Reorders the weights once, so that each channels-last map need not be reordered to flatten."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._reordered = reordered = cache(partial(_channels_last, weight))
        self._for_channels = cache(lambda channels: linear_with(reordered(channels), bias))

    def __call__(self, maps: Float[Tensor, "batch channel y x"]) -> Float[Tensor, "batch output"]:
        return self._for_channels(maps.shape[1])(maps.permute(0, 2, 3, 1).flatten(1))

    def of_box(
        self, delta: Float[Tensor, "batch channel y x"], ys: slice, xs: slice, height: int
    ) -> Float[Tensor, "batch output"]:
        """What a change within one box of the map adds to the outputs."""
        channels = delta.shape[1]
        weight = self._reordered(channels).unflatten(1, (height, -1, channels))[:, ys, xs]
        return linear(delta.permute(0, 2, 3, 1).flatten(1), weight.flatten(1).contiguous())


def _channels_last(weight: Tensor, channels: int) -> Tensor:
    return weight.data.unflatten(1, (channels, -1)).mT.flatten(1)
