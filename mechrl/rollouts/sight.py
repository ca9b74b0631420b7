"""How a game's state reaches the agent: through which wrappers, and after how many steps."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import UInt8

from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.environments import KEEP_OBSERVATIONS, Env, env_name
from mechrl.rollouts.snapshots import layers_of, restore, snapshot

# The method that gives the present observation: a user's or the maze's, MiniGrid's, and two of
# classic control's.
OBSERVERS = ("observe", "gen_obs", "_get_obs", "_get_ob")
SHOW_THEIR_STATE = ("CartPoleEnv", "MountainCarEnv", "Continuous_MountainCarEnv")
KEEP_THE_PAST = ("DelayObservation", "MaxAndSkipObservation")


def frames_stacked(env: Env) -> int:
    """How many steps an observation covers."""
    frames = 1
    for layer in layers_of(env)[:-1]:
        if hasattr(layer, "stack_size"):
            frames += layer.stack_size - 1
        elif _replaces_observations(layer):
            outer, inner = (gym.spaces.flatdim(x.observation_space) for x in (layer, layer.env))
            frames += max(outer // inner - 1, 0)
        frames += getattr(layer, "delay", 0) if type(layer).__name__ in KEEP_THE_PAST else 0
    return frames


def can_observe(env: Env) -> bool:
    """Whether the present state can be shown without a step."""
    *wrappers, game = layers_of(env)
    return not any(map(_may_hide, wrappers)) and _observer(game) is not None


def observe(env: Env) -> Any:
    """What the agent would see now, as after a change to the game's state."""
    *wrappers, game = layers_of(env)
    observer = _observer(game)
    if observer is None or not can_observe(env):
        raise NotApplicableError(
            f"{env_name(env)} shows its state only by stepping, as an emulator does, or a wrapper "
            "with a step() of its own. Step it, or give a game of your own an observe() method."
        )
    obs = observer()
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, gym.ObservationWrapper):
            obs = wrapper.observation(obs)
    return obs


def observe_screen(env: Env, screen: UInt8[np.ndarray, "y x"]) -> Any:
    """What the agent would see if the emulator showed this grey picture. The game is left as it is."""
    saved, ale = snapshot(env, verify=False), layers_of(env)[-1].ale
    holders = [(x, name) for x in layers_of(env) for name, held in vars(x).items() if held is ale]
    for layer, name in holders:
        setattr(layer, name, _Painted(ale, screen))
    try:
        still = np.zeros(env.action_space.shape or (), env.action_space.dtype)[()]
        return [env.step(still)[0] for _ in range(frames_stacked(env) + 1)][-1]
    finally:
        for layer, name in holders:
            setattr(layer, name, ale)
        restore(env, saved)


class _Painted:
    """An emulator that stands still, with a picture over its screen."""

    def __init__(self, ale: Any, screen: np.ndarray) -> None:
        self._ale, self._screen = ale, screen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ale, name)

    def act(self, *_: Any) -> int:
        return 0

    def getScreenGrayscale(self, out: np.ndarray | None = None) -> np.ndarray:
        return np.positive(self._screen, out=out)

    def getScreenRGB(self, out: np.ndarray | None = None) -> np.ndarray:
        return np.positive(self._screen[..., None].repeat(3, -1), out=out)


def _may_hide(layer: Any) -> bool:
    """A `step` of the user's own may alter an observation in any state, even if not in this one."""
    name = type(layer).__name__
    is_known = name in KEEP_OBSERVATIONS or type(layer).step.__module__.startswith("gymnasium.")
    return not is_known or name in KEEP_THE_PAST or _replaces_observations(layer)


def _replaces_observations(layer: Any) -> bool:
    """In its own `step`, as a frame stack does, and not by a function of each observation."""
    if isinstance(layer, gym.ObservationWrapper) or not isinstance(layer, gym.Wrapper):
        return False
    return layer.observation_space is not layer.env.observation_space


def _observer(game: Any) -> Callable[[], Any] | None:
    if hasattr(game, "ale") or hasattr(game, "possible_agents"):
        return None
    if type(game).__name__ in SHOW_THEIR_STATE:
        return lambda: np.array(game.state, dtype=np.float32)
    return next((getattr(game, name) for name in OBSERVERS if hasattr(game, name)), None)
