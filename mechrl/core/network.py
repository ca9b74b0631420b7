"""A surveyed module that can be run with a function at any of its sites."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.convention import learn_convention
from mechrl.core.detour import Detour, Visitor
from mechrl.core.inputs import Inputs, conform
from mechrl.core.output import Output
from mechrl.core.sites import Place, SiteInfo
from mechrl.core.step import Step
from mechrl.core.survey import RECURRENT_KINDS, survey
from mechrl.core.tap import Tap
from mechrl.core.tree import Tree
from mechrl.core.untrained import fresh_weights


class Network:
    """Hooks and a full forward pass: the definition of the right answer for every method.

    `example` is one row, with the initial state. Where `batched` is false, `run` takes one row.
    """

    def __init__(self, step: Step, example: Inputs) -> None:
        self.step, self.batched = learn_convention(step, example)
        self._example = example
        self.sites = survey(self.step, example, self.batched)
        self.detours: dict[str, Detour] = {}
        self._row_shapes = self._find_row_shapes()
        self._is_memory: dict[str, bool] = {}

    @property
    def example(self) -> Inputs:
        """On the module's device, even if that has changed since `wrap`."""
        return Inputs(*tree.to((self._example.obs, self._example.state), self.step.device))

    @property
    def recurrent(self) -> bool:
        return self._example.state is not None

    def conformed(self, name: str, given: Tree, device: torch.device) -> Tree:
        """An observation or a state ("obs" or "state") in the form of the example's."""
        return conform(name, given, getattr(self._example, name), device)

    def run(self, obs: Tree, state: Tree, visitors: Mapping[str, Visitor]) -> Output:
        """One step. Each visitor sees its site batch first, and returns it or a new tensor."""
        batch = tree.row_count(obs)
        output = self._run(obs, state, visitors, batch)

        def restore_batch_axis(part: Tensor, shape: torch.Size) -> Tensor:
            # A bare .squeeze() drops a batch of one, and a value often has an axis too many.
            return part if part.shape == (batch, *shape) else part.reshape(batch, *shape)

        parts = {
            name: tree.map_leaves(restore_batch_axis, part, self._row_shapes[name])
            for name, part in vars(output).items()
            if part is not None and name != "std"
        }
        if output.std is not None:  # It is often one vector for all rows.
            parts["std"] = output.std.expand_as(parts["mean" if "mean" in parts else "action"])
        return output.with_parts(**parts)

    def _run(self, obs: Tree, state: Tree, visitors: Mapping[str, Visitor], batch: int) -> Output:
        for detour in reversed(self.detours.values()):
            visitors = detour.reroute(visitors, self.sites)
        if not visitors:
            return self.step.run(obs, state)
        infos = [self.sites.info(name) for name in visitors]
        wanted = {info.place: (info, fn) for info, fn in zip(infos, visitors.values(), strict=True)}

        def visit(place: Place, raw: Tensor, *_: object) -> Tensor:
            if place not in wanted:
                return raw
            info, visitor = wanted[place]
            rows = info.to_rows(raw, batch)
            visited = visitor(rows)
            return raw if visited is rows else info.from_rows(visited, raw.shape)

        tap = Tap(self.step.modules, visit)
        modules = {info.module for info in infos if info.module is not None}
        scopes = {info.place.name.rpartition(".")[0] for info in infos if _is_operation(info)}
        output = self.step.run(obs, state, tap, modules, scopes)
        for info in infos:
            if tap.calls[info.place.name] != info.calls:
                raise RuntimeError(
                    f"The site {info.name!r} fired {tap.calls[info.place.name]} time(s) on this "
                    f"input, but {info.calls} on the example: the network branches on its data. "
                    "Use a site outside the branch."
                )
        return output

    def _find_row_shapes(self) -> Tree:
        batch = 2 if self.batched else 1
        rows = self.example[[0] * batch]
        parts = self._run(rows.obs, rows.state, {}, batch).parts()
        shapes = tree.map_leaves(
            lambda x: x.shape[1:] if x.shape[:1] == (batch,) else x.shape, parts
        )
        if "value" in parts and parts["value"].numel() == batch:
            shapes["value"] = torch.Size()
        if "state" in parts:
            shapes["state"] = tree.map_leaves(lambda leaf: leaf.shape[1:], rows.state)
        return shapes

    def is_memory(self, name: str) -> bool:
        """Whether the site is part of a recurrent layer, or is stored as it is in the next state."""
        name = next((each.target for each in self.detours.values() if name in each.names), name)
        if name not in self._is_memory:
            info = self.sites.info(name)
            self._is_memory[name] = (
                self.recurrent
                and info.kind != "input"
                and (info.kind in {"gate", *RECURRENT_KINDS} or self._shows_in_state(info))
            )
        return self._is_memory[name]

    def _shows_in_state(self, info: SiteInfo) -> bool:
        marker = torch.rand(1, *info.shape, generator=torch.Generator().manual_seed(0))

        def mark(rows: Tensor) -> Tensor:
            return marker.to(rows, copy=True) if rows.is_floating_point() else rows

        state = self.run(self.example.obs, self.example.state, {info.name: mark}).state
        stored = [leaf.cpu() for leaf in tree.leaves(state) if leaf.is_floating_point()]
        return any(torch.isin(marker.to(leaf), leaf).all() for leaf in stored)

    def untrained(self, seed: int) -> "Network":
        """The same network with fresh weights. The user's module keeps its own."""
        return self.with_weights(fresh_weights(self.step, self.sites, seed))

    def with_detour(self, detour: Detour) -> "Network":
        """The network with a detour's sites, in place of any earlier detour of that name."""
        if detour.name not in self.detours and any(name in self.sites for name in detour.names):
            raise ValueError(
                f"The agent has a site of its own named {' or '.join(detour.names)}. Give the "
                "splice another name=."
            )
        other = copy.copy(self)
        other.detours = {name: x for name, x in self.detours.items() if name != detour.name}
        other.detours[detour.name] = detour
        target = self.sites.info(detour.target).name
        other.sites = self.sites.with_inserted(detour.infos(self.sites), before=target)
        return other

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Network":
        other = copy.copy(self)
        other.step = replace(self.step, weights=weights)
        return other


def _is_operation(info: SiteInfo) -> bool:
    return info.module is None and info.kind != "input"
