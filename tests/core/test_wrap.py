import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

import mechrl
from tests.support.networks import NETWORKS, Cnn, Mlp, agent_of, observations, situations

OBS = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def test_sites_are_in_forward_order_with_row_shapes():
    agent = agent_of(Mlp())
    assert list(agent.sites) == ["obs", "fc1", "act1", "fc2", "act2", "actor", "critic"]
    assert agent.sites["fc1"] == (8,)
    assert agent.sites.layers == ("act1", "act2")


@pytest.mark.parametrize(
    ("pack", "outputs"),
    [
        (lambda logits, value: (value, "note", logits), ("value", None, "logits")),
        (lambda logits, value: {"value": value, "logits": logits, "extra": 1}, None),
        (lambda logits, value: {"value": value, "logits": logits}, ("logits", "value")),
        (namedtuple("Heads", ["logits", "value"]), None),
        (lambda logits, value: (Categorical(logits=logits), value.squeeze()), ("logits", "value")),
        (lambda logits, value: (logits.softmax(-1), value), ("probs", "value")),
    ],
)
def test_each_way_of_returning_a_policy_reads_the_same(pack, outputs):
    net = Mlp()
    agent = mechrl.wrap(net, example=OBS, outputs=outputs, step=lambda obs: pack(*net(obs)))
    for obs in (OBS, OBS[:1]):
        logits, value = net(obs)
        assert_close(agent(obs).logits.softmax(-1), logits.softmax(-1))
        assert_close(agent(obs).value, value[:, 0])
        assert torch.equal(agent(obs).action, logits.argmax(-1))


def test_numpy_observations_of_another_precision_are_accepted():
    net = Mlp()
    agent = mechrl.wrap(net, example=np.zeros((1, 4)), outputs=("logits", "value"))
    assert_close(agent(OBS.double().numpy()[::-1]).logits, net(OBS.flip(0))[0])


def test_a_network_that_mixes_rows_is_run_as_it_played_one_row_at_a_time():
    class Dueling(Mlp):
        def forward(self, x):
            advantage, value = super().forward(x)
            return value + advantage - advantage.mean()

    net = Dueling()
    agent = mechrl.wrap(net, example=torch.zeros(1, 4), outputs="q")
    out, cache = agent.run_with_cache(OBS)
    assert_close(out.q, torch.cat([net(row[None]) for row in OBS]))
    assert_close(agent.edited(mechrl.Patch("fc2", cache))(OBS.flip(0)).q, out.q)


def test_sampling_inside_the_network_leaves_the_global_generator_alone():
    net = Mlp()

    def step(obs):
        logits, _ = net(obs)
        return Categorical(logits=logits).sample(), logits

    before = torch.get_rng_state()
    mechrl.wrap(net, example=OBS, outputs=(None, "logits"), step=step)(OBS)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_gaussian_policy_is_clipped_but_keeps_its_raw_mean():
    net, space = nn.Linear(4, 2), spaces.Box(-0.1, 0.1, (2,))
    agent = mechrl.wrap(net, example=OBS, step=lambda x: Normal(net(x), 0.5), action_space=space)
    out = agent(OBS)
    assert_close(out.mean, net(OBS))
    assert_close(out.action, net(OBS).clamp(-0.1, 0.1))


def test_multi_part_actions_are_chosen_part_by_part():
    net = nn.Linear(4, 5)
    raw = net(OBS)
    several = mechrl.wrap(net, example=OBS, action_space=spaces.MultiDiscrete([2, 3]))
    assert torch.equal(
        several(OBS).action, torch.stack([raw[:, :2].argmax(1), raw[:, 2:].argmax(1)], 1)
    )
    mask = torch.tensor([0, 1, 1, 0, 0]).expand(5, 5)
    assert several(OBS, mask=mask).action.tolist() == [[1, 0]] * 5
    binary = mechrl.wrap(net, example=OBS, action_space=spaces.MultiBinary(5))
    assert_close(binary(OBS).logits.softmax(-1)[..., 1], raw.sigmoid())


def test_a_mask_with_no_legal_action_is_refused():
    with pytest.raises(ValueError, match="no legal action"):
        agent_of(Mlp())(OBS, mask=torch.zeros(5, 2))


@pytest.mark.parametrize("kind", NETWORKS)
def test_an_untrained_copy_has_other_weights_and_changes_nothing(kind):
    net = NETWORKS[kind]()
    agent, before, generator = agent_of(net), copy.deepcopy(net.state_dict()), torch.get_rng_state()
    inputs = situations(agent, 3)
    trained = agent(inputs).logits
    first, again, other = (agent.untrained(seed)(inputs).logits for seed in (1, 1, 2))
    assert_close(first, again)
    assert not torch.allclose(first, trained)
    assert not torch.allclose(first, other)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert_close(agent(inputs).logits, trained)
    assert torch.equal(torch.get_rng_state(), generator)


def test_an_untrained_copy_leaves_a_module_with_two_names_its_weights():
    net = Mlp()
    net.shared = net.fc1
    weight, expected = net.fc1.weight, net(OBS)[0]
    agent_of(net).untrained()(OBS)
    assert net.fc1.weight is weight
    assert torch.equal(net(OBS)[0], expected)


def test_an_untrained_copy_is_a_fresh_initialisation():
    net = Cnn()
    torch.manual_seed(5)
    for parameter in net.parameters():
        parameter.data += 10
    _, cache = agent_of(net).untrained().run_with_cache(observations(net, 8))
    assert cache["actor"].abs().max() < 2
    assert_close(cache["norm"], cache["conv1"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda net: {}, r"returns 2 item\(s\), but outputs= names 0"),
        (lambda net: {"outputs": ("logit", "value")}, "Did you mean 'logits'"),
        (lambda net: {"step": lambda x: net(x)[0].softmax(-1)}, "Name that output 'probs'"),
        (lambda net: {"step": lambda x: net(x)[0] + torch.rand(2)}, "different outputs"),
        (lambda net: {"outputs": ("value", "logits")}, "in the order"),
        (lambda net: {"outputs": ("logits", "state")}, "needs both state="),
        (lambda net: {"example": torch.zeros(1, 3), "outputs": "q"}, r"obs of shape \(1, 3\)"),
    ],
)
def test_a_bad_wrap_names_its_cause(options, message):
    net = Mlp()
    with pytest.raises(ValueError, match=message):
        mechrl.wrap(net, **{"example": OBS} | options(net))


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (torch.zeros(2, 5), r"expects obs of shape \(batch, 4\), but got \(2, 5\)"),
        (torch.zeros(4), "Add a batch axis"),
        ({"x": torch.zeros(2, 4)}, "one array, but got a dict"),
        (torch.zeros(0, 4), "at least one"),
    ],
)
def test_a_wrong_observation_names_its_cause(obs, message):
    with pytest.raises(ValueError, match=message):
        agent_of(Mlp())(obs)
