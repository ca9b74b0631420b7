"""Many small changes to one batch, each scored by its effect on a target."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, islice
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.allocator import keep_freed_memory
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.targets import Target, checked, sites_read_by
from mechrl.engine.blocks import row_blocks, run_in_blocks, with_leaves
from mechrl.engine.capture import recall_or_capture
from mechrl.engine.changes import Changes, Entries, Replacements
from mechrl.engine.graph import Ref, SiteEdits
from mechrl.engine.rerun import Change, Rerun
from mechrl.engine.sparse import COPIES

# Entries in one tensor of a batch of variants: small enough to stay in a processor's cache, or large
# enough to fill a GPU.
CHUNK_ENTRIES = {"cpu": 1_000_000, "cuda": 128_000_000}
VARIANTS_CHECKED, CHECKED_TOGETHER = 4, 8

Run: TypeAlias = Callable[[Changes], Output]
GraphRun: TypeAlias = Callable[[Sequence[Change | Tensor], Int[Tensor, " variant"]], Output]


def chunk_entries(agent: Agent) -> int:
    return CHUNK_ENTRIES.get(agent.device.type, CHUNK_ENTRIES["cpu"])


def chunk_rows(agent: Agent, chunks: int = 1) -> int:
    """How many whole passes make up that many chunks."""
    widest = max(shape.numel() for shape in agent.sites.values())
    return max(chunks * chunk_entries(agent) // widest, 1)


class Variants:
    """Scores changes at `sites`, in memory that grows with neither the rows nor the variants.

    It reruns only what is downstream of a change where the step's graph can be captured and agrees
    with the hooks, and a full hooked pass otherwise. The results are the same.
    """

    def __init__(
        self,
        agent: Agent,
        inputs: Inputs,
        target: Target,
        sites: Sequence[str],
        carry: bool = False,
    ) -> None:
        keep_freed_memory()
        self.agent, self.inputs, self.carry = agent, inputs, carry
        self.measure = checked(target)
        self.read = {name: agent.sites.info(name).name for name in sites_read_by(target)}
        self.edit_context = agent.context(inputs)
        unchanged = cache(partial(run_in_blocks, agent, inputs))
        self.target_context = replace(self.edit_context, read_unedited=unchanged)
        self.edits: dict[str, list[Edit]] = {}
        for edit in agent.edits:
            self.edits.setdefault(agent.sites.info(edit.site.name).name, []).append(edit)
        self.sites = list(dict.fromkeys([*sites, *self.edits, *self.read.values()]))
        # What an agent's own edits leave in its memory takes a second pass, which hooks provide.
        needs_hooks = agent.recurrent and bool(agent.edits)
        # Asking for a site inside each recurrent layer unfuses it, so that half of it can be skipped.
        inside = [name for name in agent.sites if agent.sites.info(name).place.name.endswith(".h")]
        marked = list(dict.fromkeys([*self.sites, *inside]))
        self.graph = None if needs_hooks else recall_or_capture(agent.network, inputs, marked)

    def blocks(self) -> Iterator["Block"]:
        """The batch, in pieces whose activations fit in memory."""
        return (Block(self, rows) for rows in row_blocks(self.agent, len(self.inputs)))


class Block:
    """Some `rows` of the batch, with their `activations` and the target `before` any change."""

    @torch.no_grad()
    def __init__(self, variants: Variants, rows: slice | Tensor) -> None:
        self.variants, self.agent, self.rows = variants, variants.agent, rows
        self.inputs = variants.inputs[rows]
        self._source_rows = variants.edit_context.rows[rows]
        self._every_row = torch.arange(len(self.inputs), device=self._source_rows.device)
        self._prepared: dict[int, Any] = {}
        # A graph may hold a bare .squeeze(), so it is never run on one row.
        self.graph = variants.graph if len(self.inputs) > 1 else None
        if self.graph is not None:
            self.values = self.graph.run(self.inputs, self._edits(self._every_row))
            raw = self.graph.read_output(self.values.__getitem__, variants.sites)
            self.output = self._complete(raw, self._every_row)
            ends = self._every_row[[0, -1]]
            hooked = self.agent.run(self.inputs[ends], (), self._edit_context(ends))
            if not agree(replace(self.output, cache=None)[ends], hooked):
                self.graph = None
        if self.graph is None:
            sites = [*variants.sites, *variants.read]
            self.output = self.agent.run(self.inputs, sites, self._edit_context(self._every_row))
        self.activations = self.output.cache or {}
        self._target_context = variants.target_context
        if isinstance(rows, slice) and len(self.inputs) == len(variants.inputs):
            # The whole batch has just been run, so a target's baseline needs no pass of its own.
            own, read = replace(self.output, cache=None), self._target_context.read_unedited
            self._target_context = replace(
                self._target_context, read_unedited=lambda sites: read(sites) if sites else own
            )
        self.before = self.measure(self.output, self._every_row)

    @torch.no_grad()
    def effect_of(self, output: Output) -> Float[Tensor, " batch"]:
        """The change in the target if these rows gave `output`."""
        return self.measure(output, self._every_row) - self.before

    def replace_each(
        self, site: str, parts: Entries, source: Shaped[Tensor, "batch *site"]
    ) -> Float[Tensor, "batch part"]:
        """The change in the target when each part of a site takes its values from `source`."""
        return next(self.replace_in_turn([(site, parts, source)]))

    @torch.no_grad()
    def replace_in_turn(
        self, requests: Iterable[tuple[str, Entries, Tensor]]
    ) -> Iterator[Float[Tensor, "batch part"]]:
        """`replace_each` for many sites or sources, which share their checks against the hooks."""
        waiting = (
            Replacements(site, self.activations[site], parts, source, self._is_rectified(site))
            for site, parts, source in requests
        )
        while group := list(islice(waiting, CHECKED_TOGETHER)):
            runners = iter(self._runners([x.sample(VARIANTS_CHECKED) for x in group if len(x)]))
            for each in group:
                yield self._effects(each, *next(runners) if len(each) else (self._on_hooks, 1))

    def _is_rectified(self, site: str) -> bool:
        return self.graph is not None and self.only_into("relu", self.graph.sites[site]) is not None

    def _effects(self, replacements: Replacements, run: Run, size: int) -> Tensor:
        effects = self.before.new_zeros(len(self.inputs), len(replacements.entries))
        for start in range(0, len(replacements), size):
            chunk = replacements[start : start + size]
            after = self.measure(run(chunk), chunk.rows)
            effects[chunk.rows, chunk.parts] = after - self.before[chunk.rows]
        if not effects.isfinite().all() or not self.before.isfinite().all():
            raise DivergedError(
                f"The target is NaN or infinite, with or without a change at {replacements.site!r}."
            )
        return effects

    def _runners(self, samples: Sequence[Changes]) -> list[tuple[Run, int]]:
        """For each sample, the fastest way to run such variants that is right on it, and how many."""
        budget = chunk_entries(self.agent)
        if self.graph is not None and samples:
            reruns = [self._rerun([self.graph.sites[sample.site]]) for sample in samples]
            fast = Output.concatenate(list(map(self._on_graph, reruns, samples)))
            if agree(fast, self._on_hooks(*samples)):
                return [
                    (partial(self._on_graph, x), max(budget // x.widest_row, 2)) for x in reruns
                ]
            if len(samples) > 1:
                return [self._runners([sample])[0] for sample in samples]
        size = chunk_rows(self.agent) if self.agent.network.batched else 1
        return [(self._on_hooks, size)] * len(samples)

    @property
    def ends(self) -> list[int]:
        """The nodes of the graph that the target may read."""
        assert self.graph is not None
        return [
            *self.graph.output_nodes,
            *(self.graph.sites[x] for x in self.variants.read.values()),
        ]

    def sole_reader(self, node: int) -> int | None:
        """The next node, if nothing else sees this one's value: no other node, edit or target."""
        assert self.graph is not None
        readers = [x for x in self.values if node in self.graph.nodes[x].reads]
        if len(readers) != 1 or node in self.ends:
            return None
        return None if self.graph.nodes[readers[0]].site in self.variants.edits else readers[0]

    def only_into(self, name: str, node: int) -> int | None:
        """The operation of that name whose first argument is this node's value, and its only use."""
        assert self.graph is not None
        reader = self.sole_reader(node)
        if reader is None or self.graph.nodes[reader].args[:1] != (Ref(node),):
            return None
        if self.graph.nodes[reader].name in COPIES:
            return self.only_into(name, reader)
        return reader if self.graph.nodes[reader].name == name else None

    def on_graph(self, nodes: Sequence[int]) -> GraphRun:
        """`run(changed, rows)` for changes at these nodes of the graph. Check it on a sample."""
        rerun = self._rerun(nodes)
        return lambda changed, rows: self._complete(
            rerun.run(changed, rows, self._edits(rows)), rows
        )

    def on_picture(self, site: str, picture: Tensor, rows: Int[Tensor, " variant"]) -> Output:
        """A full pass on these rows of the block, with one part of their observation replaced."""
        inputs = with_leaves(self.inputs, {site: picture}, rows)
        return self.agent.run(inputs, list(self.variants.read), self._edit_context(rows))

    def _rerun(self, nodes: Sequence[int]) -> Rerun:
        assert self.graph is not None
        read = list(self.variants.read.values())
        return Rerun(self.graph, self.values, len(self.inputs), nodes, read, self._prepared)

    def _on_hooks(self, *changes: Changes) -> Output:
        """One full pass, with the variants of each of `changes` one after another."""
        rows = torch.cat([each.rows for each in changes])
        starts = accumulate((len(each.rows) for each in changes), initial=0)
        edits = (
            Edit(each.site, partial(each.written_from, start), carry=self.variants.carry)
            for each, start in zip(changes, starts, strict=False)
        )
        return self.agent.edited(*edits).run(
            self.inputs[rows], list(self.variants.read), self._edit_context(rows)
        )

    def _on_graph(self, rerun: Rerun, changes: Changes) -> Output:
        rows = changes.rows
        if len(rows) == 1:
            return self._on_hooks(changes)
        output = rerun.run([changes.made_to(self.values[rerun.starts[0]])], rows, self._edits(rows))
        if not self.variants.carry and self.agent.network.is_memory(changes.site):
            output = replace(output, state=tree.take(self.output.state, rows))
        return self._complete(output, rows)

    def _complete(self, raw: Output, rows: Int[Tensor, " variant"]) -> Output:
        cache = dict(raw.cache or {})
        cache |= {name: cache[site] for name, site in self.variants.read.items()}
        mask = None if self.inputs.mask is None else self.inputs.mask[rows]
        return self.agent.actions.complete(replace(raw, cache=cache or None), mask)

    def _edits(self, rows: Int[Tensor, " variant"]) -> SiteEdits:
        """The agent's own edits, by site."""

        def apply(edits: Sequence[Edit], activations: Tensor) -> Tensor:
            for edit in edits:
                activations = self.agent.apply_edit(edit, activations, self._edit_context(rows))
            return activations

        return {site: partial(apply, edits) for site, edits in self.variants.edits.items()}

    def _edit_context(self, rows: Int[Tensor, " variant"]) -> Context:
        return replace(self.variants.edit_context, rows=self._source_rows[rows])

    def measure(self, output: Output, rows: Int[Tensor, " variant"]) -> Float[Tensor, " variant"]:
        """The target, if these rows of the block gave `output`."""
        context = replace(self._target_context, rows=self._source_rows[rows])
        return self.variants.measure(output, context)


def agree(fast: Output, hooked: Output) -> bool:
    """Equal up to rounding. An action is left out where rounding could break a tie."""
    parts = [replace(x, action=None) if x.scores is not None else x for x in (fast, hooked)]
    pairs = zip(*(tree.leaves(output.parts()) for output in parts), strict=True)
    return all(
        a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-4, atol=1e-4)
        for a, b in pairs
    )
