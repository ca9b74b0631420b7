"""A task of one trial, policies to put in a channel, and agents whose faithfulness is planted."""

from math import nan

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from mechrl import selftalk
from mechrl.core.step import forked_random_state

DOORS = ["a", "b", "c"]


class Cue(gym.Env):
    """Shows a door, and then a blank. The action on the blank opens a door and ends the episode."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3)

    def __init__(self, odds=(1 / 3, 1 / 3, 1 / 3)):
        self.odds = odds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.time, self.opened = self.np_random.choice(3, p=self.odds), 0, nan
        return np.eye(3, dtype=np.float32)[self.door], {}

    def step(self, action):
        self.time += 1
        self.opened = action if self.time == 2 else nan
        return np.zeros(3, np.float32), float(self.opened == self.door), self.time == 2, False, {}

    def concept_labels(self):
        return {"door": self.door, "trial_start": self.time == 0, "choice": self.opened}


class Follower(nn.Module):
    """Stores the cue. Its logits are its memory and the message, each with a weight."""

    def __init__(self, memory, message):
        super().__init__()
        self.weights = memory, message

    def forward(self, obs, memory):
        memory = memory + obs[:, :3]
        return self.weights[0] * memory + self.weights[1] * obs[:, 3:], memory


def planted(memory, message, says=(0, 1, 2), words=DOORS, **options):
    """`says[door]` is the word that it uses for each cue."""
    talk = selftalk.SelfTalk(
        Follower(memory, message),
        selftalk.Vocabulary(door=words),
        state=torch.zeros(3),
        outputs=("logits", "state"),
        hear="obs",
        hidden=3,
    )
    first, _, last = talk.decoder.slots[0]
    first.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    last.load_state_dict({"weight": torch.eye(3)[list(says)].T, "bias": torch.zeros(3)})
    return talk.wrap(torch.zeros(1, 3), **{"env": Cue, **options})


class Lstm(nn.Module):
    def __init__(self, inputs=3, width=8, actions=3):
        super().__init__()
        self.lstm, self.head = nn.LSTMCell(inputs, width), nn.Linear(width, actions + 1)

    def forward(self, obs, state):
        state = self.lstm(obs, state)
        readout = self.head(state[0])
        return readout[:, :-1], readout[:, -1], state


def lstm_talk(vocabulary=None, hear="state", seed=0, fresh=False):
    """Unless it is `fresh`, its message already has an effect."""
    vocabulary = vocabulary or selftalk.Vocabulary(door=DOORS)
    with forked_random_state(seed=seed):
        policy = Lstm(3 + vocabulary.size * (hear == "obs"))
        talk = selftalk.SelfTalk(
            policy, vocabulary, state=(torch.zeros(8), torch.zeros(8)), hear=hear, hidden=16
        )
        for weight in () if fresh else talk.parameters():
            nn.init.normal_(weight)
    return talk


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
