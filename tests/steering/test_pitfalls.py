"""Cases in which a steering method could report something plausible and wrong."""

import math

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import mechrl
from mechrl import steering
from tests.support.data import noise
from tests.support.planted import pointer_agent

READ = mechrl.Direction.along("0", torch.eye(8)[0])


def test_changes_sees_damage_that_is_done_only_to_memory():
    agent = mechrl.load("memory-gru")
    rollout = mechrl.record(agent, steps=300)
    wiped = agent.edited(mechrl.Ablate("gru", carry=True, when=range(1, 2)))
    assert steering.changes(agent, wiped, rollout).share().mean > 0.02
    assert steering.changes(agent, agent, rollout).share().mean == 0


def test_a_measure_that_some_episodes_lack_has_no_mean():
    def if_positive(env):
        return env.pointed if env.pointed is not None and env.pointed > 0 else None

    curve = steering.sweep(pointer_agent(), READ, strengths=[1], measure=if_positive, at="end")
    assert math.isnan(curve.to_frame()["measured"][0])
    assert "has no value of the measure" in curve.notes[0]


def test_a_search_in_which_nothing_helps_chooses_nothing():
    with pytest.raises(ValueError, match="No affordable candidate"):
        steering.search(pointer_agent(), [READ], episodes=4)


def test_a_clipped_action_can_be_edited():
    net, obs = pointer_agent().module, noise(200, 8)
    agent = mechrl.wrap(net, obs, outputs="mean", action_space=spaces.Box(-1, 1, (1,)))
    clipped = obs[obs[:, 0] > 1.2][:1]
    edited = steering.rank_one(agent, "1", clipped, [0.0], obs)
    assert abs(float(edited(clipped).action)) < 0.3


def test_a_direction_over_channels_reads_their_means():
    rows, direction = noise(5, 3, 4, 4), mechrl.Direction.along("map", torch.eye(3)[1])
    assert_close(direction.coordinates(rows)[:, 0], rows[:, 1].mean((1, 2)))
