"""Sharing groups on planted roles, and on teams that have none."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.buffers import ReplayBuffer as Sb3Buffer
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer

import mechrl
from mechrl import training
from mechrl.core.sites import Site
from mechrl.training import outcomes
from mechrl.training.transitions import Sample
from patching.planted_roles import is_grouped_as_planted
from tests.support.environments import Countdown
from tests.support.networks import Recurrent, agent_of

HOSTILE, ROWS = "=1+1</script><b>", 600


@pytest.fixture
def brief(monkeypatch):
    """These outcomes are smooth, and take few steps to learn."""
    monkeypatch.setattr(outcomes, "FEWEST_STEPS", 60)


def network(inputs=3, device="cpu"):
    net = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, 2))
    return mechrl.wrap(net.to(device), torch.zeros(1, inputs), outputs="q")


def steps(pay=1.0, push=1.0, centre=0.0, bias=0.5, inputs=3):
    """The reward is `pay` times the first entry, and an action moves the second by `push`."""
    obs, actions = torch.randn(ROWS, inputs) + centre, (torch.rand(ROWS) < bias).long()
    after = obs.clone()
    after[:, 1] += push * (actions - 0.5)
    rewards, never = pay * obs[:, 0] + 0.3 * torch.randn(ROWS), torch.zeros(ROWS, dtype=torch.bool)
    return training.Transitions(obs, actions, rewards, after, never, torch.arange(ROWS) // 10)


def grouped(*experience, names="abcdef", device="cpu", site="1"):
    given = dict(zip(names, experience, strict=False))
    agents = {name: network(own.obs.shape[1], device) for name, own in given.items()}
    return training.sharing_groups(agents, given, site)


@pytest.mark.parametrize("case", ["three roles", "no roles, experts and novices"])
def test_the_studys_roles_are_grouped_as_planted(case):
    assert is_grouped_as_planted(case, 1000, seed=0)


def test_roles_are_found_across_unrelated_networks_with_their_cause(brief):
    found = grouped(steps(), steps(pay=-1), steps(push=-1), steps(), steps(pay=-1), steps(push=-1))
    assert found.groups() == [["a", "d"], ["b", "e"], ["c", "f"]]
    pairs = found.to_frame().set_index(["agent", "other"])
    assert list(pairs.loc[[("a", "b"), ("a", "c")], "outcome"]) == ["reward", "next state"]
    assert pairs.loc[("a", "d"), "verdict"] == "agree"


def test_mirrored_controls_disagree_though_momentum_moves_the_state_more(brief):
    """The mirror explains 0.25 of the variance of 0.25 + 2 ** 2 in the change of state."""

    def drifting(push):
        own = steps(push=push)
        return replace(own, next_obs=own.next_obs + 2 * own.obs[:, :1] * torch.tensor([0, 0, 1]))

    found = grouped(drifting(1), drifting(-1), drifting(1), site="obs")
    assert found.to_frame()["disagreement"][0] == pytest.approx(0.25 / 4.25, abs=0.02)
    assert found.groups() == [["a", "c"], ["b"]]


def test_the_disagreement_is_the_variance_that_knowing_the_agent_explains(brief):
    """One is paid with the chance 0.1 and one with 0.9: (0.4 ** 2) / 0.25 of the variance."""
    paid = [replace(steps(), rewards=(torch.rand(ROWS) < p).float()) for p in (0.1, 0.9)]
    pair = grouped(*paid).to_frame().iloc[0]
    assert pair["low"] < 0.64 < pair["high"] < pair["low"] + 0.25


def test_agents_that_only_act_and_roam_differently_are_one_group(brief):
    found = grouped(steps(bias=0.1, centre=-0.7), steps(bias=0.9, centre=0.7), steps(bias=1.0))
    assert set(found.to_frame()["verdict"]) == {"agree"}
    assert found.groups() == [["a", "b", "c"]]


def test_other_states_and_other_spaces_keep_agents_apart(brief):
    found = grouped(steps(), steps(centre=12), steps(inputs=5), steps(), site="obs")
    assert found.groups() == [["a", "d"], ["b"], ["c"]]
    assert list(found.to_frame()["verdict"][:2]) == ["few states in common", "different spaces"]
    controls = [found.shuffled(seed=seed).groups() for seed in range(20)]
    assert all(["c"] in groups and sorted(map(len, groups)) == [1, 1, 2] for groups in controls)
    assert len(set(map(str, controls))) == 3


def test_a_trained_team_without_roles_is_not_split():
    team = mechrl.load("spread")
    found = training.sharing_groups(team, mechrl.record(team, steps=750, sites=[]), "act1")
    assert found.groups() == [list(team.names)]


def test_a_rollouts_transitions_carry_the_encoders_own_memory():
    agent, other = agent_of(Recurrent(nn.GRUCell)), agent_of(Recurrent(nn.GRUCell))
    rollout = mechrl.record(agent, Countdown, 100, sites=[], act="sample")
    site = other.sites.layers[-1]
    whole = mechrl.replay(other, rollout, sites=[site])[site].flatten(1)
    sample = Sample.of(rollout, 1000, torch.Generator())

    now, after = sample.latents(other, Site(site))

    goes_on = ~rollout.terminated[sample.rows]
    assert_close(now, whole[sample.rows])
    assert_close(after[goes_on], whole[sample.rows[goes_on] + 1])
    assert not (rollout.truncated & ~rollout.terminated)[sample.rows].any()


def test_a_member_is_read_from_a_torchrl_teams_data():
    obs, reward = torch.randn(2, 5, 3, 4), torch.randn(2, 5, 3, 1)
    data = TensorDict(
        agents={"observation": obs, "action": torch.zeros(2, 5, 3, dtype=torch.long)},
        next={
            "agents": {"observation": -obs, "reward": reward},
            "terminated": reward[..., 0, :] > 0,
        },
        collector={"traj_ids": torch.arange(10).view(2, 5)},
        batch_size=(2, 5),
    )
    own = training.Transitions.from_torchrl(data, group="agents", member=1)
    assert_close(own.next_obs, -obs[:, :, 1].flatten(0, 1))
    assert_close(own.rewards, reward[:, :, 1].flatten())
    assert own.terminated.tolist() == (reward[:, :, 0].flatten() > 0).tolist()
    with pytest.raises(ValueError, match="pass group= and member="):
        training.Transitions.from_torchrl(data)


def test_a_batch_comes_in_equal_parts_from_the_partners(brief):
    found = grouped(steps(), steps(pay=-1), steps())
    buffers = {name: ReplayBuffer(storage=LazyTensorStorage(4)) for name in "abc"}
    box = gym.spaces.Box(0, 9, (1,))
    others = {name: Sb3Buffer(4, box, box, "cpu") for name in "abc"}
    for owner, name in enumerate("abc"):
        buffers[name].extend(TensorDict(owner=torch.full((4,), owner), batch_size=4))
        others[name].add(*[np.array([[owner]])] * 3, np.array([owner]), np.zeros(1), [{}])
    assert found.sample(buffers, "c", 5)["owner"].tolist() == [2, 2, 2, 0, 0]
    assert found.sample(buffers, "b", 2)["owner"].tolist() == [1, 1]
    assert found.sample(others, "a", 4).rewards.flatten().tolist() == [0, 0, 2, 2]


def test_grouping_repeats_itself_and_leaves_the_random_state_alone(brief):
    agents, experience = {"a": network(), "b": network()}, {"a": steps(), "b": steps()}
    before = torch.get_rng_state()
    first = training.sharing_groups(agents, experience, "1")
    with torch.inference_mode():
        second = training.sharing_groups(agents, experience, "1")
    assert_close(first.sums, second.sums, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_result_keeps_the_contract(brief, tmp_path, monkeypatch):
    # Imported here, since that builds a result of every other kind.
    from tests import test_results as contract

    found = grouped(steps(), steps(pay=-1), steps(inputs=4), names=[HOSTILE, "b", "c"])
    monkeypatch.setitem(contract.RESULTS, "found", found)
    contract.test_a_result_comes_back_whole_from_its_file("found", tmp_path)
    contract.test_a_users_names_stay_text_in_pages_and_spreadsheets("found", tmp_path)


def test_bad_input_is_refused_with_a_remedy():
    agents, good = {"a": network(), "b": network()}, steps()

    def group(second, site="1"):
        return training.sharing_groups(agents, {"a": good, "b": second}, site)

    for mistake, message in [
        (lambda: group(replace(good, episode=good.episode % 3)), "b has 3. Record more"),
        (lambda: group(replace(good, rewards=good.rewards * torch.nan)), "NaN"),
        (lambda: group(replace(good, obs=good.obs * torch.nan)), "NaN"),
        (lambda: group(good.obs), "rollout or training.Transitions"),
        (lambda: group(good, "hidden"), "No site is named"),
        (lambda: replace(good, rewards=good.rewards[1:]), "one row for each"),
        (lambda: training.sharing_groups(agents, {"a": good}, "1"), "named 'b'"),
        (lambda: training.sharing_groups({"a": network()}, {"a": good}, "1"), "two or more"),
        (lambda: training.sharing_groups(list(agents.values()), [good] * 2, "1"), "dict by name"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()


@pytest.mark.device
def test_agents_on_another_device_are_grouped_alike(brief, device):
    found = grouped(steps(), steps(pay=-1), steps(), device=device)
    assert found.groups() == [["a", "c"], ["b"]]
