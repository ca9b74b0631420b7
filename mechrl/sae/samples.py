"""Recorded activations as samples: split by episode, and streamed in a shuffled order."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.rollouts.rollout import Rollout
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.layout import SiteLayout

Read: TypeAlias = Literal["position", "flat"]

# Entries that are read at once, from steps all over the recording, and shuffled together.
POOL_ENTRIES = 8_000_000
STEPS_CHECKSUMMED = 64
# What bare activations are called in the rollout that is made of them.
UNNAMED = "activations"


class Batch(NamedTuple):
    """What a dictionary reads, and what it should write: the same, except for a transcoder."""

    x: Float[Tensor, "sample entry"]
    y: Float[Tensor, "sample target_entry"]

    def part(self, rows: Any) -> "Batch":
        x = self.x[rows]
        return Batch(x, x if self.y is self.x else self.y[rows])


@dataclass(frozen=True, eq=False)
class Samples:
    """The vectors at a site, one for each step and position, with a transcoder's targets."""

    rollout: Rollout
    source: SiteLayout
    target: SiteLayout

    @classmethod
    def of(cls, activations: Any, site: str | None, target: Any, read: Read) -> "Samples":
        """From a rollout and the names of sites, or from tensors with a row for each step."""
        if read not in get_args(Read):
            raise UnknownNameError("way to read a site", read, get_args(Read))
        if isinstance(activations, Agent):
            raise TypeError(
                "This takes activations, and not the agent: mechrl.record(agent, sites=[site])."
            )
        if isinstance(activations, Rollout):
            rollout, names = activations, [_chosen_site(activations, site), target]
            if not isinstance(target, str | None):
                raise TypeError("With a rollout, target= is the name of a recorded site.")
        else:
            if isinstance(target, str):
                raise TypeError("With a tensor of activations, target= is a tensor too.")
            names = [site or UNNAMED, None if target is None else f"{UNNAMED}'"]
            given = zip(names, (activations, target), strict=True)
            rollout = as_rollout({name: x for name, x in given if name})
        layouts = [_layout(rollout, name, read) for name in names if name]
        if layouts[0].positions != layouts[-1].positions:
            layouts = [replace(layout, axis=None) for layout in layouts]
        return cls(rollout, layouts[0], layouts[-1])

    @classmethod
    def read_by(cls, dictionary: Dictionary, activations: Any, target: Any = None) -> "Samples":
        """The samples at a dictionary's own sites."""
        if not isinstance(dictionary, Dictionary):
            raise TypeError(f"The dictionary comes first, but got {type(dictionary).__name__}.")
        wanted = [dictionary.source, dictionary.target]
        if isinstance(activations, Rollout):
            site, target = dictionary.source.site, dictionary.target.site
            found = cls.of(activations, site, target if dictionary.is_transcoder else None, "flat")
        elif dictionary.is_transcoder and target is None:
            raise ValueError("A transcoder is scored on a rollout, or on tensors with target=.")
        else:
            found = cls.of(activations, None, target, "flat")
        rollout, layouts = found.rollout, []
        for want, layout in zip(wanted, (found.source, found.target), strict=True):
            axis = rollout.channel_axis(rollout.site_column(str(layout.site)))
            layouts.append(want.found_at(str(layout.site), torch.Size(layout.shape), axis))
        return cls(rollout, *layouts)

    def __len__(self) -> int:
        return len(self.rollout) * self.source.positions.numel()

    def split(self, share: float, seed: int) -> tuple["Samples", "Samples"]:
        """Episodes to train on, and at least one other to test on."""
        episode = self.rollout.episode
        ids = episode.unique()
        if len(ids) < 2:
            raise NotApplicableError(
                "A dictionary is tested on episodes that it was not trained on, but there is only "
                "one. Record more, as with record(max_steps=...), or pass held_out=0."
            )
        count = min(max(round(share * len(ids)), 1), len(ids) - 1)
        is_held_out = torch.isin(episode, ids[permutation(len(ids), seed)[:count]])
        return self.part(~is_held_out), self.part(is_held_out)

    def unseen_by(self, dictionary: Dictionary) -> "Samples":
        """Without the episodes that a dictionary was trained on."""
        if dictionary.settings.get("origin") != self.origin:
            return self
        unseen = ~torch.isin(self.rollout.episode, torch.tensor(dictionary.settings["episodes"]))
        if not unseen.any():
            raise NotApplicableError(
                "The dictionary was trained on all of these episodes, so they would flatter it. "
                "Use a recording with another seed."
            )
        return self.part(unseen)

    def part(self, steps: Any) -> "Samples":
        return replace(self, rollout=self.rollout[steps])

    def read(self, steps: Int[Tensor, " step"] | slice) -> Batch:
        """Every position of some steps."""
        x = self._vectors(self.source, steps)
        return Batch(x, x if self.target == self.source else self._vectors(self.target, steps))

    def in_order(self, widest: int = 0) -> Iterator[tuple[slice, Batch]]:
        """All steps, so few at a time that `widest` numbers for each sample stay small."""
        entries = self.source.positions.numel() * max(widest, self.source.width, self.target.width)
        return ((steps, self.read(steps)) for steps in self.rollout.spans(4 * entries))

    def shuffled(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Batches without end, from number `start` on. Every step comes once before any returns."""
        each = self.source.positions.numel()
        batches = max(min(self._pool_size, len(self)) // batch_size, 1)
        steps = -(-batches * batch_size // each)
        number, skipped = divmod(start, batches)
        while True:
            pool = self.read(self._stream(number * steps, steps, seed))
            order = permutation(steps * each, seed, 1, number)
            for at in range(skipped, batches):
                rows = slice(at * batch_size, (at + 1) * batch_size)
                yield pool.part(rows if each == 1 else order[rows])
            number, skipped = number + 1, 0

    def draw(self, count: int, seed: int) -> Batch:
        """At most `count` different samples, from all over the recording."""
        each, count = self.source.positions.numel(), min(count, len(self))
        steps = -(-max(self._pool_size * (each > 1), count) // each)
        pool = self.read(permutation(len(self.rollout), seed, 2)[:steps])
        return pool.part(permutation(len(pool.x), seed, 3)[:count])

    @cached_property
    def origin(self) -> str:
        """Equal for two rollouts whose episodes of the same number start alike.

        Another way to act, or another checkpoint, may then repeat any part of an episode.
        """
        whole = self.rollout.whole
        if "seed" in whole.settings:
            return f"{whole.settings.get('env')} {whole.settings['seed']}"
        return Samples(whole[:STEPS_CHECKSUMMED], self.source, self.source).checksum()

    def checksum(self) -> str:
        steps = torch.linspace(0, len(self.rollout) - 1, STEPS_CHECKSUMMED).long()
        return f"{zlib.crc32(torch.cat(self.read(steps), dim=1).numpy().tobytes()):08x}"

    @property
    def _pool_size(self) -> int:
        return POOL_ENTRIES // max(self.source.width, self.target.width)

    def _stream(self, first: int, count: int, seed: int) -> Int[Tensor, " step"]:
        """A stretch of the steps in one random order, then in another, and so on."""
        total = len(self.rollout)
        epochs = range(first // total, (first + count - 1) // total + 1)
        orders = torch.cat([permutation(total, seed, 4, epoch) for epoch in epochs])
        return orders[first % total :][:count]

    def _vectors(self, layout: SiteLayout, steps: Tensor | slice) -> Float[Tensor, "sample entry"]:
        rows = self.rollout.column(self.rollout.site_column(str(layout.site)))[steps]
        vectors = layout.vectors(rows.float()).reshape(-1, layout.width)
        if not vectors.sum().isfinite():
            raise DivergedError(
                f"There is a NaN or an infinity in {layout.site!r}. Drop those steps, or record the "
                "site again."
            )
        return vectors


def as_rollout(activations: Mapping[str, Any]) -> Rollout:
    """Bare tensors as one episode."""
    tensors = {name: as_tensor(x) for name, x in activations.items()}
    first = next(iter(tensors.values()))
    if first.ndim < 2 or 0 in first.shape:
        raise ValueError(
            f"Activations need the shape (samples, ...), but have shape {tuple(first.shape)}."
        )
    return Rollout.from_tensors(tensors, torch.zeros(len(first), dtype=torch.long))


def permutation(count: int, *key: int) -> Int[Tensor, " count"]:
    """A random order that depends on the key alone, so that a run can start again anywhere."""
    return torch.from_numpy(np.random.default_rng(key).permutation(count))


def _chosen_site(rollout: Rollout, site: str | None) -> str:
    recorded: Sequence[str] = list(rollout.sites)
    if site is None and len(recorded) != 1:
        raise ValueError(f"Say which site to read with site=. The rollout has {recorded}.")
    return site or recorded[0]


def _layout(rollout: Rollout, site: str, read: Read) -> SiteLayout:
    if len(rollout) == 0:
        raise ValueError("The rollout has no steps: the mask or slice left none.")
    column = rollout.site_column(site)
    shape = tuple(rollout.columns[column].shape[1:])
    by_position = read == "position" and len(shape) > 1
    axis = rollout.channel_axis(column) if by_position else None
    return SiteLayout(column.removeprefix("sites/"), shape, axis)
