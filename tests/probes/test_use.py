"""Erasure, the amnesic test and TCAV: whether a concept is used."""

import pytest
import torch
from concept_erasure import LeaceEraser
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot
from torch.testing import assert_close

import mechrl
from mechrl import probes, targets
from tests.support.data import noise, rollout_of
from tests.support.environments import Countdown
from tests.support.planted import pointer_agent


def correlated(steps, width, seed=0):
    return (
        noise(steps, width, seed=seed)
        @ (noise(width, width, seed=99) / width**0.5 + 2 * torch.eye(width))
        + 5
    )


@pytest.mark.parametrize("kind", ["quantities", "classes"])
def test_leace_equals_concept_erasure(kind):
    x, other = correlated(3000, 12), correlated(50, 12, seed=1)
    z = x[:, :2] + noise(3000, 2, seed=2)
    labels = z if kind == "quantities" else (x[:, :4] + noise(3000, 4, seed=2)).argmax(1)
    z = z if kind == "quantities" else one_hot(labels)
    theirs = LeaceEraser.fit(
        x.double(), z.double(), shrinkage=False, svd_tol=1e-8, constrain_cov_trace=False
    )
    expected = theirs(other.double()).float()
    assert_close(
        probes.leace(rollout_of(x), "site", labels, shrinkage=0)(other), expected, atol=1e-4, rtol=0
    )
    assert_close(probes.leace(rollout_of(x), "site", labels)(other), expected, atol=3e-3, rtol=0)


def test_a_fresh_probe_is_at_chance_on_new_data_after_erasure_and_other_concepts_remain():
    fitted, fresh = correlated(8000, 12), correlated(8000, 12, seed=1)
    eraser = probes.leace(rollout_of(fitted), "site", {"y": fitted[:, 0], "up": fitted[:, 1] > 5})
    labels = {"y": fresh[:, 0], "up": fresh[:, 1] > 5, "kept": fresh[:, 7]}
    assert probes.fit(rollout_of(fresh), labels).values.min() > 0.95
    y, up, kept = probes.fit(rollout_of(eraser(fresh)), labels).values[0]
    assert max(abs(y), abs(up)) < 0.05
    assert kept > 0.8


@given(width=st.sampled_from([3, 40, 5000]), labels=st.integers(1, 3), seed=st.integers(0, 99))
def test_erasure_leaves_no_covariance_with_the_labelled_steps(width, labels, seed):
    x = noise(60, width, seed=seed).relu() * (torch.arange(width) > 0)
    z = x[:, -labels:] + noise(60, labels, seed=seed + 1)
    z[::7, 0] = torch.nan
    eraser, known = probes.leace(rollout_of(x), "site", z), ~z[:, 0].isnan()
    erased, z = eraser(x)[known], z[known]
    assert ((z - z.mean(0)).T @ erased).abs().max() < 1e-3
    assert_close(eraser(erased), erased, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_two_concepts_probe_well_and_only_the_one_that_is_read_is_used(seed):
    agent = pointer_agent(mixing=noise(24, 8, seed=seed))
    rollout = mechrl.record(agent, steps=3000, sites="0", seed=seed)
    assert probes.fit(rollout, ["obs[0]", "obs[1]"]).values.min() > 0.99
    used, ignored = (
        probes.amnesic(agent, rollout, "0", name, episodes=40) for name in ("obs[0]", "obs[1]")
    )
    assert used.matters
    assert used.change("erased").mean == pytest.approx(-10, rel=0.2)
    assert not ignored.matters
    assert abs(ignored.change("erased").mean) < 0.1

    sensitivity = probes.tcav(agent, rollout, "0", "obs[0]", targets.action(0))
    assert sensitivity.score == 1
    assert sensitivity.p_value < 1e-6
    assert sensitivity.estimate.mean == pytest.approx(1, abs=0.05)


def test_tcav_calls_an_ignored_concept_used_no_more_often_than_it_promises():
    agent = pointer_agent(mixing=noise(24, 8))
    p_values = []
    for seed in range(20):
        obs = noise(400, 8, seed=seed)
        rollout = mechrl.replay(agent, rollout_of({"unused": obs}, obs=obs), sites="0")
        p_values += [
            probes.tcav(agent, rollout, "0", obs[:, i], targets.action(0)).p_value
            for i in range(1, 8)
        ]
    assert (torch.tensor(p_values) < 0.05).float().mean() <= 0.05
    assert min(p_values) < 0.2


def test_the_erased_arm_is_the_edit_and_a_cav_is_the_pattern(tmp_path):
    mixing = noise(24, 8)
    agent = pointer_agent(mixing)
    rollout = mechrl.record(agent, steps=3000, sites="0")
    probes.leace(rollout, "0", "obs[0]").save(tmp_path / "eraser.safetensors")
    edited = agent.edited(probes.Erase(mechrl.load_result(tmp_path / "eraser.safetensors")))
    trial = probes.amnesic(agent, rollout, "0", "obs[0]", episodes=5)
    assert_close(trial.returns[1], mechrl.evaluate(edited, episodes=5).returns, atol=1e-3, rtol=0)
    assert (
        torch.cosine_similarity(probes.cav(rollout, "0", "obs[3]").vector, mixing[:, 3], dim=0)
        > 0.99
    )


def test_concepts_without_a_direction_or_enough_episodes_say_so():
    agent = pointer_agent()
    rollout = mechrl.record(agent, steps=20, sites="0")
    with pytest.raises(ValueError, match="has 3 classes"):
        probes.cav(rollout, "0", torch.arange(20) % 3)
    with pytest.raises(ValueError, match="needs 3 groups of episodes, but has 2"):
        probes.tcav(agent, rollout, "0", "obs[0]", targets.action(0))


def test_another_agents_rollout_is_refused_until_it_is_replayed():
    agent, other = pointer_agent(noise(8, 8)), pointer_agent(noise(8, 8, seed=1))
    rollout = mechrl.record(other, steps=100, sites="0")
    for method in (
        lambda r: probes.tcav(agent, r, "0", "obs[0]", targets.action(0)),
        lambda r: probes.amnesic(agent, r, "0", "obs[0]"),
    ):
        with pytest.raises(ValueError, match="other weights"):
            method(rollout)
        method(mechrl.replay(agent, rollout, sites="0"))


def test_the_same_size_control_moves_the_site_as_far_as_the_erasure_does():
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Identity(), torch.nn.Linear(6, 2))
    agent, seen = mechrl.wrap(net, torch.zeros(1, 4), env=Countdown), []
    rollout = mechrl.record(agent, steps=60, sites="0")
    with net[1].register_forward_hook(lambda *x: seen.append(x[2])):
        probes.amnesic(agent, rollout, "0", "obs[2]", episodes=3, max_steps=1)
    intact, *arms = seen[-1].split(3)
    erased, subspace, same_size = (x - intact for x in arms)
    torch.testing.assert_close(same_size.norm(dim=1), erased.norm(dim=1))
    cosine = torch.nn.functional.cosine_similarity
    torch.testing.assert_close(cosine(same_size, subspace).abs(), torch.ones(3))
    assert (cosine(same_size, erased).abs() < 0.99).all()
