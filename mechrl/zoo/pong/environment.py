"""The game as the bundled Pong agent sees it."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from mechrl.rollouts import environments

ENV_ID = "ALE/Pong-v5"


def make_env(env_id: str = ENV_ID) -> gym.Env[Any, Any]:
    """Four stacked 84x84 grey frames, one decision in four, with the id's own sticky actions."""
    if "Pong" not in env_id:
        raise ValueError(f"The bundled agent plays Pong, so it does not fit {env_id}.")
    # The preprocessing skips frames itself, and pools the last two.
    game = environments.make_env(env_id, frameskip=1, obs_type="grayscale")
    return FrameStackObservation(AtariPreprocessing(game), stack_size=4, padding_type="zero")
