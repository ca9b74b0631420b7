"""The bundled world model's network, and the rule by which its mouse wanders."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.zoo.fog.environment import VIEW_SHAPE
from mechrl.zoo.maze.layout import ACTIONS, MOVES

TILES, CODE, WIDTH = VIEW_SHAPE[0] * VIEW_SHAPE[1], 32, 96
# The wanderer's logit for a move falls by this much if it meets a wall, or undoes the last move.
WALL_AVERSION, BACKTRACK_AVERSION = 3.0, 2.0

Views = Float[Tensor, "*batch 3 3"]
Moves = Float[Tensor, "*batch action"]
Latent = Float[Tensor, "*batch latent"]


class FogModel(nn.Module):
    """Encode the view, update the memory, apply the action, and decode the next view's walls."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.encoder = nn.Linear(TILES + len(ACTIONS), CODE), nn.ReLU()
        self.memory = nn.GRUCell(CODE, WIDTH)
        self.acted = nn.Linear(WIDTH + len(ACTIONS), WIDTH)
        self.block1, self.block2 = Block(), Block()
        self.decoder = nn.Linear(WIDTH, TILES)

    def forward(
        self, view: Views, action: Moves, state: dict[str, Tensor]
    ) -> tuple[Views, dict[str, Tensor]]:
        memory = self.memory(self.encode(view, state["action"]), state["memory"])
        return self.predict(memory, action), {"memory": memory, "action": action}

    def encode(self, view: Views, last_action: Moves) -> Latent:
        return self.encoder(self.embed(torch.cat([view.flatten(-2), last_action], dim=-1)))

    def predict(self, memory: Latent, action: Moves) -> Views:
        x = self.block2(self.block1(self.acted(torch.cat([memory, action], dim=-1))))
        return self.decoder(x).unflatten(-1, VIEW_SHAPE)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.relu, self.fc2 = nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Latent) -> Latent:
        return x + self.fc2(self.relu(self.fc1(x)))


def wander(view: Views, last_action: Moves) -> Moves:
    """Logits of a walk that covers more of a maze than a uniform one, and still bumps into walls."""
    blocked = torch.stack([view[..., 1 + down, 1 + right] for down, right in MOVES], dim=-1)
    return -WALL_AVERSION * blocked - BACKTRACK_AVERSION * last_action.roll(2, dims=-1)
