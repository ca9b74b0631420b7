"""Two small agents for MiniGrid's Memory task, trained with PPO: a transformer and a GRU."""

from typing import Any

import torch

from mechrl.adapters import transformer_lens
from mechrl.core.agent import Agent
from mechrl.core.window import Window
from mechrl.core.wrap import wrap_module
from mechrl.zoo.memory.environment import OBS_SHAPE, make_env
from mechrl.zoo.memory.network import WIDTH, WINDOW, MemoryGru, MemoryTransformer
from mechrl.zoo.weights import trained


def load_gru(**options: Any) -> Agent:
    options = {"env": make_env, "name": "memory-gru", **options}
    return wrap_module(
        trained(MemoryGru, "memory/gru"),
        torch.zeros(1, *OBS_SHAPE),
        outputs=("logits", "value", "state"),
        state=torch.zeros(WIDTH),
        **options,
    )


def load_transformer(**options: Any) -> Agent:
    options = {"env": make_env, "name": "memory-transformer", **options}
    network = trained(MemoryTransformer, "memory/transformer")
    network.body = transformer_lens.bridged(network.body)
    return wrap_module(
        network.eval(),
        torch.zeros(1, *OBS_SHAPE),
        outputs=("logits", "value"),
        window=Window(WINDOW),
        step=lambda history: network(history.obs, history.mask),
        **options,
    )
