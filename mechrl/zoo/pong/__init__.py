"""A small convolutional Pong agent, trained from pixels with PPO."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mechrl.core.agent import Agent
from mechrl.core.step import forked_random_state
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.atari import make_atari
from mechrl.rollouts.environments import Env
from mechrl.zoo.pong.network import PongNet


def load(**options: Any) -> Agent:
    with forked_random_state():
        network = PongNet()
    network.load_state_dict(load_file(Path(__file__).with_name("weights.safetensors")))
    frames = torch.zeros(1, 4, 84, 84, dtype=torch.uint8)
    options = {"env": "ALE/Pong-v5", "make_env": _make_pong, "name": "pong", **options}
    return wrap_module(network.eval(), frames, outputs=("logits", "value"), **options)


def _make_pong(env_id: str) -> Env:
    if "Pong" not in env_id:
        raise ValueError(f"The bundled agent plays Pong, so it does not fit {env_id}.")
    return make_atari(env_id)
