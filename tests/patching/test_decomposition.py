import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Ablate, Site, patching
from mechrl.core.errors import NotApplicableError
from tests.support.data import noise
from tests.support.networks import Cnn, Mlp, agent_of


class Planted(nn.Module):
    def __init__(self, actor, critic):
        super().__init__()
        self.trunk, self.actor, self.critic = (
            nn.Identity(),
            torch.tensor(actor),
            torch.tensor(critic),
        )

    def forward(self, x):
        x = self.trunk(x)
        return (x @ self.actor)[:, None] * torch.tensor([1, -1]), x @ self.critic


def planted(actor, critic, output="logits"):
    return mechrl.wrap(Planted(actor, critic), noise(1, len(actor)), outputs=(output, "value"))


def recorded(obs, episodes=20):
    return mechrl.Rollout.from_tensors({}, torch.arange(len(obs)) * episodes // len(obs), obs=obs)


@pytest.mark.parametrize("output", ["logits", "q", "action"])
def test_planted_groups_are_found_and_harm_only_their_own_head(output):
    agent = planted([1.0, 1, 0, 0, 1, 0, 0], [0.0, 0, 1, 1, 1, 0, 0], output)
    split = patching.decompose(agent, recorded(noise(2000, 7) + 0.2), "trunk")
    assert split.groups == {"actor": [0, 1], "critic": [2, 3], "both": [4], "neither": [5, 6]}
    assert split.holds
    assert split.harm("actor", "critic").mean == split.harm("critic", "actor").mean == 0
    assert split.harm("critic", "critic").mean == pytest.approx(2 / 3, abs=0.06)
    assert split.harm("neither", "critic", control=True).low > 0.05


def test_channels_that_are_harmless_alone_and_vital_together_are_not_all_spared():
    copies = torch.cat([noise(1000, 1).expand(-1, 40), noise(1000, 1, seed=1)], dim=1)
    agent = planted([0.0] * 40 + [1.0], [1.0] * 40 + [0.0])
    split = patching.decompose(agent, recorded(copies), "trunk")
    assert split.values[1].max() < 0.001
    # Holding k of the copies costs (k / 40) ** 2, which is within 0.025 up to k = 6.
    assert len(split.groups["neither"]) == 6
    assert split.holds


def test_the_check_fails_where_held_out_episodes_differ():
    agent, obs = planted([1.0, 0, 1], [0.0, 1, 0]), noise(800, 3)
    held_out = patching.decompose(agent, recorded(obs), "trunk").episode
    obs[~torch.isin(recorded(obs).episode, held_out), 2] = 0
    split = patching.decompose(agent, recorded(obs), "trunk")
    assert split.groups["neither"] == [2]
    assert not split.holds


def test_held_out_harm_equals_playing_the_ablated_agent():
    agent, rollout = agent_of(Cnn()), recorded(noise(80, 2, 16, 16), episodes=8)
    split = patching.decompose(agent, rollout, "conv2", tolerance=0.5)
    is_held_out = torch.isin(rollout.episode, split.episode)
    assert is_held_out.sum() == 40
    mean = agent.run_with_cache(rollout[~is_held_out], sites="conv2")[1]["conv2"].mean(0)
    before = agent(rollout[is_held_out])
    for column, channels in enumerate(split.groups.values()):
        ablations = [Ablate(Site("conv2")[each], mean) for each in channels]
        after = agent.edited(*ablations)(rollout[is_held_out])
        policies = [
            torch.distributions.Categorical(logits=x.logits.double()) for x in (before, after)
        ]
        kl, squared = (
            torch.distributions.kl_divergence(*policies),
            (after.value - before.value) ** 2,
        )
        expected = torch.stack([kl.float(), squared], dim=1)
        assert_close(split.joint[:, column], expected, atol=1e-9, rtol=1e-2)
    assert split.joint.max() > 1e-6


def test_what_is_not_a_shared_trunk_is_refused():
    net, rollout = Mlp(), recorded(noise(80, 4))
    with pytest.raises(NotApplicableError, match="does not move the critic"):
        patching.decompose(agent_of(net), rollout, "actor")
    with pytest.raises(NotApplicableError, match="no critic"):
        patching.decompose(mechrl.wrap(net, rollout.obs, outputs=("logits", None)), rollout, "act2")
    with pytest.raises(NotApplicableError, match="4 episodes or more"):
        patching.decompose(agent_of(net), rollout[:8], "act2")
    with pytest.raises(ValueError, match="tolerance is a share"):
        patching.decompose(agent_of(net), rollout, "act2", tolerance=5)
