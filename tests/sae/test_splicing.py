"""A spliced dictionary's features as sites, through the methods that take any site."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching, probes, steering
from mechrl.engine.gradients import gradients
from mechrl.patching.circuits import attribution, runs
from tests.sae.support import arbitrary, exact, with_weights
from tests.support.data import noise
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, RECURRENT, Mlp, agent_of, situations
from tests.support.planted import pointer_agent

SITES = {
    "mlp": ("act1", 8),
    "cnn": ("norm", 5),
    "residual": ("block1", 4),
    "time_major_encoder": ("encoder.layers.0", 8),
    "gru_cell": ("memory", 6),
    "lstm": ("memory", 6),
}


def setting(name):
    agent, (site, width) = agent_of(NETWORKS[name]()), SITES[name]
    return agent, arbitrary(site, width), site, situations(agent, 5)


def by_hand(agent, site, fn):
    axis = agent.sites.info(site).channel_axis + 1
    return agent.edited(mechrl.Edit(site, lambda x: fn(x.movedim(axis, -1)).movedim(-1, axis)))


@pytest.mark.parametrize("name", SITES)
def test_a_splice_is_the_reconstruction_and_with_its_error_changes_nothing(name):
    agent, sae, site, inputs = setting(name)
    spliced, sites = agent.edited(sae.splice()), [f"{site}.features", f"{site}.error", site]
    assert_close(spliced(inputs).parts(), by_hand(agent, site, sae)(inputs).parts())
    assert not torch.allclose(spliced(inputs).logits, agent(inputs).logits)
    assert torch.equal(spliced.unedited()(inputs).logits, agent(inputs).logits)
    output, cache = agent.edited(sae.splice(error=True)).run_with_cache(inputs, sites=sites)
    assert torch.equal(output.logits, agent(inputs).logits)
    axis = agent.sites.info(site).channel_axis + 1
    features, error, x = (cache[each].movedim(axis, -1) for each in sites)
    assert_close((features, error), (sae.encode(x), x - sae(x)))
    assert sites[0] not in agent.sites


@pytest.mark.parametrize("name", SITES)
@pytest.mark.parametrize("error", [False, True])
def test_a_sweep_over_features_equals_removing_each_by_hand(name, error):
    agent, sae, site, inputs = setting(name)
    spliced, value = agent.edited(sae.splice(error=error)), mechrl.targets.value
    found = patching.ablate(spliced, inputs, f"{site}.features", value="zero", target=value)

    def without(feature):
        def remove(x):
            return (x if error else sae(x)) - sae.encode(x)[..., feature, None] * sae.W_dec[feature]

        return by_hand(agent, site, remove)(inputs).value - spliced(inputs).value

    expected = torch.stack([without(feature) for feature in range(len(sae))], dim=1)
    assert expected.abs().max() > 1e-3
    assert_close(found.values[f"{site}.features"], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", RECURRENT)
def test_a_splice_reaches_memory_only_if_it_is_carried(name):
    agent = agent_of(RECURRENT[name]())
    sae, inputs = arbitrary("memory", 6), situations(agent, 4)
    assert_close(agent.edited(sae.splice())(inputs).state, agent(inputs).state)
    expected = agent.edited(mechrl.Edit("memory", sae, carry=True))(inputs)
    assert_close(agent.edited(sae.splice(carry=True))(inputs).parts(), expected.parts())
    for carry in (False, True):
        nudge = mechrl.Steer(sae.feature(3), 2.0, carry=carry)
        same = mechrl.Steer("memory", 2 * sae.W_dec[3], carry=carry)
        found = agent.edited(sae.splice(error=True), nudge)(inputs)
        assert_close(found.parts(), agent.edited(same)(inputs).parts())


def test_a_transcoder_stands_in_for_the_layers_between_its_sites():
    net = Mlp(inplace=True)
    agent, sae, obs = agent_of(net), arbitrary("fc1", 8, target="act2"), noise(5, 4)
    assert_close(agent.edited(sae.splice())(obs).logits, net.actor(sae(net.fc1(obs))))
    with pytest.raises(ValueError, match="comes after"):
        agent.edited(sae.at("act2", "fc1").splice())


def test_the_gradient_at_features_is_the_sites_through_the_decoder():
    agent, sae, _, inputs = setting("mlp")
    spliced, sites = agent.edited(sae.splice(error=True)), ["fc1", "act1.features", "act1"]
    ((_, found),) = gradients(spliced, inputs, sites, mechrl.targets.value)
    ((_, plain),) = gradients(agent, inputs, ["fc1", "act1"], mechrl.targets.value)
    assert_close(found["act1.features"], plain["act1"] @ sae.W_dec.T)
    assert_close(found["fc1"], plain["fc1"])


def mixed_pointer():
    """The action reads entry 0, which is spread over all units and is features 0 and 8."""
    mixing = torch.linalg.qr(noise(8, 8)).Q
    return pointer_agent(mixing), with_weights("0", torch.cat([mixing, -mixing], dim=1))


@pytest.mark.parametrize("by", ["node", "edge"])
def test_a_circuit_and_attribution_find_the_two_features_that_the_action_reads(by):
    agent, sae = mixed_pointer()
    spliced, sites = agent.edited(sae.splice(error=True)), ["0.features", "0.error"]
    rollout = mechrl.record(agent, steps=200)
    circuit = patching.find_circuit(spliced, rollout, sites=sites, by=by)
    assert {site: nodes for site, nodes in circuit.nodes.items() if nodes} == {sites[0]: [0, 8]}
    target = mechrl.targets.action(0)
    effects = patching.attribute(
        spliced, rollout[:50], rollout[50:100], sites, by="node", target=target
    )
    assert (effects.values[sites[0]].abs().mean(0) > 1e-4).nonzero()[:, 0].tolist() == [0, 8]


def test_features_are_recorded_probed_and_steered():
    agent, sae = mixed_pointer()
    rollout = mechrl.record(agent.edited(sae.splice()), steps=600, sites=["0.features"])
    assert_close(rollout[sae.feature(2)], rollout.obs[:, 2].relu())
    assert probes.fit(rollout, {"size": rollout.obs[:, 2].abs()}).values.item() > 0.99
    used, unused = (
        steering.sweep(agent, sae.direction(i), strengths=[2], episodes=3, control=False)
        for i in (0, 1)
    )
    assert used.returns[0, -1].mean() == pytest.approx(-40, rel=1e-3)
    assert unused.returns[0, -1].mean() == pytest.approx(0, abs=1e-6)


def test_a_splice_can_be_limited_in_time_and_two_can_share_an_agent():
    agent = agent_of(Mlp(), env=Countdown)
    first, second, steps = (
        arbitrary("act1", 8),
        arbitrary("act2", 8),
        mechrl.record(agent, steps=30),
    )
    changed = (
        agent.edited(first.splice(when=range(2)))(steps).value - agent(steps).value
    ).abs() > 1e-6
    assert not changed[steps.step >= 2].any()
    assert changed[steps.step < 2].all()
    expected = agent.edited(mechrl.Edit("act1", first), mechrl.Edit("act2", second))(steps)
    assert_close(agent.edited(second.splice(), first.splice())(steps).logits, expected.logits)


def test_a_windowed_transformer_takes_a_splice_at_every_token():
    agent = mechrl.load("memory-transformer")
    site, steps = agent.sites.layers[0], mechrl.record(agent, steps=12, sites=[])
    sae = arbitrary(site, agent.sites[site][-1])
    expected = agent.edited(mechrl.Edit(site, sae))(steps).logits
    assert_close(agent.edited(sae.splice())(steps).logits, expected)


def test_a_splice_that_would_mislead_is_refused():
    agent, sae = agent_of(Mlp()), exact("act1", 8)
    with pytest.raises(ValueError, match="do not fit 'actor'"):
        agent.edited(sae.splice("actor"))
    with pytest.raises(ValueError, match="comes before every edit"):
        agent.edited(mechrl.Ablate("act1"), sae.splice())
    with pytest.raises(ValueError, match="comes before every edit"):
        agent.edited(sae.splice(), arbitrary("act1", 8).splice())
    with pytest.raises(ValueError, match=r"sae\.splice\(\)"):
        agent.edited(mechrl.Ablate(sae.feature(0)))
    with pytest.raises(ValueError, match=r"sae\.at\(site\)"):
        exact(None, 8).splice()
    with pytest.raises(ValueError, match="numbered 0 to 15"):
        sae.direction(16)
    nested = nn.Sequential(nn.Sequential())
    nested[0].add_module("features", nn.Linear(4, 8))
    agent = mechrl.wrap(nested, torch.zeros(1, 4))
    with pytest.raises(ValueError, match="another name="):
        agent.edited(sae.splice("0"))
    assert agent.edited(sae.splice("0", name="sae")).sites["sae.features"] == (16,)


def test_edges_into_sparse_features_take_a_pass_for_each_that_fires(monkeypatch):
    agent = agent_of(Mlp())
    encoder = noise(8, 300)
    spliced = agent.edited(with_weights("act1", encoder, k=3).splice(error=True))
    obs = noise(12, *agent.sites["obs"], seed=1)
    passes, pull_back = [], attribution._pull_back
    monkeypatch.setattr(attribution, "_pull_back", lambda *x: passes.append(1) or pull_back(*x))

    def edges():
        options = {"sites": "act1.features", "target": mechrl.targets.action(0)}
        return patching.attribute(spliced, obs[:6], obs[6:], **options).values

    found = edges()
    assert len(passes) < 10
    assert found["obs -> act1.features"].any()
    monkeypatch.setattr(
        attribution, "_receivers", lambda *_: torch.arange(300)[:, None].expand(-1, 6)
    )
    assert_close(found, edges())


def test_a_unit_that_sums_to_zero_still_has_its_edges():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    agent, pairs = mechrl.wrap(net, example=torch.zeros(1, 2)), (torch.zeros(3, 2), noise(3, 2))

    def target(output):
        return output.logits[:, 0]

    estimated = patching.attribute(agent, *pairs, "0", target=target)
    assert_close(estimated.values, patching.path_patch(agent, *pairs, "0", target=target).values)


def test_a_node_circuit_ranks_by_all_states_in_blocks_of_any_size(monkeypatch):
    agent, sae = mixed_pointer()
    spliced, rollout = agent.edited(sae.splice(error=True)), mechrl.record(agent, steps=200)

    def find(by):
        options = {"sites": ["0.features", "0.error"], "size": 2, "method": "attribution"}
        circuit = patching.find_circuit(spliced, rollout, by=by, **options)
        return circuit.edge_scores[circuit.links.index(("0.features", "(output)"))]

    expected = find("edge")
    monkeypatch.setattr(runs, "BLOCK_ENTRIES", 1500)
    assert expected.any()
    assert_close(find("node"), expected)
