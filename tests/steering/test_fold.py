"""Folding edits into weights, against the hooks and against plain modules."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Ablate, Edit, Site, Steer, steering
from mechrl.probes.erasure import Erase, leace

OBS = torch.randn(40, 2, 7, 7, generator=torch.Generator().manual_seed(1))


def cnn(padding=0, inplace=False, bias=True):
    return nn.Sequential(
        *(nn.Conv2d(2, 3, 3, bias=bias), nn.ReLU(inplace)),
        *(nn.Conv2d(3, 4, 3, padding=padding, bias=bias), nn.ReLU(inplace), nn.Flatten()),
        *(nn.Linear(4 * (3 + 2 * padding) ** 2, 6), nn.Tanh(), nn.Linear(6, 3)),
    )


def plain(net, agent):
    net = copy.deepcopy(net)
    net.load_state_dict(steering.state_dict(agent))
    return net


@given(
    st.integers(0, 1000),
    st.lists(st.sampled_from(["obs", "0", "1", "2", "3", "5", "6", "7"]), min_size=1),
)
def test_any_affine_maps_of_channels_fold_into_a_plain_module(seed, sites):
    torch.manual_seed(seed)
    net = cnn(inplace=seed % 2 == 0)
    agent, before = mechrl.wrap(net, OBS), copy.deepcopy(net.state_dict())
    for site in sites[:4]:
        layer = nn.Linear(*[agent.sites[site][0]] * 2).requires_grad_(False)
        agent = agent.edited(Edit(site, lambda x, f=layer: f(x.movedim(1, -1)).movedim(-1, 1)))
    folded = steering.fold(agent, OBS)
    assert folded.edits == ()
    assert_close(plain(net, folded)(OBS), agent(OBS).logits, atol=1e-5, rtol=1e-4)
    assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_steering_changes_one_bias_and_ablation_zeroes_one_column():
    net, vector = cnn(), torch.arange(6.0)
    agent = mechrl.wrap(net, OBS).edited(Steer("5", vector), Ablate(Site("6")[2]))
    expected = copy.deepcopy(net.state_dict())
    expected["5.bias"] += vector
    expected["7.weight"][:, 2] = 0
    assert_close(steering.state_dict(steering.fold(agent, OBS)), dict(expected))


def test_an_eraser_of_a_whole_map_folds_into_the_linear_layer_that_reads_it():
    agent = mechrl.wrap(net := cnn(), OBS)
    cache = agent.run_with_cache(OBS, sites="3")[1]
    rollout = mechrl.Rollout.from_tensors(cache, episode=torch.arange(40))
    erased = agent.edited(Erase(leace(rollout, "3", OBS[:, 0, 3, 3])))
    assert not torch.allclose(erased(OBS).logits, agent(OBS).logits, atol=1e-3)
    assert_close(plain(net, steering.fold(erased, OBS))(OBS), erased(OBS).logits)


@pytest.mark.parametrize(
    ("options", "edit", "reason"),
    [
        ({}, Edit("5", lambda x: x.clamp(max=50)), "not an affine"),
        ({}, Edit("5", lambda x: x - x.mean(0)), "weights"),
        ({}, Steer("5", torch.ones(6), when=range(3)), "when="),
        ({}, Ablate(Site("0")[:, 1, 1]), "differs between positions"),
        ({"padding": 1}, Steer("1", torch.ones(3)), "padding"),
        ({"bias": False}, Steer("0", torch.ones(3)), "no bias"),
    ],
)
def test_what_is_not_exact_is_refused_with_the_reason(options, edit, reason):
    with pytest.raises(ValueError, match=reason):
        steering.fold(mechrl.wrap(cnn(**options), OBS).edited(edit), OBS)


def test_a_site_that_a_skip_connection_reads_too_is_refused():
    agent = mechrl.load("maze")
    rollout = mechrl.record(agent, steps=40)
    with pytest.raises(ValueError, match="skip connection"):
        steering.fold(agent.edited(Ablate(Site("rooms")[:8])), rollout)
    with pytest.raises(ValueError, match="no such layer"):
        steering.fold(agent.edited(Ablate(Site("block3")[0])), rollout)


def test_a_readout_edit_folds_and_one_that_is_carried_in_memory_does_not():
    agent = mechrl.load("memory-gru")
    rollout, site = mechrl.record(agent, steps=30), agent.sites.layers[-1]
    vector = torch.randn(agent.sites[site])
    steered = agent.edited(Steer(site, vector))
    assert_close(steering.fold(steered, rollout)(rollout).parts(), steered(rollout).parts())
    with pytest.raises(ValueError, match="state would be off"):
        steering.fold(agent.edited(Steer(site, vector, carry=True)), rollout)


def test_other_methods_see_the_folded_weights():
    steered = mechrl.wrap(cnn(), OBS).edited(Steer("5", torch.ones(6)))
    hooked, folded = (
        mechrl.patching.sweep(agent, OBS[:20], OBS[20:], sites=["1"]).values["1"]
        for agent in (steered, steering.fold(steered, OBS))
    )
    assert_close(folded, hooked)


@pytest.mark.parametrize(("name", "read"), [("a.safetensors", load_file), ("a.pt", torch.load)])
def test_export_writes_a_plain_state_dict_and_loses_nothing(name, read, tmp_path):
    steered = mechrl.wrap(cnn(), OBS).edited(Steer("5", torch.ones(6)))
    with pytest.raises(ValueError, match="fold"):
        steering.export(steered, tmp_path / name)
    (path,) = steering.export(steering.fold(steered, OBS), tmp_path / name)
    (fresh := cnn()).load_state_dict(read(path))
    with pytest.raises(FileExistsError):
        steering.export(steered.unedited(), path)
    assert_close(fresh(OBS), steered(OBS).logits)


def test_gsde_is_named_as_the_cause_and_the_remedy_works(agents):
    agent = mechrl.load(agents / "sb3-ppo-Pendulum-v1" / "Pendulum-v1.zip")
    obs, layer = torch.randn(16, 3), "mlp_extractor.policy_net"
    with pytest.raises(ValueError, match=r"gSDE.*before this layer's activation"):
        steering.fold(agent.edited(mechrl.Steer(f"{layer}.3", 0.1)), obs)
    assert not steering.fold(agent.edited(mechrl.Steer(f"{layer}.2", 0.1)), obs).edits
