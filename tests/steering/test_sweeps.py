"""Costs, measures at the end, divergence and the search."""

import math

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

import mechrl
from mechrl import Direction, Output, steering
from mechrl.steering.divergence import Divergence
from tests.support.data import noise
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of
from tests.support.planted import pointer_agent

READ, UNREAD = (Direction.along("0", torch.eye(8)[unit], 2.0) for unit in (0, 1))


def pointed(env):
    return env.pointed


@pytest.mark.parametrize("carry", [False, True])
def test_the_kl_is_from_an_original_agent_that_watches_with_its_own_memory(carry):
    agent = agent_of(NETWORKS["lstm"](), act="sample", env=Countdown)
    along = Direction.along("memory", noise(6), spread=3.0)
    curve = steering.sweep(agent, along, strengths=[1], episodes=4, carry=carry, envs=3)
    steered = mechrl.record(agent.edited(mechrl.Steer(along, carry=carry)), steps=50)
    for episode in range(4):
        steps, state, costs = steered[steered.episode == episode], None, []
        for obs, logits in zip(steps.obs, steps.outputs.logits, strict=True):
            output = agent(obs[None], state)
            state = output.state
            costs += [kl_divergence(Categorical(logits=output.logits), Categorical(logits=logits))]
        assert curve.kl[0, 1, episode] == pytest.approx(float(torch.cat(costs).mean()), rel=1e-3)
    assert curve.kl[0, 0].max() < 1e-12


def test_what_stands_in_for_the_kl():
    a, b, std = noise(50, 3), noise(50, 3, seed=1), torch.full((50, 3), 0.5)

    def cost(before, after):
        return Divergence.of(before)(before, after).float()

    gaussians = kl_divergence(Normal(a, std), Normal(b, 2 * std)).sum(1)
    assert_close(cost(Output(mean=a, std=std), Output(mean=b, std=2 * std)), gaussians)
    assert_close(cost(Output(action=a), Output(action=b)), (a - b).square().sum(1) / 2)
    by_q = cost(Output(q=a), Output(q=b))
    assert by_q.min() > 0
    assert_close(cost(Output(q=100 * a + 7), Output(q=100 * b)), by_q, atol=1e-4, rtol=1e-4)
    changed = cost(Output(action=a.argmax(1)), Output(action=b.argmax(1)))
    assert torch.equal(changed.bool(), a.argmax(1) != b.argmax(1))


def test_a_q_agents_cost_does_not_depend_on_the_scale_of_its_rewards():
    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2, bias=False))
    agent = mechrl.wrap(net, example=torch.zeros(1, 4), outputs="q", env=Countdown)
    small = steering.sweep(agent, Direction.along("0", noise(8)), episodes=3)
    net[1].weight.data *= 64
    large = steering.sweep(agent, Direction.along("0", noise(8)), episodes=3)
    assert small.kl.max() > 0
    assert_close(small.kl, large.kl)


@pytest.mark.parametrize("max_steps", [None, 5])
def test_a_measure_at_the_end_follows_the_last_step(max_steps):
    agent, read = agent_of(NETWORKS["lstm"](), env=Countdown), []
    options = {"at": "end", "episodes": 8, "max_steps": max_steps, "envs": 3, "control": False}
    lengths = mechrl.evaluate(agent, episodes=8, max_steps=max_steps).lengths.double()
    for measure in ("obs[0]", lambda env, info: read.append(1) or 2 * info["half"]):
        along = Direction.along("memory", noise(6))
        curve = steering.sweep(agent, along, strengths=[1], measure=measure, **options)
        assert torch.equal(curve.measured, lengths.expand(1, 2, 8))
    assert len(read) == 16


def test_an_edit_is_swept_by_shares_of_its_change():
    agent = pointer_agent()
    curve = steering.sweep(agent, mechrl.Project(READ), episodes=200, strengths=[0.5, 1])
    whole = mechrl.evaluate(agent.edited(mechrl.Project(READ)), episodes=200).returns
    assert_close(curve.returns[0], curve.strengths[:, None] ** 2 * whole)
    # As long a change in a random one of 8 directions puts an eighth of its square on the action.
    assert curve.returns[1, 2].mean() == pytest.approx(whole.mean() / 8, rel=0.25)


class Runaway(nn.Module):
    """Its memory grows by a factor of 1e10 a step, from zero unless something is written there."""

    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.Identity(), nn.Linear(4, 2)

    def forward(self, obs, state):
        return self.actor(obs), self.memory(state * 1e10)


def test_an_arm_that_diverges_is_reported_with_its_step_and_the_others_are_kept():
    options = {"outputs": ("logits", "state"), "state": torch.zeros(1), "act": "sample"}
    agent = mechrl.wrap(Runaway(), torch.zeros(1, 4), env=lambda: Countdown((3, 7)), **options)
    along, plain = Direction.along("memory", torch.ones(1)), mechrl.evaluate(agent, episodes=12)
    curve = steering.sweep(agent, along, strengths=[1e-25, 1], episodes=12, carry=True, envs=7)
    # From 1 at step 0, the memory passes float32's 3e38 at step 4. Shorter episodes survive.
    assert torch.equal(curve.diverged_at[0, 2], torch.where(plain.lengths > 4, 4, -1))
    assert 0 < (plain.lengths > 4).sum() < 12
    assert torch.equal(curve.returns[0, :2], plain.returns.expand(2, 12))
    row = curve.to_frame().iloc[2]
    assert (row["diverged"], row["diverged_at"]) == ((plain.lengths > 4).sum(), 4)
    assert row[["return", "return_change", "kl"]].isna().all()
    assert curve.slopes().isfinite().all()
    for text in (repr(curve), curve._repr_html_()):
        assert "at strength 1 reached NaN" in text
        assert "first at step 4" in text
    with pytest.raises(mechrl.DivergedError, match="at step 4 of episode"):
        mechrl.evaluate(agent.edited(mechrl.Steer(along, carry=True)))
    with pytest.raises(mechrl.DivergedError, match=r"Even at strength 0.*step 4"):
        steering.sweep(agent.edited(mechrl.Steer(along, carry=True)), along)


def test_a_broken_reward_is_not_blamed_on_the_steering():
    def broken():
        return gym.wrappers.TransformReward(pointer_agent().env(), lambda _: math.nan)

    with pytest.raises(mechrl.DivergedError, match="The reward is nan at step 0"):
        steering.sweep(pointer_agent(), READ, broken, episodes=2)


def test_strength_zero_replays_the_original_episodes_exactly():
    agent = agent_of(NETWORKS["lstm"](), act="sample", env="CartPole-v1")
    along = Direction.along("memory", noise(6), spread=3.0)
    still = agent.edited(mechrl.Steer(along, strength=0, carry=True))
    original, again = (mechrl.record(each, steps=300) for each in (agent, still))
    assert torch.equal(original.obs, again.obs)
    assert torch.equal(original.outputs.logits, again.outputs.logits)
    returns = steering.sweep(agent, along, carry=True).returns
    assert torch.equal(returns[0, 2], mechrl.evaluate(agent, episodes=20).returns)


def test_the_interval_of_a_null_comparison_covers_zero_as_often_as_it_says():
    """CartPole is symmetric, so a lean to the left is as good as one to the right."""
    net = nn.Sequential(nn.Linear(4, 2, bias=False))
    nn.init.zeros_(net[0].weight)
    agent = mechrl.wrap(net, torch.zeros(1, 4), act="sample")
    left, right = (agent.edited(mechrl.Steer("0", torch.eye(2)[side])) for side in (0, 1))
    # Episodes are independent, so 200 runs of 20 from one long comparison are 200 comparisons.
    whole = mechrl.compare(left, right, "CartPole-v1", 4000, envs=200)
    parts = [
        type(whole)(
            *(
                type(each)(each.returns[rows], each.lengths[rows], each.cut[rows])
                for each in (whole.first, whole.second)
            )
        )
        for rows in torch.arange(4000).split(20)
    ]
    assert (whole.values != 0).double().mean() > 0.8
    assert 0.91 <= sum(not part.estimate.excludes_zero for part in parts) / 200 <= 0.99


def test_a_search_picks_within_its_limits_and_reports_on_other_seeds():
    agent, options = pointer_agent(), {"measure": pointed, "episodes": 6, "seed": 3}
    found = steering.search(agent, [UNREAD, READ], **options)
    assert (found.direction, found.strength) == (READ, 1.0)
    assert found.effect.mean == pytest.approx(2.0, abs=1e-5)
    fresh = mechrl.evaluate(agent.edited(found.edit()), episodes=6, seed=4)
    assert_close(found.held_out.returns[0, 1], fresh.returns)
    assert not torch.equal(found.held_out.measured[0, 0], found.tried[1].measured[0, 2])
    assert steering.search(agent, [READ], max_kl=1.0, **options).strength == 0.5
    low = steering.search(agent, [READ], goal="low", max_return_loss=11, **options)
    assert low.strength == -0.5
    with pytest.raises(ValueError, match="Every candidate diverged, had no measure, or cost more"):
        steering.search(agent, [READ], max_kl=0.01, **options)


def test_a_search_among_useless_directions_finds_nothing_on_fresh_seeds():
    """Each candidate turns the action into other noise, so the best one is only the luckiest."""

    def scrambled(output):
        return (output.action * 1e3).sin()

    agent = pointer_agent()
    strengths = torch.linspace(0.1, 4, 60).tolist()
    found = steering.search(agent, [READ], None, strengths, measure=pointed, act=scrambled)
    assert found.candidates()["change"].max() > found.effect.mean
    assert not found.effect.excludes_zero


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "last"}, "No time to measure at is named 'last'"),
        ({"measure": lambda env: "gem"}, "must give one number"),
        ({"strengths": [0]}, "one that is not 0"),
        ({"direction": mechrl.Project(READ), "carry": True}, "has its own carry="),
        ({"direction": noise(8)}, "takes a Direction or an edit"),
    ],
)
def test_a_bad_sweep_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        steering.sweep(pointer_agent(), **{"direction": READ, "episodes": 2, **options})
