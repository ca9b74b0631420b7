import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, Mlp, agent_of


def constant_agent(logits):
    net = nn.Linear(4, len(logits))
    net.weight.data.zero_()
    net.bias.data = torch.tensor(logits)
    return mechrl.wrap(nn.Sequential(net), example=torch.zeros(1, 4))


def test_returns_equal_the_closed_form_and_the_recordings_episodes():
    agent = constant_agent([0.0, 1.0])
    result = mechrl.evaluate(agent, Countdown, episodes=50, seed=3)
    assert_close(result.returns, (result.lengths * (result.lengths + 1) / 2).double())
    rollout = mechrl.record(agent, Countdown, steps=int(result.lengths.sum()), seed=3)
    assert torch.equal(torch.bincount(rollout.episode), result.lengths)
    assert not result.cut.any()


def test_cut_episodes_are_marked_and_one_that_ends_on_the_limit_is_not():
    agent = constant_agent([0.0, 1.0])
    whole = mechrl.evaluate(agent, Countdown, episodes=50)
    short = mechrl.evaluate(agent, Countdown, episodes=50, max_steps=6)
    assert (whole.lengths == 6).any()
    assert torch.equal(short.cut, whole.lengths > 6)
    assert "cut short" in repr(short)


def test_results_do_not_depend_on_the_form_or_number_of_environments():
    agent = agent_of(Mlp(), act="sample")
    make = lambda: gym.make("CartPole-v1")  # noqa: E731
    expected = mechrl.evaluate(agent, "CartPole-v1", episodes=12, envs=1).returns
    vectors = [gym.make_vec("CartPole-v1", 3, mode) for mode in ("sync", "async")]
    for env in ("CartPole-v1", make, make(), *vectors):
        assert torch.equal(mechrl.evaluate(agent, env, episodes=12).returns, expected)
    vectors[1].close()
    with pytest.raises(TypeError, match="Cannot seed each episode of a CartPoleVectorEnv"):
        mechrl.evaluate(agent, gym.make_vec("CartPole-v1", 3))
    assert len(expected.unique()) > 5


def test_sampling_follows_the_softmax_and_epsilon():
    agent = constant_agent([0.0, 1.0])
    for act, expected in (("sample", 0.731), (mechrl.epsilon_greedy(0.4), 0.8), ("greedy", 1)):
        share = mechrl.record(agent, Countdown, steps=4000, act=act).actions.float().mean()
        assert share == pytest.approx(expected, abs=0.025)


def test_compare_is_scipys_paired_interval():
    agent = agent_of(Mlp(), act="sample")
    steered = agent.edited(mechrl.Steer("actor", torch.tensor([0.0, 1.0])))
    result = mechrl.compare(agent, steered, Countdown, episodes=20)
    expected = scipy.stats.ttest_rel(result.second.returns, result.first.returns)
    assert result.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert result.estimate.excludes_zero


def test_an_edit_of_strength_zero_replays_the_same_episodes():
    agent = agent_of(Mlp(), act="sample")
    unmoved = agent.edited(mechrl.Steer("fc1", torch.ones(8), strength=0.0))
    assert (mechrl.compare(agent, unmoved, "CartPole-v1", episodes=10).values == 0).all()


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        ([0.0, 1.0], "Acrobot-v1", r"does not fit Acrobot-v1.*\(batch, 4\), but got \(1, 6\)"),
        ([0.0, 1.0, 2.0], "CartPole-v1", r"Discrete\(2\), but the agent scores 3"),
        ([0.0, 1.0], "CartPol-v1", "Cannot make the environment 'CartPol-v1'.*CartPole"),
        ([0.0, 1.0], None, "has no environment of its own"),
        ([0.0, 1.0], "MiniGrid-Empty-5x5-v0", "one array, but got a dict"),
    ],
)
def test_an_environment_that_does_not_fit_names_the_cause(agent, env, message):
    with pytest.raises(ValueError, match=message):
        mechrl.evaluate(constant_agent(agent), env)


def test_a_factory_that_shares_one_environment_is_refused():
    env = Countdown()
    with pytest.raises(ValueError, match="same environment twice"):
        mechrl.evaluate(constant_agent([0.0, 1.0]), lambda: env)


def test_running_normalisation_is_frozen_and_empty_statistics_are_refused():
    agent, env = constant_agent([0.0, 1.0]), gym.wrappers.NormalizeObservation(Countdown())
    with pytest.raises(ValueError, match="no statistics yet"):
        mechrl.evaluate(agent, env)
    env.obs_rms.update(np.random.default_rng(0).normal(size=(100, 4)))
    mean = env.obs_rms.mean.copy()
    mechrl.evaluate(agent, env, episodes=3)
    assert (env.obs_rms.mean == mean).all()
    assert env.update_running_mean


def test_the_original_agent_forgets_each_episode_that_it_has_shadowed():
    agent, direction = (
        agent_of(NETWORKS["gru_cell"]()),
        mechrl.Direction.along("actor", torch.eye(2)[0]),
    )
    curve = mechrl.steering.sweep(agent, direction, Countdown, [1], episodes=4, envs=1)
    assert curve.kl[0, 0].abs().max() < 1e-10
    assert curve.kl[0, 1].min() > 1e-3
