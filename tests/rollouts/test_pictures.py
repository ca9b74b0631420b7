import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import mechrl
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.video import pictures_of


class Brightness(gym.Env):
    """Its picture is as bright as its observation, which each action raises."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 255, (1,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.left = int(self.np_random.integers(100)), 9
        return np.float32([self.level]), {}

    def step(self, action):
        self.level, self.left = self.level + 5 * action, self.left - 1
        return np.float32([self.level]), float(self.left == 4), not self.left, False, {}

    def render(self):
        return np.full((4, 4, 3), self.level, np.uint8)


class Unseeded(Brightness):
    resets = 0

    def reset(self, *, seed=None, options=None):
        Unseeded.resets += 1
        return super().reset(seed=Unseeded.resets)


def dithering_agent():
    net = nn.Linear(1, 3)
    nn.init.zeros_(net.weight)

    def step(obs):
        return net(obs), obs[:, 0]

    return mechrl.wrap(net, torch.zeros(1, 1), step=step, outputs=("logits", "value"), act="sample")


def test_pictures_are_those_of_the_recorded_rows_in_any_order():
    agent = dithering_agent()
    rows = mechrl.record(agent, Brightness, 40, seed=3)[[31, 2, 8, 9, 2, 20]]
    pictures = pictures_of(agent, Brightness, rows)
    assert [picture.getpixel((0, 0))[0] for picture in pictures] == rows.obs[:, 0].tolist()


def test_an_environment_that_does_not_repeat_itself_gets_no_pictures():
    agent = dithering_agent()
    with pytest.raises(NotApplicableError, match="does not repeat step 0"):
        pictures_of(agent, Unseeded, mechrl.record(agent, Unseeded, 9))
