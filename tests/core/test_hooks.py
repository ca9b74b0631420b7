"""Ways in which plain torch hooks give a wrong answer without a word."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import mechrl
from tests.support.networks import NETWORKS, Cnn, Encoder, Mlp, agent_of, observations, situations


def hook_count(net):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in net.modules())


def test_an_in_place_relu_overwrites_neither_the_cache_nor_a_patch():
    net = Mlp(inplace=True)
    agent, obs = agent_of(net), observations(net, 16)
    _, cache = agent.run_with_cache(obs, sites=["fc1"])
    assert_close(cache["fc1"], net.fc1(obs))
    assert (cache["fc1"] < 0).any()

    source = cache["fc1"].clone()
    agent.edited(mechrl.Patch("fc1", source))(obs)
    agent.run_with_hooks(obs, fwd_hooks=[("fc1", lambda x: source)])
    assert_close(source, cache["fc1"])


def test_the_gradient_at_a_site_is_the_one_before_an_in_place_relu():
    net = Mlp(inplace=True)
    offset = torch.zeros(3, 8, requires_grad=True)
    obs = observations(net, 3).requires_grad_()
    out = agent_of(net).run_with_hooks(obs, fwd_hooks=[("fc1", lambda x: x + offset)])
    (gradient,) = torch.autograd.grad(out.value.sum(), offset)
    assert torch.equal(gradient != 0, net.fc1(obs) > 0)


def test_an_edit_reaches_an_in_place_operation_whose_result_is_ignored():
    class Statement(Mlp):
        def forward(self, x):
            x = self.fc1(x)
            self.act1(x)
            x.tanh_()
            return self.actor(x), self.critic(x)

    net = Statement(inplace=True)
    for site in ("act1", "tanh"):
        out = agent_of(net).edited(mechrl.Ablate(site))(observations(net, 3))
        assert_close(out.logits, net.actor.bias.expand(3, 2))


def test_a_module_used_twice_is_two_sites():
    net = Cnn()
    agent, obs = agent_of(net), observations(net, 2)
    assert agent.sites["relu@0"] == (5, 16, 16)
    assert agent.sites["relu@1"] == (7,)
    _, plain = agent.run_with_cache(obs)
    out, edited = agent.edited(mechrl.Ablate("relu@1")).run_with_cache(obs)
    assert_close(edited["relu@0"], plain["relu@0"])
    assert_close(out.logits, net.actor.bias.expand(2, 3))
    with pytest.raises(KeyError, match="pick one of relu@0, relu@1"):
        agent.run_with_cache(obs, sites="relu")


def test_a_module_answers_to_each_of_its_names():
    net = Mlp()
    net.shared = net.fc1
    agent, obs = agent_of(net), observations(net, 2)
    assert "shared" not in list(agent.sites)
    _, cache = agent.edited(mechrl.Ablate("shared", 1.0)).run_with_cache(
        obs, sites=["fc1", "shared"]
    )
    assert (cache["fc1"] == 1).all()
    assert (cache["shared"] == 1).all()


@pytest.mark.parametrize("kind", NETWORKS)
def test_reading_every_site_changes_nothing(kind):
    net = NETWORKS[kind]()
    agent = agent_of(net)
    inputs = situations(agent, 5)
    out, cache = agent.run_with_cache(inputs)
    assert_close(out.logits, agent(inputs).logits)
    assert_close(out.state, agent(inputs).state)
    assert {name: x.shape for name, x in cache.items()} == {
        name: (5, *shape) for name, shape in agent.sites.items()
    }


@pytest.mark.parametrize("kind", NETWORKS)
def test_each_row_of_each_site_belongs_to_its_own_observation(kind):
    agent = agent_of(NETWORKS[kind]())
    inputs = situations(agent, 4)
    _, together = agent.run_with_cache(inputs)
    _, alone = agent.run_with_cache(inputs[2:3])
    assert_close({name: x[2:3] for name, x in together.items()}, alone)


@pytest.mark.parametrize("kind", NETWORKS)
def test_every_site_can_be_edited_in_one_row_alone(kind):
    agent = agent_of(NETWORKS[kind]())
    inputs = situations(agent, 3)
    plain = agent(inputs)

    def scramble_middle_row(x, context):
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        x[context.rows == 1] = noise[context.rows == 1]

    for site in agent.sites:
        out = agent.run_with_hooks(inputs, fwd_hooks=[(site, scramble_middle_row)])
        moved = (out.logits - plain.logits).abs().sum(1) + (out.value - plain.value).abs()
        assert moved[1] > 1e-5, site
        assert moved[[0, 2]].max() < 1e-5, site


def test_a_module_that_never_fires_is_an_error_not_an_empty_cache():
    class Direct(Mlp):
        def forward(self, x):
            x = self.fc1.forward(x)
            return self.actor(x), self.critic(x)

    with pytest.raises(KeyError, match=r"'fc1' exists but never fires.*\.forward\(\)"):
        agent_of(Direct()).run_with_cache(torch.zeros(1, 4), sites=["fc1"])


def test_a_site_that_a_branch_skips_is_an_error():
    class Branching(Mlp):
        def forward(self, x):
            x = self.fc1(x) if x.abs().max() < 50 else x.repeat(1, 2)
            return self.actor(x), self.critic(x)

    with pytest.raises(RuntimeError, match="'fc1' fired 0 time"):
        agent_of(Branching()).run_with_cache(torch.full((1, 4), 100.0), sites=["fc1"])


@pytest.mark.parametrize("site", ["conv2", "elu"])
def test_an_exception_leaves_no_hooks_and_no_flags_behind(site):
    net = Cnn().train()
    agent, obs = agent_of(net), observations(net, 2)
    with pytest.raises(ZeroDivisionError):
        agent.run_with_hooks(obs, fwd_hooks=[(site, lambda x: 1 / 0)])
    assert hook_count(net) == 0
    assert net.training
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()
    assert_close(pickle.loads(pickle.dumps(net)).eval()(obs)[0], agent(obs).logits)


def test_train_mode_is_put_aside_and_each_flag_put_back():
    net = Cnn().train()
    net.conv2.eval()
    before = copy.deepcopy(net)
    obs = observations(net, 1)
    out = agent_of(net)(obs)
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(out.logits, before.eval()(obs)[0])


@pytest.mark.parametrize("how", ["whole", "in_place", "one_layer"])
def test_a_compiled_module_that_has_already_run_still_shows_its_sites(how):
    net = plain = Mlp()
    obs, expected = observations(net, 3), copy.deepcopy(net)
    if how == "whole":
        net = torch.compile(plain, backend="eager")
    elif how == "in_place":
        net.compile(backend="eager")
    else:
        net.fc2 = torch.compile(nn.Sequential(net.fc2), backend="eager")
    net(obs)
    agent = mechrl.wrap(net, example=obs, outputs=("logits", "value"))
    site = "fc2.0" if how == "one_layer" else "fc2"
    out, cache = agent.edited(mechrl.Ablate(site)).run_with_cache(obs, sites=["fc1"])
    assert_close(cache["fc1"], expected.fc1(obs))
    assert_close(out.logits, expected.actor.bias.expand(3, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused():
    net = Mlp()
    with pytest.raises(TypeError, match="The network is TorchScript"):
        agent_of(torch.jit.script(net))
    net.fc1 = torch.jit.trace(net.fc1, torch.zeros(1, 4))
    with pytest.raises(TypeError, match="fc1 is TorchScript"):
        agent_of(net)


def test_padding_is_treated_alike_with_and_without_hooks():
    net = Encoder().eval()
    agent, obs = agent_of(net), observations(net, 3)
    hooked, _ = agent.run_with_cache(obs, sites=["encoder.layers.0.linear1"])
    assert_close(agent(obs).logits, hooked.logits)


def test_what_is_cached_under_inference_mode_can_be_edited_later():
    net = Mlp()
    with torch.inference_mode():
        _, cache = agent_of(net).run_with_cache(observations(net, 2), sites="fc1")
    assert not cache["fc1"].is_inference()


def test_another_thread_that_runs_the_module_is_not_edited():
    net = Mlp()
    obs, seen = observations(net, 2), []
    expected = net(obs)[0]

    def run_elsewhere(x):
        thread = threading.Thread(target=lambda: seen.append(net(obs)[0]))
        thread.start()
        thread.join()
        return x * 0

    agent_of(net).run_with_hooks(obs, fwd_hooks=[("fc1", run_elsewhere)])
    assert_close(seen, [expected])


def test_an_edit_may_call_the_agent():
    net = Mlp()
    agent, obs, other = agent_of(net), observations(net, 2), observations(net, 2, seed=1)
    hooks = [("fc2", lambda x: agent.run_with_cache(other, sites="fc2")[1]["fc2"])]
    assert_close(agent.run_with_hooks(obs, fwd_hooks=hooks).logits, net(other)[0])


def test_a_network_that_scales_its_input_in_place_leaves_the_callers_alone():
    class Scaling(Mlp):
        def forward(self, x):
            x /= 255
            return super().forward(x)

    obs = torch.ones(2, 4)
    agent_of(Scaling())(obs)
    assert (obs == 1).all()


def test_functional_activations_and_residual_sums_are_sites():
    net = NETWORKS["residual"]()
    agent, obs = agent_of(net), observations(net, 2)
    _, cache = agent.run_with_cache(obs)
    assert_close(cache["block1.relu@1"], F.relu(net.block1.conv1(F.relu(net.stem(obs)))))
    assert_close(cache["block1.add"], cache["block1.conv2"] + cache["stem"])


@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_patterns_and_heads_are_torchs_own(batch_first):
    net = Encoder(batch_first).eval()
    obs = observations(net, 3)
    _, cache = agent_of(net).run_with_cache(obs)
    attention, tokens = net.encoder.layers[0].self_attn, net.embed(obs[..., None])
    tokens = tokens if batch_first else tokens.transpose(0, 1)
    padding = (torch.arange(4) == 3).expand(3, 4)
    _, weights = attention(tokens, tokens, tokens, padding, average_attn_weights=False)
    name = "encoder.layers.0.self_attn"
    assert_close(cache[f"{name}.pattern"], weights)
    assert_close(attention.out_proj(cache[f"{name}.z"].flatten(2)), cache[name])


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.1}, "blind", "additive"])
def test_scaled_dot_product_attention_is_unfused_exactly(options):
    allowed = torch.ones(3, 3, dtype=torch.bool).tril(-1)
    masks = {"blind": {"attn_mask": allowed}, "additive": {"attn_mask": torch.randn(3, 3)}}
    options = masks[options] if isinstance(options, str) else options

    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x.flip(-1), x * 2, **options).flatten(1)

    obs = torch.randn(4, 2, 3, 5)
    out, cache = mechrl.wrap(Attention(), example=obs).run_with_cache(obs)
    assert_close(out.logits, Attention()(obs))
    assert cache["pattern"].shape == (4, 2, 3, 3)
    assert cache["z"].shape == (4, 3, 2, 5)
