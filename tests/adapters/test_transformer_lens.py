import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformer_lens import (
    ActivationCache,
    HookedRootModule,
    TransformerBridge,
    TransformerBridgeConfig,
)
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import GPT2Config, GPT2LMHeadModel

import mechrl
from mechrl import Site

TOKENS, WIDTH, HEADS = 5, 16, 2


def native_bridge(seed=0):
    config = TransformerBridgeConfig(
        d_model=WIDTH,
        n_layers=2,
        n_heads=HEADS,
        d_head=8,
        n_ctx=TOKENS,
        d_vocab=1,
        d_vocab_out=3,
        act_fn="gelu",
        seed=seed,
    )
    return TransformerBridge.boot_native(config).eval()


def gpt2_bridge():
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": TOKENS}
    config = GPT2Config(
        vocab_size=3, bos_token_id=0, eos_token_id=0, initializer_range=0.3, **sizes
    )
    model = GPT2LMHeadModel(config).eval()
    return build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=config).eval()


def wrap(bridge, owner=None):
    example = torch.zeros(1, TOKENS, WIDTH)
    return mechrl.wrap(owner or bridge, example, step=lambda tokens: bridge(tokens)[:, -1])


@pytest.fixture(scope="module", params=[native_bridge, gpt2_bridge])
def bridge(request):
    torch.manual_seed(0)
    return request.param()


@pytest.fixture
def tokens():
    return torch.randn(3, TOKENS, WIDTH)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True)
        self.lstm, self.head = nn.LSTM(8, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, frames, state):
        output, state = self.lstm(self.relu(self.conv(frames)).flatten(1)[:, None], state)
        return self.head(output[:, 0]), state


@pytest.fixture
def recurrent():
    state = (torch.zeros(1, 4), torch.zeros(1, 4))
    return mechrl.wrap(
        Recurrent(), torch.zeros(1, 1, 4, 4), outputs=("logits", "state"), state=state
    )


def test_transformer_lens_is_imported_on_first_use_only():
    code = "import sys, mechrl; mechrl.load('memory-gru'); mechrl.to_hooked; mechrl.Window; "
    code += "sys.exit('transformer_lens' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("nested", [False, True])
def test_sites_have_the_bridges_names_shapes_and_values(bridge, tokens, nested):
    agent = wrap(bridge, nn.ModuleDict({"body": bridge}) if nested else None)
    _, theirs = bridge.run_with_cache(tokens)
    names = [
        name for name in theirs if not name.endswith("hook_attn_scores") and "pos_" not in name
    ]
    _, ours = agent.run_with_cache(tokens, sites=names)

    assert {"blocks.0.hook_resid_post", "blocks.0.hook_out", "blocks.1.attn.hook_z"} < set(names)
    for name in names:
        assert_close(ours[name], theirs[name], msg=name)
    assert agent.sites.layers == ("blocks.0.hook_resid_post", "blocks.1.hook_resid_post")
    assert not [name for name in agent.sites if "_original_component" in name]
    axes = {"hook_resid_pre": 1, "mlp.hook_post": 1, "attn.hook_z": 1, "attn.hook_pattern": 0}
    assert {name: agent.sites.info(f"blocks.0.{name}").channel_axis for name in axes} == axes


@pytest.mark.parametrize(
    "name", ["attn.hook_z", "attn.hook_v", "attn.hook_pattern", "hook_mlp_out"]
)
def test_an_edit_matches_the_same_hook_on_the_bridge(bridge, tokens, name):
    def silence(x, hook):
        x = x.clone()
        x[:, 1] = 0
        return x

    agent, hooks = wrap(bridge), [(f"blocks.0.{name}", silence)]
    expected = bridge.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1]
    assert_close(agent.run_with_hooks(tokens, fwd_hooks=hooks).logits, expected)
    assert not torch.allclose(agent(tokens).logits, expected)


def test_resid_mid_is_the_stream_and_not_only_the_mlps_input(bridge, tokens):
    agent, other = wrap(bridge), torch.randn_like(tokens)
    output, cache = agent.run_with_cache(other)
    stream, mlp_input = (
        agent.edited(mechrl.Patch(f"blocks.0.{name}", cache))(tokens).logits
        for name in ("hook_resid_mid", "ln2.hook_in")
    )
    assert_close(stream, output.logits)
    assert not torch.allclose(mlp_input, output.logits, atol=1e-3)


def test_attention_scores_are_offered_only_where_they_are_the_scores(tokens):
    _, cache = wrap(gpt2_bridge()).run_with_cache(tokens)
    scores, pattern = cache["blocks.0.attn.hook_attn_scores"], cache["blocks.0.attn.hook_pattern"]
    assert_close(scores.softmax(-1), pattern)

    agent = wrap(native_bridge())
    assert "blocks.0.attn.hook_attn_scores" not in agent.sites
    with pytest.raises(KeyError, match="never fires"):
        agent.resolve("blocks.0.attn.hook_result")


def test_two_bridges_are_told_apart_by_their_paths(tokens):
    both = nn.ModuleDict({"actor": native_bridge(0), "critic": native_bridge(1)})
    agent = mechrl.wrap(both, tokens, step=lambda x: (both.actor(x) + both.critic(x))[:, -1])
    _, ours = agent.run_with_cache(tokens)
    for name, each in both.items():
        assert_close(ours[f"{name}.blocks.1.attn.hook_z"], each.run_with_cache(tokens)[1]["z", 1])
    assert len(agent.sites.layers) == 4


@pytest.mark.parametrize("nested", [False, True])
def test_an_untrained_copy_redraws_every_matrix_and_spares_the_bridge(bridge, tokens, nested):
    agent = wrap(bridge, nn.ModuleDict({"body": bridge}) if nested else None)
    before, weights = agent(tokens).logits, copy.deepcopy(bridge.state_dict())
    untrained = agent.untrained(seed=1)

    # With its input held equal, a layer's output differs only if its own weights do.
    _, cache = agent.run_with_cache(tokens)
    for source, output in [
        ("blocks.1.attn.hook_in", "blocks.1.attn.hook_q"),
        ("blocks.1.attn.hook_z", "blocks.1.hook_attn_out"),
        ("blocks.1.mlp.hook_in", "blocks.1.mlp.hook_pre"),
        ("blocks.1.mlp.hook_post", "blocks.1.hook_mlp_out"),
        ("unembed.hook_in", "hook_unembed"),
    ]:
        _, fresh = untrained.edited(mechrl.Patch(source, cache)).run_with_cache(tokens)
        assert not torch.allclose(fresh[output], cache[output], atol=1e-3), output
    assert torch.equal(agent.untrained(seed=1)(tokens).logits, untrained(tokens).logits)
    assert torch.equal(agent(tokens).logits, before)
    assert_close(bridge.state_dict(), weights, rtol=0, atol=0)


def test_the_residual_decomposition_includes_the_input(bridge, tokens):
    agent = wrap(bridge)
    cache = mechrl.to_activation_cache(agent, agent.run_with_cache(tokens)[1])
    assert isinstance(cache, ActivationCache)
    assert_close(cache.decompose_resid().sum(0), cache["resid_post", -1])
    assert_close(cache["hook_embed"], tokens)
    assert_close(cache["blocks.0.hook_out"], cache["resid_post", 0])


def test_a_view_takes_any_of_a_sites_names(tokens):
    agent = wrap(native_bridge())
    view = mechrl.to_hooked(agent)
    hooked = view.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_out", lambda x, hook: 2 * x)])
    doubled = agent.edited(mechrl.Edit("blocks.0.hook_resid_post", lambda x: 2 * x))
    assert_close(hooked.logits, doubled(tokens).logits)
    _, cache = view.run_with_cache(tokens, names_filter="blocks.0.attn.o.hook_in")
    assert cache["z", 0].shape == (3, TOKENS, HEADS, 8)


def test_a_view_of_a_recurrent_agent_caches_every_site_and_survives_deepcopy(recurrent):
    frames, view = torch.randn(2, 1, 4, 4), mechrl.to_hooked(recurrent)
    expected, sites = recurrent.run_with_cache(frames)
    assert isinstance(view, HookedRootModule)
    assert (sites["conv"] < 0).any()

    for each in (view, copy.deepcopy(view)):
        output, cache = each.run_with_cache(frames)
        assert_close(dict(cache.items()), dict(sites))
        assert_close(output.parts(), {k: x for k, x in expected.parts().items() if k != "cache"})


def test_hooks_belong_to_one_view_and_end_with_their_block(recurrent):
    frames, view = torch.randn(2, 1, 4, 4), mechrl.to_hooked(recurrent)
    twin, plain = copy.deepcopy(view), recurrent(frames).logits
    with view.hooks(fwd_hooks=[("conv", lambda x, hook: x.index_fill(1, torch.tensor(0), 0))]):
        ablated = recurrent.edited(mechrl.Ablate(Site("conv")[0]))(frames).logits
        assert_close(view(frames).logits, ablated)
        assert not torch.allclose(ablated, plain)
        assert_close(twin(frames).logits, plain)
        assert_close(recurrent(frames).logits, plain)
    assert_close(view(frames).logits, plain)


def test_a_hook_at_a_recurrent_layer_leaves_memory_and_shows_in_the_cache(recurrent):
    frames, view = torch.randn(2, 1, 4, 4), mechrl.to_hooked(recurrent)
    hooks = [(name, lambda x, hook: x + 1) for name in ("conv", "lstm", "head")]
    expected = recurrent.run_with_hooks(frames, fwd_hooks=hooks)
    with view.hooks(fwd_hooks=hooks):
        output, cache = view.run_with_cache(frames)
    assert_close(cache["head"], expected.logits)
    assert_close(output.state, recurrent.run_with_hooks(frames, fwd_hooks=hooks[:1]).state)


def test_backward_hooks_see_the_gradient(recurrent):
    frames, view, seen = torch.randn(2, 1, 4, 4), mechrl.to_hooked(recurrent), []
    with view.hooks(bwd_hooks=[("lstm", lambda gradient, hook: seen.append(gradient))]):
        view(frames.requires_grad_()).logits[:, 0].sum().backward()
    assert_close(seen, [recurrent.module.head.weight[0].expand(2, 4)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pos_slice": -1}, "pos_slice would cut"),
        ({"incl_bwd": True}, "needs a scalar"),
        ({"names_filter": "cnov"}, "Did you mean 'conv'"),
        ({"names_filter": lambda name: False}, "matches no site"),
    ],
)
def test_a_view_refuses_what_would_give_a_wrong_or_empty_cache(recurrent, options, message):
    with pytest.raises(ValueError, match=message):
        mechrl.to_hooked(recurrent).run_with_cache(torch.zeros(1, 1, 4, 4), **options)
