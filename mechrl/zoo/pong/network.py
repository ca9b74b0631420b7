"""The bundled Pong agent's network."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

HIDDEN_UNITS = 256
ACTIONS = 6
COURT_GREY = 87.0


class PongNet(nn.Module):
    """From four stacked 84x84 grey frames, in 0-255, to action logits and a value."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.relu1 = nn.Conv2d(4, 16, kernel_size=8, stride=4), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(16, 32, kernel_size=4, stride=2), nn.ReLU()
        self.conv3, self.relu3 = nn.Conv2d(32, 32, kernel_size=3), nn.ReLU()
        self.linear, self.hidden = nn.Linear(32 * 7 * 7, HIDDEN_UNITS), nn.ReLU()
        self.actor = nn.Linear(HIDDEN_UNITS, ACTIONS)
        self.critic = nn.Linear(HIDDEN_UNITS, 1)

    def features(self, frames: Shaped[Tensor, "batch 4 84 84"]) -> Float[Tensor, "batch hidden"]:
        # With the court at zero, the ball's few pixels drive the first layer's gradient.
        x = (frames.to(torch.float32) - COURT_GREY) / 64
        x = self.relu1(self.conv1(x))
        x = self.relu2(self.conv2(x))
        x = self.relu3(self.conv3(x))
        hidden: Tensor = self.hidden(self.linear(x.flatten(1)))
        return hidden

    def forward(
        self, frames: Shaped[Tensor, "batch 4 84 84"]
    ) -> tuple[Float[Tensor, "batch action"], Float[Tensor, "batch 1"]]:
        hidden = self.features(frames)
        return self.actor(hidden), self.critic(hidden)
