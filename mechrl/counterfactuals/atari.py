"""Changes to any Atari game, and what those of Pong and Breakout share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals.changes import Change, draw, named

RAM_BYTES = 128


def set_ram(values: Mapping[int, Any]) -> Change:
    """Write bytes by their address, from 0 to 127."""
    for address in values:
        if address not in range(RAM_BYTES):
            raise ValueError(f"An address is 0 to {RAM_BYTES - 1}, but got {address!r}.")

    def write(game: Any, rng: np.random.Generator) -> None:
        for address, value in values.items():
            emulator(game).setRAM(address, within(draw(value, rng), range(256), "A byte"))

    return Change(named("set_ram", dict(values)), write)


def emulator(game: Any, title: str | None = None) -> Any:
    if not hasattr(game, "ale") or title not in (None, game._game):
        playing = getattr(game, "_game", type(game).__name__)
        raise ValueError(f"This change is for {title or 'Atari games'}, but the game is {playing}.")
    return game.ale


def within(value: int, allowed: range, what: str) -> int:
    if value not in allowed:
        raise ValueError(f"{what} is {allowed[0]} to {allowed[-1]}, but got {value}.")
    return value


def shift(ale: Any, what: str, by: int, addresses: tuple[int, ...], room: range) -> None:
    """Add to the bytes that hold a position. The first must stay in `room`, and the rest follow."""
    ram = ale.getRAM().tolist()
    if by and ram[addresses[0]] + by not in room:
        raise NotApplicableError(f"There is no room to move the {what} that far.")
    for address in addresses if by else ():
        ale.setRAM(address, min(max(ram[address] + by, room[0]), room[-1]))
