"""Going back in an environment that cannot be copied, by playing its episode again."""

import copy
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from mechrl.core import tree

# Games whose whole state is in their attributes, or in an emulator that can be saved.
COPYABLE_GAMES = (
    "ale_py.",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.toy_text.",
    "lbforaging.",
    "minigrid.",
    "mpe2.",
    "mechrl.zoo.",
)


class InexactError(ValueError):
    """An environment cannot be brought back to exactly where it was."""


@dataclass(frozen=True)
class History:
    """An episode so far. Without a seed, it began from the generator's state `luck`.

    `numbers` are the game's plain attributes, such as gravity, which a reset would not put back.
    """

    seed: int | None
    luck: Any
    options: Any
    actions: tuple[Any, ...] = ()
    checksum: int = 0
    numbers: Mapping[str, Any] = field(default_factory=dict)


class Replayable(gym.Wrapper[Any, Any, Any, Any]):
    """Notes how the episode began, the actions since, and a checksum of all that came back."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._start: History | None = None
        self._actions: list[Any] = []
        self._checksum = 0

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """This wrapper is no part of the recipe that makes the environment again."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        luck = copy.deepcopy(self.np_random) if seed is None else None
        obs, info = self.env.reset(seed=seed, options=options)
        self._start, self._actions = History(seed, luck, options), []
        self._checksum = checksum(obs)
        return obs, info

    def step(self, action: Any) -> Any:
        taken = copy.deepcopy(action)
        answer = self.env.step(action)
        self._actions.append(taken)
        self._checksum = checksum(answer[:4], self._checksum)
        return answer

    @property
    def history(self) -> History:
        if self._start is None:
            raise ValueError("Reset the environment before taking a snapshot of it.")
        numbers = {name: x for name, x in vars(self.unwrapped).items() if np.isscalar(x)}
        numbers.pop("render_mode", None)
        return replace(
            self._start, actions=tuple(self._actions), checksum=self._checksum, numbers=numbers
        )

    def replay(self, history: History) -> None:
        vars(self.unwrapped).update(history.numbers)
        if history.seed is None:
            self.np_random = copy.deepcopy(history.luck)
        self.reset(seed=history.seed, options=history.options)
        for action in history.actions:
            self.step(copy.deepcopy(action))
        vars(self.unwrapped).update(history.numbers)
        if self._checksum != history.checksum:
            raise InexactError(
                f"{type(self.unwrapped).__name__} did not repeat its {len(history.actions)} steps "
                "from the same start and actions. Reset it with a seed, draw all of its randomness "
                "from that, and change its state only after taking the snapshot."
            )


def is_copyable(game: Any) -> bool:
    return any(kind.__module__.startswith(COPYABLE_GAMES) for kind in type(game).__mro__)


def replayable(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """`env`, able to replay its episode unless it is of a kind that can be copied."""
    return (
        env if is_copyable(env.unwrapped) or env.has_wrapper_attr("_checksum") else Replayable(env)
    )


def checksum(values: Any, so_far: int = 0) -> int:
    for leaf in map(np.asarray, tree.leaves(values)):
        so_far = zlib.crc32(repr(leaf).encode() if leaf.dtype == object else leaf.tobytes(), so_far)
    return so_far
