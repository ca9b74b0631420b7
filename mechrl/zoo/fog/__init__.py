"""A world model of the mazes. It sees the nearest walls only, and predicts those that come next."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.environments import Env
from mechrl.training.world_model import WorldModel, wrap_world_model
from mechrl.zoo.fog.environment import ENV_ID, VIEW_SHAPE
from mechrl.zoo.fog.network import WIDTH, FogModel, wander
from mechrl.zoo.maze.layout import ACTIONS
from mechrl.zoo.weights import trained

LAYERS = ("encoder", "memory", "acted", "block1", "block2")


def load(**options: Any) -> WorldModel:
    return wrap(trained(FogModel, "fog/weights"), **options)


def wrap(network: FogModel, **options: Any) -> WorldModel:
    """Any network of the bundled model's kind, such as one that is being trained."""
    usual: dict[str, Any] = {"policy": wanderer(), "name": "maze-world-model"}
    model = wrap_world_model(
        network,
        torch.zeros(1, *VIEW_SHAPE),
        action_space=gym.spaces.Discrete(len(ACTIONS)),
        outputs=("next_binary", "state"),
        state={"memory": torch.zeros(WIDTH), "action": torch.zeros(len(ACTIONS))},
        **usual | options,
    )
    model.sites.layers = LAYERS
    return model


def wanderer() -> Agent:
    """The random walk that the model was trained on. Its state is its last action."""

    def remember(state: Tensor, action: Tensor, _: Tensor) -> Tensor:
        return functional.one_hot(action, len(ACTIONS)).to(state)

    return wrap_module(
        nn.Module(),
        torch.zeros(1, *VIEW_SHAPE),
        step=lambda view, last_action: (wander(view, last_action), last_action),
        outputs=("logits", "state"),
        state=torch.zeros(len(ACTIONS)),
        feedback=remember,
        act="sample",
        env=ENV_ID,
        name="wanderer",
    )


def env(**options: Any) -> Callable[[], Env]:
    """A factory of foggy mazes with these options, as in `env(unseen=False)`. See `Fog`."""
    return partial(gym.make, ENV_ID, **options)
