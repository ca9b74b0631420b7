"""Running only what is downstream of a change."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxtyping import Int
from torch import Tensor

from mechrl.core.output import Output
from mechrl.engine.fusion import LinearOfMap, faster_nodes
from mechrl.engine.graph import Graph, Node, Ref, SiteEdits, bind
from mechrl.engine.regions import Region, follow_region
from mechrl.engine.sparse import RESHAPES, Sparse, follow

# A value that is held as its difference from the baseline.
Change: TypeAlias = Sparse | Region


class Rerun:
    """The part of a graph between some nodes and the outputs, over a baseline run's values."""

    def __init__(
        self,
        graph: Graph,
        baseline: Mapping[int, Any],
        batch: int,
        starts: Sequence[int],
        read: Sequence[str],
        prepared: dict[int, Any],
    ) -> None:
        self.graph, self.baseline, self.batch, self.read = graph, baseline, batch, read
        self.starts = starts
        self.affected: set[int] = set().union(*map(graph.downstream, starts))
        ends = [*graph.output_nodes, *(graph.sites[name] for name in read)]
        self.order = graph.upstream(ends, known={*starts, *baseline.keys() - self.affected})
        self.faster = faster_nodes(graph, self.order, ends, prepared)
        self._finished_after = _last_readers(graph, self.order, ends)

    @property
    def widest_row(self) -> int:
        """The most entries that a variant takes in any one value that it recomputes."""
        layouts = [self.graph.nodes[index].layout for index in (*self.starts, *self.order)]
        return max(layout.row_size for layout in layouts if layout is not None)

    def run(
        self, changed: Sequence[Change | Tensor], rows: Int[Tensor, " variant"], edits: SiteEdits
    ) -> Output:
        """The outputs when the starts are `changed`. `edits` apply to sites after them."""
        sparse: dict[int, Change] = {}
        values = _Values(self, sparse, rows)

        def keep(index: int, value: Any) -> None:
            (sparse if isinstance(value, Change) else values)[index] = value

        for start, value in zip(self.starts, changed, strict=True):
            keep(start, value)
        for index in self.order:
            node = self.graph.nodes[index]
            if node.site in edits:
                keep(index, edits[node.site](node.run(values, len(rows))))
            elif (followed := self._follow(index, node, sparse)) is not None:
                keep(index, followed)
            elif node.name not in RESHAPES:  # Those may copy, so they wait until they are read.
                keep(index, self.faster.get(index, node).run(values, len(rows)))
            for finished in self._finished_after.get(index, ()):  # Its memory is warm for the next.
                values.pop(finished, None)
        return self.graph.read_output(values.__getitem__, self.read)

    def _follow(self, index: int, node: Node, sparse: Mapping[int, Change]) -> Any:
        if not sparse:
            return None
        if isinstance(sparse.get(self.starts[0]), Region):
            return self._follow_region(index, self.faster.get(index, node), sparse)
        changed = [read for read in node.reads if read in self.affected]
        if len(changed) != 1 or node.args[:1] != (Ref(changed[0]),):
            return None
        if not isinstance(change := sparse.get(changed[0]), Sparse):
            return None
        # Only a sum may have another argument with rows, since its rule does not read it.
        has_rows = [read for read in node.reads if self.graph.nodes[read].layout is not None]
        if len(has_rows) > 1 and node.name != "add":
            return None
        args, kwargs = bind((node.args[1:], node.kwargs), self.baseline, self.batch)
        return follow(node, change, args, kwargs, self.baseline[index])

    def _follow_region(self, index: int, node: Node, sparse: Mapping[int, Change]) -> Any:
        reads = [node.args[0].node] if isinstance(node.fn, LinearOfMap) else node.reads
        varying = {x for x in reads if x in self.affected or self.graph.nodes[x].layout is not None}
        regions = {x: change for x in varying if isinstance(change := sparse.get(x), Region)}
        if not regions or len(regions) < len(varying):
            return None
        return follow_region(node, regions, self.baseline, self.baseline[index])


def _last_readers(graph: Graph, order: Sequence[int], ends: Sequence[int]) -> dict[int, list[int]]:
    """For each node, the values that nothing after it reads."""
    last = dict.fromkeys(ends, len(graph.nodes))
    for index in reversed(order):
        node = graph.nodes[index]
        when = last[index] if node.name in RESHAPES else index
        last |= {read: max(when, last.get(read, when)) for read in node.reads}
    finished: dict[int, list[int]] = {}
    for value, reader in last.items():
        finished.setdefault(reader, []).append(value)
    return finished


class _Values(dict[int, Any]):
    """Dense values for a batch of variants, made when a node first asks for them."""

    def __init__(self, rerun: Rerun, sparse: Mapping[int, Change], rows: Tensor) -> None:
        self.rerun, self.sparse, self.rows = rerun, sparse, rows

    def __missing__(self, index: int) -> Any:
        node = self.rerun.graph.nodes[index]
        if index in self.sparse:
            self[index] = self.sparse[index].dense()
        elif node.layout is not None and index not in self.rerun.affected:
            self[index] = node.layout.take(self.rerun.baseline[index], self.rerun.batch, self.rows)
        else:  # A reshape, or a constant, which may still be sized by the batch.
            self[index] = node.run(self, len(self.rows))
        return self[index]
