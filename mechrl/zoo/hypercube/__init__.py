"""A walk between opposite corners of a cube of any size and dimension, and its optimal player."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.rollouts.environments import Env
from mechrl.zoo.solved import OptimalPlayer, State, Transition, Walk, player

ENV_ID = "mechrl/Hypercube-v0"
MAX_STEPS = 1000


class Hypercube(Walk):
    """`length` cells along each axis. Each step costs 1, and the far corner pays length x dimensions.

    Action 2i goes up axis i, and action 2i + 1 goes down it.
    """

    def __init__(self, length: int = 4, dimensions: int = 3) -> None:
        require_positive(length=length, dimensions=dimensions)
        if length == 1:
            raise ValueError("With length=1 the start is the goal. Use at least 2.")
        self.length, self.dimensions = length, dimensions
        self.observation_space = spaces.Box(0, length - 1, (dimensions,))
        self.action_space = spaces.Discrete(2 * dimensions)
        self.feature_names = tuple(f"x{axis}" for axis in range(dimensions))

    def get_action_meanings(self) -> list[str]:
        return [name + way for name in self.feature_names for way in "+-"]

    def starts(self) -> list[tuple[float, State]]:
        return [(1.0, (0,) * self.dimensions)]

    def transitions(self, state: State, action: int) -> list[Transition]:
        axis, down = divmod(action, 2)
        moved = min(max(state[axis] + (-1 if down else 1), 0), self.length - 1)
        after = (*state[:axis], moved, *state[axis + 1 :])
        ends = min(after) == self.length - 1
        return [(1.0, after, self.length * self.dimensions * ends - 1.0, ends)]


def load(length: int = 4, dimensions: int = 3, ties: str = "uniform", **options: Any) -> Agent:
    """An optimal player with its true values. `ties` is "uniform" or "first"."""

    def q(obs: Float[Tensor, "batch axis"]) -> Float[Tensor, "batch action"]:
        gains = torch.stack([1.0 * (obs < length - 1), -1.0 * (obs > 0)], dim=2).flatten(1)
        return dimensions - 1 + obs.sum(1, keepdim=True) + gains

    options = {"name": "hypercube", **options}
    return player(OptimalPlayer(q, ties), env(length, dimensions), **options)


def env(length: int = 4, dimensions: int = 3) -> Callable[[], Env]:
    """A factory of cubes of this size."""
    return partial(gym.make, ENV_ID, length=length, dimensions=dimensions)


gym.register(ENV_ID, f"{__name__}:Hypercube", max_episode_steps=MAX_STEPS)
