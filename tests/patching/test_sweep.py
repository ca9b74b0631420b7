import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Site, targets
from mechrl.engine import variants
from mechrl.patching import pairs_by_action, sweep
from tests.support.a3c import load_a3c
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, Cnn, Mlp, agent_of, observations, situations


def mixed(output):
    return output.logits[:, 0] - output.logits[:, 1] + output.value


def one_pass_per_channel(agent, clean, corrupt, site, target=mixed, **options):
    _, cache = agent.run_with_cache(clean, sites=site)
    axis, before = agent.sites.info(site).channel_axis, target(agent(corrupt))
    channels = [Site(site)[(slice(None),) * axis + (c,)] for c in range(agent.sites[site][axis])]
    patched = [agent.edited(mechrl.Patch(each, cache, **options))(corrupt) for each in channels]
    return torch.stack([target(output) - before for output in patched], dim=1)


def with_torch_hooks(net, module, clean, corrupt):
    """The same sweep with nothing of mechrl's in it."""
    seen = []
    with module.register_forward_hook(lambda _, __, out: seen.append(out.clone())):
        net(*clean)
    effects, before = [], net(*corrupt)[0][:, 0]
    for channel in range(seen[0].shape[1]):

        def patch(_, __, out, channel=channel):
            out[:, channel] = seen[0][:, channel]

        with module.register_forward_hook(patch):
            effects.append(net(*corrupt)[0][:, 0] - before)
    return torch.stack(effects, dim=1)


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_fast_sweep_equals_a_hooked_pass_per_channel_at_every_site(kind, hooked_variants):
    agent = agent_of(NETWORKS[kind]())
    clean, corrupt = situations(agent, 5, seed=1), situations(agent, 5, seed=2)
    result = sweep(agent, clean, corrupt, list(agent.sites), target=mixed)
    assert hooked_variants == [variants.VARIANTS_CHECKED] * len(agent.sites)
    for site in agent.sites:
        expected = one_pass_per_channel(agent, clean, corrupt, site)
        assert_close(result.values[site], expected, atol=1e-5, rtol=0)
        assert expected.abs().max() > 1e-4, site


@pytest.mark.parametrize(
    ("kind", "site"), [("cnn", "conv1"), ("residual", "block1.conv2"), ("gru_cell", "memory")]
)
def test_the_fast_sweep_equals_plain_torch_hooks(kind, site):
    net = NETWORKS[kind]().eval()
    agent = agent_of(net)
    pair = situations(agent, 4, seed=1), situations(agent, 4, seed=2)
    arguments = [[x for x in (each.obs, each.state) if x is not None] for each in pair]
    with torch.no_grad():
        expected = with_torch_hooks(net, net.get_submodule(site), *arguments)
    result = sweep(agent, *pair, site, target=lambda out: out.logits[:, 0])
    assert_close(result.values[site], expected, atol=1e-5, rtol=0)


def test_the_fast_sweep_is_exact_on_a_trained_recurrent_agent(agents, hooked_variants):
    agent = load_a3c(agents)
    clean, corrupt = pairs_by_action(mechrl.record(agent, steps=120, sites=[]), 4)
    result = sweep(agent, clean, corrupt, ["conv2", "elu@3", "gru"], target=mixed)
    assert sum(hooked_variants) == 3 * variants.VARIANTS_CHECKED
    for site, values in result.values.items():
        assert_close(values, one_pass_per_channel(agent, clean, corrupt, site), atol=1e-5, rtol=0)


@given(
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    padding=st.sampled_from([0, 1, (2, 0), "valid"]),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    mode=st.sampled_from(["zeros", "circular"]),
    rows=st.integers(1, 4),
)
def test_any_convolution_passes_a_change_on_exactly(
    kernel, stride, padding, dilation, groups, mode, rows
):
    second = nn.Conv2d(4, 2, kernel, stride, padding, dilation, groups, padding_mode=mode)
    net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(), second, nn.Tanh(), nn.Flatten())
    clean, corrupt = torch.randn(2, rows, 1, 6, 7)
    agent, total = mechrl.wrap(net, example=clean), lambda out: out.logits.mean(1)
    expected = one_pass_per_channel(agent, clean, corrupt, "0", total)
    assert_close(sweep(agent, clean, corrupt, "0", target=total).values["0"], expected)


def test_only_the_units_that_the_actor_reads_are_blamed():
    net = Mlp()
    net.actor.weight.data[:, [0, 1, 3, 4, 6, 7]] = 0
    agent = agent_of(net)
    clean, corrupt = observations(net, 32, 1), observations(net, 32, 2)
    effects = sweep(agent, clean, corrupt, "act2", target=lambda out: out.logits[:, 0]).values[
        "act2"
    ]
    assert effects.abs().sum(0).nonzero().flatten().tolist() == [2, 5]
    assert_close(effects.sum(1), net(clean)[0][:, 0] - net(corrupt)[0][:, 0])
    assert not sweep(agent, clean, clean, target=mixed).values["act1"].any()


class Unseen(Mlp):
    """Each of these would be wrong in a graph of the torch calls that the example happened to make."""

    def __init__(self, trick):
        super().__init__()
        self.trick = trick

    def forward(self, x):
        x = self.fc1(x)
        if self.trick == "numpy":
            x = x + torch.from_numpy(np.sin(x.numpy()))
        elif self.trick == "branch" and x.abs().max() > 20:
            x = -x
        elif self.trick == "view":
            x[:, :4].mul_(3)
        elif self.trick == "vmap":
            x = torch.vmap(lambda row: row.cumsum(0))(x)
        elif self.trick == "row_index":
            x = x * x.flatten()[torch.arange(len(x)) * 8, None]
        return self.actor(x), self.critic(x).squeeze()


@pytest.mark.parametrize("trick", ["numpy", "branch", "view", "vmap", "row_index", "none"])
def test_steps_that_no_graph_captures_still_give_the_hooks_answer(trick):
    agent = agent_of(Unseen(trick))
    clean, corrupt = observations(agent.module, 6, 1), observations(agent.module, 6, 2)
    clean[:], corrupt[1:] = clean * 1e3 + 1e3, corrupt[1:] * 1e3 + 1e3
    result = sweep(agent, clean[1:], corrupt[1:], "fc1", target=mixed)
    expected = one_pass_per_channel(agent, clean[1:], corrupt[1:], "fc1")
    assert_close(result.values["fc1"], expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


def test_the_check_against_hooks_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setattr("mechrl.engine.sparse.Sparse.delta", lambda self: self.values)
    agent = agent_of(Cnn())
    clean, corrupt = observations(agent.module, 3, 1), observations(agent.module, 3, 2)
    expected = one_pass_per_channel(agent, clean, corrupt, "conv2")
    assert_close(sweep(agent, clean, corrupt, "conv2", target=mixed).values["conv2"], expected)


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("site", ["fc", "memory", "memory.c"])
def test_a_target_on_the_next_state_sees_what_an_edit_would_leave_there(site, carry):
    agent = agent_of(NETWORKS["lstm_cell"]())
    clean, corrupt = situations(agent, 3, 1), situations(agent, 3, 2)
    remembered = lambda out: sum(part.sum(1) for part in out.state)  # noqa: E731
    result = sweep(agent, clean, corrupt, site, target=remembered, carry=carry).values[site]
    assert_close(result, one_pass_per_channel(agent, clean, corrupt, site, remembered, carry=carry))
    assert bool(result.any()) == (carry or site == "fc")


@pytest.mark.parametrize(("kind", "site"), [("mlp", "act2"), ("gru", "memory")])
def test_an_edited_agent_is_swept_with_its_edits_in_small_blocks(kind, site, monkeypatch):
    monkeypatch.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 1)
    monkeypatch.setitem(variants.CHUNK_ENTRIES, "cpu", 24)
    plain = agent_of(NETWORKS[kind]())
    by_row = torch.randn(7, 1)
    agent = plain.edited(mechrl.Edit(site, lambda x, context: x * by_row[context.rows]))
    clean, corrupt = situations(agent, 7, 1), situations(agent, 7, 2)
    for name, values in sweep(agent, clean, corrupt, target=mixed).values.items():
        assert_close(values, one_pass_per_channel(agent, clean, corrupt, name))


def test_targets_with_a_context_or_a_site_follow_their_rows():
    agent = agent_of(Cnn())
    clean, corrupt = observations(agent.module, 5, 1), observations(agent.module, 5, 2)
    patched = agent.edited(mechrl.Patch(Site("conv1")[3], agent.run_with_cache(clean)[1]))
    (after, _), (before, _) = (each.run_with_cache(corrupt) for each in (patched, agent))
    context = agent.context(agent.inputs(corrupt))
    for target in (targets.kl, targets.chosen_action, targets.unit("conv3", 1)):
        measure = targets.checked(target)
        values = sweep(agent, clean, corrupt, "conv1", target=target).values["conv1"]
        assert_close(values[:, 3], measure(after, context) - measure(before, context))


def test_units_whole_sites_and_narrowed_sites():
    agent = agent_of(Cnn())
    clean, corrupt = observations(agent.module, 3, 1), observations(agent.module, 3, 2)
    whole = sweep(agent, clean, corrupt, "conv2", by="site", target=mixed)
    assert_close(whole.values["conv2"][:, 0], whole.gap)

    unit = agent.edited(mechrl.Patch(Site("conv2")[4, 2, 0], agent.run_with_cache(clean)[1]))
    by_unit = sweep(agent, clean, corrupt, "conv2", by="unit", target=mixed).values["conv2"]
    assert_close(by_unit[:, 4, 2, 0], mixed(unit(corrupt)) - mixed(agent(corrupt)))

    some = Site("conv2")[[5, 1]]
    values = sweep(agent, clean, corrupt, ["conv2", some], target=mixed).values
    assert_close(values[str(some)], values["conv2"][:, [5, 1]])


def test_mined_pairs_differ_in_action_and_the_default_target_spans_that_difference():
    net = Mlp()
    net.fc1.weight.data *= 5
    net.actor.bias.data -= net(mechrl.record(agent_of(net), Countdown, 200).obs)[0].mean(0)
    agent = agent_of(net)
    clean, corrupt = pairs_by_action(mechrl.record(agent, Countdown, 400), 20)
    assert (agent(clean).action != agent(corrupt).action).all()
    result = sweep(agent, clean, corrupt)
    assert (result.gap > 0).all()
    assert_close(result.values["act2"].sum(1), result.gap)


def test_bad_sweeps_name_their_cause():
    agent, obs = agent_of(Mlp()), torch.randn(4, 4)
    with pytest.raises(ValueError, match="4 clean and 3 corrupt"):
        sweep(agent, obs, obs[:3])
    with pytest.raises(ValueError, match="Did you mean 'channel'"):
        sweep(agent, obs, obs, by="channels")
    with pytest.raises(mechrl.DivergedError, match="NaN or infinite"):
        sweep(agent, obs, -obs, target=lambda out: (out.value - 100).log())
    with pytest.raises(ValueError, match="state='initial'"):
        sweep(agent_of(NETWORKS["gru"]()), obs, obs)


def test_a_network_that_changes_between_sweeps_is_swept_as_it_is_now():
    net, scale = Cnn(), [1.0]
    clean, corrupt = observations(net, 3, 1), observations(net, 3, 2)
    agent = mechrl.wrap(net, clean, outputs=("logits", "value"), step=lambda x: net(x * scale[0]))
    changes = [
        lambda: None,
        lambda: net.fc.weight.data.mul_(2),
        lambda: setattr(net.norm, "running_mean", torch.ones(5)),
        lambda: scale.insert(0, 3.0),
    ]
    for change in changes:
        change()
        expected = one_pass_per_channel(agent, clean, corrupt, "conv3")
        assert_close(sweep(agent, clean, corrupt, "conv3", target=mixed).values["conv3"], expected)


def test_a_sweep_keeps_both_sides_episodes_for_its_intervals():
    agent = mechrl.load("memory-gru")
    rollout = mechrl.record(agent, steps=100, sites=[])
    clean, corrupt = rollout[[0] * 10], rollout[::10]
    frame = sweep(agent, clean, corrupt, "gru").to_frame()
    assert frame["effect"].any()
    assert frame["low"].isna().all()  # One partner is one sample.


def test_codes_have_no_mean_to_be_held_at():
    net = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Flatten())
    codes = torch.arange(5)[:, None]
    with pytest.raises(ValueError, match="no mean"):
        mechrl.patching.ablate(mechrl.wrap(net, codes), codes, "obs")
