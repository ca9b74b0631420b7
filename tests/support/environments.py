"""Environments whose every observation and reward can be worked out by hand."""

import gymnasium as gym
import numpy as np


class Countdown(gym.Env):
    """Shows (step, length, a random tag, last action). The reward is the step plus the action.

    It reuses its observation buffer, as many environments do.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, lengths=(3, 12)):
        self.lengths, self.obs = lengths, np.zeros(4, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.np_random.integers(*self.lengths), self.np_random.random(), 0
        return self.obs, {"half": 0}

    def step(self, action):
        reward = self.obs[0] + action
        self.obs[0] += 1
        self.obs[3] = action
        return self.obs, reward, self.obs[0] == self.obs[1], False, {"half": self.obs[0] / 2}


class Echo(gym.Env):
    """Five steps of random observations in any space. It keeps the actions that it is sent."""

    def __init__(self, observation_space, action_space, received):
        self.observation_space, self.action_space = observation_space, action_space
        self.received = received

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(action)
        self.left -= 1
        return self._observe(), 0.0, False, self.left == 0, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Pointer(gym.Env):
    """The reward is minus the squared distance of the action from the first of eight random numbers."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,))
    action_space = gym.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.pointed = 10, None
        return self._observe(), {}

    def step(self, action):
        self.left, self.pointed = self.left - 1, float(action[0])
        reward = -((self.pointed - self.obs[0]) ** 2)
        return self._observe(), reward, self.left == 0, False, {}

    def _observe(self):
        self.obs = self.np_random.normal(size=8).astype(np.float32)
        return self.obs
