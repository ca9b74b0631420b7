from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Direction, Site, probes
from tests.support.data import noise, rollout_of, walks
from tests.support.environments import Countdown
from tests.support.networks import RECURRENT, Cnn, Mlp, agent_of


def played(agent, obs):
    return mechrl.replay(agent, rollout_of(noise(20), obs=obs))


@given(st.integers(0, 100), st.integers(1, 6), st.booleans())
def test_prototypes_are_the_best_steps_of_the_best_episodes(seed, k, lowest):
    x = walks(8, 10, 12, seed).view(80, 3, 2, 2)
    found = probes.prototypes(rollout_of(x, 8, obs=x), Site("site")[1], k, lowest=lowest)
    strength = x[:, 1].mean((1, 2)) * (-1 if lowest else 1)
    best = [10 * episode + int(steps.argmax()) for episode, steps in enumerate(strength.split(10))]
    assert found.rows.tolist() == sorted(best, key=lambda row: -strength[row])[:k]
    assert_close(found.obs["obs"], x[found.rows])


def test_a_direction_is_read_from_disk_or_computed_alike(tmp_path):
    agent, vector = agent_of(Mlp(), env=Countdown), noise(8)
    on_disk = mechrl.record(agent, steps=100, path=tmp_path / "run")
    for rollout in (on_disk, mechrl.record(agent, steps=100, sites=[])):
        found = probes.prototypes(rollout, Direction.along("act2", vector))
        assert_close(found.activations, on_disk["act2"] @ vector / vector.norm())


def test_a_unit_has_no_prototypes_where_it_does_not_fire():
    x = torch.zeros(40, 2)
    x[[5, 6, 30], 0] = torch.tensor([1.0, 3.0, 2.0])
    assert probes.prototypes(rollout_of(x), Site("site")[0]).rows.tolist() == [6, 30]
    with pytest.raises(ValueError, match="no state excites it"):
        probes.prototypes(rollout_of(x), Site("site")[1])
    with pytest.raises(ValueError, match="Name a unit or a channel"):
        probes.prototypes(rollout_of(x), "site")


def test_a_linear_unit_is_maximised_at_a_corner_of_the_bounds():
    net, obs = Mlp(), noise(20, 4)
    rollout, weight = played(agent_of(net), obs), net.fc1.weight[2].detach()
    before = torch.get_rng_state()
    found = probes.maximise(rollout, Site("fc1")[2], steps=30)
    assert_close(found.obs["obs"], obs.amax(0).where(weight > 0, obs.amin(0)).expand(4, 4))
    assert found.largest_seen == pytest.approx(net.fc1(obs)[:, 2].max().item())
    boxed = probes.maximise(rollout, Site("fc1")[2], bounds=gym.spaces.Box(-1, 1, (4,)), steps=30)
    assert_close(boxed.values, (weight.abs().sum() + net.fc1.bias[2]).expand(4))
    assert torch.equal(before, torch.get_rng_state())
    assert net.fc1.weight.grad is None


class Template(nn.Module):
    """Its first unit peaks at one picture, which lies inside the range of a byte."""

    def __init__(self):
        super().__init__()
        self.picture = torch.arange(16).view(1, 4, 4) * 15
        self.match, self.rooms = nn.Identity(), nn.Embedding(3, 1)

    def forward(self, obs):
        miss = ((obs["x"].float() - self.picture) / 255).square().sum((1, 2, 3))
        return self.match(torch.stack([-miss, self.rooms(obs["room"])[:, 0]], dim=1))


def test_pixels_are_climbed_as_bytes_and_categories_are_held():
    obs = {"x": (100 + 9 * noise(20, 1, 4, 4)).byte(), "room": torch.arange(20) % 3}
    net = Template()
    rollout = played(mechrl.wrap(net, obs), obs)
    found = probes.maximise(rollout, Site("match")[0], bounds={"x": (0, 255)})
    assert torch.equal(found.obs["obs.x"], net.picture.byte().expand(4, 1, 4, 4))
    assert (found.obs["obs.room"] == found.seen["obs.room"]).all()
    assert found.largest_seen < -1
    deaf = probes.maximise(rollout, Site("match")[1], steps=3)
    assert_close(deaf.values, deaf.at_start)


def test_a_recurrent_agent_is_maximised_with_the_state_that_was_said():
    agent, unit = agent_of(RECURRENT["gru_cell"](), env=Countdown), Site("memory")[0]
    rollout = mechrl.record(agent, steps=60)
    rollout = rollout[rollout.step > 0]
    with pytest.raises(ValueError, match="state='recorded'"):
        probes.maximise(rollout, unit)
    recorded = rollout.state[rollout[unit].argmax()].expand(4, -1)
    for said, state in {"initial": None, "recorded": recorded}.items():
        found = probes.maximise(rollout, unit, state=said, steps=5)
        assert_close(found.values, agent(found.obs["obs"], state).state[:, 0])
    runs = [probes.maximise(rollout, unit, state="initial", steps=1, seed=n) for n in (0, 0, 1)]
    assert torch.equal(runs[0].values, runs[1].values)
    assert not torch.equal(runs[0].values, runs[2].values)


def test_a_direction_from_a_pooled_recording_is_read_over_positions():
    agent, obs = agent_of(Cnn()), noise(20, 2, 16, 16)
    rollout = mechrl.replay(agent, rollout_of(noise(20), obs=obs), sites="conv1", pool=True)
    direction = probes.cav(rollout, "conv1", noise(20))
    found = probes.prototypes(rollout, direction)
    assert_close(found.activations, rollout["conv1"] @ direction.vector)


def test_a_wrapped_observation_does_not_get_the_environments_names():
    def reversed_cartpole():
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), np.flip, None)

    agent = mechrl.wrap(nn.Sequential(nn.Linear(4, 2)), noise(1, 4))
    names = [
        probes.prototypes(mechrl.record(agent, env, 30), Site("0")[0]).leaves["obs"].names[0]
        for env in ("CartPole-v1", reversed_cartpole)
    ]
    assert names == ["cart_position", "obs[0]"]


def test_memory_from_before_the_module_was_trained_further_is_refused():
    agent = agent_of(RECURRENT["gru_cell"](), env=Countdown)
    rollout, unit = mechrl.record(agent, steps=30, sites=[]), Site("memory")[0]
    for weight in agent.module.parameters():
        weight.data.mul_(2)
    for method in (probes.prototypes, partial(probes.maximise, state="recorded")):
        with pytest.raises(ValueError, match="other weights"):
            method(rollout, unit)
