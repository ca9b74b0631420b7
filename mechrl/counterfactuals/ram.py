"""Writing to an Atari game: the write must last, and must not be paid as a reward."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.emulator import NOOP, EmulatorState

# A byte that the game works out afresh is back within two frames. One that it eases towards a
# target, as a paddle's position, is back within twelve.
OVERWRITTEN_BY, DRIFTED_BY = slice(2, 4), 12
# As bytes, ALE's state begins with the paddles' dials, and ends with what it keeps to work out rewards.
DIAL, SCOREKEEPING = slice(4), slice(-72, -8)
DIAL_PER_PIXEL = 4010


class UnchangedError(NotApplicableError):
    """The game is already as a change would make it."""

    def __str__(self) -> str:
        return f"{self.args[0]} changes nothing in this state."


class UndoneError(NotApplicableError):
    """The game put back what a change wrote."""


def write_checked(game: Any, name: str, write: Callable[[], Any]) -> None:
    """Write, after looking ahead with and without the write. After an error the game is as it was."""
    ale, start = game.ale, EmulatorState.of(game)
    ram, state = ale.getRAM().copy(), ale.cloneState()
    try:
        write()
        written, changed = ale.getRAM().astype(int) - ram, ale.cloneState()
        if changed == state:
            raise UnchangedError(name)
        usual, ahead = _Ahead(game, start, state), _Ahead(game, start, changed)
        _require_lasting(name, written, ahead.ram - usual.ram)
        if ahead.reward != usual.reward:
            changed = _already_paid(changed, usual, ahead)
            if _Ahead(game, start, changed).reward != usual.reward:
                raise NotApplicableError(f"{name} would be paid as a reward in this state.")
    except Exception:
        start.load(game)
        raise
    start.load(game, changed)


def turn_dial(ale: Any, pixels: int, low: int, high: int) -> None:
    """Turn the player's controller, which a paddle follows. It has no effect beyond low and high."""
    state = ale.cloneState()
    turned = _read(state, DIAL).clip(low, high) + pixels * DIAL_PER_PIXEL
    ale.restoreState(_overwritten(state, DIAL, turned.clip(low, high)))


class _Ahead:
    """The next frames from `state` with no action: the RAM in each, and the first one's outcome."""

    def __init__(self, game: Any, start: EmulatorState, state: Any) -> None:
        start.load(game, state)
        self.reward, self.state = game.ale.act(NOOP), game.ale.cloneState()
        frames = [game.ale.getRAM().copy()]
        while len(frames) < DRIFTED_BY:
            game.ale.act(NOOP)
            frames.append(game.ale.getRAM().copy())
        self.ram = np.array(frames, dtype=int)


def _require_lasting(name: str, written: np.ndarray, later: np.ndarray) -> None:
    undone = (written != 0) & (later[OVERWRITTEN_BY] == 0).all(0)
    if np.abs(later[-1]).max() <= 1:
        undone |= (np.abs(written) > 1) | ((written != 0) & (later[-1] == 0))
    if undone.any():
        raise UndoneError(
            f"The game undoes {name}: byte {' and '.join(map(str, np.flatnonzero(undone)))} is back "
            f"within {DRIFTED_BY} frames. Write to what the game works it out from, or at another time."
        )


def _already_paid(state: Any, usual: _Ahead, ahead: _Ahead) -> Any:
    """ALE pays the rise over the score that it last saw, so tell it that it has seen this one."""
    windfall = ahead.reward - usual.reward
    theirs, ours, now = (_read(each, SCOREKEEPING) for each in (ahead.state, usual.state, state))
    return _overwritten(state, SCOREKEEPING, now + windfall * (theirs - ours == windfall))


def _read(state: Any, place: slice) -> np.ndarray:
    return np.frombuffer(state.serialize()[place], "<i4")


def _overwritten(state: Any, place: slice, numbers: np.ndarray) -> Any:
    data = bytearray(state.serialize())
    data[place] = numbers.astype("<i4").tobytes()
    return type(state)(bytes(data))
