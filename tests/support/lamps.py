"""A planted agent that attends to a lamp, and acts only on a coin."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mechrl
from mechrl.core.errors import NotApplicableError

WIDTH, STEPS = 9, 6


class Lamps(gym.Env):
    """The coin is in the top line and the lamp in the bottom one. Naming the coin's side pays 1.

    With the chance `slip`, the coin then jumps to a random place.
    """

    observation_space, action_space = gym.spaces.Box(0, 1, (2, 5, WIDTH)), gym.spaces.Discrete(2)

    def __init__(self, slip=0.0):
        self.slip = slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.at = STEPS, {"coin": (self._column(), 0), "lamp": (self._column(), 4)}
        return self.observe(), {}

    def _column(self):
        return int(self.np_random.choice([0, 1, 2, 3, 5, 6, 7, 8]))

    def step(self, action):
        coin, self.left = self.at["coin"], self.left - 1
        reward = float(coin is not None and action == (coin[0] > 4))
        if self.np_random.random() < self.slip:
            self.at["coin"] = (self._column(), 0)
        return self.observe(), reward, False, self.left == 0, {}

    def observe(self):
        obs = np.zeros(self.observation_space.shape, np.float32)
        for plane, at in zip(obs, self.at.values(), strict=True):
            if at is not None:
                plane[at[::-1]] = 1
        return obs

    def objects(self):
        return dict(self.at)

    def free_tiles(self):
        return [(x, 2) for x in range(WIDTH) if x != 4]

    def place(self, name, at):
        if at is not None and not 0 <= at[0] < WIDTH:
            raise NotApplicableError("Off the board.")
        self.at[name] = at

    def object_boxes(self):
        return {name: at and (at[1], at[0], at[1] + 1, at[0] + 1) for name, at in self.at.items()}


class Dueling(nn.Module):
    """The lamp raises both Q-values alike, three times as much as the coin parts them."""

    def __init__(self):
        super().__init__()
        self.side = nn.Parameter((torch.arange(WIDTH) - 4.0).sign())
        self.lamp = nn.Parameter(torch.linspace(3, 4, WIDTH))
        self.features = nn.Identity()

    def forward(self, obs):
        coin, lamp = obs.square().sum(2).unbind(1)
        right, value = self.features(torch.stack([coin @ self.side, lamp @ self.lamp], 1)).unbind(1)
        return torch.stack([value - right, value + right], 1)


def lamp_agent(slip=0.0):
    return mechrl.wrap(Dueling(), torch.zeros(1, 2, 5, WIDTH), outputs="q", env=lambda: Lamps(slip))
