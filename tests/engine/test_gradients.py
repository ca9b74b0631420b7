import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.engine.gradients import gradients, value_and_gradient
from mechrl.engine.kernels import GRAM_BLOCK, gram
from tests.support.networks import NETWORKS, agent_of, situations


@pytest.mark.parametrize("kind", NETWORKS)
def test_gradients_equal_finite_differences_at_every_site(kind, monkeypatch):
    monkeypatch.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 1)
    agent = agent_of(NETWORKS[kind]().double())
    inputs = agent.inputs(situations(agent, 3))
    blocks = [
        found for _, found in gradients(agent, inputs, list(agent.sites), mechrl.targets.value)
    ]
    for site, shape in agent.sites.items():
        heading = torch.randn(shape).double()
        up, down = (
            agent.edited(mechrl.Steer(site, heading, step))(inputs) for step in (1e-7, -1e-7)
        )
        along = (torch.cat([block[site] for block in blocks]) * heading).flatten(1).sum(1)
        if not site.startswith(("relu", "max_pool", "block")):  # Their zeros sit on a kink.
            assert_close(along, (up.value - down.value) / 2e-7, atol=1e-5, rtol=1e-4, msg=site)
    assert all(parameter.grad is None for parameter in agent.module.parameters())


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
def test_a_large_batchs_gradient_through_a_recurrent_cell_is_torchs(kind):
    cell, x = kind(64, 96), torch.randn(300, 64, requires_grad=True)

    def fn(x):
        state = cell(x, cell(x))
        return (state[0] if isinstance(state, tuple) else state).sum(1)

    assert_close(value_and_gradient(fn, x)[1], torch.autograd.grad(fn(x).sum(), x)[0])


def test_a_gram_matrix_of_several_blocks_is_the_plain_product():
    x = torch.randn(9, 2 * GRAM_BLOCK + 5)

    assert_close(gram(x), x.T @ x)


def test_a_detach_is_seen_through_and_a_lost_gradient_is_an_error():
    net, obs = NETWORKS["mlp"](), torch.randn(5, 4)

    def gradient(step, site="fc1"):
        agent = mechrl.wrap(net, obs, outputs=("logits", "value"), step=step)
        ((_, found),) = gradients(agent, agent.inputs(obs), [site], mechrl.targets.value)
        return found[site]

    def through(cut):
        return lambda x: (net.actor(hidden := net.fc1(x).tanh()), cut(net.critic, hidden))

    expected = gradient(through(lambda head, x: head(x)))
    with torch.inference_mode():
        assert_close(gradient(through(lambda head, x: head(x.detach()))), expected)
    assert not gradient(net, "actor").any()
    with pytest.raises(ValueError, match="depends on 'fc1', but no gradient gets there"):
        gradient(through(torch.no_grad()(lambda head, x: head(x))))
