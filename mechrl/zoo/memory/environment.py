"""MiniGrid's Memory task, arranged so that the cue is seen at step 0 and at no later step.

The agent starts beside a key or a ball, walks down a hallway, and must turn to the end that holds
the same kind of object. The shortest solution takes six steps, and turns at step 4.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.envs.memory import MemoryEnv

VIEW = 5
PLANES = ("wall", "key", "ball")
OBS_SHAPE = (len(PLANES), VIEW - 1, VIEW)
ACTIONS = ("left", "right", "forward")
MAX_STEPS = 30


class FixedStartMemory(MemoryEnv):
    """The stock task starts anywhere in the hallway, often with the cue already behind."""

    def _gen_grid(self, width: int, height: int) -> None:
        super()._gen_grid(width, height)
        self.agent_pos = (1, height // 2)


def make_env(render_mode: str | None = None) -> gym.Env[Any, Any]:
    """The task with three actions, seen as one plane each for walls, keys and balls."""
    task = FixedStartMemory(
        size=7, max_steps=MAX_STEPS, agent_view_size=VIEW, render_mode=render_mode
    )
    task.action_space = spaces.Discrete(len(ACTIONS))
    return gym.wrappers.TransformObservation(task, _planes, spaces.Box(0, 1, OBS_SHAPE))


def _planes(obs: dict[str, Any]) -> Float[np.ndarray, "plane row column"]:
    """The agent is in the middle of the last row, facing up."""
    # The farthest row would show the two ends at step 0, and the choice could be made at once.
    objects = obs["image"][..., 0].T[1:]
    return np.stack([objects == OBJECT_TO_IDX[name] for name in PLANES]).astype(np.float32)
