"""Agents whose maps are known."""

import torch
from torch import nn

import mechrl
from tests.support.data import noise


def assert_agrees(found, expected, tolerance=1e-3):
    """A relative L2 error."""
    assert found.shape == expected.shape
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


class Valued(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        value = self.value(x)
        return torch.stack([value, 0 * value], dim=1), value


def linear_agent(shape):
    weight = noise(*shape, seed=7)
    net = Valued(lambda x: (x * weight).flatten(1).sum(1))
    return mechrl.wrap(net, example=torch.zeros(1, *shape), outputs=("logits", "value")), weight


def picture_agent(value, dtype=torch.float):
    example = torch.zeros(1, 1, 32, 32, dtype=dtype)
    return mechrl.wrap(Valued(value), example=example, outputs=("logits", "value"))
