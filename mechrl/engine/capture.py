"""Getting a Graph by watching two small forward passes.

The passes have different batch sizes and different data. A number that differs between them is a
multiple of the batch size, and anything else that differs is work that went unseen (in NumPy, vmap
or TorchScript), for which there can be no graph. This takes milliseconds, where torch.export takes
seconds: longer than most sweeps.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechrl.core import tree
from mechrl.core.convention import varied
from mechrl.core.inputs import Inputs
from mechrl.core.network import Network
from mechrl.core.tree import Tree
from mechrl.engine.graph import Graph, Layout, Node, PerRow, Ref, map_arguments
from mechrl.engine.kernels import FASTER

SMALL, LARGE = 2, 3
# What Python may learn about a tensor without learning its contents. Properties are "get".
METADATA = frozenset(
    {"get", "size", "dim", "ndimension", "len", "numel", "stride", "is_contiguous"}
    | {"is_floating_point", "is_complex", "element_size", "get_device", "hash", "type"}
)

_LAST: WeakKeyDictionary[Network, tuple[Any, list[Tensor], Graph | None]] = WeakKeyDictionary()


class UncapturableError(Exception):
    """The step does something that a list of torch calls cannot reproduce."""


def recall_or_capture(network: Network, inputs: Inputs, sites: Sequence[str]) -> Graph | None:
    """`capture`, or its last answer if that was for the same request and the same weight tensors.

    A plain attribute of the module may have changed since, so check the graph against the hooks.
    """
    module = network.step.module
    tensors = [*module.parameters(), *module.buffers()]
    kinds = [(x.dtype, x.device) for x in (*tensors, *tree.leaves((inputs.obs, inputs.state)))]
    request = (list(sites), list(map(id, tensors)), kinds)
    if network not in _LAST or _LAST[network][0] != request:
        # Holding the tensors keeps their ids from being reused.
        _LAST[network] = request, tensors, capture(network, inputs, sites)
    return _LAST[network][-1]


@torch.inference_mode(False)  # Its tensors have no version counter.
def capture(network: Network, inputs: Inputs, sites: Sequence[str]) -> Graph | None:
    """The step's graph with a node for each of `sites`, or None where hooks must do."""
    if not network.batched:
        return None
    row = tree.take((inputs.obs, inputs.state), slice(1))
    try:
        small = _Recorder(network, tree.take(varied(row, seed=0), [0] * SMALL), sites)
        large = _Recorder(network, tree.take(row, [0] * LARGE), sites)
        if [node.name for node in small.nodes] != [node.name for node in large.nodes]:
            raise UncapturableError
        nodes = [_generalise(small, large, index) for index in range(len(large.nodes))]
    except UncapturableError:
        return None
    marked = {node.site: index for index, node in enumerate(nodes) if node.site}
    return Graph(nodes, large.outputs, marked)


class _Recorder(TorchFunctionMode):
    """Runs one step and notes each torch call in it."""

    def __init__(self, network: Network, row: tuple[Tree, Tree], sites: Sequence[str]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.values: list[Any] = []
        self.from_inputs: set[int] = set()
        # By id: the tensor's node, and its version counter when that node was made.
        self._known: dict[int, tuple[int, int]] = {}
        self._alive: list[Any] = []
        self._paused = False
        for leaf in tree.leaves(row):
            self.from_inputs.add(self._add("input", _identity, (), {}, leaf))
        with self:
            output = network.run(*row, {name: partial(self._mark, name) for name in sites})
        self.outputs = tree.map_leaves(self._output, output.parts())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name in METADATA and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        refs, named_refs = map_arguments(self._refer, (args, kwargs))
        tensors = tensors_in((args, kwargs))
        versions = [tensor._version for tensor in tensors]
        result = func(*args, **kwargs)
        written = [x for x, version in zip(tensors, versions, strict=True) if x._version != version]
        if written:
            self._note_write(name, func, refs, named_refs, args, written)
        elif not tensors_in(result):
            if any(ref.node in self.from_inputs for ref in _refs_in((refs, named_refs))):
                raise UncapturableError  # Python may branch on what it has just read.
        elif not (args and result is args[0]):
            self._add(name, FASTER.get(func, func), refs, named_refs, result)
        return result

    def _note_write(
        self, name: str, func: Any, refs: Any, kwargs: Any, args: Any, written: list[Tensor]
    ) -> None:
        """An in-place call becomes a new node, which the tensor stands for from now on."""
        if not isinstance(refs[0], Ref) or any(tensor is not args[0] for tensor in written):
            raise UncapturableError
        if name == "copy" and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype):
            self._add("clone", _identity, refs[1:2], {}, args[0])
        else:
            self._add(name, partial(on_a_copy, func), refs, kwargs, args[0])

    def _mark(self, site: str, rows: Tensor) -> Tensor:
        self._paused = True
        marked = rows.clone()
        index = self._add("site", _identity, (self._refer(rows),), {}, marked)
        self.nodes[index] = replace(self.nodes[index], site=site)
        self.from_inputs.add(index)
        self._paused = False
        return marked

    def _output(self, part: Tensor) -> Ref:
        index = self._add("clone", _identity, (self._refer(part),), {}, part)
        self.from_inputs.add(index)
        return Ref(index)

    def _add(self, name: str, fn: Any, args: Any, kwargs: Any, result: Any) -> int:
        index, reads = len(self.nodes), tuple(ref.node for ref in _refs_in((args, kwargs)))
        self.nodes.append(Node(name, fn, args, kwargs, reads))
        self._alive.append(result)
        if not self.from_inputs.isdisjoint(reads):
            self.from_inputs.add(index)
        if isinstance(result, Tensor):
            if torch._C._functorch.is_functorch_wrapped_tensor(result):
                raise UncapturableError
            self.values.append(result.detach().clone())
            self._known[id(result)] = index, result._version
            return index
        self.values.append(None)
        for position, item in enumerate(result):
            if tensors_in(item):
                self._add("item", operator.getitem, (Ref(index), position), {}, item)
        return index

    def _refer(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor) or id(argument) not in self._known:
            return argument
        index, version = self._known[id(argument)]
        if argument._version != version:  # Views share a counter: it was written through another.
            raise UncapturableError
        return Ref(index)


def _generalise(small: _Recorder, large: _Recorder, index: int) -> Node:
    node, other = large.nodes[index], small.nodes[index]
    try:
        args, kwargs = map_arguments(_merge, (other.args, other.kwargs), (node.args, node.kwargs))
    except (ValueError, TypeError, KeyError, AttributeError) as error:  # They differ in structure.
        raise UncapturableError from error
    has_rows = index in large.from_inputs and large.values[index] is not None
    layout = _layout(small.values[index], large.values[index]) if has_rows else None
    return replace(node, args=args, kwargs=kwargs, layout=layout)


def _merge(small: Any, large: Any) -> Any:
    if small is large or _equal(small, large):
        return large
    if type(small) is int and small % SMALL == 0 and small // SMALL * LARGE == large:
        return PerRow(small // SMALL)
    raise UncapturableError


def _equal(small: Any, large: Any) -> bool:
    if isinstance(small, np.ndarray):
        return np.array_equal(small, large)
    return torch.equal(small, large) if isinstance(small, Tensor) else small == large


def _layout(small: Tensor, large: Tensor) -> Layout:
    """The inputs' rows are all equal, so under the right reading this value's rows are too."""
    shape = tuple(map(_merge, small.shape, large.shape))
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, PerRow)]
    if len(axes) == 1 and small.ndim == large.ndim and large.numel():
        before = large.shape[: axes[0]].numel()
        for outer in (before, before * shape[axes[0]].count):
            rows = large.reshape(outer, LARGE, -1).float()
            if torch.allclose(rows[:, :1], rows, rtol=1e-3, atol=1e-4, equal_nan=True):
                return Layout(shape, outer, large.numel() // LARGE)
    raise UncapturableError


def _identity(value: Tensor) -> Tensor:
    return value


def on_a_copy(func: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    copy = tensor.clone()
    func(copy, *args, **kwargs)
    return copy


def _found_in(arguments: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_arguments(lambda x: found.append(x) if isinstance(x, kind) else None, arguments)
    return found


tensors_in = partial(_found_in, kind=Tensor)
_refs_in = partial(_found_in, kind=Ref)
