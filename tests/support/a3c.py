"""The `a3c-*` agents of Sam Greydanus's baby-a3c, written from their cards."""

import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import mechrl


class A3c(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            nn.Conv2d(inputs, 32, 3, stride=2, padding=1) for inputs in (1, 32, 32, 32)
        )
        self.gru = nn.GRUCell(800, 256)
        self.critic_linear, self.actor_linear = nn.Linear(256, 1), nn.Linear(256, actions)

    def forward(self, x, h):
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = F.elu(conv(x))
        h = self.gru(x.view(-1, 800), h)
        return self.critic_linear(h), self.actor_linear(h), h


def preprocess(screen):
    grey = screen[35:195].sum(2, dtype=np.float64) / 3
    stretched = (grey - grey.min()) * 255 / (np.ptp(grey) or 1) + 0.5
    small = Image.fromarray(stretched.astype(np.uint8)).resize((80, 80), Image.BILINEAR)
    return np.asarray(small, dtype=np.float32)[None] / 255


def make_env(env_id):
    space = gym.spaces.Box(0, 1, (1, 80, 80))
    game = mechrl.make_env(env_id, max_episode_steps=10_000)
    return gym.wrappers.TransformObservation(game, preprocess, space)


def load_a3c(agents, game="pong", checkpoint="80M"):
    weights = load_file(agents / f"a3c-{game}" / f"weights-{checkpoint}.safetensors")
    net = A3c(actions=len(weights["actor_linear.bias"]))
    net.load_state_dict(weights)
    return mechrl.wrap(
        net,
        example=torch.zeros(1, 1, 80, 80),
        outputs=("value", "logits", "state"),
        state=torch.zeros(256),
        act="sample",
        env=f"{game.title()}-v4",
        make_env=make_env,
        name=f"a3c-{game}",
    )
