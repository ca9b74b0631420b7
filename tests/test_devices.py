"""Recording, probes, patching and steering give on a GPU what they give on the CPU."""

import pytest
import torch

import mechrl
from mechrl import patching, probes, steering

pytestmark = pytest.mark.device
PLAY = {"episodes": 3, "max_steps": 30}


def direction(rollout, site):
    return steering.contrast(rollout, site, rollout.step > 2)


def pairs(rollout):
    return rollout[:24], rollout[100:124]


JOBS = {
    "record": lambda agent, rollout, site: mechrl.record(agent, steps=20, sites=[site])[site],
    "replay": lambda agent, rollout, site: mechrl.replay(agent, rollout, sites=[site])[site],
    "probe": lambda agent, rollout, site: (
        probes.fit(mechrl.replay(agent, rollout, sites=[site]), {"step": rollout.step * 1.0}).values
    ),
    "sweep": lambda agent, rollout, site: patching.sweep(agent, *pairs(rollout)).values,
    "ablate": lambda agent, rollout, site: patching.ablate(agent, rollout[:24]).values,
    "path": lambda agent, rollout, site: patching.path_patch(agent, rollout[:8], "mean").values,
    "attribute": lambda agent, rollout, site: (
        patching.attribute(agent, rollout[:8], "mean", steps=2).values
    ),
    "circuit": lambda agent, rollout, site: (
        patching.find_circuit(agent, rollout[::7], "mean", by="node").values
    ),
    "knockout": lambda agent, rollout, site: (
        patching.knockout(agent, rollout, site, [0, 1], **PLAY).returns
    ),
    "steer": lambda agent, rollout, site: (
        agent.edited(mechrl.Steer(direction(rollout, site)))(rollout[:8]).logits
    ),
    "dose": lambda agent, rollout, site: (
        steering.sweep(agent, direction(rollout, site), **PLAY).returns
    ),
}


@pytest.fixture(scope="module", params=[("pong", "hidden"), ("memory-gru", "gru")], ids=str)
def twins(request, device):
    name, site = request.param
    on_cpu, on_gpu = mechrl.load(name), mechrl.load(name)
    on_gpu.module.to(device)
    return on_cpu, on_gpu, mechrl.record(on_cpu, steps=400, max_steps=50, sites=[site]), site


@pytest.mark.parametrize("job", JOBS)
def test_a_gpu_agrees_with_the_cpu(twins, job):
    on_cpu, on_gpu, rollout, site = twins
    found, expected = (JOBS[job](agent, rollout, site) for agent in (on_gpu, on_cpu))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3, check_device=False)
