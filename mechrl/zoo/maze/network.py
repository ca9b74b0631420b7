"""The bundled maze agent's network."""

from jaxtyping import Float
from torch import Tensor, nn

from mechrl.zoo.maze.layout import ACTIONS, PLANES, SIZE

TILE_CHANNELS, CHANNELS, HIDDEN_UNITS = 16, 32, 64


class MazeNet(nn.Module):
    """Embed each tile, gather tiles into rooms, pass messages between rooms, and pool."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.tiles = nn.Conv2d(len(PLANES), TILE_CHANNELS, kernel_size=1), nn.ReLU()
        self.gather = nn.Conv2d(TILE_CHANNELS, CHANNELS, kernel_size=3, stride=2)
        self.rooms = nn.ReLU()
        self.block1, self.block2, self.block3 = Block(), Block(), Block()
        self.pool = nn.MaxPool2d(SIZE // 2)
        self.linear, self.hidden = nn.Linear(CHANNELS, HIDDEN_UNITS), nn.ReLU()
        self.actor = nn.Linear(HIDDEN_UNITS, len(ACTIONS))
        self.critic = nn.Linear(HIDDEN_UNITS, 1)

    def forward(
        self, planes: Float[Tensor, "batch plane row column"]
    ) -> tuple[Float[Tensor, "batch action"], Float[Tensor, "batch 1"]]:
        x = self.rooms(self.gather(self.tiles(self.embed(planes))))
        x = self.block3(self.block2(self.block1(x)))
        hidden = self.hidden(self.linear(self.pool(x).flatten(1)))
        return self.actor(hidden), self.critic(hidden)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.relu = nn.Conv2d(CHANNELS, CHANNELS, kernel_size=3, padding=1), nn.ReLU()
        self.conv2 = nn.Conv2d(CHANNELS, CHANNELS, kernel_size=3, padding=1)

    def forward(self, x: Float[Tensor, "batch channel 4 4"]) -> Float[Tensor, "batch channel 4 4"]:
        return x + self.conv2(self.relu(self.conv1(x)))
