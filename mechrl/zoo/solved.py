"""What the small solved tasks share: a walk on a known model, and the optimal player."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.environments import Env

State = tuple[float, ...]
# The probability, the next state, the reward, and whether the episode ends there.
Transition = tuple[float, State, float, bool]
TIES = ("first", "uniform")
TIED_WITHIN = 1e-6
# A logit whose probability is exactly zero, for an action that is still legal when exploring.
NEVER = -1000.0


class Walk(gym.Env[np.ndarray, Any]):
    """A task that starts in one of a few states, and in which each action has one outcome."""

    state: State

    def starts(self) -> list[tuple[float, State]]:
        raise NotImplementedError

    def transitions(self, state: State, action: int) -> list[Transition]:
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        chances, states = zip(*self.starts(), strict=True)
        self.state = states[self.np_random.choice(len(states), p=chances)]
        return np.array(self.state, dtype=np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ((_, self.state, reward, ended),) = self.transitions(self.state, checked(self, action))
        return np.array(self.state, dtype=np.float32), reward, ended, False, {}


def checked(env: Env, action: Any) -> int:
    if not env.action_space.contains(action):
        raise ValueError(f"The action {action!r} is not in {env.action_space}.")
    return int(action)


class OptimalPlayer(nn.Module):
    """Takes the best action by `q`: the first of those that tie, or any of them at random."""

    def __init__(self, q: Callable[[Tensor], Tensor], ties: str) -> None:
        super().__init__()
        if ties not in TIES:
            raise UnknownNameError("way to break ties", ties, TIES)
        self.q, self.ties = q, ties

    def forward(self, obs: Float[Tensor, "batch feature"]) -> tuple[Tensor, Tensor]:
        q = self.q(obs)
        value = q.amax(1)
        best = q >= value[:, None] - TIED_WITHIN
        if self.ties == "first":
            best = functional.one_hot(best.byte().argmax(1), q.shape[1]).bool()
        return torch.where(best, 0.0, NEVER), value


def player(module: nn.Module, make: Callable[[], Env], **options: Any) -> Agent:
    """An agent that samples from `module`, and plays in `make()` unless told otherwise."""
    with make() as env:
        example = env.reset(seed=0)[0][None]
    options = {"outputs": ("logits", "value"), "env": make, "act": "sample", **options}
    return wrap_module(module, example, **options)
