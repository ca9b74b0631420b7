"""A small convolutional agent for generated mazes. It prefers cheese, and leans on a trail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.environments import Env
from mechrl.zoo.maze.environment import ENV_ID
from mechrl.zoo.maze.layout import OBS_SHAPE, PLANES
from mechrl.zoo.maze.network import MazeNet
from mechrl.zoo.weights import trained

REMOVABLE = PLANES[2:]


def load(**options: Any) -> Agent:
    network = trained(MazeNet, "maze/weights")
    options = {"env": ENV_ID, "name": "maze", **options}
    planes = torch.zeros(1, *OBS_SHAPE)
    return wrap_module(network, planes, outputs=("logits", "value"), **options)


def env(**options: Any) -> Callable[[], Env]:
    """A factory of mazes with these options, as in `env(trail="misleading")`. See `Maze`."""
    return partial(gym.make, ENV_ID, **options)


def without(obs: Float[Tensor, "*batch 5 9 9"], name: str) -> Float[Tensor, "*batch 5 9 9"]:
    """A copy of the observations with the "cheese", the "gem" or the "trail" taken out."""
    if name not in REMOVABLE:
        raise UnknownNameError("object", name, REMOVABLE)
    copy = torch.as_tensor(obs).clone()
    copy[..., PLANES.index(name), :, :] = 0
    return copy
