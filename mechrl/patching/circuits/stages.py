"""Computing one site from the sites that feed it, with some of the edges between them removed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.inputs import Context, Inputs
from mechrl.engine.graph import Graph, Node, Ref, bind
from mechrl.engine.variants import CHUNK_ENTRIES
from mechrl.patching.circuits.nodes import OUTPUT
from mechrl.patching.parts import along, part_count

Values: TypeAlias = Mapping[str, Tensor]
# By the sender's site.
Incoming: TypeAlias = Mapping[str, Bool[Tensor, "sender receiver"]]


@dataclass(frozen=True, eq=False)
class Stage:
    """A receiver as a function of the `earlier` sites. `links` says which parts feed which.

    A hooked pass with the earlier sites replaced defines it. A `graph` runs only the calls in
    between, and with `masks_weights` removes edges from a layer's weights, all in one call.
    """

    agent: Agent
    receiver: str
    earlier: Sequence[str]
    read: Sequence[str]
    links: Incoming
    graph: Graph | None = None
    masks_weights: bool = False

    def compute(self, inputs: Inputs, values: Values) -> Any:
        """The receiver's activations, or the Output, if the earlier sites hold `values`."""
        if self.graph is None or len(inputs) == 1:  # A graph may hold a bare .squeeze().
            return self._on_hooks(inputs, values)
        known = self._known(values)
        for index in self._order:
            known[index] = self._graph.nodes[index].run(known, len(inputs))
        if self.receiver != OUTPUT:
            return known[self._graph.sites[self.receiver]]
        raw = self._graph.read_output(known.__getitem__, ())
        cache = {name: known[self._node_of(name)] for name in self.read}
        return self.agent.actions.complete(replace(raw, cache=cache or None), inputs.mask)

    def masked(self, inputs: Inputs, live: Values, ablated: Values, kept: Incoming) -> Any:
        """`compute`, with each part of the receiver seeing `ablated` where its edge is not kept."""
        if not kept:
            return self.compute(inputs, live)
        # An edge that does not exist may be anything, so let it make columns alike.
        filled = {s: x | (x.any(1, keepdim=True) & ~self.links[s]) for s, x in kept.items()}
        if all(bool((x == x[:, :1]).all()) for x in filled.values()):
            return self.seen_by(inputs, live, ablated, {s: x[:, 0] for s, x in filled.items()})
        if self.masks_weights and len(inputs) > 1:
            return self._through_weights(len(inputs), live, ablated, kept)
        return self._part_by_part(inputs, live, ablated, filled)

    def seen_by(self, inputs: Inputs, live: Values, ablated: Values, kept: Values) -> Any:
        """`compute`, with the same parts of each sender kept for the whole receiver."""
        mixed = {s: torch.where(self._along(x, s), live[s], ablated[s]) for s, x in kept.items()}
        return self.compute(inputs, {**live, **mixed})

    def _on_hooks(self, inputs: Inputs, values: Values) -> Any:
        carry = not self.agent.window
        edits = [Edit(s, partial(_rows_of, values[s]), carry=carry) for s in self.earlier]
        if self.receiver == OUTPUT:
            return self.agent.edited(*edits).run(inputs, self.read)
        return tree.leaves(self.agent.edited(*edits).run(inputs, [self.receiver]).cache)[0]

    def _part_by_part(
        self, inputs: Inputs, live: Values, ablated: Values, kept: Incoming
    ) -> Tensor:
        """One pass for each distinct set of incoming edges, several passes to a batch."""
        info, batch = self.agent.sites.info(self.receiver), len(inputs)
        columns, column_of = torch.cat([*kept.values()]).T.unique(dim=0, return_inverse=True)
        read = self.earlier if self.graph is None else self._senders
        widest = max(self.agent.sites[name].numel() for name in [*read, self.receiver])
        size = max(CHUNK_ENTRIES["cpu"] // (widest * batch), 1)
        result = None
        for start in range(0, len(columns), size):
            chunk = columns[start : start + size]
            shown = dict(zip(kept, chunk.split([len(x) for x in kept.values()], 1), strict=True))
            values = {}
            for s in read:
                x = live[s][None]
                if s in shown:
                    x = torch.where(self._along(shown[s][:, None], s), x, ablated[s])
                values[s] = x.expand(len(chunk), *live[s].shape).flatten(0, 1)
            rows = torch.arange(batch).repeat(len(chunk))
            # A graph reads no observation but through `values`, so spare it the copies.
            tiled = inputs[rows] if self.graph is None or len(rows) == 1 else Inputs(rows)
            each = self.compute(tiled, values).unflatten(0, (len(chunk), batch))
            own = along((column_of - start).clamp(0, len(chunk) - 1)[None, None], info)
            picked = each.gather(0, own.expand(1, *each.shape[1:]))[0]
            is_new = along(column_of >= start, info)
            result = picked if result is None else torch.where(is_new, picked, result)
        return torch.as_tensor(result)

    def _through_weights(self, batch: int, live: Values, ablated: Values, kept: Incoming) -> Tensor:
        """Right where each sender passes one linear layer, or none, and all else goes part by part.

        That is not assumed: `wiring` compares the result with `_part_by_part`.
        """
        now, other = self._known(live), self._known({**live, **ablated})
        # The values that come from one sender alone, and have not yet been through a layer.
        source = {self._graph.sites[sender]: sender for sender in kept}
        for index in self._order:
            node = self._graph.nodes[index]
            varying = [i for i in node.reads if i in source or i not in other or self._has_rows(i)]
            senders = {source.get(i) for i in varying}
            sender = senders.pop() if len(senders) == 1 else None
            if (
                sender
                and node.name in ("linear", "conv2d")
                and [Ref(*varying[:1])] == [node.args[0]]
            ):
                now[index] = _masked_layer(node, now, other, batch, kept[sender])
            elif sender or not varying:
                now[index], other[index] = node.run(now, batch), node.run(other, batch)
                source |= {index: sender} if sender else {}
            else:
                skips = {
                    i: self._skip(now[i], other[i], source[i], kept) for i in varying if i in source
                }
                now[index] = node.run(now | skips, batch)
        return now[self._graph.sites[self.receiver]]

    def _skip(self, now: Tensor, other: Tensor, sender: str, kept: Incoming) -> Tensor:
        """A value that goes round the layers, so that each part feeds the part of its number."""
        diagonal = self._along(kept[sender].diagonal(), sender).expand(self.agent.sites[sender])
        return torch.where(diagonal.reshape(now.shape[1:]), now, other)

    def _has_rows(self, index: int) -> bool:
        return self._graph.nodes[index].layout is not None

    def _along(self, values: Tensor, site: str) -> Tensor:
        return along(values, self.agent.sites.info(site))

    def _known(self, values: Values) -> dict[int, Any]:
        return {self._graph.sites[name]: values[name] for name in self._senders}

    def _node_of(self, name: str) -> int:
        return self._graph.sites[self.agent.sites.info(name).name]

    @property
    def parts(self) -> int:
        return 1 if self.receiver == OUTPUT else part_count(self.agent.sites.info(self.receiver))

    @property
    def _graph(self) -> Graph:
        assert self.graph is not None
        return self.graph

    @cached_property
    def _ends(self) -> list[int]:
        if self.receiver != OUTPUT:
            return [self._node_of(self.receiver)]
        return [*self._graph.output_nodes, *map(self._node_of, self.read)]

    @cached_property
    def _order(self) -> list[int]:
        return self._graph.upstream(self._ends, known=map(self._node_of, self.earlier))

    @cached_property
    def _senders(self) -> list[str]:
        """The earlier sites that the graph reads."""
        reads = {read for index in self._order for read in self._graph.nodes[index].reads}
        reads |= {*self._ends, *map(self._node_of, self.links)}
        return [name for name in self.earlier if self._node_of(name) in reads]


def _rows_of(values: Tensor, _: Tensor, context: Context) -> Tensor:
    return values[context.rows]


def _masked_layer(
    node: Node, now: Mapping[int, Any], other: Mapping[int, Any], batch: int, kept: Tensor
) -> Tensor:
    (x, weight, *rest), options = bind((node.args, node.kwargs), now, batch)
    senders, receivers = kept.shape
    # A recurrent cell stacks the rows of its gates, and a flattened channel has a run of columns.
    grid = weight.reshape(-1, receivers, senders, weight[0].numel() // senders)
    on = (grid * kept.T[..., None]).reshape(weight.shape)
    unbiased = [None, *rest[1:]] if rest else []
    others = {name: option for name, option in options.items() if name != "bias"}
    removed = node.fn(other[node.args[0].node], weight - on, *unbiased, **others)
    return node.fn(x, on, *rest, **options) + removed
