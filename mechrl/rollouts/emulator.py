"""Saving all of an Atari emulator, which is more than its own `cloneState` saves."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

NOOP = 0
# How C++ prints a Mersenne Twister: 624 words and, with GNU's library, its place among them.
TWISTER = re.compile(rb"(?:\d+ ){623,}\d+")
TWISTER_WORDS = 624


@dataclass(frozen=True)
class EmulatorState:
    """ALE's state with its generator, the screen, and the action that is about to stick.

    ALE keeps the last action outside its state, and has no call to read or set it. It matters only
    for the `stuck` frames that the generator has already doomed to repeat it.
    """

    state: Any
    screen: np.ndarray
    stuck: int
    held: int

    @classmethod
    def of(cls, game: Any) -> "EmulatorState":
        ale = game.ale
        state, screen = ale.cloneState(include_rng=True), _screen(game)
        stuck = _frames_about_to_stick(state, ale.getFloat("repeat_action_probability"))
        if not stuck:
            return cls(state, screen, 0, NOOP)
        truth = _after(ale, NOOP, stuck)
        for action in [NOOP, *(each.value for each in game._action_set)]:
            guess = cls(state, screen, stuck, action)
            guess.load(game)
            if _after(ale, NOOP, stuck) == truth:
                guess.load(game)
                return guess
        raise ValueError(
            "The emulator is repeating an action that cannot be recovered, as a continuous one "
            "cannot. Make the game with repeat_action_probability=0."
        )

    def load(self, game: Any, changed: Any = None) -> None:
        """Go back, or to `changed`: a state without a generator that stands in for the saved one."""
        ale = game.ale
        if self.stuck:
            ale.restoreState(self.state)
            _after(ale, self.held, self.stuck + 1)
        ale.restoreState(self.state)
        if changed is not None:
            ale.restoreState(changed)
        game.render = _Render(game, ale.getEpisodeFrameNumber(), ale.getRAM(), self.screen)


@dataclass(frozen=True, eq=False)
class _Render:
    """A restored emulator shows a stale screen until its next frame, so this shows the saved one."""

    game: Any
    frame: int
    ram: np.ndarray
    screen: np.ndarray

    @property
    def is_current(self) -> bool:
        ale = self.game.ale
        return ale.getEpisodeFrameNumber() == self.frame and np.array_equal(ale.getRAM(), self.ram)

    def __call__(self) -> np.ndarray | None:
        if self.is_current and self.game.render_mode == "rgb_array":
            return self.screen.copy()
        return type(self.game).render(self.game)


def _screen(game: Any) -> np.ndarray:
    is_stale = isinstance(game.render, _Render) and game.render.is_current
    return game.render.screen if is_stale else game.ale.getScreenRGB()


def _after(ale: Any, action: int, frames: int) -> bytes:
    for _ in range(frames):
        ale.act(action)
    return ale.cloneState().serialize()


def _frames_about_to_stick(state: Any, chance: float) -> int:
    """Read ahead in the emulator's generator, which makes a draw for each player in each frame."""
    if not 0 < chance < 1:
        return 0
    words = np.array(TWISTER.findall(state.serialize())[-1].split(), dtype=np.uint32)
    place = int(words[-1]) if len(words) > TWISTER_WORDS else TWISTER_WORDS
    twister = np.random.MT19937(0)
    twister.state = {
        "bit_generator": "MT19937",
        "state": {"key": words[:TWISTER_WORDS], "pos": place},
    }
    frames = 0
    while twister.random_raw(2)[0] / 2**32 < chance:
        frames += 1
    return frames
