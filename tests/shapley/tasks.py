"""Small tasks and agents, and Shapley values worked out the long way."""

from itertools import permutations

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mechrl


class Lookup(nn.Module):
    """Gives the rows of `tables` for the nearest of `states`."""

    def __init__(self, states, *tables):
        super().__init__()
        self.states = torch.as_tensor(np.asarray(states)).float()
        self.tables = [torch.as_tensor(np.asarray(table)) for table in tables]

    def forward(self, obs):
        nearest = (obs[:, None] - self.states).square().sum(2).argmin(1)
        return tuple(table[nearest] for table in self.tables)


def lookup_agent(states, *tables, outputs=("probs", "value"), act="sample", **options):
    module = Lookup(states, *tables)
    return mechrl.wrap(module, module.states, outputs=outputs, act=act, **options)


def formula_agent(value, features):
    """Its value is a formula of the observation, and it takes action 1 where that is positive."""

    def step(obs):
        return torch.stack([0 * value(obs), value(obs)], dim=1), value(obs)

    options = {"step": step, "outputs": ("logits", "value")}
    return mechrl.wrap(nn.Identity(), torch.zeros(1, features), **options)


class RandomTask(gym.Env):
    """Six states of three features, with random moves and rewards. It shows no model."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(3)

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.states = [tuple(map(float, f"{n:03b}")) for n in random.permutation(8)[:6]]
        self.moves = random.dirichlet(np.ones(7), (6, 3))  # The seventh outcome is the end.
        self.rewards, self.policy = random.normal(size=(6, 3)), random.dirichlet([0.5] * 3, 6)
        self.values = random.normal(size=6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return np.float32(self.states[0]), {}

    def step(self, action):
        reward = self.rewards[self.at, action]
        self.at = int(self.moves[self.at, action].cumsum().searchsorted(self.np_random.random()))
        return np.float32(self.states[self.at % 6]), reward, self.at == 6, False, {}

    def agent(self, **options):
        return lookup_agent(self.states, self.policy, self.values, **options)

    def steady_state(self):
        visits = np.linalg.solve(np.eye(6) - self._chain(self.policy).T, np.eye(6)[0])
        return visits / visits.sum()

    def _chain(self, policy):
        return np.einsum("sa,sat->st", policy, self.moves[..., :6])

    def shapley(self, kind, gamma=1.0):
        """From the definitions, with a whole new policy evaluation for each state and coalition."""
        states, shares = np.array(self.states), self.steady_state()

        def worth(state, seen):
            weights = shares * (states[:, seen] == states[state, seen]).all(1)
            mean = weights @ (self.values if kind == "prediction" else self.policy) / weights.sum()
            if kind != "outcome":
                return mean
            policy = self.policy.copy()
            policy[state] = mean
            system = np.eye(6) - gamma * self._chain(policy)
            return np.linalg.solve(system, (policy * self.rewards).sum(1))[state]

        def value(state, feature):
            before = [list(order[: order.index(feature)]) for order in permutations(range(3))]
            return np.mean([worth(state, [*x, feature]) - worth(state, x) for x in before], axis=0)

        return torch.tensor(np.array([[value(s, f) for f in range(3)] for s in range(6)]))


class KnownTask(RandomTask):
    def starts(self):
        return [(1.0, self.states[0])]

    def transitions(self, state, action):
        at = self.states.index(state)
        chances, reward = self.moves[at, action], self.rewards[at, action]
        return [(p, self.states[n % 6], reward, n == 6) for n, p in enumerate(chances)]


class Guess(gym.Env):
    """Two steps, each showing two uniform numbers. The reward is the action times the first's sign."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, continuous=False):
        self.action_space = gym.spaces.Box(0, 1, (1,)) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 2
        return self._show(), {}

    def _show(self):
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs

    def step(self, action):
        reward, self.left = float(np.sum(action) * np.sign(self.obs[0])), self.left - 1
        return self._show(), reward, self.left == 0, False, {}


def relative_error(found, truth):
    return float((found - truth).square().mean() / truth.square().mean())
