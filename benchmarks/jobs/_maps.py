"""What the jobs of saliency and counterfactuals share."""

import copy
from functools import cache

import torch
from torch import nn

import mechrl
from benchmarks.networks import unseen_cnn, unseen_mlp

SHAPE = (3, 60, 80)
FORMATS = (torch.contiguous_format, torch.channels_last)


def first_logit(output):
    return output.logits[:, 0]


def actor_critic(net, example, **options):
    return mechrl.wrap(net, example=example, outputs=("logits", "value"), **options)


def pictures(count):
    """A new agent, its network and some frames."""
    net, frames = unseen_cnn(), torch.rand(count, *SHAPE)
    return actor_critic(net, frames[:2]), net, frames


def on_cartpole():
    net = unseen_mlp()
    return actor_critic(net, torch.zeros(1, 4), env="CartPole-v1"), net


@cache
def pong(steps):
    """The bundled agent, and steps in which the ball is mostly in play."""
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=steps + 30, max_steps=steps + 30, sites=[], progress=False)
    return agent, rollout[30:]


class Logits(nn.Module):
    """A peer's copy of a network, in one memory format."""

    def __init__(self, net, memory_format=torch.channels_last):
        super().__init__()
        self.net, self.format = copy.deepcopy(net).to(memory_format=memory_format), memory_format
        self.eval()

    def forward(self, frames):
        returned = self.net(frames.contiguous(memory_format=self.format))
        return returned[0] if isinstance(returned, tuple) else returned


def assert_near(found, expected, tolerance=1e-3):
    """A relative L2 error, over the rows that the peer has done."""
    expected = torch.as_tensor(expected)
    error = (found[: len(expected)] - expected).norm() / expected.norm()
    assert error < tolerance, f"The results differ by {error:.1e}."


def same_values(ours, theirs):
    assert_near(ours.values, theirs)


def same_maps(ours, theirs):
    assert_near(ours.maps(), theirs)
