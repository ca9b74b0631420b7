"""Standard architectures to time."""

from collections import OrderedDict

from torch import nn


def atari_cnn():
    """The network of Mnih et al. (2015), for 4x84x84 inputs."""
    layers = OrderedDict(
        conv1=nn.Conv2d(4, 32, 8, stride=4),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 4, stride=2),
        relu2=nn.ReLU(),
        conv3=nn.Conv2d(64, 64, 3),
        relu3=nn.ReLU(),
        flatten=nn.Flatten(),
        fc=nn.Linear(3136, 512),
        relu4=nn.ReLU(),
        actor=nn.Linear(512, 6),
    )
    return nn.Sequential(layers).eval()
