"""The `dueling-dqn-pong` agent of bhctsntrk's OpenAIPong-DQN, written from its card."""

import cv2
import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from torch import nn
from torch.nn import functional as F

import mechrl


class DuelingDqn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 32, 8, stride=4), nn.BatchNorm2d(32)
        self.conv2, self.bn2 = nn.Conv2d(32, 64, 4, stride=2), nn.BatchNorm2d(64)
        self.conv3, self.bn3 = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)
        self.Alinear1, self.Alinear2 = nn.Linear(1536, 128), nn.Linear(128, 6)
        self.Vlinear1, self.Vlinear2 = nn.Linear(1536, 128), nn.Linear(128, 1)

    def forward(self, x):
        for conv, norm in ((self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)):
            x = F.relu(norm(conv(x)))
        x = x.flatten(1)
        advantage = self.Alinear2(F.leaky_relu(self.Alinear1(x)))
        value = self.Vlinear2(F.leaky_relu(self.Vlinear1(x)))
        return value + advantage - advantage.mean()  # Over the batch too, as upstream has it.


def preprocess(screen):
    grey = cv2.cvtColor(screen, cv2.COLOR_BGR2GRAY)[20:]
    return cv2.resize(grey, (64, 80)).reshape(64, 80).astype(np.float32) / 255


def make_env(env_id):
    game = mechrl.make_env(env_id, frameskip=4, repeat_action_probability=0.0)
    frames = TransformObservation(game, preprocess, gym.spaces.Box(0, 1, (64, 80)))
    stacks = FrameStackObservation(frames, 4)
    return TransformObservation(stacks, lambda stack: stack[::-1], stacks.observation_space)


def load_dueling_dqn(agents):
    """The agent with BatchNorm's running statistics."""
    return mechrl.load(
        agents / "dueling-dqn-pong" / "weights.safetensors",
        DuelingDqn(),
        example=torch.zeros(1, 4, 64, 80),
        outputs="q",
        act=mechrl.epsilon_greedy(0.05),
        env="ALE/Pong-v5",
        make_env=make_env,
        name="dueling-dqn-pong",
    )
