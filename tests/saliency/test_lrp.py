"""LRP on agents."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import targets
from mechrl.saliency.relevance.layerwise import Relevance, lrp
from tests.support.data import noise
from tests.support.networks import NETWORKS, Mlp, agent_of, situations


def without_biases(net):
    with torch.no_grad():
        for name, tensor in net.state_dict().items():
            if "bias" in name or "running_mean" in name:
                tensor.zero_()
    return net


@pytest.mark.parametrize("rule", ["epsilon", "gamma", "z+"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_relevance_is_conserved_over_observation_and_state(kind, rule):
    agent = agent_of(without_biases(NETWORKS[kind]()))
    inputs = situations(agent, 6)
    found = lrp(agent, inputs, target=targets.value, rule=rule, attention="cp-lrp")
    assert_close(found.target, agent(inputs).value)
    assert found.relative_error < 1e-4
    assert found.values.abs().sum() > 0
    assert agent.recurrent == (found.state is not None)


@pytest.mark.parametrize("kind", ["encoder", "time_major_encoder"])
def test_what_attnlrp_leaks_is_not_put_down_to_biases(kind):
    agent = agent_of(without_biases(NETWORKS[kind]()))
    found = lrp(agent, situations(agent, 4))
    assert found.leaked.abs().min() > 1e-3
    assert found.absorbed.abs().max() < 1e-5


def test_what_is_absorbed_is_the_biases_share():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    obs = noise(5, 4)
    found = lrp(mechrl.wrap(net, obs), obs, target=lambda out: out.logits[:, 1])
    through_hidden = ((net[0](obs) > 0) * net[0].bias) @ net[2].weight[1]
    assert_close(found.absorbed, (through_hidden + net[2].bias[1]).detach())
    assert not found.leaked.any()
    assert_close(torch.tensor(found.to_frame()["absorbed"]), found.absorbed)


def test_the_default_target_is_the_lead_over_legal_actions():
    net, obs = nn.Linear(3, 3, bias=False), torch.tensor([[4.0, 2.0, 9.0]])
    net.weight.data = torch.eye(3)
    agent = mechrl.wrap(net, obs, masked=True)
    found = lrp(agent, mechrl.Inputs(obs, mask=torch.tensor([[True, True, False]])))
    assert_close(found.values, torch.tensor([[2.0, -1.0, 0.0]]))


def test_a_log_probability_reports_its_softmax_as_a_leak():
    agent = agent_of(without_biases(Mlp()))
    found = lrp(agent, noise(5, 4), target=targets.chosen_action)
    assert_close(found.leaked, -targets.entropy(agent(noise(5, 4))))
    assert found.absorbed.abs().max() < 1e-6


def test_a_site_has_all_the_relevance_that_passes_it_and_a_gate_has_none():
    agent = agent_of(without_biases(NETWORKS["gru_cell"]()))
    inputs = situations(agent, 5)
    whole, at = lrp(agent, inputs), lambda site: lrp(agent, inputs, site=site)
    assert_close(at("memory").total, whole.target)
    assert_close(at("fc").total, whole.values.sum(1))
    assert not at("memory.update_gate").values.any()


def test_rules_can_be_set_by_layer():
    agent, obs = agent_of(Mlp()), noise(5, 4)
    everywhere = dict.fromkeys(["fc1", "fc2", "actor"], "z+")
    for each in (agent, agent.untrained()):
        assert_close(lrp(each, obs, rule=everywhere).values, lrp(each, obs, rule="z+").values)
    first = lrp(agent, obs, rule={"fc1": "z+"}, site="act1")
    assert_close(first.values, lrp(agent, obs, site="act1").values)
    with pytest.raises(ValueError, match="Did you mean 'fc"):
        lrp(agent, obs, rule={"fc3": "z+"})
    with pytest.raises(ValueError, match="no weights"):
        lrp(agent, obs, rule={"act1": "z+"})


def test_the_box_rule_bounds_the_observation_and_not_the_state():
    net = without_biases(nn.GRUCell(4, 3))
    step = lambda obs, h: (h := net(obs, h), h)  # noqa: E731
    obs, state = noise(5, 4).sigmoid(), noise(5, 3)
    agent = mechrl.wrap(net, obs, step=step, outputs=("q", "state"), state=torch.zeros(3))
    boxed, plain = lrp(agent, obs, state=state, box=(0, 1)), lrp(agent, obs, state=state)
    assert_close(boxed.state, plain.state)
    assert boxed.relative_error < 1e-4
    assert not torch.allclose(boxed.values, plain.values, atol=1e-3)
    with pytest.raises(ValueError, match="leaves box="):
        lrp(agent, 255 * obs, state=state, box=(0, 1))


def test_blocks_of_rows_do_not_change_the_result(monkeypatch):
    agent = agent_of(NETWORKS["last_token"]())
    inputs = situations(agent, 5)
    whole = lrp(agent, inputs, site="embed")
    monkeypatch.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 1)
    pieces = lrp(agent, inputs, site="embed")
    assert_close((pieces.values, pieces.leaked), (whole.values, whole.leaked))


def test_the_network_is_left_as_it_was_and_the_result_round_trips(tmp_path):
    agent = agent_of(NETWORKS["cnn"]())
    with torch.inference_mode():
        found = lrp(agent, situations(agent, 3), rule={"conv1": "gamma"})
    assert all(weight.grad is None for weight in agent.module.parameters())
    found.save(tmp_path / "lrp.safetensors")
    loaded = Relevance.load(tmp_path / "lrp.safetensors")
    assert_close((loaded.values, loaded.absorbed), (found.values, found.absorbed))


@pytest.mark.device
@pytest.mark.parametrize("kind", ["cnn", "lstm", "encoder"])
def test_a_gpu_gives_the_cpus_relevance(kind, device):
    net = NETWORKS[kind]().double()
    inputs = situations(agent_of(net), 4)
    on_cpu = lrp(agent_of(net), inputs, rule="gamma")
    on_gpu = lrp(agent_of(net.to(device)), inputs, rule="gamma")
    assert_close((on_gpu.values, on_gpu.leaked), (on_cpu.values, on_cpu.leaked))
