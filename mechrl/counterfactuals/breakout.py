"""Changes to Breakout. The wall has 6 rows and 18 columns, counted from its top left.

Distances are screen pixels, with y growing downwards. A distance or a score may be a range or a
list, from which one is drawn each time.
"""

from collections.abc import Callable
from math import isnan
from typing import Any

import numpy as np
from jaxtyping import Bool

from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals.atari import emulator, shift, within
from mechrl.counterfactuals.changes import Change, draw, named
from mechrl.counterfactuals.ram import turn_dial
from mechrl.rollouts import games

ROWS, COLUMNS = 6, 18
# From left to right, each strip of the wall and its bits. Two bits make a brick.
STRIPS = (
    (5, (6, 7)),
    (4, range(7, -1, -1)),
    (3, range(8)),
    (2, range(4, 8)),
    (1, range(7, -1, -1)),
    (0, range(6)),
)
HALVES = np.array(
    [[8 * (6 * strip + row) + bit for strip, bits in STRIPS for bit in bits] for row in range(ROWS)]
)[::-1]
# These are values in RAM.
BALL_X, BALL_Y, PADDLE_X = range(57, 200), range(24, 176), range(55, 192)
DIAL = 228_000, 772_000


def bricks(env: Any) -> Bool[np.ndarray, "row column"]:
    """Which bricks stand."""
    ram = emulator(env.unwrapped, "breakout").getRAM()
    return np.unpackbits(ram, bitorder="little")[HALVES[:, ::2]].astype(bool)


def set_bricks(wall: Any) -> Change:
    """Lay the wall anew: 6 by 18 booleans, or a function from the present wall to those."""
    return _rebuilt("set_bricks", lambda old, _: wall(old) if callable(wall) else wall)


def shift_bricks(columns: Any) -> Change:
    """Shift the wall to the right, with what leaves one side coming in at the other."""
    name = named("shift_bricks", columns)
    return _rebuilt(name, lambda wall, rng: np.roll(wall, draw(columns, rng), axis=1))


def mirror_bricks() -> Change:
    """Swap the wall's left and right."""
    return _rebuilt("mirror_bricks()", lambda wall, _: wall[:, ::-1])


def remove_bricks(rows: Any = None, columns: Any = None) -> Change:
    """Remove the bricks in these rows and columns, each a number or several. None means all."""
    removed = np.zeros((ROWS, COLUMNS), dtype=bool)
    removed[np.ix_(_lines(rows, ROWS, "A row"), _lines(columns, COLUMNS, "A column"))] = True
    name = named("remove_bricks", rows=rows, columns=columns)
    return _rebuilt(name, lambda wall, _: wall & ~removed)


def move_ball(dx: Any = 0, dy: Any = 0) -> Change:
    """Move the ball and keep its velocity."""

    def write(game: Any, rng: np.random.Generator) -> None:
        ale = emulator(game, "breakout")
        if isnan(games.breakout(ale.getRAM().tobytes())["ball_x"]):
            raise NotApplicableError("The ball is not in play.")
        shift(ale, "ball", draw(dx, rng), (99,), BALL_X)
        shift(ale, "ball", draw(dy, rng), (101,), BALL_Y)

    return Change(named("move_ball", dx=dx or None, dy=dy or None), write)


def move_paddle(dx: Any) -> Change:
    """Move the paddle, and its controller too, or the paddle would drift back."""

    def write(game: Any, rng: np.random.Generator) -> None:
        ale, by = emulator(game, "breakout"), draw(dx, rng)
        shift(ale, "paddle", by, (72,), PADDLE_X)
        # The game eases the paddle towards its last reading of the controller, which runs backwards.
        ale.setRAM(70, min(max(int(ale.getRAM()[70]) - by, 0), 255))
        turn_dial(ale, -by, *DIAL)

    return Change(named("move_paddle", dx=dx), write)


def set_score(score: Any) -> Change:
    """Set the score, from 0 to 999."""

    def write(game: Any, rng: np.random.Generator) -> None:
        digits = f"{within(draw(score, rng), range(1000), 'A score'):04}"
        for address, byte in zip((76, 77), bytes.fromhex(digits), strict=True):
            emulator(game, "breakout").setRAM(address, byte)

    return Change(named("set_score", score), write)


def _rebuilt(name: str, rebuild: Callable[[np.ndarray, np.random.Generator], Any]) -> Change:
    def write(game: Any, rng: np.random.Generator) -> None:
        wall = np.asarray(rebuild(bricks(game), rng), dtype=bool)
        if wall.shape != (ROWS, COLUMNS):
            raise ValueError(f"A wall has the shape {(ROWS, COLUMNS)}, but got {wall.shape}.")
        bits = np.unpackbits(game.ale.getRAM(), bitorder="little")
        bits[HALVES] = wall.repeat(2, axis=1)
        for address, byte in enumerate(np.packbits(bits, bitorder="little")[:36].tolist()):
            game.ale.setRAM(address, byte)

    return Change(name, write)


def _lines(given: Any, count: int, what: str) -> list[int]:
    lines = range(count) if given is None else np.ravel(given).tolist()
    return [within(line, range(count), what) for line in lines]
