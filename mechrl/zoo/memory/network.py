"""The bundled memory agents' networks. Each ends in three action logits and a value."""

from math import prod
from typing import TypeAlias

from jaxtyping import Bool, Float
from torch import Tensor, nn

from mechrl.adapters import transformer_lens
from mechrl.zoo.memory.environment import ACTIONS, OBS_SHAPE

WINDOW = 8
WIDTH = 32

Logits: TypeAlias = Float[Tensor, "batch action"]
Value: TypeAlias = Float[Tensor, " batch"]
Memory: TypeAlias = Float[Tensor, "batch width"]


class MemoryGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.relu = nn.Linear(prod(OBS_SHAPE), WIDTH), nn.ReLU()
        self.gru = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, len(ACTIONS) + 1)

    def remember(self, obs: Float[Tensor, "batch plane row column"], memory: Memory) -> Memory:
        return self.gru(self.relu(self.embed(obs.flatten(1))), memory)

    def forward(
        self, obs: Float[Tensor, "batch plane row column"], memory: Memory
    ) -> tuple[Logits, Value, Memory]:
        memory = self.remember(obs, memory)
        readout = self.head(memory)
        return readout[:, :-1], readout[:, -1], memory


class MemoryTransformer(nn.Module):
    """One token for each step. `body` is a plain module to train and save, and a bridge to run."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(prod(OBS_SHAPE), WIDTH)
        self.body = transformer_lens.native_model(
            width=WIDTH, layers=2, heads=2, tokens=WINDOW, outputs=len(ACTIONS) + 1, d_mlp=2 * WIDTH
        )

    def forward(
        self, obs: Float[Tensor, "batch step plane row column"], mask: Bool[Tensor, "batch step"]
    ) -> tuple[Logits, Value]:
        readout = transformer_lens.run_bridge(self.body, self.embed(obs.flatten(2)), mask)[:, -1]
        return readout[:, :-1], readout[:, -1]
