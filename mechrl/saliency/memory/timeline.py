"""Finding, in a recording, the steps before a row and others that can stand in for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.rollout import Rollout

PAIRS_CHECKED = 256


class Stack(NamedTuple):
    """Where an observation holds its frames: `width` entries of a batch's `axis` for each."""

    axis: int
    width: int
    newest_last: bool

    def frames(self, obs: Tensor) -> tuple[Tensor, ...]:
        """By lag."""
        frames = obs.split(self.width, self.axis)
        return frames[::-1] if self.newest_last else frames


@dataclass(frozen=True, eq=False)
class Timeline:
    """A rollout's rows in the order in which they were played."""

    whole: Rollout

    def __getitem__(self, rows: Int[Tensor, " row"]) -> Rollout:
        # Indexing the rollout would take rows that are all 0 or 1 for a mask.
        return replace(self.whole, rows=rows)

    @cached_property
    def order(self) -> Int[Tensor, " row"]:
        return time_order(self.whole.episode, self.whole.step)

    @cached_property
    def _place(self) -> Int[Tensor, " row"]:
        return self.order.argsort()

    def earlier(self, rows: Int[Tensor, " row"], lags: int) -> Int[Tensor, "row lag"]:
        """The rows that came before these. Lags that reach before an episode give its first."""
        episode, step = self.whole.episode, self.whole.step
        back = torch.minimum(torch.arange(lags + 1), step[rows, None])
        found = self.order[(self._place[rows, None] - back).clamp(min=0)]
        if (
            (episode[found] != episode[rows, None]) | (step[found] != step[rows, None] - back)
        ).any():
            raise ValueError(
                "This rollout lacks some of the steps before these rows. Pass recording[rows], "
                "which can reach the rest of its recording."
            )
        return found

    def elsewhere(self, rows: Int[Tensor, "row lag"], luck: Float[Tensor, " row"]) -> Tensor:
        """The same steps of another episode, or else another stretch of this one.

        That is when no other lasts so long, or when they are all alike.
        """
        ids, lengths = self.whole.episode[self.order].unique_consecutive(return_counts=True)
        own, steps = torch.searchsorted(ids, self.whole.episode[rows[:, 0]]), self.whole.step[rows]
        ordered, longest = (-lengths).sort(stable=True)
        count = torch.searchsorted(ordered, -steps[:, 0]).clamp(min=1)
        other = longest[(longest.argsort()[own] + 1 + (luck * (count - 1)).long()) % count]
        other = own if self._repeats_one_episode else other
        shift = torch.where(other == own, 1 + (luck * (lengths[own] - 1)).long(), 0)
        steps = (steps + shift[:, None]) % lengths[other, None]
        return self.order[(lengths.cumsum(0) - lengths)[other, None] + steps]

    @cached_property
    def _repeats_one_episode(self) -> bool:
        """As a greedy agent does in a game without chance."""
        step = self.whole.step[self.order]
        longest = self.order[(step.argmax() - step.max() + step).clamp(min=0)]
        chunks = zip(self.order.split(PAIRS_CHECKED), longest.split(PAIRS_CHECKED), strict=True)
        leaves = ((tree.leaves(self[a].obs), tree.leaves(self[b].obs)) for a, b in chunks)
        return all(all(map(torch.equal, *pair)) for pair in leaves)

    @cached_property
    def stack(self) -> Stack | None:
        """The frames that each observation shares with the one before it, if it does."""
        later = self.order[self.whole.step[self.order] > 0]
        later = later[:: len(later) // PAIRS_CHECKED + 1]
        if len(later) < 2:
            return None
        now, before = (self[rows].obs for rows in self.earlier(later, 1).T)
        if not isinstance(now, Tensor) or now.ndim < 2 or torch.equal(now, before):
            return None
        for axis, newest_last in product((1, now.ndim - 1), (True, False)):
            size = now.shape[axis]
            new, old = (now, before) if newest_last else (before, now)
            for width in (width for width in range(1, size // 2 + 1) if size % width == 0):
                kept = size - width
                if torch.equal(new.narrow(axis, 0, kept), old.narrow(axis, width, kept)):
                    return Stack(axis, width, newest_last)
        return None
