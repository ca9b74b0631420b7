"""Small critics whose credit is known, and Shapley values by their definition."""

import itertools
import math

import torch
from torch import nn

NAMES = ("a", "b", "c")


def states(rows, names=NAMES, obs_size=4, action_size=2):
    """Observations differ in size between teammates."""
    obs = {name: torch.randn(rows, obs_size + i % 2) for i, name in enumerate(names)}
    return obs, {name: torch.randn(rows, action_size) for name in names}


class Joint(nn.Module):
    """MADDPG's critic: an MLP on all observations and then all actions."""

    def __init__(self, obs, actions, hidden=32):
        super().__init__()
        width = sum(x.shape[1] for x in (*obs.values(), *(actions or {}).values()))
        self.net = nn.Sequential(
            nn.Linear(width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.Tanh(),
            nn.Linear(hidden, 1),
        )
        with torch.no_grad():
            for weight in self.parameters():
                weight *= 3

    def forward(self, obs, actions):
        return self.net(torch.cat([*obs.values(), *(actions or {}).values()], dim=1))


class Additive(nn.Module):
    """VDN: a term for each teammate."""

    def __init__(self, obs, actions):
        super().__init__()
        self.own = nn.ModuleDict({n: Joint({n: obs[n]}, {n: actions[n]}) for n in obs})

    def terms(self, obs, actions):
        return torch.cat([self.own[n]({n: obs[n]}, {n: actions[n]}) for n in obs], dim=1)

    def forward(self, obs, actions):
        return self.terms(obs, actions).sum(1)


@torch.no_grad()
def brute_force(critic, point, baseline):
    names = list(point[0])

    def worth(present):
        obs, actions = (
            own and {n: own[n] if n in present else other[n].expand_as(own[n]) for n in names}
            for own, other in zip(point, baseline, strict=True)
        )
        return critic(obs, actions).flatten().double()

    shares = dict.fromkeys(names, 0)
    for order in itertools.permutations(names):
        for place, name in enumerate(order):
            shares[name] += worth(order[: place + 1]) - worth(order[:place])
    return (torch.stack(list(shares.values()), dim=1) / math.factorial(len(names))).float()


def rows_of(point, rows):
    return tuple(part and {name: x[rows] for name, x in part.items()} for part in point)
