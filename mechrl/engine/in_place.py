"""Overwriting values that nothing else reads, which keeps a chunk's work in the cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mechrl.engine.graph import Graph, Node, Ref


def _flagged(activation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return activation(*args, **kwargs | {"inplace": True})


IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.add_,
    "sub": Tensor.sub_,
    "mul": Tensor.mul_,
    "div": Tensor.div_,
    "tanh": Tensor.tanh_,
    "sigmoid": Tensor.sigmoid_,
    "masked_fill": Tensor.masked_fill_,
    "gelu": torch.ops.aten.gelu_,
    "relu": lambda x, **_: x.relu_(),
    "leaky_relu": partial(_flagged, functional.leaky_relu),
    "elu": partial(_flagged, functional.elu),
}
LAYERS = {"conv2d", "linear"}
MAKE_NEW_TENSORS = {*IN_PLACE, *LAYERS, "matmul", "softmax"}


def in_place_nodes(graph: Graph, order: Sequence[int], uses: Counter[int]) -> dict[int, Node]:
    """Stand-ins for the nodes in `order` that can write their value over an argument."""
    rerun = set(order)

    def maker(argument: Any) -> Node | None:
        """The node that made the argument afresh, if only one node reads it."""
        if not isinstance(argument, Ref) or argument.node not in rerun or uses[argument.node] > 1:
            return None
        node = graph.nodes[argument.node]
        if node.name == "site":
            return maker(node.args[0])
        return node if node.name in MAKE_NEW_TENSORS else None

    faster = {}
    for index in order:
        node = graph.nodes[index]
        if node.name not in IN_PLACE or node.layout is None or not node.args:
            continue
        commutes = node.name in ("add", "mul") and len(node.args) == 2 and not node.kwargs
        for args in (node.args, node.args[::-1])[: 1 + commutes]:
            made = maker(args[0])
            if made and made.layout and graph.nodes[args[0].node].layout == node.layout:
                # A layer's gradient does not need its output, and a ReLU's does not need its input.
                keeps_gradient = node.name == "relu" and made.name in LAYERS
                fn = IN_PLACE["relu"] if keeps_gradient else partial(_overwrite, node)
                faster[index] = replace(node, fn=fn, args=args)
                break
    return faster


def _overwrite(node: Node, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    keeps_type = all(getattr(other, "dtype", x.dtype) in (x.dtype, torch.bool) for other in args)
    can = x.is_floating_point() and keeps_type and not torch.is_grad_enabled()
    return (IN_PLACE[node.name] if can else node.fn)(x, *args, **kwargs)
