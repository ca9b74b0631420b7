"""Mastermind, with an optimal player for small boards and a consistent one for any."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.core.agent import Agent
from mechrl.rollouts.environments import Env
from mechrl.zoo.mastermind.environment import ENV_ID, UNUSED, Mastermind
from mechrl.zoo.solved import NEVER, OptimalPlayer, player

MOST_CODES_SOLVED = 27


def env(pegs: int = 2, guesses: int = 2, colours: int = 2) -> Callable[[], Env]:
    """A factory of boards of this size."""
    return partial(gym.make, ENV_ID, pegs=pegs, guesses=guesses, colours=colours)


def load(
    pegs: int = 2, guesses: int = 2, colours: int = 2, ties: str = "uniform", **options: Any
) -> Agent:
    """An optimal player with its true values. `ties` is "uniform" or "first"."""
    game = Mastermind(pegs, guesses, colours)
    if len(game.codes) > MOST_CODES_SOLVED:
        raise ValueError(
            f"Boards of up to {MOST_CODES_SOLVED} codes are solved, and this one has "
            f"{len(game.codes)}. mechrl.zoo.mastermind.consistent plays at any size."
        )
    options = {"name": "mastermind", **options}
    return player(OptimalPlayer(_solver(game), ties), env(pegs, guesses, colours), **options)


def consistent(pegs: int = 2, guesses: int = 2, colours: int = 2, **options: Any) -> Agent:
    """A player that guesses at random among the codes that fit the clues. It has no critic."""
    options = {"name": "consistent mastermind", "outputs": "logits", **options}
    module = _Consistent(Mastermind(pegs, guesses, colours))
    return player(module, env(pegs, guesses, colours), **options)


class _Consistent(nn.Module):
    def __init__(self, game: Mastermind) -> None:
        super().__init__()
        self.game = game

    def forward(self, obs: Float[Tensor, "batch cell"]) -> Float[Tensor, "batch code"]:
        possible = np.stack([self.game.possible(board) for board in obs.detach().numpy()])
        return torch.where(torch.from_numpy(possible), 0.0, NEVER)


def _solver(game: Mastermind) -> Callable[[Tensor], Tensor]:
    """Optimal action values. They depend only on the possible codes and the guesses left."""
    # For each guess, the other codes that give each answer, as the bits of a number.
    answers = [
        [_bits(game.clues(guess) == clue) & ~(1 << guess) for clue in set(game.clues(guess))]
        for guess in range(len(game.codes))
    ]

    @cache
    def action_values(possible: int, left: int) -> list[float]:
        def worth(guess: int) -> float:
            parts = [possible & codes for codes in answers[guess]] if left > 1 else []
            later = sum(x.bit_count() * max(action_values(x, left - 1)) for x in parts if x)
            return (game.guesses * (possible >> guess & 1) + later) / (
                possible.bit_count() or 1
            ) - 1

        return [worth(guess) for guess in range(len(game.codes))]

    def q(obs: Float[Tensor, "batch cell"]) -> Float[Tensor, "batch code"]:
        boards = obs.detach().numpy()
        left = (boards[:, :: game.pegs + 2] == UNUSED).sum(1).tolist()
        possible = [_bits(game.possible(board)) for board in boards]
        return torch.tensor(list(map(action_values, possible, left)))

    return q


def _bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
