"""Two small agents for MiniGrid's Memory task, trained with PPO: a transformer and a GRU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file
from torch import nn

from mechrl.adapters import transformer_lens
from mechrl.core.agent import Agent
from mechrl.core.step import forked_random_state
from mechrl.core.window import Window
from mechrl.core.wrap import wrap_module
from mechrl.zoo.memory.environment import OBS_SHAPE, make_env
from mechrl.zoo.memory.network import WIDTH, WINDOW, MemoryGru, MemoryTransformer

Net = TypeVar("Net", bound=nn.Module)


def load_gru(**options: Any) -> Agent:
    options = {"env": make_env, "name": "memory-gru", **options}
    return wrap_module(
        _trained(MemoryGru, "gru").eval(),
        torch.zeros(1, *OBS_SHAPE),
        outputs=("logits", "value", "state"),
        state=torch.zeros(WIDTH),
        **options,
    )


def load_transformer(**options: Any) -> Agent:
    options = {"env": make_env, "name": "memory-transformer", **options}
    network = _trained(MemoryTransformer, "transformer")
    network.body = transformer_lens.bridged(network.body)
    return wrap_module(
        network.eval(),
        torch.zeros(1, *OBS_SHAPE),
        outputs=("logits", "value"),
        window=Window(WINDOW),
        step=lambda history: network(history.obs, history.mask),
        **options,
    )


def _trained(architecture: Callable[[], Net], name: str) -> Net:
    with forked_random_state():
        network = architecture()
    network.load_state_dict(load_file(Path(__file__).with_name(f"{name}.safetensors")))
    return network
