"""A multi-agent game as one Gymnasium environment, with a joint action and a reward for the team."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from mechrl.core import tree
from mechrl.rollouts.joint import JointSpace, Space

# The entries of a team's observation that are not teammates.
ACTIVE, STATE, MASK = "active", "state", "mask"
TEAMMATE_REWARDS = "teammate_rewards"


@dataclass(frozen=True)
class Rules:
    """What a team wants of its game: the global state, whose masks, and whose rewards to leave out."""

    state: bool = False
    masked: Collection[str] = ()
    opponents: Collection[str] = ()


class Turn(NamedTuple):
    """What a game shows after a reset or a step, by teammate. With nobody `active`, it is over."""

    obs: Mapping[str, Any]
    active: Collection[str]
    infos: Mapping[str, Any]
    rewards: Mapping[str, float] = {}
    truncated: bool = False


class TeamEnv(gym.Env[Any, Any], ABC):
    """`game` with one observation, a dict by teammate, and one joint action.

    The observation's "active" marks those who act now, and a dead teammate sees zeros. The reward is
    the sum of the teammates' own, which are in the info.
    """

    def __init__(
        self, game: Any, sees: Mapping[str, Space], acts: Mapping[str, Space], rules: Rules
    ) -> None:
        self.game, self.rules, self.names = game, rules, tuple(sees)
        self.joint = JointSpace(acts)
        self.action_space = self.joint.space()
        self._masks_in_obs = {name for name, space in sees.items() if _holds_a_mask(space)}
        own = {
            name: space["observation"] if name in self._masks_in_obs else space  # type: ignore[index]
            for name, space in sees.items()
        }
        self._blank = {name: blank(space) for name, space in own.items()}
        self._counts = np.array([name not in rules.opponents for name in self.names])
        self.observation_space = spaces.Dict([*own.items(), (ACTIVE, spaces.MultiBinary(len(own)))])
        self.metadata, self.spec = getattr(game, "metadata", {}), getattr(game, "spec", None)

    @abstractmethod
    def begin(self, seed: int | None, options: Any) -> Turn: ...

    @abstractmethod
    def advance(self, actions: Mapping[str, Any]) -> Turn:
        """Take the actions of those who are active."""

    @property
    def unwrapped(self) -> Any:
        return self.game.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        turn = self.begin(seed, options)
        return self._observation(turn), dict(turn.infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        own = self.joint.split(torch.from_numpy(np.array(action))[None])
        turn = self.advance({n: _for_game(self.joint.own[n], own[n].numpy()[0]) for n in own})
        rewards = np.array([turn.rewards.get(name, 0.0) for name in self.names], dtype=float)
        is_over, info = not turn.active, {**turn.infos, TEAMMATE_REWARDS: rewards}
        ending = (is_over and not turn.truncated, is_over and turn.truncated)
        return self._observation(turn), float(rewards[self._counts].sum()), *ending, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def offers_masks(self) -> tuple[str, ...]:
        """The teammates for whom the game marks the legal actions. This resets it."""
        turn = self.begin(0, None)
        in_info = any(self._given_mask(turn, name) is not None for name in turn.active)
        return tuple(
            name
            for name, space in self.joint.own.items()
            if name in self._masks_in_obs or (in_info and not isinstance(space, spaces.Box))
        )

    def _observation(self, turn: Turn) -> dict[str, Any]:
        obs = dict(self._blank)
        for name, seen in turn.obs.items():
            obs[name] = seen["observation"] if name in self._masks_in_obs else seen
        obs[ACTIVE] = np.array([name in turn.active for name in self.names])
        if self.rules.state:
            obs[STATE] = self.global_state()
        if self.rules.masked:
            obs[MASK] = {name: self._mask(turn, name) for name in self.rules.masked}
        return obs

    def global_state(self) -> Any:
        try:
            return self.game.state()
        except (NotImplementedError, AttributeError) as error:
            raise ValueError(
                "The team reads a global state, but its game has no state(). If that is just the "
                "observations side by side, join them in the critic's function."
            ) from error

    def _given_mask(self, turn: Turn, name: str) -> Any:
        source = turn.obs if name in self._masks_in_obs else turn.infos
        return source.get(name, {}).get("action_mask")

    def _mask(self, turn: Turn, name: str) -> np.ndarray:
        given = self._given_mask(turn, name) if name in turn.active else None
        if given is None:
            space = self.joint.own[name]
            is_binary = isinstance(space, spaces.MultiBinary)
            return np.ones(spaces.flatdim(space) * (1 + is_binary), dtype=bool)
        mask = (np.concatenate(given) if np.ndim(given[0]) else np.asarray(given)).astype(bool)
        if not mask.any():
            raise ValueError(f"The action mask leaves {name} no legal action on its turn.")
        return mask


class Accompanied(gym.Env[Any, Any], ABC):
    """An environment with other agents inside it, who think faster for many copies at once."""

    @abstractmethod
    def prepare(self, copies: Sequence[Any]) -> None:
        """Let the others decide in all the `copies` that are about to be stepped."""


def blank(space: Space) -> Any:
    """An observation of zeros."""
    return tree.take(create_empty_array(space), 0)


def _holds_a_mask(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and set(space.keys()) == {"observation", "action_mask"}


def _for_game(space: Space, action: np.ndarray) -> Any:
    """Actions count from 0 here, and from the space's `start` there."""
    sent = np.asarray(action + getattr(space, "start", 0)).astype(space.dtype)
    return int(sent) if isinstance(space, spaces.Discrete) else sent
