"""The four teams that other people trained, written from their cards."""

import os
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from mechrl import teams
from mechrl.adapters.pettingzoo import make_game

FOLDER = Path(os.environ.get("MECHRL_TEST_AGENTS", Path(__file__).parents[3] / "shared" / "agents"))
FORAGING = "Foraging-6x6-2p-3f-coop-v3"
# Each forager's observation ends with its partner's row, column and level.
FORAGERS_SHOW = {"agent_0": {"agent_1": range(12, 15)}, "agent_1": {"agent_0": range(12, 15)}}


class Mlp(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, width), nn.Linear(width, width)
        self.fc3 = nn.Linear(width, outputs)

    def forward(self, x):
        return self.fc3(functional.relu(self.fc2(functional.relu(self.fc1(x)))))


class MaddpgActor(Mlp):
    def forward(self, obs):
        return 0.5 * torch.tanh(super().forward(obs)) + 0.5


class MaddpgCritic(Mlp):
    def forward(self, obs, actions):
        return super().forward(torch.cat([obs, actions], dim=1))


class RnnAgent(nn.Module):
    """EPyMARL's agent, whose `rnn` is a plain layer unless it is recurrent."""

    def __init__(self, inputs, width, actions, recurrent=False):
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.rnn = (nn.GRUCell if recurrent else nn.Linear)(width, width)
        self.fc2 = nn.Linear(width, actions)

    def init_hidden(self):
        return self.fc1.weight.new_zeros(1, self.fc1.out_features)

    def forward(self, inputs, hidden):
        x = functional.relu(self.fc1(inputs))
        h = (
            self.rnn(x, hidden)
            if isinstance(self.rnn, nn.GRUCell)
            else functional.relu(self.rnn(x))
        )
        return self.fc2(h), h


class QMixer(nn.Module):
    def __init__(self, teammates, state, embed=32, hyper=64):
        super().__init__()

        def two_layers(width, outputs):
            return nn.Sequential(nn.Linear(state, width), nn.ReLU(), nn.Linear(width, outputs))

        self.teammates, self.size = teammates, state
        self.hyper_w_1 = two_layers(hyper, teammates * embed)
        self.hyper_b_1 = nn.Linear(state, embed)
        self.hyper_w_final, self.V = two_layers(hyper, embed), two_layers(embed, 1)

    def forward(self, q, state):
        state, q = state.reshape(-1, self.size), q.reshape(-1, 1, self.teammates)
        w1 = self.hyper_w_1(state).abs().unflatten(1, (self.teammates, -1))
        hidden = functional.elu(torch.bmm(q, w1) + self.hyper_b_1(state)[:, None])
        return (
            torch.bmm(hidden, self.hyper_w_final(state).abs()[..., None]) + self.V(state)[:, None]
        )


def filled(module, weights, prefix):
    own = {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}
    module.load_state_dict(own)
    return module


def _maddpg(folder, game_id, widths, **options):
    weights = load_file(FOLDER / folder / "weights.safetensors")
    joint = sum(widths) + 5 * len(widths)
    actors, critics = [], []
    for index, width in enumerate(widths):
        actors.append(filled(MaddpgActor(width, 64, 5), weights, f"agent_{index}_actor."))
        critics.append(filled(MaddpgCritic(joint, 64, 1), weights, f"agent_{index}_critic."))
    env = partial(make_game, game_id, max_cycles=25, continuous_actions=True)
    return teams.from_maddpg(actors, critics, env=env, name=folder, **options)


def positions_shown(names, first):
    """In MPE each sees the others' positions in order, from entry `first` on."""
    shows = {name: {} for name in names}
    for observer in names:
        for place, name in enumerate(other for other in names if other != observer):
            shows[name][observer] = [first + 2 * place, first + 2 * place + 1]
    return shows


def maddpg_spread():
    shows = positions_shown(["agent_0", "agent_1", "agent_2"], 10)
    return _maddpg("maddpg-simple-spread", "mpe/simple_spread-v4", [18] * 3, shows=shows)


def maddpg_tag(opponents=("agent_0",)):
    """By default the team is the three predators."""
    shows = positions_shown(["adversary_0", "adversary_1", "adversary_2", "agent_0"], 8)
    for entries in shows["agent_0"].values():
        entries += [14, 15]  # The predators also see the prey's velocity.
    options = {"shows": shows, "opponents": opponents}
    return _maddpg("maddpg-simple-tag", "mpe/simple_tag-v4", [16, 16, 16, 14], **options)


def _foragers(folder, seed, prefix, **judge):
    weights = load_file(FOLDER / folder / f"weights-seed{seed}.safetensors")
    filled(judge[prefix], weights, f"{prefix}.")
    agent = filled(RnnAgent(17, 128, 6), weights, "agent.")
    return teams.from_epymarl(agent, env=FORAGING, name=folder, shows=FORAGERS_SHOW, **judge)


def mappo_lbf(seed=4):
    return _foragers("mappo-lbf", seed, "critic", critic=Mlp(32, 128, 1))


def qmix_lbf(seed=1):
    return _foragers("qmix-lbf", seed, "mixer", mixer=QMixer(2, 30))
