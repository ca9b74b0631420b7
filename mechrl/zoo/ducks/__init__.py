"""A small recurrent agent that looks for tagged ducks, and tells itself where they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch

from mechrl.core.agent import Agent
from mechrl.rollouts.environments import Env
from mechrl.selftalk import SelfTalk
from mechrl.zoo.ducks.environment import ENV_ID, FEATURES, RESHUFFLE
from mechrl.zoo.ducks.network import ONE_HOT, SENTENCES, build
from mechrl.zoo.weights import trained


def load(*, sentences: bool = False, **options: Any) -> Agent:
    """The CST-PD agent whose message is a room, or the one that speaks in `sentences`."""
    vocabulary, name = (SENTENCES, "sentences") if sentences else (ONE_HOT, "weights")
    return wrap(trained(partial(build, vocabulary), f"ducks/{name}"), **options)


def wrap(talk: SelfTalk, **options: Any) -> Agent:
    """An Agent that plays this task, such as one from `train`."""
    return talk.wrap(torch.zeros(1, len(FEATURES)), **{"env": ENV_ID, "name": "ducks", **options})


def env(*, reshuffle: float = RESHUFFLE, render_mode: str | None = None) -> Callable[[], Env]:
    """A factory of the task. See `Ducks`."""
    return partial(gym.make, ENV_ID, reshuffle=reshuffle, render_mode=render_mode)
