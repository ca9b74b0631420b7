"""Clean states beside what ablation puts in their place, run with any nodes or edges removed."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.actions import ILLEGAL, advantages
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import DivergedError, UnknownNameError
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.targets import PerRow, Target
from mechrl.core.tree import Tree
from mechrl.engine.acting import spaced
from mechrl.engine.blocks import BLOCK_ENTRIES, row_blocks, run_in_blocks, run_rows, site_means
from mechrl.patching.circuits.nodes import OUTPUT, Edges, Nodes, hidden_sites, input_sites
from mechrl.patching.circuits.stages import Stage, Values
from mechrl.patching.circuits.wiring import wire
from mechrl.patching.parts import along


def divergence(output: Output, context: Context) -> PerRow:
    """KL from the unedited policy; without one, the squared change in advantages or in the action."""
    before = context.baseline
    if output.logits is not None or output.std is not None:
        return targets.kl(output, context)
    if output.q is None or before.q is None:
        change = torch.as_tensor(output.action).float() - torch.as_tensor(before.action)
    else:
        change = centred(output.q - before.q, before.q)
    return change.square().reshape(len(change), -1).sum(1)


def centred(change: Tensor, q: Tensor) -> Tensor:
    """A change in the Q-values `q`, less its mean over the legal actions, which moves no action."""
    legal = q > ILLEGAL
    return advantages(change, legal) * legal


class Pairs:
    """Clean states, each with a corrupt one or else with the "mean" or "zero" of every site."""

    def __init__(
        self,
        agent: Agent,
        clean: Any,
        corrupt: Any,
        sites: SiteNames | None,
        target: Target | None,
        state: Tree,
    ) -> None:
        self.agent, self.hidden = agent, hidden_sites(agent, sites)
        self.sites, self.read = [*input_sites(agent), *self.hidden], targets.sites_read_by(target)
        self.clean, self.episode = agent.inputs(clean, state), getattr(clean, "episode", None)
        self.partner = getattr(corrupt, "episode", None)
        self.value = corrupt if isinstance(corrupt, str) else "corrupt"
        if isinstance(corrupt, str) and corrupt not in ("mean", "zero"):
            raise UnknownNameError("ablation", corrupt, ("mean", "zero"), "Or pass corrupt states.")
        self.corrupt = None if isinstance(corrupt, str) else agent.inputs(corrupt, state)
        if self.corrupt is not None and len(self.corrupt) != len(self.clean):
            raise ValueError(
                f"Circuits pair states one to one, but got {len(self.clean)} clean and "
                f"{len(self.corrupt)} corrupt observations. pairs_by_action(rollout) builds both."
            )
        if self.value == "mean" and len(self.clean) < 2:
            raise ValueError("One state is its own mean. Pass more states, or a corrupt one.")
        self.held = self.constants() if self.corrupt is None else {}

    @cached_property
    def stages(self) -> list[Stage]:
        sample = Run(self, spaced(len(self)))
        return wire(self.agent, self.hidden, self.read, sample.inputs, sample.live, sample.ablated)

    @property
    def links(self) -> Edges:
        """The graph: for each two sites, which part of the one feeds which of the other."""
        return {(s, stage.receiver): x for stage in self.stages for s, x in stage.links.items()}

    def __len__(self) -> int:
        return len(self.clean)

    def constants(self) -> dict[str, Tensor]:
        """What an ablated node holds where there is no corrupt state, as in play."""
        means = site_means(self.agent, self.clean, self.sites)
        return {site: x * 0 for site, x in means.items()} if self.value == "zero" else means

    def part(self, rows: Int[Tensor, " pair"], held: Values | None = None) -> "Pairs":
        """Some of the pairs, with their own means unless they are to be `held` at others."""
        part = copy.copy(self)
        part.stages, part.clean = self.stages, self.clean[rows]
        part.corrupt = None if self.corrupt is None else self.corrupt[rows]
        part.episode = None if self.episode is None else self.episode[rows]
        part.partner = None if self.partner is None else self.partner[rows]
        part.held = dict(held or part.constants()) if self.held else {}
        return part

    def runs(self, scores: int = 0) -> Iterator["Run"]:
        """Blocks of pairs, smaller if each pair is to have a great many `scores`."""
        most = max(BLOCK_ENTRIES // max(scores, 1), 2)
        for block in row_blocks(self.agent, len(self)):
            for start in range(len(self))[block][::most]:
                yield Run(self, slice(start, min(start + most, block.stop)))

    def usual_target(self) -> Target:
        """As in a sweep: the preference for the corrupt action, or else for the agent's own."""
        if self.corrupt is None:
            return targets.preference
        return targets.toward(run_in_blocks(self.agent, self.corrupt))

    def settings(self, target: Target) -> dict[str, Any]:
        name = getattr(target, "__name__", "custom")
        return {"agent": self.agent.name, "target": name, "ablation": self.value}


class Run:
    """A block of pairs, with each site's `live` and `ablated` values."""

    @torch.no_grad()
    def __init__(self, pairs: Pairs, rows: slice | Tensor) -> None:
        self.pairs, self.inputs, agent = pairs, pairs.clean[rows], pairs.agent
        context = agent.context(pairs.clean)
        unedited = cache(torch.no_grad()(partial(self._unedited, rows)))
        self.context = replace(context, rows=context.rows[rows], read_unedited=unedited)
        output = run_rows(agent, pairs.clean, rows, [*pairs.sites, *pairs.read])
        self.live, read = self._activations(output), output.cache or {}
        self.output = replace(output, cache={site: read[site] for site in pairs.read} or None)
        self.corrupt_output = None
        if pairs.corrupt is not None:
            self.corrupt_output = run_rows(agent, pairs.corrupt, rows, [*pairs.sites, *pairs.read])
            self.ablated = self._activations(self.corrupt_output)
        else:  # Tokens, masks and counters have no mean, and stay as they are.
            self.ablated = {
                site: pairs.held[site].to(x).expand_as(x) if x.is_floating_point() else x
                for site, x in self.live.items()
            }

    def _unedited(self, rows: slice | Tensor, sites: tuple[str, ...]) -> Output:
        """Outputs in their places in the whole batch, where only this block's will be read."""
        place = torch.zeros(len(self.pairs), dtype=torch.long)
        place[rows] = torch.arange(len(self.inputs))
        if not sites:
            return self.output[place]
        return run_rows(self.pairs.agent, self.pairs.clean, rows, sites)[place]

    def _activations(self, output: Output) -> dict[str, Tensor]:
        cached = {site: (output.cache or {})[site] for site in self.pairs.sites}
        for site, x in cached.items():
            if not (x.sum().isfinite() or x.isfinite().all()):  # The sum is much quicker.
                raise DivergedError(f"{site!r} is NaN or infinite in some of these states.")
        return {site: x.float() if x.dtype == torch.uint8 else x for site, x in cached.items()}

    def measure(self, target: Target, output: Output) -> Float[Tensor, " batch"]:
        values = targets.checked(target)(output, self.context)
        if not values.isfinite().all():
            raise DivergedError("The target is NaN or infinite, with or without an ablation.")
        return values

    @torch.no_grad()
    def effect(self, target: Target, output: Output) -> Float[Tensor, " batch"]:
        return self.measure(target, output) - self.measure(target, self.output)

    @torch.no_grad()
    def gap(self, target: Target) -> Float[Tensor, " batch"]:
        """The effect of removing every edge."""
        return self.effect(target, self.pairs.stages[-1].compute(self.inputs, self.ablated))

    @torch.no_grad()
    def without_each_part(self, stage: Stage, sender: str, values: Values) -> Iterator[Any]:
        """The stage's receiver, with each part of the sender ablated in turn."""
        parts = torch.arange(len(stage.links[sender]), device=stage.agent.device)
        for part in parts:
            yield stage.seen_by(self.inputs, values, self.ablated, {sender: parts != part})

    @torch.no_grad()
    def with_edges(
        self, kept: Edges, values: Values | None = None, stages: Sequence[Stage] | None = None
    ) -> dict[str, Any]:
        """Every site, and the output, with only the edges `kept`. It can resume from `values`."""
        found = dict(values or self.live)
        for stage in self.pairs.stages if stages is None else stages:
            incoming = {sender: kept[sender, stage.receiver] for sender in stage.links}
            found[stage.receiver] = stage.masked(self.inputs, found, self.ablated, incoming)
        return found

    @torch.no_grad()
    def with_nodes(self, kept: Nodes, inputs: Values | None = None) -> dict[str, Any]:
        """The same with only the nodes `kept` at the sites that it names, from other `inputs`."""
        found: dict[str, Any] = {**self.live, **(inputs or {})}
        for stage in self.pairs.stages:
            site = stage.receiver
            is_clean = site != OUTPUT and all(found[s] is self.live[s] for s in stage.links)
            value = self.live[site] if is_clean else stage.compute(self.inputs, found)
            if site != OUTPUT and site in kept:
                mask = along(kept[site], self.pairs.agent.sites.info(site))
                value = torch.where(mask, value, self.ablated[site])
            found[site] = value
        return found
