"""A small PettingZoo game whose teammates can have any spaces, and can die."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Patrol(ParallelEnv):
    """Each sees noise and earns the sum of its action's entries times the first thing it saw.

    `dies` gives the step after which a teammate leaves. With `masks`, the action numbered as the
    step is illegal.
    """

    def __init__(self, acts, widths=None, dies=None, steps=6, masks=False):
        self.metadata, self.render_mode = {"name": "patrol"}, None
        self.possible_agents, self.acts = list(acts), acts
        self.widths = widths or dict.fromkeys(acts, 4)
        self.dies, self.steps, self.masks = dies or {}, steps, masks

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self.widths[agent],))

    def action_space(self, agent):
        return self.acts[agent]

    def state(self):
        return np.float64([self.step_count, len(self.agents)])

    def reset(self, seed=None, options=None):
        self.generator = np.random.default_rng(seed)
        self.agents, self.step_count = self.possible_agents[:], 0
        return self._look()

    def _look(self):
        noise = {a: self.generator.normal(size=width) for a, width in self.widths.items()}
        self.seen = {agent: noise[agent].astype(np.float32) for agent in self.agents}
        return self.seen, {
            a: {"action_mask": self._mask(a)} if self.masks else {} for a in self.seen
        }

    def _mask(self, agent):
        return np.arange(self.acts[agent].n) != self.step_count % self.acts[agent].n

    def step(self, actions):
        assert list(actions) == self.agents
        for agent, action in actions.items():
            assert self.acts[agent].contains(action)
            assert not self.masks or self._mask(agent)[action]
        rewards = {a: float(np.sum(action) * self.seen[a][0]) for a, action in actions.items()}
        self.step_count += 1
        obs, infos = self._look()
        terminated = {agent: self.dies.get(agent) == self.step_count for agent in self.agents}
        truncated = {a: self.step_count == self.steps and not terminated[a] for a in self.agents}
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return obs, rewards, terminated, truncated, infos


def episode_seed(seed, episode):
    """The seed with which mechrl resets an episode's game."""
    return int(
        np.random.SeedSequence(seed, spawn_key=(episode,)).generate_state(3, np.uint64)[0] >> 33
    )
