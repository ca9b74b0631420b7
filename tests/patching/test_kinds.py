"""Each way to cut a site, to ablate it and to pair states."""

import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl import Patch, Site
from mechrl.patching import ablate, pairs_by_concept, pairs_by_edit, sweep
from tests.patching.test_sweep import mixed
from tests.support.data import noise
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of, observations
from tests.support.planted import pointer_agent

ALL = slice(None)
ATTENTION = "encoder.layers.0.self_attn"


def case(kind):
    agent = agent_of(NETWORKS[kind]())
    return agent, observations(agent.module, 4, 1), observations(agent.module, 4, 2)


def effect(agent, edit, obs):
    return mixed(agent.edited(edit)(obs)) - mixed(agent(obs))


def action(output):
    return output.action[:, 0]


@pytest.mark.parametrize(
    ("kind", "site", "by", "shape", "part", "index"),
    [
        ("cnn", "conv2", "position", (4, 4), (1, 3), (ALL, 1, 3)),
        ("encoder", f"{ATTENTION}.z", "head", (2,), (1,), (ALL, 1)),
        ("encoder", f"{ATTENTION}.z", "token", (4,), (1,), 1),
        ("encoder", f"{ATTENTION}.pattern", "head", (2,), (1,), 1),
        ("encoder", f"{ATTENTION}.pattern", "token", (4,), (2,), (ALL, 2)),
        ("time_major_encoder", "encoder.layers.0", "token", (4,), (2,), 2),
        ("time_major_encoder", "encoder.layers.0", "channel", (8,), (5,), (ALL, 5)),
    ],
)
def test_each_kind_of_part_is_the_patch_that_it_names(kind, site, by, shape, part, index):
    agent, clean, corrupt = case(kind)
    result = sweep(agent, clean, corrupt, site, by=by, target=mixed)
    expected = effect(agent, Patch(Site(site)[index], agent.run_with_cache(clean)[1]), corrupt)
    assert result.values[site].shape == (4, *shape)
    assert_close(result.values[site][(ALL, *part)], expected)
    assert expected.abs().max() > 1e-5
    assert "<svg" in result._repr_html_()


@pytest.mark.parametrize("by", ["head", "token", "position"])
def test_a_site_without_that_axis_is_refused(by):
    with pytest.raises(ValueError, match=f"has no {by} axis"):
        sweep(*case("mlp"), by=by)


def test_a_direction_takes_only_its_own_component():
    mixing = torch.linalg.qr(noise(12, 8)).Q
    agent, (clean, corrupt) = pointer_agent(mixing), noise(2, 5, 8, seed=1)
    directions = [mechrl.Direction("0", mixing.T[rows]) for rows in ([0], [1], [2, 0])]
    values = sweep(agent, clean, corrupt, directions, by="direction", target=action).values["0"]
    assert_close(values, (clean - corrupt)[:, :1] * torch.tensor([1.0, 0.0, 1.0]))


def test_noising_and_denoising_tell_necessary_from_sufficient():
    net = torch.nn.Sequential(torch.nn.Identity())
    both = mechrl.wrap(
        net, torch.zeros(1, 2), outputs="action", step=lambda x: net(x).prod(1, keepdim=True)
    )
    on, off = torch.ones(3, 2), torch.zeros(3, 2)
    assert (sweep(both, on, off, "0", target=action).normalised["0"] == 0).all()
    noised = sweep(both, on, off, "0", target=action, mode="noise")
    assert (noised.values["0"] == -1).all()
    assert (noised.normalised["0"] == 1).all()


def test_a_gap_near_zero_gives_no_huge_share():
    agent, corrupt = pointer_agent(noise(12, 8)), noise(6, 8, seed=1)
    clean = noise(6, 8, seed=2)
    clean[:, 0] = corrupt[:, 0] + torch.tensor([1.0, -1.0, 2.0, -2.0, 1e-6, 0.0])
    result = sweep(agent, clean, corrupt, "0", target=action)
    assert result.normalised["0"].isnan().all(1).tolist() == [False] * 4 + [True] * 2
    assert result.to_frame()["share"].sum() == pytest.approx(1, abs=1e-3)
    assert sweep(agent, clean[4:], corrupt[4:], "0", target=action).to_frame()["share"].isna().all()


def test_zero_mean_and_resample_ablation():
    agent, obs, others = case("cnn")
    part = Site("conv2")[3]
    own, theirs = (agent.run_with_cache(x)[1]["conv2"] for x in (obs, others))
    expected = [
        ({"value": "zero"}, mechrl.Ablate(part), obs),
        ({}, Patch(part, own.mean(0, keepdim=True)), obs),
        ({"reference": others}, Patch(part, theirs.mean(0, keepdim=True)), obs),
        ({"value": "resample", "reference": others[:1]}, Patch(part, theirs[:1]), obs),
        ({"value": "resample"}, Patch(part, own[[1, 0]]), obs[:2]),
    ]
    for options, edit, batch in expected:
        result = ablate(agent, batch, "conv2", target=mixed, **options)
        assert_close(result.values["conv2"][:, 3], effect(agent, edit, batch))


def test_mean_ablation_does_not_blame_a_constant_that_zero_ablation_does():
    obs = noise(20, 8)
    obs[:, 0] = 3
    held = {value: ablate(pointer_agent(), obs, "0", value=value) for value in ("zero", "mean")}
    assert held["zero"].top("0", 1) == [0]
    assert not held["mean"].values["0"].any()


def test_pairs_by_concept_differ_in_it_and_are_near_in_the_rest():
    rollout = mechrl.record(pointer_agent(), steps=1500)
    clean, corrupt = pairs_by_concept(rollout, "obs[2]", 50, match=["obs[0]", "obs[1]"])
    difference = clean.obs - corrupt.obs
    assert len(difference) == 50
    assert difference[:, 2].min() >= rollout.obs[:, 2].std()
    assert difference[:, :2].abs().mean() < 0.3 * difference[:, 3:].abs().mean()
    clean, corrupt = pairs_by_concept(rollout, "obs[2]", 50)
    assert (clean.obs - corrupt.obs)[:, 3:].abs().mean() < 0.7 * difference[:, 3:].abs().mean()


def test_pairs_by_edit_keep_the_state_and_leave_the_rollout_alone():
    agent = agent_of(NETWORKS["gru"]())
    rollout = mechrl.record(agent, Countdown, steps=20)
    before = rollout.obs.clone()

    def hide_the_tag(obs):
        obs[:, 2] = 0

    result = sweep(agent, *pairs_by_edit(rollout, hide_the_tag), ["obs", "state"], target=mixed)
    assert torch.equal(rollout.obs, before)
    assert result.values["obs"].any(0).tolist() == [False, False, True, False]
    assert not result.values["state"].any()


def test_pairs_that_share_an_action_still_show_their_effects():
    agent, clean, corrupt = case("mlp")
    agent.module.actor.bias.data[0] += 100
    result = sweep(agent, clean, corrupt, ["act2", "critic"])
    difference = agent(clean).logits - agent(corrupt).logits
    assert_close(result.gap, (difference[:, 0] - difference[:, 1]).abs(), atol=1e-4, rtol=0)
    assert_close(result.values["act2"].sum(1), result.gap, atol=1e-4, rtol=0)
    assert result.top("critic") == []


def test_another_recurrent_agents_memory_is_refused():
    agent, other = (agent_of(NETWORKS["gru"]()) for _ in range(2))
    rollout = mechrl.record(other, Countdown, steps=20)
    with pytest.raises(ValueError, match="other weights"):
        ablate(agent, rollout)
    assert ablate(agent, mechrl.replay(agent, rollout)).values["memory"].any()


def test_a_bfloat16_network_gives_a_table():
    agent = agent_of(NETWORKS["mlp"]().bfloat16())
    assert ablate(agent, noise(8, 4)).to_frame()["size"].max() > 0
