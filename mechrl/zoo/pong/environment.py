"""The game as the bundled Pong agent sees it."""

from typing import Any

import ale_py
import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

ENV_ID = "ALE/Pong-v5"


def make_env(env_id: str = ENV_ID) -> gym.Env[Any, Any]:
    """Four stacked 84x84 grey frames, one decision in four, with the id's own sticky actions."""
    gym.register_envs(ale_py)
    # The preprocessing skips frames itself, and pools the last two.
    game = gym.make(env_id, frameskip=1, obs_type="grayscale")
    return FrameStackObservation(AtariPreprocessing(game), stack_size=4, padding_type="zero")
