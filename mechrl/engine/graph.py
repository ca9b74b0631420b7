"""A network's step as a list of torch calls that can be rerun in part, at any batch size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.core.tree import Tree

SiteEdits: TypeAlias = Mapping[str, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Ref:
    """An argument that is an earlier node's value."""

    node: int


@dataclass(frozen=True)
class PerRow:
    """An argument that is a multiple of the batch size."""

    count: int


@dataclass(frozen=True)
class Layout:
    """Where the rows are in a value: its shape as `(outer, batch, -1)` lines them up."""

    shape: tuple[int | PerRow, ...]
    outer: int
    row_size: int

    @property
    def batch_first(self) -> bool:
        return self.shape[0] == PerRow(1)

    def shape_for(self, batch: int) -> tuple[int, ...]:
        return bind(self.shape, {}, batch)

    def take(self, value: Tensor, batch: int, rows: Tensor) -> Tensor:
        if self.batch_first:
            return take_rows(value, rows)
        picked = value.reshape(self.outer, batch, -1).index_select(1, rows)
        return picked.reshape(self.shape_for(len(rows)))


@dataclass(frozen=True, eq=False)
class Node:
    """One call. `layout` is None for a tuple, or for a value that the inputs do not affect."""

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    reads: tuple[int, ...]
    site: str = ""
    layout: Layout | None = None

    def run(self, values: Mapping[int, Any], batch: int) -> Any:
        return self.fn(*bind(self.args, values, batch), **bind(self.kwargs, values, batch))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they ran. The first are the leaves of the observation and state.

    No node changes its arguments. Each requested site has a node of its own, which passes its value
    on batch first.
    """

    nodes: Sequence[Node]
    outputs: Mapping[str, Tree]
    sites: Mapping[str, int]

    def run(self, inputs: Inputs, edits: SiteEdits) -> dict[int, Any]:
        """The value of every node that an output or a site depends on."""
        values = dict(enumerate(tree.leaves((inputs.obs, inputs.state))))
        for index in self.upstream([*self.output_nodes, *self.sites.values()], known=values):
            node = self.nodes[index]
            value = node.run(values, len(inputs))
            values[index] = edits[node.site](value) if node.site in edits else value
        return values

    @property
    def output_nodes(self) -> list[int]:
        return [ref.node for ref in tree.leaves(self.outputs)]

    def read_output(self, value_of: Callable[[int], Tensor], sites: Sequence[str]) -> Output:
        cache = {name: value_of(self.sites[name]) for name in sites}
        return Output(
            **tree.map_leaves(lambda ref: value_of(ref.node), self.outputs), cache=cache or None
        )

    def downstream(self, start: int) -> set[int]:
        """`start` and every node that it affects."""
        affected = {start}
        for index in range(start + 1, len(self.nodes)):
            if not affected.isdisjoint(self.nodes[index].reads):
                affected.add(index)
        return affected

    def upstream(self, ends: Iterable[int], known: Iterable[int]) -> list[int]:
        """The nodes to run, in order, to get `ends` when the `known` ones are at hand."""
        needed, known = set(ends), set(known)
        for index in reversed(range(len(self.nodes))):
            if index in needed and index not in known:
                needed.update(self.nodes[index].reads)
        return sorted(needed - known)


def map_arguments(fn: Callable[..., Any], argument: Any, *others: Any) -> Any:
    """Apply `fn` to everything inside a call's arguments, slices' bounds included."""
    if isinstance(argument, tuple | list):
        parts = [map_arguments(fn, *part) for part in zip(argument, *others, strict=True)]
        return parts if isinstance(argument, list) else tuple(parts)
    if isinstance(argument, dict):
        return {key: map_arguments(fn, x, *(o[key] for o in others)) for key, x in argument.items()}
    if isinstance(argument, slice):
        bounds = [(each.start, each.stop, each.step) for each in (argument, *others)]
        return slice(*map_arguments(fn, *bounds))
    return fn(argument, *others)


def bind(arguments: Any, values: Mapping[int, Any], batch: int) -> Any:
    kind = type(arguments)
    if kind is Ref:
        return values[arguments.node]
    if kind is PerRow:
        return arguments.count * batch
    if kind is tuple:  # The usual case, which runs for every node of every chunk.
        return tuple([bind(argument, values, batch) for argument in arguments])
    if kind in (list, dict, slice) and arguments:
        return map_arguments(lambda argument: bind(argument, values, batch), arguments)
    return arguments


def take_rows(value: Tensor, rows: Tensor) -> Tensor:
    """`value[rows]` as one block copy per row, which keeps a channels-last map channels-last."""
    if value.ndim == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return value.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return value.index_select(0, rows)
