"""Agents of every kind play on a second device as they do on the CPU.

Each package's methods have such tests of their own, marked `device`.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mechrl
from tests.support.networks import Mlp

BUNDLED = ["pong", "memory-gru", "memory-transformer", "spread"]
SHARED = ["sb3-ppo-Acrobot-v1", "sb3-sac-Pendulum-v1", "sb3-qrdqn-CartPole-v1"]


def test_the_device_tests_pass_on_a_device_of_their_own():
    files = [x for x in Path(__file__).parent.rglob("test_*.py") if "mark.device" in x.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "device", "--tb=short", *files]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.device
def test_the_device_is_as_strict_as_a_gpu(device):
    there, here = torch.ones(3, device=device), torch.ones(3)
    assert (there * torch.tensor(2.0)).tolist() == [2, 2, 2]
    for mistake in (
        lambda: there + here,
        lambda: there.numpy(),
        lambda: here[there.long()],
        lambda: torch.rand(3, device=device, generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


@pytest.mark.device
@pytest.mark.parametrize("name", BUNDLED + SHARED)
def test_a_loaded_agent_records_and_replays_the_same(name, device, agents):
    source, env = name, None
    if name in SHARED:
        source, env = next((agents / name).glob("*.zip")), name.split("-", 2)[2]

    def recorded(device):
        agent = mechrl.load(source, device=device)
        assert agent.device.type == torch.device(device).type
        site = agent.sites.layers[-1]
        rollout = mechrl.record(agent, env, steps=12, max_steps=6, sites=[site])
        control = mechrl.replay(agent.untrained(), rollout, sites=[site])
        return rollout.actions, rollout[site], control[site]

    torch.testing.assert_close(recorded(device), recorded("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.device
def test_a_network_that_samples_is_refused_there_too(device):
    net = Mlp().to(device)

    def noisy(obs):
        return nn.functional.dropout(net(obs)[0], training=True)

    with pytest.raises(ValueError, match="different outputs"):
        mechrl.wrap(net, torch.ones(1, 4), step=noisy)


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="'cuda:99' cannot be used"):
        mechrl.load("maze", device="cuda:99")
