"""Steps of play with everything that goes with them, row by row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, overload, runtime_checkable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError, require_memory
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.layout import picture_axes
from mechrl.core.output import Output
from mechrl.core.sites import Site, as_site
from mechrl.core.tree import Tree
from mechrl.rollouts import concepts as labels
from mechrl.rollouts.shards import DiskColumn

BATCH_BYTES = 16_000_000


class Column(Protocol):
    """A tensor, or something on disk that gives one when indexed by rows."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, rows: Any, /) -> Tensor: ...


@runtime_checkable
class TeamPart(Protocol):
    """A teammate or a critic, which finds its own rows and columns in its team's rollout."""

    def view(self, rollout: "Rollout", /) -> "Rollout": ...


@dataclass(frozen=True, eq=False)
class Rollout:
    """One row per step: `rollout["gru"]` is a site, and `rollout[rows]` is a part of the rollout.

    Row t holds what the agent saw and remembered at step t, its activations, the action that it
    then took and the reward that followed.

    `columns` is keyed by `sites/<name>`, `concepts/<name>`, `outputs/<name>` or a bare name. `trees`
    gives the structure of "obs" and "state", with a column's name at each leaf. `rows` is the part
    of the columns that this rollout shows; None is all.
    """

    columns: Mapping[str, Column]
    trees: Mapping[str, Tree] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    agent: Agent | None = None
    rows: Int[Tensor, " step"] | None = None

    @classmethod
    def from_tensors(
        cls,
        activations: Mapping[str, Any],
        episode: Any,
        *,
        concepts: Mapping[str, Any] | None = None,
        obs: Tree = None,
        state: Tree = None,
        **columns: Any,
    ) -> "Rollout":
        """Data gathered elsewhere. Episodes may be interleaved, but each must be in time order.

        `columns` may hold `actions`, `rewards`, `terminated`, `truncated`, `mask` and `step`.
        """
        known = ("actions", "rewards", "terminated", "truncated", "mask", "step")
        for name in columns.keys() - known:
            raise UnknownNameError("column", name, known)
        ids = _episode_ids(episode)
        given = {
            name: part for name, part in {"obs": obs, "state": state}.items() if part is not None
        }
        columns |= grouped("sites", activations) | grouped("concepts", concepts or {})
        columns |= tree.named_leaves("obs", obs) | tree.named_leaves("state", state)
        tensors = {name: _one_row_per_step(name, x, len(ids)) for name, x in columns.items()}
        tensors = {"episode": ids, "step": count_within(ids)} | tensors
        return cls(tensors, {name: skeleton(name, part) for name, part in given.items()})

    def __len__(self) -> int:
        return self.columns["episode"].shape[0] if self.rows is None else len(self.rows)

    def __contains__(self, site: object) -> bool:
        return site in self.sites

    def __repr__(self) -> str:
        episodes = len(self.episode.unique())
        return f"Rollout({len(self):,} steps, {episodes:,} episodes, sites={list(self.sites)})"

    @overload
    def __getitem__(self, key: str | Site) -> Shaped[Tensor, "step *site"]: ...
    @overload
    def __getitem__(self, key: Any) -> "Rollout": ...
    def __getitem__(self, key: Any) -> "Tensor | Rollout":
        if isinstance(key, str | Site):
            site = as_site(key)
            return site.select(self.read(self.site_column(site.name)))
        if self.rows is None and isinstance(key, slice) and (key.step or 1) > 0:
            start, stop, step = key.indices(len(self))  # A long recording is read slice by slice.
            return replace(self, rows=torch.arange(start, max(start, stop), step))
        rows = torch.arange(len(self)) if self.rows is None else self.rows
        key = key if isinstance(key, slice) else as_tensor(key).cpu()
        if isinstance(key, Tensor) and key.dtype == torch.bool and key.shape != rows.shape:
            raise ValueError(f"The mask has shape {tuple(key.shape)}, for {len(self)} steps.")
        if isinstance(key, Tensor) and key.shape == rows.shape and len(key) > 2 and _is_0_or_1(key):
            raise ValueError("These indices are all 0 or 1. If they are a mask, make it boolean.")
        return replace(self, rows=rows[key].reshape(-1))

    def site_column(self, name: str) -> str:
        """The key of a recorded site. The observation and the state count as recorded."""
        is_input = name in self.columns and name.startswith(("obs", "state"))
        if is_input and f"sites/{name}" not in self.columns:  # As a site, it has the agent's edits.
            return name
        if f"sites/{name}" not in self.columns and self.agent and name in self.agent.sites:
            name = self.agent.sites.info(name).name
        if f"sites/{name}" not in self.columns:
            remedy = "Name it in record(sites=...), or add it with mechrl.replay."
            raise UnknownNameError("recorded site", name, self.sites, remedy)
        return f"sites/{name}"

    def channel_axis(self, column: str) -> int:
        """The axis of a row that holds channels: as the agent has it, or else by the row's rank."""
        shape, name = self.columns[column].shape[1:], column.removeprefix("sites/")
        if len(shape) < 2:
            return 0
        usual = len(shape) - 1
        if len(shape) == 3:  # A picture's colours may come last.
            usual = 2 if column.startswith("obs") and picture_axes(shape) == (0, 1) else 0
        return int(self.settings.get("channel_axes", {}).get(name, usual))

    def read(self, name: str) -> Tensor:
        """A whole column. One that is on disk is refused if it would not fit in memory."""
        if name not in self.columns:
            raise ValueError(f"This rollout has no {name}.")
        column = self.columns[name]
        if not isinstance(column, Tensor):
            size = len(self) * row_bytes(column)
            require_memory(size, f"Reading {name}", "Take rollout[rows] first, or use batches().")
        elif self.rows is not None:
            return column.index_select(0, self.rows)
        return column[slice(None) if self.rows is None else self.rows]

    def column(self, name: str) -> Column:
        """A column narrowed to this rollout's rows, and still unread if it is on disk."""
        column = self.columns[name]
        if self.rows is None:
            return column
        return Narrowed(column, self.rows)

    def apart(self) -> "Rollout":
        """These rows as a rollout of their own, which keeps the concepts that took the whole."""
        if self.rows is None:
            return self
        columns = {name: self.column(name) for name in self.columns}
        return replace(self, columns=grouped("concepts", self._to_the_end()) | columns, rows=None)

    def batches(self, site: str) -> Iterator[tuple[slice, Tensor]]:
        """A site's activations in order, a few megabytes at a time, each with its rows."""
        column = self.columns[self.site_column(site)]
        for rows in self.spans(row_bytes(column)):
            yield rows, column[rows if self.rows is None else self.rows[rows]]

    def spans(self, bytes_per_row: int) -> Iterator[slice]:
        size = max(BATCH_BYTES // max(bytes_per_row, 1), 1)
        return (slice(start, start + size) for start in range(0, len(self), size))

    @property
    def whole(self) -> "Rollout":
        """The rollout that this one is a part of."""
        return self if self.rows is None else replace(self, rows=None)

    @property
    def sites(self) -> dict[str, torch.Size]:
        """The recorded sites, each with the shape of one row."""
        return {name: self.columns[f"sites/{name}"].shape[1:] for name in self._group("sites")}

    @property
    def obs(self) -> Tree:
        """What the agent was called with, before its own normalisation."""
        if "obs" not in self.trees:
            raise ValueError("This rollout has no observations.")
        return tree.map_leaves(self.read, self.trees["obs"])

    @property
    def state(self) -> Tree:
        """The recurrent state with which each step began; None for an agent without memory."""
        return tree.map_leaves(self.read, self.trees.get("state"))

    @property
    def mask(self) -> Bool[Tensor, "step choice"] | None:
        return self.read("mask") if "mask" in self.columns else None

    @property
    def actions(self) -> Shaped[Tensor, "step *parts"]:
        """The actions as executed: sampled, and clipped to the action space."""
        return self.read("actions")

    @property
    def rewards(self) -> Float[Tensor, " step"]:
        return self.read("rewards")

    @property
    def teammate_rewards(self) -> Float[Tensor, "step teammate"]:
        """Each teammate's own reward, in a team's rollout."""
        return self.read("teammate_rewards")

    @property
    def terminated(self) -> Bool[Tensor, " step"]:
        return self.read("terminated")

    @property
    def truncated(self) -> Bool[Tensor, " step"]:
        """Where the environment cut its episode off. Where the recording did, neither flag is set."""
        return self.read("truncated")

    @property
    def episode(self) -> Int[Tensor, " step"]:
        return self.read("episode")

    @property
    def step(self) -> Int[Tensor, " step"]:
        """Each row's step in its episode, from 0."""
        return self.read("step")

    @property
    def outputs(self) -> Output:
        """The agent's logits, Q-values, value or raw Gaussian at each step."""
        parts: Tree = {name: self.read(f"outputs/{name}") for name in self._group("outputs")}
        return Output(**parts)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.obs, self.state, self.mask, self.step)

    @cached_property
    def concepts(self) -> Mapping[str, Tensor]:
        """Recorded labels, a vector observation's entries, the return-to-go and the time to the end."""
        found = {name: self.read(f"concepts/{name}") for name in self._group("concepts")}
        obs = tree.map_leaves(self.columns.__getitem__, self.trees.get("obs"))
        entries = labels.entry_names(obs, self.settings.get("obs_of", ""))
        leaves = {leaf: self.read(leaf).float() for leaf in {leaf for leaf, _ in entries.values()}}
        derived = {name: leaves[leaf][:, entry] for name, (leaf, entry) in entries.items()}
        derived |= self._to_the_end()
        return Concepts(found | {name: x for name, x in derived.items() if name not in found})

    def future(self, values: Any, steps: int) -> Float[Tensor, "step *label"]:
        """A concept's name, or any values by row, `steps` ahead. Past the episode's end it is NaN."""
        if isinstance(values, str) and self.rows is not None:
            return self.whole.future(values, steps)[self.rows]
        values = self.concepts[values] if isinstance(values, str) else values
        return labels.future(
            _one_row_per_step("values", values, len(self)), self.episode, self.step, steps
        )

    def _to_the_end(self) -> dict[str, Tensor]:
        whole = self.whole
        flags = [whole.read(name) for name in ("terminated", "truncated") if name in self.columns]
        if not flags or "rewards" not in self.columns:
            return {}
        timeline = (whole.episode, whole.step, torch.stack(flags).any(0))
        found = {
            "return_to_go": labels.sum_to_end(whole.rewards, *timeline),
            "time_to_end": labels.sum_to_end(torch.ones(len(whole)), *timeline) - 1,
        }
        return found if self.rows is None else tree.take(found, self.rows)

    def _group(self, group: str) -> list[str]:
        prefix = f"{group}/"
        return [name.removeprefix(prefix) for name in self.columns if name.startswith(prefix)]


@dataclass(frozen=True, eq=False)
class Narrowed:
    """Some rows of a column, which are read when they are asked for."""

    column: Column
    rows: Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows), *self.column.shape[1:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.column.dtype

    def __getitem__(self, rows: Any) -> Tensor:
        return self.column[self.rows[rows]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent these rows alone, or on disk just their places."""
        column, rows = self.column, self.rows
        while isinstance(column, Narrowed):
            rows = column.rows[rows]
            column = column.column
        own = (
            replace(column, stored=column.stored[rows])
            if isinstance(column, DiskColumn)
            else column[rows]
        )
        return Narrowed, (own, torch.arange(len(rows)))


class Concepts(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise UnknownNameError("concept", name, self)


def grouped(group: str, columns: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{group}/{name}": column for name, column in columns.items()}


def skeleton(name: str, values: Tree) -> Tree:
    """The structure of `values`, with each leaf's column name in its place."""
    return tree.map_named(lambda leaf_name, _: leaf_name, name, values)


def row_bytes(column: Column) -> int:
    return column.shape[1:].numel() * column.dtype.itemsize


def _is_0_or_1(indices: Tensor) -> bool:
    return indices.dtype != torch.bool and bool(((indices == 0) | (indices == 1)).all())


def _episode_ids(episode: Any) -> Int[Tensor, " step"]:
    ids = np.asarray(episode.cpu() if isinstance(episode, Tensor) else episode)
    if ids.ndim != 1 or len(ids) == 0 or (ids != ids).any():
        raise ValueError(
            f"episode= needs one id for each step and no NaN, but has shape {ids.shape}."
        )
    return torch.tensor(
        ids if ids.dtype.kind in "iu" else np.unique(ids, return_inverse=True)[1]
    ).long()


def count_within(episode: Int[Tensor, " step"]) -> Int[Tensor, " step"]:
    ordered, order = episode.sort(stable=True)
    steps = torch.arange(len(episode)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(steps).index_copy_(0, order, steps)


def _one_row_per_step(name: str, values: Any, steps: int) -> Tensor:
    tensor = as_tensor(values).detach().cpu()
    if tensor.shape[:1] != (steps,):
        raise ValueError(
            f"{name.rpartition('/')[2]!r} has shape {tuple(tensor.shape)}, but needs one row for "
            f"each of the {steps} steps."
        )
    return tensor
