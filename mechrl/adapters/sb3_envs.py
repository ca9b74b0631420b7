"""One environment that shows an agent what its Stable-Baselines3 training pipeline did."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import AtariWrapper, EpisodicLifeEnv
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from mechrl.adapters.sb3_observations import Key, map_parts, parts_of
from mechrl.rollouts.environments import Env, is_atari, make_env

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"

# A file may name only these, since building any class that it names would run code of its choice.
_ALLOWED_WRAPPERS = {
    "stable_baselines3.common.atari_wrappers": ("AtariWrapper",),
    "sb3_contrib.common.wrappers": ("TimeFeatureWrapper",),
    "gymnasium.wrappers": (
        *("ClipAction", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
        *("GrayscaleObservation", "RescaleAction", "ResizeObservation", "TimeLimit"),
    ),
    "minigrid.wrappers": (
        *("FlatObsWrapper", "FullyObsWrapper", "ImgObsWrapper", "OneHotPartialObsWrapper"),
        *("RGBImgObsWrapper", "RGBImgPartialObsWrapper"),
    ),
}


def allowed_wrapper(path: str) -> Any:
    """The class with this dotted name, or None if it is not on the list."""
    home, _, name = path.rpartition(".")
    for module, names in _ALLOWED_WRAPPERS.items():
        if name in names and f"{home}.".startswith(f"{module}."):
            return getattr(importlib.import_module(module), name)
    return None


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the training environment was built. Call it with an id to build one like it.

    `shapes` is what the agent observes. `means` holds the statistics of a VecNormalize.
    `obstacle` says why the environment cannot be rebuilt, if it cannot.
    """

    env_id: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[tuple[Any, Mapping[str, Any]]] = ()
    frames: int = 1
    channels_order: Mapping[Key, str | None] = field(default_factory=dict)
    means: Mapping[Key, np.ndarray] = field(default_factory=dict)
    shapes: Mapping[Key, tuple[int, ...]] = field(default_factory=dict)
    obstacle: str = ""

    def __call__(self, env_id: str) -> Env:
        if self.obstacle:
            raise ValueError(self.obstacle)
        env = self._open(env_id)
        for wrapper, options in self.wrappers:
            env = wrapper(_Scoreboard(env) if wrapper is AtariWrapper else env, **options)
        env = self.stack(env)
        self._require_fit(env, env_id)
        return _WholeGame(env) if env.has_wrapper_attr("scoreboard") else env

    def stack(self, env: Env) -> Env:
        """`env` with the agent's frame stack, if it has one: the last step of your own factory."""
        return env if self.frames == 1 else _FrameStack(env, self)

    def _open(self, env_id: str) -> Env:
        skips = any(
            wrapper is AtariWrapper and options.get("frame_skip") != 1
            for wrapper, options in self.wrappers
        )
        # Most ids skip frames themselves, which is right only if training used that very id.
        defaults = {"frameskip": 1} if skips and env_id != self.env_id else {}
        try:
            return make_env(env_id, **(defaults | dict(self.env_kwargs)))
        except TypeError as error:
            raise ValueError(f"{env_id} is not like the agent's environment: {error}") from error

    def _require_fit(self, env: Env, env_id: str) -> None:
        given = {key: part.shape for key, part in parts_of(env.observation_space).items()}
        for key, shape in self.shapes.items():
            if given.get(key) == shape:
                continue
            remedy = (
                "Check the id, or pass a function that makes the environment with its wrappers."
            )
            if len(shape) == 3 and given.get(key) == (shape[2], *shape[:2]):
                remedy = "Its images have channels first: load the agent with channels_last=False."
            elif is_atari(env) and len(shape) == 3 and not self.wrappers:
                config = {"env_wrapper": ATARI_WRAPPER, "frame_stack": shape[2]}
                remedy = f"If it was trained with make_atari_env, load it with config={config}."
            env.close()
            raise ValueError(
                f"The agent does not fit {env_id}: it expects {key or 'observations'} of shape "
                f"{shape}, but gets {given.get(key) or env.observation_space}. {remedy}"
            )


class _FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """VecFrameStack for one environment: frames are joined along an axis that they already have."""

    def __init__(self, env: Env, recipe: Recipe) -> None:
        super().__init__(env)
        self.axes: dict[Key, int] = {}
        self.blank: dict[Key, np.ndarray] = {}
        stacked = map_parts(lambda *part: self._add_part(recipe, *part), env.observation_space)
        self.observation_space = spaces.Dict(stacked) if isinstance(stacked, dict) else stacked
        self.frames = dict(self.blank)

    def _add_part(self, recipe: Recipe, key: Key, frame: spaces.Box) -> spaces.Box:
        mean, order = recipe.means.get(key), recipe.channels_order.get(key)
        # Frames normalised before stacking were padded with zeros, which are the mean out here.
        if mean is not None and mean.shape == frame.shape:
            blank, order = mean.astype(np.result_type(frame.dtype, np.float32)), order or "last"
        else:
            blank = np.zeros(frame.shape, frame.dtype)
        self.axes[key] = StackedObservations.compute_stacking(recipe.frames, frame, order)[3]
        self.blank[key], low, high = (
            np.concatenate([part] * recipe.frames, self.axes[key]).astype(blank.dtype)
            for part in (blank, np.minimum(frame.low, blank), np.maximum(frame.high, blank))
        )
        return spaces.Box(low, high, dtype=blank.dtype.type)

    def _push(self, key: Key, frame: np.ndarray) -> np.ndarray:
        axis, held = self.axes[key], self.frames[key]
        kept = np.split(held, [frame.shape[axis]], axis)[1]
        self.frames[key] = np.concatenate([kept, frame], axis, dtype=held.dtype, casting="unsafe")
        return self.frames[key]

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.frames = dict(self.blank)
        return map_parts(self._push, obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        return map_parts(self._push, obs), *rest


class _Scoreboard(gym.Wrapper[Any, Any, Any, Any]):
    """Notes the game's own points and ending, beneath the wrappers that clip and hide them."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.scoreboard = {"points": 0.0, "terminated": False, "truncated": False}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        board = self.scoreboard
        if not (board["terminated"] or board["truncated"]):
            points = board["points"] + float(reward)
            board.update(points=points, terminated=terminated, truncated=truncated)
        return obs, reward, terminated, truncated, info


class _WholeGame(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the lives of a game into one episode, with the game's own score as its reward.

    A lost life still resets the wrappers as in training, which presses FIRE and empties the frame
    stack. Without that, an agent that never had to serve would wait for ever.
    """

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        inner = self.env
        while isinstance(inner, gym.Wrapper):
            if isinstance(inner, EpisodicLifeEnv):  # Or it would carry on with the last game.
                inner.was_real_done = True
            inner = inner.env
        self.get_wrapper_attr("scoreboard").update(points=0.0, terminated=False, truncated=False)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        board = self.get_wrapper_attr("scoreboard")
        obs, _, life_ended, truncated, info = self.env.step(action)
        if life_ended and not (board["terminated"] or board["truncated"] or truncated):
            obs, _ = self.env.reset()
        points, board["points"] = board["points"], 0.0
        return obs, points, board["terminated"], board["truncated"] or truncated, info
