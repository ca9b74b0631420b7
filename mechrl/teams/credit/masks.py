"""Who owns each entry of a critic's input, and so what goes when a teammate is left out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.rollouts.team_env import STATE
from mechrl.teams.credit.subject import Leaves, Subject

PARTS = ("obs", "actions")
MASKS = ("slice", "entity")


@dataclass(frozen=True, eq=False)
class Masks:
    """`players` is the teammates, once for each group of parts. The next number means nobody.

    `owners` gives a leaf's player, or each entry's. Entries in `shown` also describe a second player,
    and stay only while both are present: a relative position gives either one away.
    """

    players: int
    owners: Mapping[str, int | Int[Tensor, "*entries"]]
    shown: Mapping[str, Int[Tensor, "*entries"]]

    @property
    def owned(self) -> list[str]:
        """The leaves that a baseline must supply."""
        owners = self.owners.items()
        return [name for name, x in owners if isinstance(x, Tensor) or x != self.players]

    def kept(
        self, name: str, present: Bool[Tensor, "row player+1"]
    ) -> Bool[Tensor, "row *entries"]:
        kept = present[:, self.owners[name]]
        return kept & present[:, self.shown[name]] if name in self.shown else kept

    def totals(self, entries: Leaves) -> Float[Tensor, "batch player"]:
        """Each player's sum. An entry with two players is halved."""
        first = next(iter(entries.values()))
        totals = torch.zeros(len(first), self.players + 1, dtype=torch.double)
        for name in self.owned:
            values = entries[name].reshape(len(first), -1).cpu().double()
            for owner in (self.owners[name], self.shown.get(name, self.owners[name])):
                index = torch.as_tensor(owner).cpu().flatten().expand(values.shape[1])
                totals.index_add_(1, index, values, alpha=0.5)
        return totals[:, :-1]


def masks_for(subject: Subject, groups: Collection[Collection[str]], mask: str) -> Masks:
    """A player for each teammate in each of `groups`. A part that is in none is held as it is."""
    if mask not in MASKS:
        raise UnknownNameError("mask", mask, MASKS)
    count = len(subject.keys)
    first = {part: number * count for number, group in enumerate(groups) for part in group}
    nobody = count * len(groups)
    owners: dict[str, int | Tensor] = dict.fromkeys(subject.point, nobody)
    for branch, by_teammate in subject.layout.items():
        # What a teammate remembers is part of what it has seen.
        part = "actions" if branch == "actions" else "obs"
        for place, key in enumerate(subject.keys if part in first else ()):
            owners |= dict.fromkeys(tree.leaves(by_teammate.get(key)), first[part] + place)
    shown: dict[str, Tensor] = {}
    if "obs" in first:
        described = _described(subject, first["obs"], nobody, mask)
        for name, players in described.items():
            if owners[name] == nobody:
                owners[name] = players
            else:
                owners[name] = torch.full_like(players, int(owners[name]))
                shown[name] = players.where(players != nobody, owners[name])
        _require_described(subject, described, shown, mask)
    return Masks(nobody, owners, shown)


def _described(subject: Subject, first: int, nobody: int, mask: str) -> dict[str, Tensor]:
    """For each leaf that `shows` names, the player that each entry describes."""
    found: dict[str, Tensor] = {}
    for key, places in subject.shows.items():
        if key not in subject.keys:
            raise UnknownNameError("teammate in shows=", key, subject.names)
        for holder, entries in places.items():
            if holder != STATE and holder not in subject.keys:
                raise UnknownNameError("observer in shows=", holder, [*subject.names, STATE])
            name = subject.layout["obs"].get(holder)
            if name is None or holder == key or (mask == "slice" and holder != STATE):
                continue
            if not isinstance(name, str):
                raise ValueError(
                    f"shows= indexes one array, but {holder}'s observation has several."
                )
            row = subject.point[name][0]
            players = found.setdefault(name, torch.full(row.shape, nobody, device=row.device))
            _mark(players.view(-1), entries, first + subject.keys.index(key), nobody, name)
    return found


def _mark(players: Tensor, entries: Any, player: int, nobody: int, name: str) -> None:
    try:
        index = entries if isinstance(entries, slice) else as_tensor(entries).to(players.device)
        is_free = (players[index] == nobody).all()
    except IndexError as error:
        raise ValueError(
            f"shows= does not fit {name}, of {len(players)} entries: {error}"
        ) from error
    if not is_free:
        raise ValueError(
            f"shows= gives some entry of {name} to two teammates. Choose one for each."
        )
    players[index] = player


def _require_described(
    subject: Subject, described: Collection[str], shown: Collection[str], mask: str
) -> None:
    state = subject.layout["obs"].get(STATE)
    if state is not None and not all(name in described for name in tree.leaves(state)):
        raise NotApplicableError(
            "The critic reads a global state, and nothing says which of its entries are whose. Pass "
            "shows={teammate: {'state': indices}}, or parts='actions' to hold the state as it is."
        )
    if mask == "entity" and not shown:
        raise NotApplicableError(
            "mask='entity' needs to know where each teammate shows in the others' observations. "
            "Pass shows={teammate: {observer: indices}}."
        )
