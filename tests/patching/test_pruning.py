import copy
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Ablate, Site, patching
from mechrl.core.errors import NotApplicableError
from tests.support.a3c import A3c
from tests.support.data import noise
from tests.support.networks import Cnn, Mlp, ResidualCnn, agent_of, observations


def parameters(agent):
    return sum(weight.numel() for weight in agent.module.parameters())


def assert_equals_ablation(agent, keep, obs, value="mean", state=None):
    """Compared on other states than those that `prune` saw."""
    pruned, edits = patching.prune(agent, keep, obs, value=value, state=state), []
    for site, rows in agent.run_with_cache(obs, sites=list(keep))[1].items():
        by_channel = rows.transpose(0, 1).flatten(1).mean(1)
        held = {"mean": rows.mean(0), "channel_mean": by_channel, "zero": 0.0}[value]
        removed = [each for each in range(rows.shape[1]) if each not in keep[site]]
        edits += [Ablate(Site(site)[each], held) for each in removed]
    fresh = noise(9, *obs.shape[1:], seed=5)
    assert_close(pruned(fresh).parts(), agent.edited(*edits)(fresh).parts(), atol=1e-5, rtol=1e-4)
    return pruned


CNN_SITES = {"relu@0": 5, "conv1": 5, "norm": 5, "elu": 6, "conv3": 4, "relu@1": 7}


@given(st.data(), st.sampled_from(["mean", "channel_mean", "zero"]))
def test_any_pruning_of_a_cnn_equals_the_ablated_agent(data, value):
    torch.manual_seed(0)
    net = Cnn()
    sites = data.draw(st.lists(st.sampled_from(list(CNN_SITES)), min_size=1, unique=True))
    keep = {site: [1, *data.draw(st.sets(st.integers(0, CNN_SITES[site] - 1)))] for site in sites}
    assert_equals_ablation(agent_of(net), keep, observations(net, 16), value)


def test_the_copy_is_smaller_and_the_users_module_is_as_it_was():
    net = Cnn().train()
    weights, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    keep = {"relu@0": [0, 3], "elu": [1, 2, 5], "conv3": [2], "relu@1": [0, 4, 6]}
    small = assert_equals_ablation(agent_of(net), keep, observations(net, 16)).module
    assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net.training
    assert torch.equal(random_state, torch.get_rng_state())
    assert (small.conv1.out_channels, small.norm.num_features) == (2, 2)
    assert small.conv2.conv.weight.shape == (3, 2, 3, 3)
    assert (small.fc.weight.shape, small.critic.in_features) == ((3, 4), 3)
    obs = observations(net, 2)
    assert_close(pickle.loads(pickle.dumps(small)).eval()(obs), small.eval()(obs))


@pytest.mark.parametrize(("padding", "kind"), [(0, "Conv1d"), (1, "BiasMap")])
def test_one_mean_per_channel_is_a_plain_bias_unless_there_is_padding(padding, kind):
    net = nn.Sequential(
        *(nn.Conv1d(2, 4, 3), nn.Sigmoid(), nn.Conv1d(4, 3, 3, padding=padding, bias=False)),
        *(nn.Flatten(), nn.BatchNorm1d(12 + 6 * padding), nn.Dropout(), nn.LazyLinear(2)),
    )
    net(noise(8, 2, 8))
    agent, keep = mechrl.wrap(net, noise(1, 2, 8)), {"1": [0, 2], "2": [1, 2]}
    pruned = assert_equals_ablation(agent, keep, noise(16, 2, 8), "channel_mean")
    assert type(pruned.module[2]).__name__ == kind


def test_numbers_a_mask_scores_and_effects_say_the_same():
    agent, obs = agent_of(Mlp(inplace=True)), noise(32, 4)
    effects = patching.ablate(agent, obs, "act1")
    scores = effects.values["act1"].abs().mean(0)
    best = scores.topk(2).indices
    expected = assert_equals_ablation(agent, {"act1": best.tolist()}, obs).module.state_dict()
    for keep, share in (
        ({"act1": best}, None),
        ({"act1": scores >= scores[best].min()}, None),
        ({"act1": scores.numpy()}, 0.25),
        (effects, 0.25),
    ):
        assert_close(patching.prune(agent, keep, obs, share=share).module.state_dict(), expected)


def test_a_circuit_is_pruned_with_the_constants_that_it_was_tested_with():
    agent, obs = agent_of(Mlp()), noise(64, 4)
    circuit = patching.find_circuit(agent, obs, by="node", size=12)
    circuit = replace(circuit, held={site: x + 0.3 for site, x in circuit.held.items()})
    pruned = patching.prune(agent, circuit, obs)
    assert pruned.sites["act1"][0] + pruned.sites["act2"][0] == 12
    assert_close(pruned(obs).logits, agent.edited(*circuit.edits_for(agent))(obs).logits)
    at_mean = patching.prune(agent, circuit, obs, value="mean")
    assert_close(at_mean(obs).logits, patching.prune(agent, circuit.nodes, obs)(obs).logits)


def test_an_untrained_control_is_pruned_with_its_own_weights():
    assert_equals_ablation(agent_of(Mlp()).untrained(), {"act2": [0, 1]}, noise(8, 4))


def test_a_stable_baselines_policy_that_has_just_trained_is_pruned():
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1).learn(64)
    agent = mechrl.wrap(model)
    keep = {site: list(range(8)) for site in agent.sites.layers}
    pruned = assert_equals_ablation(agent, keep, noise(32, 4))
    assert parameters(pruned) == 2 * (5 * 8 + 9 * 8) + 9 * 3
    assert len(mechrl.evaluate(pruned, episodes=2).returns) == 2


def test_the_bundled_pong_agent_is_pruned_from_a_recording():
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=48, sites=[], envs=1)
    pruned = patching.prune(agent, patching.ablate(agent, rollout[-8:]), rollout, share=0.25)
    for site in agent.sites.layers:
        assert pruned.sites[site][0] * 4 == agent.sites[site][0]


def test_the_inside_of_a_residual_block_and_the_trunk_of_a_recurrent_agent_are_pruned():
    assert_equals_ablation(agent_of(ResidualCnn()), {"block1.conv1": [0]}, noise(8, 2, 16, 16))
    obs, outputs = noise(4, 1, 80, 80), ("value", "logits", "state")
    agent = mechrl.wrap(A3c(3), obs, outputs=outputs, state=torch.zeros(256))
    assert_equals_ablation(agent, {"conv1": [0, 9], "elu@2": [4]}, obs, state="initial")
    with pytest.raises(NotApplicableError, match="pass through gru_cell"):
        patching.prune(agent, {"conv4": [0]}, obs, state="initial")


class Custom(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()
        self.head, self.between = nn.Linear(4, 2), between

    def forward(self, x):
        return self.head(self.between(self, self.first(x)))


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda net, x: net.act(x) + net.second(x), "before the site|residual sum"),
        (lambda net, x: (y := net.act(x)) + net.second(y), "residual sum"),
        (lambda net, x: net.act(x) * torch.arange(4), "ties its channels"),
        (lambda net, x: nn.functional.layer_norm(net.act(x), (4,)), "through layer_norm"),
        (lambda net, x: net.second(net.second(net.act(x))), "more than once"),
        (lambda net, x: net.act(x).view(-1, 4), "width written into it"),
        (lambda net, x: net.act(x) / x.shape[1], "is not the ablated agent's"),
        (lambda net, x: net.act(x if x.sum() > 0 else -x), "branches on its data"),
    ],
)
def test_anything_but_a_plain_stack_is_refused(between, reason):
    agent = mechrl.wrap(Custom(between), noise(1, 4))
    with pytest.raises(NotApplicableError, match=reason):
        patching.prune(agent, {"act": [0, 1]}, noise(8, 4))


def test_bad_requests_say_what_to_do():
    net, obs = Mlp(), noise(8, 4)
    agent = agent_of(net)
    for keep, options, message in (
        ({"actor": [0]}, {}, "reaches the agent's output"),
        ({"obs": [0]}, {}, "no convolution or linear layer"),
        ({"act1": []}, {}, "one or more of the channels 0 to 7"),
        ({"act1": [8]}, {}, "one or more of the channels 0 to 7"),
        ({"act1": [0], "fc1": [1]}, {}, "no channel in common"),
        ({"act1": noise(8)}, {}, "share="),
        ({"act1": noise(3)}, {"share": 0.5}, "each of its 8 channels"),
        ({"act1": noise(8)}, {"share": 25}, "at most 1"),
        ({"act1": [0]}, {"value": "resample"}, "channel_mean"),
    ):
        with pytest.raises(ValueError, match=message):
            patching.prune(agent, keep, obs, **options)
    with pytest.raises(ValueError, match="unedited"):
        patching.prune(agent.edited(Ablate("act2")), {"act1": [0]}, obs)
    model = SimpleNamespace(policy=net)
    with pytest.raises(NotApplicableError, match="through some other object"):
        patching.prune(mechrl.wrap(net, obs, step=lambda x: model.policy(x)[0]), {"act1": [0]}, obs)


def test_a_step_function_is_made_to_call_the_copy():
    net, obs = Mlp(), noise(8, 4)
    for step in (lambda x: net(x / 2)[0], eval("lambda x: net(x / 2)[0]", {"net": net})):
        assert_equals_ablation(mechrl.wrap(net, obs, step=step), {"act1": [0, 5]}, obs)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "is_packed"),
    [(8, 4, 0, True), ((6, 2), 2, 1, True), ((2, 4), (2, 1), 0, True), (5, 2, 0, False)],
)
def test_packing_a_convolution_changes_nothing_that_it_computes(kernel, stride, padding, is_packed):
    convs = nn.Conv2d(2, 6, 1), nn.Conv2d(6, 8, kernel, stride, padding)
    net = nn.Sequential(*convs, nn.ReLU(), nn.Flatten(), nn.LazyLinear(3))
    obs, keep = noise(8, 2, 19, 21), {"0": [0, 2], "2": [1, 2, 7]}
    net(obs)
    plain, packed = (
        patching.prune(mechrl.wrap(net, obs), keep, obs, pack=x) for x in (False, True)
    )
    assert ("PackedConv" in repr(packed.module)) == is_packed
    assert_close(packed(2 * obs).logits, plain(2 * obs).logits)
