"""Agents with a mechanism that is known because it was put there."""

import torch
from torch import nn

import mechrl
from tests.support.environments import Pointer


def pointer_agent(mixing=None):
    """Its hidden layer "0" holds all of the observation, and the action reads only entry 0."""
    mixing = torch.eye(8) if mixing is None else mixing
    net = nn.Sequential(
        nn.Linear(8, len(mixing), bias=False), nn.Linear(len(mixing), 1, bias=False)
    )
    net[0].weight.data, net[1].weight.data = mixing, torch.linalg.pinv(mixing)[:1]
    return mechrl.wrap(net, example=torch.zeros(1, 8), outputs="action", env=Pointer)
