"""What an environment's actions are called."""

from enum import EnumType
from typing import Any

import gymnasium as gym

from mechrl.rollouts.environments import Env, env_name
from mechrl.rollouts.foraging import is_foraging
from mechrl.rollouts.particles import particle_labels

CLASSIC = {
    "CartPole": ("push left", "push right"),
    "Acrobot": ("torque -1", "no torque", "torque +1"),
    "MountainCar": ("push left", "coast", "push right"),
    "LunarLander": ("idle", "left engine", "main engine", "right engine"),
}
FORAGERS = ("wait", "north", "south", "west", "east", "load")
PARTICLES = ("stay", "left", "right", "down", "up")


def action_names(env: Env, teammate: str | None = None) -> tuple[str, ...]:
    """The names of the choices, or none where they are unknown or a wrapper has changed them.

    An environment offers its own through `get_action_meanings()`, as Atari games do.
    """
    wrapper: Any = env
    while isinstance(wrapper, gym.Wrapper):
        if (
            isinstance(wrapper, gym.ActionWrapper)
            or wrapper.action_space != wrapper.env.action_space
        ):
            return ()
        wrapper = wrapper.env
    game: Any = env.unwrapped
    if hasattr(game, "get_action_meanings"):
        return tuple(game.get_action_meanings())
    if isinstance(getattr(game, "actions", None), EnumType):  # MiniGrid
        return tuple(action.name for action in game.actions if action.value in env.action_space)
    if is_foraging(game):
        return FORAGERS
    if particle_labels(env):
        movers = [each.name for each in game.world.agents if each.movable and each.silent]
        return PARTICLES if teammate in movers else ()
    return CLASSIC.get(env_name(env).partition("-v")[0], ())
