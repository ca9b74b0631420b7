"""The five-cell Gridworld of Beechey, Smith and Şimşek (2023), and its optimal player."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.zoo.solved import OptimalPlayer, State, Transition, Walk, player

ENV_ID = "mechrl/Gridworld-v0"
MAX_STEPS, PRIZE = 200, 10.0
WIDTH, HEIGHT, BLOCKED = 2, 4, (0, 1)
MOVES = {"north": (0, 1), "east": (1, 0), "south": (0, -1), "west": (-1, 0)}


class Gridworld(Walk):
    """Two columns of four cells, one of them blocked. Each step costs 1, and the top row pays 10."""

    feature_names = ("x", "y")

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.array([WIDTH - 1, HEIGHT - 1], dtype=np.float32))
        self.action_space = spaces.Discrete(len(MOVES))

    def get_action_meanings(self) -> list[str]:
        return list(MOVES)

    def starts(self) -> list[tuple[float, State]]:
        return [(0.5, (0, 0)), (0.5, (1, 0))]

    def transitions(self, state: State, action: int) -> list[Transition]:
        dx, dy = list(MOVES.values())[action]
        x, y = state[0] + dx, state[1] + dy
        if (x, y) == BLOCKED or not (0 <= x < WIDTH and 0 <= y < HEIGHT):
            return [(1.0, state, -1.0, False)]
        ends = y == HEIGHT - 1
        return [(1.0, (x, y), PRIZE * ends - 1, ends)]


def load(**options: Any) -> Agent:
    """The one optimal policy, with its true values."""
    world, table = Gridworld(), torch.zeros(WIDTH, HEIGHT, len(MOVES))
    for x, y, action in np.ndindex(WIDTH, HEIGHT - 1, len(MOVES)):
        ((_, after, _, _),) = world.transitions((x, y), action)
        steps_left = HEIGHT - 1 - after[1] + (after == (0, 0))
        table[x, y, action] = PRIZE - 1 - steps_left

    def q(obs: Float[Tensor, "batch 2"]) -> Float[Tensor, "batch action"]:
        x, y = obs.long().T
        return table[x.clamp(0, WIDTH - 1), y.clamp(0, HEIGHT - 1)]

    return player(OptimalPlayer(q, "first"), env, **{"name": "gridworld", **options})


def env() -> gym.Env[Any, Any]:
    return gym.make(ENV_ID)


gym.register(ENV_ID, f"{__name__}:Gridworld", max_episode_steps=MAX_STEPS)
