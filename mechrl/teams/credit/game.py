"""A critic as games: one for each state with each of the rows that it is compared with."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mechrl.core import tree
from mechrl.core.allocator import keep_freed_memory
from mechrl.engine import kernels
from mechrl.engine.coalitions import Present, Worths, blocks
from mechrl.teams.credit.baselines import Reference
from mechrl.teams.credit.masks import Masks
from mechrl.teams.credit.subject import Leaves, Subject

MOST_ROWS, ENTRIES_AT_ONCE = 8192, 4_000_000
MOST_STATES, MOST_PAIRS = 2048, 65_536


class CriticGame:
    """A coalition's worth is the critic's value with everyone else's entries from the reference.

    `pool` holds the states' rows and then the reference's. A pair is a row of each.
    """

    def __init__(self, subject: Subject, reference: Reference, masks: Masks, states: slice) -> None:
        self.subject, self.masks, self.draws = subject, masks, reference.draws
        self.pool = {name: leaf[states] for name, leaf in subject.point.items()}
        first = next(iter(self.pool.values()))
        self.states, self.device = len(first), first.device
        others, picks = {name: reference.leaves[name] for name in masks.owned}, reference.picks
        if len(picks) > 1:
            used, picks = picks[states].unique(return_inverse=True)
            others = tree.take(others, used)
        self.pool |= {name: torch.cat([self.pool[name], x]) for name, x in others.items()}
        self.pooled = self.states + len(next(iter(others.values())))
        own = torch.arange(self.states, device=self.device)[:, None]
        pairs = torch.broadcast_tensors(own, self.states + picks.to(self.device))
        self.own, self.other = (each.flatten() for each in pairs)
        groups = masks.players // len(subject.keys)
        self.dead = None if subject.dead is None else subject.dead[states].repeat(1, groups)
        # With one baseline and nothing held, the empty coalition is the same in every game.
        holds = any(isinstance(x, Tensor) or x == masks.players for x in masks.owners.values())
        self._has_one_empty = picks.numel() == 1 and self.dead is None and not holds
        entries = sum(leaf.shape[1:].numel() for leaf in self.pool.values())
        self.rows = min(max(ENTRIES_AT_ONCE // entries, 2), MOST_ROWS)

    def __len__(self) -> int:
        return len(self.own)

    def __call__(self, pairs: slice, present: Present) -> Worths:
        count = pairs.stop - pairs.start
        if (
            not (self._has_one_empty and len(present) == 1 < present.shape[1])
            or present[0, 0].any()
        ):
            return self._run(self.inputs(pairs, present)).view(count, -1)
        # The one empty coalition comes first. It is the reference's row, which follows the states'.
        sources = functional.pad(self._sources_of(pairs, present[:, 1:]), (1, 0), value=self.states)
        found = self._run(self._gathered(sources))
        return torch.cat([found[:1].expand(count, 1), found[1:].view(count, -1)], dim=1)

    def _run(self, inputs: Leaves) -> Float[Tensor, " row"]:
        with _FasterLinear():
            return self.subject.run(inputs)

    def presence(self, pairs: slice, present: Present) -> Bool[Tensor, "pair coalition player"]:
        """The dead keep their own entries in every coalition, which gives them no credit."""
        own, present = self.own[pairs], present.to(self.device)
        present = present.expand(len(own), -1, -1)
        return present if self.dead is None else present | self.dead[own, None]

    def inputs(self, pairs: slice, present: Present) -> Leaves:
        """A fresh row for each coalition of each pair."""
        return self._gathered(self._sources_of(pairs, present))

    def _sources_of(self, pairs: slice, present: Present) -> Int[Tensor, "player+1 row"]:
        return self.sources(self.own[pairs], self.other[pairs], self.presence(pairs, present))

    def _gathered(self, sources: Int[Tensor, "player+1 row"]) -> Leaves:
        found = {}
        for name, owner in self.masks.owners.items():
            pool = self.pool[name]
            if isinstance(owner, int):  # Copying whole rows is several times faster than `where`.
                found[name] = pool.index_select(0, sources[owner])
            else:  # The reference's rows come last in the pool, so the highest is the pair's other.
                kept = self.masks.kept(name, self.states > sources.T)
                found[name] = torch.where(kept, pool[sources[-1]], pool[sources.amax(0)])
        return found

    def sources(
        self,
        own: Int[Tensor, " pair"],
        other: Int[Tensor, " pair"],
        present: Bool[Tensor, "pair coalition player"],
    ) -> Int[Tensor, "player+1 pair*coalition"]:
        """The row of the pool that each player's entries come from, and then nobody's."""
        shared = present[:1] if present.stride(0) == 0 else present
        kept = functional.pad(shared.permute(2, 0, 1), (0, 0, 0, 0, 0, 1), value=True)
        return torch.where(kept.contiguous(), own[:, None], other[:, None]).flatten(1)

    def by_draw(self, values: Float[Tensor, "pair *rest"]) -> Float[Tensor, "state draw *rest"]:
        return values.unflatten(0, (self.states, self.draws))


class _FasterLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and all(map(_is_plain, args[:2])):
            return kernels.linear(*args)
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def games(subject: Subject, reference: Reference, masks: Masks) -> Iterator[CriticGame]:
    """The states a block at a time, so that memory does not grow with states times draws."""
    reference.require(masks.owned)
    keep_freed_memory()
    for states in blocks(len(subject), min(MOST_PAIRS // reference.draws, MOST_STATES)):
        yield CriticGame(subject, reference, masks, states)
