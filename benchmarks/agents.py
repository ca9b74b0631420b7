"""Factories for the commands, of networks that nothing was tuned on."""

import torch
from torch import nn

import mechrl
from benchmarks.networks import unseen_mlp

CARTPOLE = {"example": torch.zeros(1, 4), "env": "CartPole-v1", "act": "sample"}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.actor = nn.GRUCell(4, 100), nn.Linear(100, 2)

    def forward(self, obs, state):
        state = self.gru(obs, state)
        return self.actor(state), state


def mlp():
    torch.manual_seed(0)
    return mechrl.wrap(unseen_mlp(), outputs=("logits", "value"), **CARTPOLE)


def gru():
    torch.manual_seed(0)
    return mechrl.wrap(Recurrent(), outputs=("logits", "state"), state=torch.zeros(100), **CARTPOLE)
