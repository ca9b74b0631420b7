from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

import mechrl
from mechrl import teams
from tests.support.games import Patrol


class Homing(Patrol):
    """Each sees its own index, and its post is its last action."""

    def __init__(self):
        super().__init__(dict.fromkeys(["a", "<b>", "c"], spaces.Discrete(3)), steps=2)

    def _look(self):
        obs, infos = super()._look()
        for index, seen in enumerate(obs.values()):
            seen[:3] = torch.eye(3)[index]
        return obs, infos

    def reset(self, seed=None, options=None):
        self.posts = dict.fromkeys(self.possible_agents)
        return super().reset(seed)

    def step(self, actions):
        self.posts = actions
        return super().step(actions)


def posts(env):
    return {f"{name}.post": post for name, post in env.unwrapped.posts.items()}


def homer():
    """Takes the action numbered as its index, through a hidden layer that mixes it with noise."""
    net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 3, bias=False))
    net[1].weight.data = torch.linalg.pinv(net[0].weight.data)[:3]
    return net


def goals_of(actors):
    team = teams.wrap(actors, env=Homing)
    rollout = mechrl.record(team, steps=40, sites=[], concepts=posts)
    return team, teams.find_goals(rollout, "0", "post")


def test_planted_goals_are_exchanged_and_the_third_teammate_is_left_alone(tmp_path):
    team, goals = goals_of(homer())
    moved = teams.redistribute(team, goals, {"a": 1, "<b>": 0}, concepts=posts, episodes=20)
    assert moved.reached[0].tolist() == [[0, 1, 2]] * 20
    assert moved.reached[1].tolist() == [[1, 0, 2]] * 20
    assert moved.success.mean == 1
    assert (moved.reached[2] != moved.reached[0]).any()
    assert moved.on_goal[2, :, :2].all(1).float().mean() < 0.5
    for stored in (goals, moved):
        stored.save(tmp_path / "stored.safetensors")
    assert mechrl.load_result(tmp_path / "stored.safetensors").to_frame().equals(moved.to_frame())
    moved.save(tmp_path / "chart.html")
    assert "<b>" not in (tmp_path / "chart.html").read_text()


def test_a_goal_that_a_network_was_never_seen_to_pursue_is_refused():
    team, goals = goals_of([homer() for _ in range(3)])
    move = partial(teams.redistribute, team, goals, episodes=2)
    with pytest.raises(ValueError, match=r"a was seen to pursue only \[0.0\]"):
        move({"a": 1})
    with pytest.raises(ValueError, match="No teammate with a goal is named 'd'"):
        move({"d": 1})
    with pytest.raises(ValueError, match="Pass concepts="):
        move({"a": 0})
