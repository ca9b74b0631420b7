"""A small convolutional Pong agent, trained from pixels with PPO."""

from typing import Any

import torch

from mechrl.core.agent import Agent
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.atari import make_atari
from mechrl.rollouts.environments import Env
from mechrl.zoo.pong.network import PongNet
from mechrl.zoo.weights import trained


def load(**options: Any) -> Agent:
    network = trained(PongNet, "pong/weights")
    frames = torch.zeros(1, 4, 84, 84, dtype=torch.uint8)
    options = {"env": "ALE/Pong-v5", "make_env": _make_pong, "name": "pong", **options}
    return wrap_module(network, frames, outputs=("logits", "value"), **options)


def _make_pong(env_id: str) -> Env:
    if "Pong" not in env_id:
        raise ValueError(f"The bundled agent plays Pong, so it does not fit {env_id}.")
    return make_atari(env_id)
