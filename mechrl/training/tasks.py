"""An environment that draws one of several tasks at each reset."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from mechrl.rollouts.environments import Env, make_env

Source: TypeAlias = str | Callable[[], Env]
# Options for `reset`, a seed for it, or an environment of the task's own.
Task: TypeAlias = Mapping[str, Any] | int | Source


def has_own_env(task: Task) -> bool:
    return isinstance(task, str) or callable(task)


class TaskEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Plays each episode in a task drawn by `weights`, and names it in `info["task"]`.

    The array of weights is shared with the curriculum, so in one process it is always up to date.
    """

    def __init__(
        self, tasks: Mapping[str, Task], base: Source | None, weights: Float[np.ndarray, " task"]
    ) -> None:
        self.tasks, self.task_weights, self.task = tasks, weights, next(iter(tasks))
        self._base, self._generator = base, np.random.default_rng()
        self._opened: dict[str | None, Env] = {}
        # The environments whose random numbers go on from a seed that was drawn here.
        self._seeded: set[str | None] = set()
        opened = [self._open(name) for name in tasks]  # All now, so that a misfit shows at once.
        super().__init__(opened[0])

    def set_task_weights(self, weights: Float[np.ndarray, " task"]) -> None:
        self.task_weights[:] = weights

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator, self._seeded = np.random.default_rng(seed), set()
        ends = self.task_weights.cumsum()
        drawn = ends[:-1].searchsorted(self._generator.random() * ends[-1], side="right")
        self.task = list(self.tasks)[drawn]
        task, key = self.tasks[self.task], self._key(self.task)
        self.env = self._open(self.task)
        if isinstance(task, Integral):
            seed = int(task)
            self._seeded.discard(key)
        else:
            seed = None if key in self._seeded else int(self._generator.integers(2**31))
            self._seeded.add(key)
        if isinstance(task, Mapping):
            options = {**task, **(options or {})}
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, {**info, "task": self.task}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, "task": self.task}

    def close(self) -> None:
        for env in self._opened.values():
            env.close()

    def _key(self, name: str) -> str | None:
        return name if has_own_env(self.tasks[name]) else None

    def _open(self, name: str) -> Env:
        key = self._key(name)
        if key not in self._opened:
            source: Any = self._base if key is None else self.tasks[name]
            env = make_env(source) if isinstance(source, str) else source()
            if not isinstance(env, gym.Env):
                raise TypeError(f"The task {name!r} needs a gymnasium.Env, but got {env!r}.")
            first = next(iter(self._opened.values()), env)
            if _shapes(env) != _shapes(first):
                raise ValueError(
                    f"One agent plays every task, but {name!r} has the spaces {_shapes(env)}, and "
                    f"the first has {_shapes(first)}."
                )
            self._opened[key] = env
        return self._opened[key]


def _shapes(env: Env) -> tuple[Any, Any]:
    """The bounds of observations may differ between tasks."""

    def shape(space: gym.Space[Any]) -> Any:
        if isinstance(space, gym.spaces.Dict):
            return {key: shape(part) for key, part in space.items()}
        return space.shape

    return shape(env.observation_space), env.action_space
