"""Parts that move no decision: a Q-network's level, and a critic's own memory."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching, targets
from mechrl.patching.circuits.sampling import policy_sites
from mechrl.steering.directions import acting_layers
from tests.probes.test_lenses import Dueling, played
from tests.support.data import noise


@pytest.fixture
def dueling():
    return mechrl.wrap(Dueling(), noise(1, 4), outputs="q")


def test_a_value_stream_is_not_blamed_for_the_choice(dueling):
    obs, sites = noise(40, 4), ["gaps.act2", "level.act2"]
    raw = patching.ablate(dueling, obs, sites, target=targets.chosen_action).values
    assert raw["level.act2"].abs().mean() > 10 * raw["gaps.act2"].abs().mean()
    nodes = patching.attribute(dueling, obs, "mean", sites, by="node")
    for effects in (patching.ablate(dueling, obs, sites).values, nodes.values):
        assert effects["level.act2"].abs().max() < 1e-4
        assert_close(effects["gaps.act2"], raw["gaps.act2"], atol=1e-4, rtol=0)


def test_a_value_stream_is_no_acting_layer(dueling):
    rollout = played(dueling, noise(40, 4))
    assert acting_layers(dueling, rollout) == ["gaps.act1", "gaps.act2"]
    assert policy_sites(dueling, dueling.inputs(rollout)) == ["gaps.act1", "gaps.act2"]


class TwoMemories(nn.Module):
    """The actor reads its memory a step late, and never the critic's."""

    def __init__(self):
        super().__init__()
        self.own, self.critic, self.actor = nn.GRUCell(4, 3), nn.GRUCell(4, 3), nn.Linear(3, 2)

    def forward(self, x, state):
        own, critic = self.own(x, state[:, :3]), self.critic(x, state[:, 3:])
        return self.actor(state[:, :3]), critic.sum(1), torch.cat([own, critic], dim=1)


def test_a_circuit_has_the_actors_memory_and_not_the_critics():
    outputs = ("logits", "value", "state")
    agent = mechrl.wrap(TwoMemories(), noise(1, 4), outputs=outputs, state=torch.zeros(6))
    assert {"own", "critic"} <= set(agent.sites.layers)
    assert policy_sites(agent, agent.inputs(noise(8, 4), noise(8, 6))) == ["own"]
