"""Mastermind of any size, as Beechey and Şimşek (2025) lay it out."""

from collections import Counter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int

from mechrl.core.errors import require_positive
from mechrl.zoo.solved import State, Transition, checked

ENV_ID = "mechrl/Mastermind-v0"
PUBLISHED_SIZES = ("222", "333", "443", "453", "463")
UNUSED = -1
# Each code is an action.
MOST_CODES = 100_000


class Mastermind(gym.Env[np.ndarray, Any]):
    """Guess a hidden code. Each guess costs 1, and the right one pays as much as there are guesses.

    The observation has a row for each guess: the number of misplaced pegs, the pegs, and the number
    that are exactly right. It is flat, and unused cells hold -1. Action `a` puts the colour
    `a // colours**j % colours + 1` in place `j`.
    """

    def __init__(self, pegs: int = 2, guesses: int = 2, colours: int = 2) -> None:
        require_positive(pegs=pegs, guesses=guesses, colours=colours)
        if colours**pegs > MOST_CODES:
            raise ValueError(
                f"{pegs} pegs in {colours} colours make {colours**pegs:,} actions, and the limit is "
                f"{MOST_CODES:,}."
            )
        self.pegs, self.guesses, self.colours = pegs, guesses, colours
        self.codes = np.arange(colours**pegs)[:, None] // colours ** np.arange(pegs) % colours + 1
        self._colour_counts = (self.codes[..., None] == np.arange(1, colours + 1)).sum(1)
        self._known_clues: dict[int, np.ndarray] = {}
        self.board_shape = (guesses, pegs + 2)
        self.observation_space = spaces.Box(UNUSED, max(pegs, colours), (guesses * (pegs + 2),))
        self.action_space = spaces.Discrete(len(self.codes))
        cells = ("misplaced", *(f"peg{place + 1}" for place in range(pegs)), "exact")
        self.feature_names = tuple(f"guess{n + 1}_{cell}" for n in range(guesses) for cell in cells)

    def get_action_meanings(self) -> list[str]:
        return [" ".join(map(str, code)) for code in self.codes.tolist()]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.code = int(self.np_random.integers(len(self.codes)))
        ((_, self.state),) = self.starts()
        return np.array(self.state, dtype=np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        guess = checked(self, action)
        self.state, reward, ended = self._after(self.state, guess, self.clues(guess)[self.code])
        return np.array(self.state, dtype=np.float32), reward, ended, False, {}

    def starts(self) -> list[tuple[float, State]]:
        return [(1.0, (UNUSED,) * (self.guesses * (self.pegs + 2)))]

    def transitions(self, state: State, action: int) -> list[Transition]:
        """What may follow, given that every code that fits the board is as likely as any other."""
        clues = self.clues(action)[self.possible(np.array(state))].tolist()
        return [(n / len(clues), *self._after(state, action, x)) for x, n in Counter(clues).items()]

    def clues(self, guess: int) -> Int[np.ndarray, " code"]:
        """The answer that each code gives to a guess, as misplaced x (pegs + 1) + exact."""
        if guess not in self._known_clues:
            exact = (self.codes == self.codes[guess]).sum(1)
            shared = np.minimum(self._colour_counts, self._colour_counts[guess]).sum(1)
            self._known_clues[guess] = ((shared - exact) * (self.pegs + 1) + exact).astype(np.int16)
        return self._known_clues[guess]

    def possible(self, board: Float[np.ndarray, " cell"]) -> Bool[np.ndarray, " code"]:
        """The codes that fit every clue on a board."""
        fits = np.ones(len(self.codes), dtype=bool)
        for misplaced, *pegs, exact in board.reshape(self.board_shape).astype(int).tolist():
            if min(pegs) > 0:
                guess = sum((peg - 1) * self.colours**place for place, peg in enumerate(pegs))
                fits &= self.clues(guess % len(fits)) == misplaced * (self.pegs + 1) + exact
        return fits

    def _after(self, state: State, guess: int, clue: int) -> tuple[State, float, bool]:
        misplaced, exact = divmod(int(clue), self.pegs + 1)
        row, start = (misplaced, *self.codes[guess].tolist(), exact), state.index(UNUSED)
        board, is_right = (*state[:start], *row, *state[start + len(row) :]), exact == self.pegs
        return board, self.guesses * is_right - 1.0, is_right or board[-1] != UNUSED


gym.register(ENV_ID, f"{__name__}:Mastermind")
for _size in PUBLISHED_SIZES:
    _options = dict(zip(("pegs", "guesses", "colours"), map(int, _size), strict=True))
    gym.register(f"mechrl/Mastermind-{_size}-v0", f"{__name__}:Mastermind", kwargs=_options)
