"""Edges, their scores and the search, against hand-written passes and planted circuits."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching, targets
from mechrl.core.errors import NotApplicableError
from mechrl.engine import blocks
from mechrl.patching.circuits import sampling, stages
from mechrl.patching.circuits.runs import Pairs
from tests.support.networks import NETWORKS, Mlp, agent_of, situations
from tests.support.planted_circuits import OUTPUT, PLANTED, planted

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def first_logit(output):
    return output.logits[:, 0]


def auroc(agent, scores, links):
    edges = [(s, u, r, v) for (s, r), x in links.items() for u, v in x.nonzero().tolist()]
    assert agent.module.truth < set(edges)
    truth = [edge in agent.module.truth for edge in edges]
    return roc_auc_score(truth, [float(scores[s, r][u, v]) for s, u, r, v in edges])


def circuit_auroc(agent, circuit):
    links = {sites: x[-1] for sites, x in zip(circuit.links, circuit.kept_edges, strict=True)}
    return auroc(agent, dict(zip(circuit.links, circuit.edge_scores, strict=True)), links)


def random_edges(pairs, seed, share=0.5):
    generator = torch.Generator().manual_seed(seed)
    return {
        k: x & (torch.rand(x.shape, generator=generator) < share) for k, x in pairs.links.items()
    }


def residual_by_hand(net, clean, corrupt, kept):
    """Each receiving channel is computed from its own mixture of the senders."""
    was = {"obs": corrupt, "a": net.a(net.stem(corrupt))}
    was["b"] = net.b(net.into(was["a"]))
    was["c"] = net.c(was["a"] + net.back(was["b"]))
    now = {"obs": clean}

    def seen(sender, receiver, v):
        return torch.where(kept[sender, receiver][:, v, None, None], now[sender], was[sender])

    for site, compute in {
        "a": lambda v: net.a(net.stem(seen("obs", "a", v))),
        "b": lambda v: net.b(net.into(seen("a", "b", v))),
        "c": lambda v: net.c(seen("a", "c", v) + net.back(seen("b", "c", v))),
    }.items():
        now[site] = torch.stack([compute(v)[:, v] for v in range(6)], dim=1)
    return net.actor(seen("c", OUTPUT, 0)[:, :, 1:3, 1:3].sum((2, 3))).detach()


@pytest.mark.parametrize("method", ["attribution", "integrated", "acdc"])
@pytest.mark.parametrize("kind", PLANTED)
def test_each_method_ranks_the_planted_edges_first(kind, method):
    agent, clean, corrupt = planted(kind)
    circuit = patching.find_circuit(agent, clean, corrupt, method=method)
    assert circuit_auroc(agent, circuit) >= 0.95
    assert circuit.faithfulness.mean > 0.8
    assert circuit.random_faithfulness.mean < 0.4
    # The noise in the weights gives a few other edges a small but real effect.
    assert sum(edge[:4] in agent.module.truth for edge in circuit.edges) > 0.8 * circuit.size


def test_plain_attribution_does_not_need_the_greedy_action_to_change():
    agent, clean, corrupt = planted("mlp")
    agent.module.actor.bias = nn.Parameter(torch.tensor([0.0, 0.0, 2.0]))
    assert (agent(clean).action == 2).all()
    circuit = patching.find_circuit(agent, clean, corrupt, method="attribution")
    assert circuit_auroc(agent, circuit) >= 0.95


def test_the_graph_has_skips_and_memory_but_no_edge_that_the_network_lacks():
    links = Pairs(*planted("residual", 4), None, None, None).links
    assert set(links) == {("obs", "a"), ("a", "b"), ("a", "c"), ("b", "c"), ("c", OUTPUT)}
    assert torch.equal(links["a", "c"], torch.eye(6).bool())
    agent, clean, _ = planted("gru", 4)
    # The two states are equal, so only the architecture can show that memory is read.
    links = Pairs(agent, *patching.pairs_by_edit(clean, torch.neg), None, None, None).links
    assert set(links) == {("obs", "a"), ("a", "gru"), ("state", "gru"), ("gru", OUTPUT)}
    links = Pairs(*planted("transformer", 4), None, None, None).links
    assert links["first.z", "second.z"].shape == (3, 3)


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_any_set_of_edges_gives_what_a_hand_written_pass_does(seed, share):
    torch.manual_seed(seed)
    agent, clean, corrupt = planted("residual", 3)
    pairs = Pairs(agent, clean, corrupt, None, None, None)
    assert all(stage.masks_weights for stage in pairs.stages[:-1])
    kept = random_edges(pairs, seed, share)
    expected = residual_by_hand(agent.module, clean.obs, corrupt.obs, kept)
    assert_close(next(pairs.runs()).with_edges(kept)[OUTPUT].logits, expected, **CLOSE)


@pytest.mark.parametrize("name", NETWORKS)
def test_all_edges_give_the_model_none_the_corrupt_run_and_some_what_hooks_do(name, monkeypatch):
    monkeypatch.setitem(stages.CHUNK_ENTRIES, "cpu", 4000)
    agent = agent_of(NETWORKS[name]())
    clean, corrupt = situations(agent, 5), situations(agent, 5, seed=1)
    pairs = Pairs(agent, clean, corrupt, None, None, None)
    run = next(pairs.runs())
    for share, inputs in ((1, clean), (0, corrupt)):
        output = run.with_edges(random_edges(pairs, 0, share))[OUTPUT]
        assert_close(output.parts(), agent(inputs).parts(), **CLOSE)
    assert all(stage.graph is not None for stage in pairs.stages)
    hooked = [replace(stage, graph=None, masks_weights=False) for stage in pairs.stages]
    fast, slow = (run.with_edges(random_edges(pairs, 0), None, x)[OUTPUT] for x in (None, hooked))
    assert_close(fast.parts(), slow.parts(), **CLOSE)


def test_path_patching_removes_one_edge_at_a_time(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 1)  # Blocks of two rows, and a last one of one.
    agent, clean, corrupt = planted("residual", 3)
    effects = patching.path_patch(
        agent, clean, corrupt, receivers=["c", OUTPUT], target=first_logit
    )
    links, before = Pairs(agent, clean, corrupt, None, None, None).links, first_logit(agent(clean))
    assert list(effects.values) == ["a -> c", "b -> c", f"c -> {OUTPUT}"]
    for name, values in effects.values.items():
        sites = tuple(name.split(" -> "))
        for u, v in links[sites].nonzero().tolist():
            kept = {key: x.clone() for key, x in links.items()}
            kept[sites][u, v] = False
            after = residual_by_hand(agent.module, clean.obs, corrupt.obs, kept)[:, 0]
            assert_close(values[:, u, v], after - before, **CLOSE)
    assert_close(effects.gap, first_logit(agent(corrupt)) - before, **CLOSE)
    assert len(effects.to_frame()) == 6 + 36 + 6


class Tokens(nn.Module):
    """Linear after its embedding. With `opaque` it reads a number in Python, so has no graph."""

    def __init__(self, opaque=False):
        super().__init__()
        self.embed, self.opaque = nn.Embedding(5, 2), opaque
        self.a, self.b, self.out = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        a = self.a(self.embed(x).flatten(1))
        return self.out(a + self.b(a)) + (0 * x.sum().item() if self.opaque else 0)


@pytest.mark.parametrize("opaque", [False, True])
def test_attribution_is_exact_in_a_linear_network_even_from_tokens(opaque):
    clean, corrupt = torch.randint(5, (2, 8, 3))
    agent = mechrl.wrap(Tokens(opaque), clean[:1], outputs="logits")
    arguments = (agent, clean, corrupt, ["a", "b"])
    exact = patching.path_patch(*arguments, target=first_logit)
    assert exact.values["obs -> a"].abs().mean() > 0.01
    assert_close(patching.attribute(*arguments, target=first_logit).values, exact.values, **CLOSE)
    nodes = patching.attribute(*arguments, by="node", target=first_logit)
    swept = patching.sweep(*arguments[:3], ["obs", "a", "b"], target=first_logit, mode="noise")
    assert_close(nodes.values, swept.values, **CLOSE)
    with pytest.raises(ValueError, match="whole numbers such as tokens"):
        patching.attribute(*arguments, steps=3)


def test_a_kl_target_needs_integrated_gradients_which_add_up_to_its_gap():
    agent, clean, corrupt = planted("gru", 16)
    with pytest.raises(ValueError, match="its gradient is zero"):
        patching.attribute(agent, clean, corrupt, target=targets.kl)
    edges = patching.attribute(agent, clean, corrupt, target=targets.kl, steps=40)
    entering = edges.values["obs -> a"].sum((1, 2)) + edges.values["state -> gru"].sum((1, 2))
    assert_close(entering, edges.gap, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("value", ["mean", "zero"])
def test_edges_to_the_output_match_an_ablation_sweep(value):
    agent, clean, _ = planted("mlp", 8)
    edges = patching.path_patch(agent, clean, value, senders="b").values[f"b -> {OUTPUT}"]
    assert_close(
        edges[..., 0], patching.ablate(agent, clean, "b", value=value).values["b"], **CLOSE
    )


def test_a_target_may_read_a_site_and_an_agent_may_have_edits():
    agent, clean, corrupt = planted("mlp")
    unit = targets.unit("fc2", 5)
    circuit = patching.find_circuit(
        agent, clean, corrupt, target=unit, method="acdc", threshold=0.02
    )
    assert circuit.nodes == {"a": [4, 6], "b": []}
    silenced = agent.edited(mechrl.Ablate(mechrl.Site("a")[4]))
    circuit = patching.find_circuit(silenced, clean, corrupt, method="acdc")
    assert circuit.nodes == {"a": [1, 6], "b": [2, 5]}


@pytest.mark.parametrize("outputs", ["q", "action"])
def test_an_agent_without_logits_has_a_default_target(outputs):
    planted_agent, clean, corrupt = planted("mlp")
    agent = mechrl.wrap(planted_agent.module, clean.obs[:1], outputs=outputs)
    circuit = patching.find_circuit(agent, clean, corrupt, by="node", size=5)
    assert circuit.nodes == {"a": [1, 4, 6], "b": [2, 5]}
    assert circuit.faithfulness.low > 0.98


def test_a_circuit_is_an_edit_that_holds_other_nodes_at_their_mean():
    agent, clean, _ = planted("mlp")
    net, circuit = agent.module, patching.find_circuit(agent, clean, by="node", size=3)
    x = clean.obs
    for site, layer in (("a", net.fc1), ("b", net.fc2)):
        is_kept = torch.isin(torch.arange(8), torch.tensor(circuit.nodes[site]))
        x = torch.where(is_kept, getattr(net, site)(layer(x)), circuit.held[site][0, 0])
    assert_close(agent.edited(circuit)(clean).logits, net.actor(x))
    assert_close(circuit.held["a"][0, 0], net.a(net.fc1(clean.obs)).mean(0), atol=0.2, rtol=0)
    assert_close(agent.edited(circuit.at(16))(clean).logits, agent(clean).logits)
    with pytest.raises(ValueError, match="has shape"):
        planted("gru")[0].edited(circuit)


def test_there_is_no_circuit_where_the_pairs_do_not_differ():
    agent, clean, _ = planted("mlp", 16)
    with pytest.raises(NotApplicableError, match="no circuit to find"):
        patching.find_circuit(agent, clean, clean)
    assert not any(x.any() for x in patching.attribute(agent, clean, clean).values.values())


def test_no_episode_is_on_both_sides_of_the_split():
    clean, corrupt = torch.randint(6, (2, 200))
    sides = sampling.split([clean, corrupt], 0.5, torch.Generator().manual_seed(0))
    fitted, tested = ({*clean[rows].tolist(), *corrupt[rows].tolist()} for rows in sides)
    assert len(fitted) == len(tested) == 3
    assert fitted.isdisjoint(tested)
    with pytest.raises(NotApplicableError, match="1 episode"):
        sampling.split([clean * 0], 0.5, torch.Generator())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "acd"}, "Did you mean 'acdc'"),
        ({"method": "acdc", "by": "node"}, "ACDC removes edges"),
        ({"size": 5000}, "from 1 to 104"),
        ({"corrupt": "average"}, "No ablation is named"),
        ({"corrupt": torch.zeros(3, 4)}, "8 clean and 3 corrupt"),
        ({"sites": mechrl.Site("act1")[0]}, "whole sites"),
        ({"sites": "obs"}, "besides the inputs"),
    ],
)
def test_a_bad_option_says_what_is_wrong(options, message):
    agent = agent_of(Mlp())
    with pytest.raises(ValueError, match=message):
        patching.find_circuit(agent, situations(agent, 8), **options)


@pytest.mark.parametrize("kind", ["residual", "gru"])
@pytest.mark.parametrize("steps", [None, 2])
def test_a_nodes_attribution_is_the_sum_over_its_edges(kind, steps):
    options = {"steps": steps, "target": targets.logit_gap}
    subject = planted(kind, 6)
    nodes, edges = (patching.attribute(*subject, by=by, **options) for by in ("node", "edge"))
    assert_close(nodes.gap, edges.gap, atol=1e-4, rtol=1e-4)
    for site, found in nodes.values.items():
        sent = [x.sum(2) for name, x in edges.values.items() if name.startswith(f"{site} ->")]
        assert_close(found, sum(sent), atol=1e-4, rtol=1e-4)
