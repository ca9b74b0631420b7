"""Play and replay on a second device give what they give on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import mechrl
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of


@pytest.mark.device
@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_recordings_and_returns_follow_the_agents_device(device, tmp_path, kind):
    def outcomes(place, path):
        torch.manual_seed(0)
        agent = agent_of(NETWORKS[kind]().to(place), act="sample", env=Countdown)
        options = {"sites": "actor", "pool": True, "dtype": torch.float64}
        mechrl.record(agent, steps=10, path=path, **options)
        resumed = mechrl.record(agent, steps=25, path=path, **options)
        replayed = mechrl.replay(agent, resumed[::2], sites="actor")
        other = agent.edited(mechrl.Steer("actor", torch.tensor([0.0, 1.0])))
        compared = mechrl.compare(agent, other, episodes=3, act=mechrl.epsilon_greedy(0.3))
        compared.save(path / "returns.csv")
        return resumed["actor"].float(), resumed.actions, replayed["actor"], compared.values

    assert_close(outcomes(device, tmp_path / "there"), outcomes("cpu", tmp_path / "here"))
