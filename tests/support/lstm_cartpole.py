"""The `lstm-cartpole-masked` agent of Marco Pleines's recurrent PPO, written from its card."""

import numpy as np
import torch
from gymnasium.wrappers import TransformObservation
from torch import nn

import mechrl

POSITIONS_ONLY = np.float32([1, 0, 1, 0])


class LstmActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent_layer = nn.LSTM(4, 64, batch_first=True)
        self.lin_hidden = nn.Linear(64, 128)
        self.lin_policy, self.lin_value = nn.Linear(128, 128), nn.Linear(128, 128)
        self.policy_branches = nn.ModuleList([nn.Linear(128, 2)])
        self.value = nn.Linear(128, 1)

    def forward(self, obs, state):
        memory, state = self.recurrent_layer(obs[:, None], state)
        hidden = self.lin_hidden(memory[:, 0]).relu()
        logits = self.policy_branches[0](self.lin_policy(hidden).relu())
        return logits, self.value(self.lin_value(hidden).relu()), state


def make_env(env_id):
    env = mechrl.make_env(env_id, max_episode_steps=200)
    return TransformObservation(env, lambda obs: obs * POSITIONS_ONLY, env.observation_space)


def load_lstm_cartpole(agents):
    return mechrl.load(
        agents / "lstm-cartpole-masked" / "weights.safetensors",
        LstmActorCritic(),
        example=torch.zeros(1, 4),
        outputs=("logits", "value", "state"),
        state=(torch.zeros(1, 64), torch.zeros(1, 64)),
        env="CartPole-v1",
        make_env=make_env,
        name="lstm-cartpole-masked",
    )
