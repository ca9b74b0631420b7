"""The two bundled teams' networks. Each critic estimates the teammates' mean discounted return."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from mechrl.core.actions import ILLEGAL

WIDTH, HEADS, MOVES = 64, 2, 5
SPREADERS, SPREADER_SEES = 3, 18
SPEAKER_SEES, LISTENER_SEES, SYMBOLS = 3, 11, 3
# Lets a freshly initialised critic reach the size of the returns in few updates.
VALUE_SCALE = 10.0


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = WIDTH, scale: float = 1.0) -> None:
        super().__init__()
        self.fc1, self.act1 = nn.Linear(inputs, width), nn.ReLU()
        self.fc2, self.act2 = nn.Linear(width, width), nn.ReLU()
        self.head, self.scale = nn.Linear(width, outputs), scale

    def forward(self, x: Float[Tensor, "*batch entry"]) -> Float[Tensor, "*batch output"]:
        return self.scale * self.head(self.act2(self.fc2(self.act1(self.fc1(x)))))


class AttentionCritic(nn.Module):
    """Each teammate's observation is a token, and the tokens attend to each other once."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.act1 = nn.Linear(SPREADER_SEES + SPREADERS, WIDTH), nn.ReLU()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.fc, self.act2 = nn.Linear(WIDTH, WIDTH), nn.ReLU()
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, state: Float[Tensor, "batch entry"]) -> Float[Tensor, "batch 1"]:
        tokens = self.act1(self.embed(with_index(state)))
        tokens = tokens + self.attention(tokens, tokens, tokens)[0]
        return VALUE_SCALE * self.head(self.act2(self.fc(tokens))).mean(1)


def with_index(state: Float[Tensor, "batch entry"]) -> Float[Tensor, "batch teammate seen"]:
    """Each spreader's observation, followed by its one-hot index."""
    index = torch.eye(SPREADERS, dtype=state.dtype, device=state.device)
    return torch.cat([state.unflatten(1, (SPREADERS, -1)), index.expand(state.shape[0], -1, -1)], 2)


class SpreadTeam(nn.Module):
    """All three share the actor."""

    def __init__(self) -> None:
        super().__init__()
        self.actor = Mlp(SPREADER_SEES + SPREADERS, MOVES, 2 * WIDTH)
        self.critic = AttentionCritic()

    def forward(self, state: Float[Tensor, "batch entry"]) -> Float[Tensor, "batch teammate move"]:
        return self.actor(with_index(state))


class SpeakerAndListener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.speaker = Mlp(SPEAKER_SEES, SYMBOLS, WIDTH // 2)
        self.listener = Mlp(LISTENER_SEES, MOVES)
        self.critic = Mlp(SPEAKER_SEES + LISTENER_SEES, 1, scale=VALUE_SCALE)

    def forward(self, state: Float[Tensor, "batch entry"]) -> Float[Tensor, "batch teammate move"]:
        goal, seen = state.split([SPEAKER_SEES, LISTENER_SEES], dim=1)
        symbols = functional.pad(self.speaker(goal), (0, MOVES - SYMBOLS), value=ILLEGAL)
        return torch.stack([symbols, self.listener(seen)], dim=1)
