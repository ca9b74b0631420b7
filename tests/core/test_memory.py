"""Recurrent state: what an edit leaves in it, and the sites inside recurrent layers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from tests.support.networks import RECURRENT, Recurrent, agent_of, observations, situations


def last_h(state):
    h = state[0] if isinstance(state, tuple) else state
    return h[:, -1] if h.ndim == 3 else h


@pytest.mark.parametrize("kind", RECURRENT)
def test_an_edit_changes_the_readout_and_reaches_memory_only_when_carried(kind):
    net = RECURRENT[kind]()
    agent, vector = agent_of(net), torch.randn(6)
    inputs = situations(agent, 4)
    plain = agent(inputs)
    held, carried = (
        agent.edited(mechrl.Steer("memory", vector, carry=c))(inputs) for c in (False, True)
    )

    assert_close(held.logits, net.actor(last_h(plain.state) + vector))
    assert_close(carried.logits, held.logits)
    assert_close(held.state, plain.state)
    assert_close(last_h(carried.state), last_h(plain.state) + vector)


def test_an_edit_before_the_recurrent_layer_is_remembered_like_any_input():
    net = Recurrent(nn.GRUCell)
    agent = agent_of(net)
    inputs = situations(agent, 3)
    out = agent.edited(mechrl.Ablate("tanh"), mechrl.Ablate("memory"))(inputs)
    assert_close(out.state, net.memory(torch.zeros(3, 5), inputs.state))


def test_a_home_made_cell_with_packed_state_obeys_carry():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.squash, self.actor = nn.Linear(10, 3), nn.Tanh(), nn.Linear(3, 2)

        def forward(self, x, state):
            h = self.squash(self.mix(torch.cat([x, state], dim=1)))
            return self.actor(h), torch.cat([h, state[:, :3]], dim=1)

    obs = torch.randn(2, 4)
    agent = mechrl.wrap(Packed(), example=obs, outputs=("logits", "state"), state=torch.zeros(6))
    assert_close(agent.edited(mechrl.Ablate("squash"))(obs).state, agent(obs).state)
    assert (agent.edited(mechrl.Ablate("squash", carry=True))(obs).state == 0).all()


def test_a_hook_that_only_reads_is_called_once():
    agent, calls = agent_of(Recurrent(nn.GRUCell)), []
    hooks = [(site, lambda x, hook: calls.append(hook.name)) for site in ("fc", "memory")]
    agent.run_with_hooks(observations(agent.module, 2), fwd_hooks=hooks)
    assert calls == ["fc", "memory"]


def test_lstm_gates_rebuild_the_fused_kernels_state():
    agent = agent_of(Recurrent(nn.LSTM))
    inputs = situations(agent, 3)
    h, c = (part[:, 0] for part in agent(inputs).state)
    _, cache = agent.run_with_cache(inputs)
    gate = {name.removeprefix("memory."): x for name, x in cache.items()}
    kept = gate["forget_gate"] * inputs.state[1][:, 0]
    assert_close(kept + gate["input_gate"] * gate["candidate"], c)
    assert_close(gate["output_gate"] * c.tanh(), h)
    assert_close((gate["h"], gate["c"]), (h, c))


def test_holding_the_gru_update_gate_open_freezes_memory():
    agent = agent_of(Recurrent(nn.GRUCell))
    inputs = situations(agent, 3)
    frozen = agent.edited(mechrl.Ablate("memory.update_gate", 1.0, carry=True))
    assert_close(frozen(inputs).state, inputs.state)


def test_state_is_batch_first_even_where_torch_wants_layers_first():
    net = Recurrent(nn.LSTM, num_layers=2)
    agent, obs = agent_of(net), observations(net, 5)
    logits, _, (h, _) = net(obs, (torch.zeros(2, 5, 6), torch.zeros(2, 5, 6)))
    assert agent.network.batched
    assert_close(agent(obs).logits, logits)
    assert_close(agent(obs).state[0], h.transpose(0, 1))


def test_an_lstm_that_takes_batch_rows_for_time_steps_runs_one_row_at_a_time():
    class NoTimeAxis(Recurrent):
        def forward(self, x, state):
            out, state = self.memory(self.fc(x), state)
            return self.actor(out), state

    net, zeros = NoTimeAxis(nn.LSTM), torch.zeros(6)
    obs = observations(net, 3)
    agent = mechrl.wrap(net, example=obs, outputs=("logits", "state"), state=(zeros, zeros))
    expected = torch.cat([net(row[None], (zeros[None], zeros[None]))[0] for row in obs])
    assert_close(agent(obs).logits, expected)


def test_a_method_refuses_bare_observations_for_a_recurrent_agent():
    agent = agent_of(Recurrent(nn.GRUCell))
    obs = observations(agent.module, 2)
    with pytest.raises(ValueError, match="state='initial'"):
        agent.inputs(obs)
    assert (agent.inputs(obs, "initial").state == 0).all()
