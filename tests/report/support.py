"""An agent and a team in which everything that can be named has a hostile name."""

import json
import re
from functools import cache, partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mechrl
from mechrl import teams
from mechrl.report import analyse
from tests.support.games import Patrol
from tests.support.networks import Mlp
from tests.support.teams import QMixer

HOSTILE = "=</script><b>'\"\\"


class Slider(gym.Env):
    """The actions move a level down and up, and the picture is as bright as the level."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2)
    feature_names = (HOSTILE, "left")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.left = int(self.np_random.integers(100, 140)), 8
        return self._observe(), {}

    def step(self, action):
        self.level, self.left = self.level + 10 * action - 5, self.left - 1
        return self._observe(), -abs(self.level - 120) / 10, not self.left, False, {}

    def render(self):
        return np.full((4, 4, 3), self.level, np.uint8)

    def get_action_meanings(self):
        return [HOSTILE, "up"]

    def concept_labels(self):
        return {HOSTILE: float(self.level)}

    def _observe(self):
        return np.float32([(self.level - 120) / 5, self.left / 4 - 1])


def hostile_agent():
    torch.manual_seed(0)
    net = nn.ModuleDict({HOSTILE: Mlp(inputs=2)}).requires_grad_(False)
    net[HOSTILE].actor.weight *= 10
    net[HOSTILE].actor.bias -= net[HOSTILE](torch.zeros(2))[0]  # So that it takes both actions.
    options = {"outputs": ("logits", "value"), "act": "sample", "env": Slider, "name": HOSTILE}
    return mechrl.wrap(net, torch.zeros(1, 2), step=net[HOSTILE], **options)


def hostile_team():
    torch.manual_seed(0)
    acts = dict.fromkeys([HOSTILE, "b", "c"], gym.spaces.Discrete(3))
    options = {"env": partial(Patrol, acts, dies={"c": 4}), "shows": {HOSTILE: {"b": [0]}}}
    return teams.wrap(nn.Linear(4, 3), teams.Mixer(QMixer(3, 12)), outputs="q", **options)


@cache
def full_report(kind):
    if kind == "team":
        return analyse(hostile_team(), steps=36, episodes=3, full=True)
    return analyse(hostile_agent(), steps=96, episodes=3, concept=HOSTILE, discount=0.9, full=True)


def run_code(code, **names):
    """Each label that the code prints, with the numbers after it."""
    printed = []

    def keep(label, *parts):
        numbers = parts[0] if isinstance(parts[0], tuple) else parts
        printed.append((label, [float(number) for number in numbers]))

    exec(code, {"print": keep, **names})
    return printed


def timeline_data(page):
    return json.loads(re.search(r'id="timeline-data".*?>(.*?)</script>', page)[1])
