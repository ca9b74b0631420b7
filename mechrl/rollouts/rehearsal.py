"""Playing on at random, to see whether an environment does the same after a restore."""

import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mechrl.rollouts.replayable import checksum


def rehearse(env: Any, steps: int) -> list[int]:
    """A checksum of each step to the episode's end, and last of the global random generators.

    A draw from one of those seldom shows in the steps, if it decides something that is rare.
    """
    seen = [checksum(answer) for answer in _random_steps(env, steps)]
    luck = np.random.get_state()
    return [*seen, checksum((np.array(random.getstate()[1]), luck, torch.get_rng_state()))]


def _random_steps(env: Any, steps: int) -> Iterator[Any]:
    """What comes of the same random actions each time. A refusal is an outcome like any other."""
    spaces: dict[Any, Any] = {}

    def action(teammate: Any = None) -> Any:
        if teammate not in spaces:
            own = env.action_space if teammate is None else env.action_space(teammate)
            spaces[teammate] = copy.deepcopy(own)
            spaces[teammate].seed(len(spaces))
        return spaces[teammate].sample()

    for _ in range(steps):
        try:
            if isinstance(env, gym.Env):
                answer = env.step(action())
            elif hasattr(env, "last"):
                env.step(action(env.agent_selection))
                answer = env.last()
            else:
                answer = env.step({teammate: action(teammate) for teammate in env.agents})
        except Exception as refusal:
            yield type(refusal).__name__
            continue
        yield answer[:4]
        if any(any(x.values()) if isinstance(x, Mapping) else x for x in answer[2:4]):
            return
