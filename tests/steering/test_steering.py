import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl import patching, steering
from tests.support.data import noise, rollout_of
from tests.support.networks import NETWORKS, agent_of
from tests.support.planted import pointer_agent


@pytest.fixture
def pointer():
    return pointer_agent()


def test_a_contrast_is_the_difference_of_means_with_the_sites_spread():
    x = noise(500, 2, 3) * 2 + 1000
    high, low = x[:, 0, 0] > 1001, x[:, 0, 0] < 999
    direction = steering.contrast(rollout_of(x), "site", positive=high, negative=low.numpy())
    difference = x.double()[high].mean(0) - x.double()[low].mean(0)
    assert_close(direction.vector, (difference / difference.norm()).float(), atol=1e-4, rtol=0)
    assert direction.spread == pytest.approx(
        float(x.double().var(0, correction=0).sum().sqrt()), 1e-4
    )


def test_a_bad_contrast_names_its_cause():
    rollout = rollout_of(noise(50, 3))
    with pytest.raises(ValueError, match="positive= picks no steps"):
        steering.contrast(rollout, "site", torch.zeros(50, dtype=torch.bool))
    with pytest.raises(ValueError, match="one boolean for each of the 50 steps"):
        steering.contrast(rollout, "site", torch.ones(50))


def test_steering_a_read_unit_follows_the_closed_form_and_an_unread_one_does_nothing(pointer):
    read, unread = (
        steering.sweep(
            pointer,
            mechrl.Direction.along("0", torch.eye(8)[unit], 2.0),
            measure=lambda env: env.pointed,
        )
        for unit in (0, 1)
    )
    assert_close(
        read.returns[0], (-10 * (2 * read.strengths[:, None]) ** 2).expand(5, 20), atol=1e-3, rtol=0
    )
    assert_close(read.slopes()[0], torch.full((20,), 2.0).double(), atol=1e-5, rtol=0)
    assert read.slope_over_control().low > 0
    assert not unread.returns[0].any()
    assert unread.slope_over_control().high < 0


def test_the_control_is_as_large_as_the_steering_and_differs_between_episodes(pointer):
    curve = steering.sweep(
        pointer, mechrl.Direction.along("0", torch.eye(8)[0], 2.0), strengths=[1], episodes=400
    )
    assert curve.returns[1, 1].mean() == pytest.approx(-40 / 8, rel=0.15)
    assert len(curve.returns[1, 1].unique()) == 400


@pytest.mark.parametrize("carry", [False, True])
def test_each_point_of_a_sweep_is_what_evaluate_gives(carry):
    agent = agent_of(NETWORKS["lstm"](), act="sample", env="CartPole-v1")
    direction = mechrl.Direction.along("memory", noise(6), spread=3.0)
    curve = steering.sweep(
        agent, direction, strengths=[2, -1], episodes=6, carry=carry, measure="pole_angle"
    )
    assert curve.strengths.tolist() == [-1, 0, 2]
    for strength, returns in zip(curve.strengths.tolist(), curve.returns[0], strict=True):
        steered = agent.edited(mechrl.Steer(direction, strength=strength, carry=carry))
        assert torch.equal(returns, mechrl.evaluate(steered, episodes=6).returns)
    first = mechrl.record(agent, steps=int(curve.returns[0, 1, 0]))
    assert curve.measured[0, 1, 0] == pytest.approx(float(first.obs[:, 2].mean()), abs=1e-6)
    with pytest.raises(KeyError, match="Did you mean 'pole_angle'"):
        steering.sweep(agent, direction, measure="pole_angel")


def test_a_knockout_matters_only_for_the_channel_that_is_read(pointer):
    rollout = mechrl.record(pointer, steps=500, sites="0")
    read, unread = (
        patching.knockout(pointer, rollout, "0", [unit], episodes=40) for unit in (0, 1)
    )
    assert read.change("chosen channels").mean == pytest.approx(-10, rel=0.2)
    assert read.matters
    assert unread.change("chosen channels").mean == 0
    assert not unread.matters
