"""Each method gives on another device what it gives on the CPU."""

import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from mechrl import Direction, patching
from mechrl.core.step import forked_random_state
from tests.support.data import noise
from tests.support.twins import PLAY, assert_alike

pytestmark = pytest.mark.device
DISTIL = {"rounds": 2, "steps": 8, "epochs": 1, **PLAY}


def pairs(steps):
    return patching.pairs_by_concept(steps, "obs[2]", 8)


def student(device):
    with forked_random_state(seed=0):
        return nn.Linear(4, 2).to(device)


def circuit(agent, steps, site, **options):
    return patching.find_circuit(agent, steps[::2], "mean", site, controls=1, **options)


JOBS = {
    "sweep": lambda agent, steps, site: patching.sweep(agent, *pairs(steps), site, mode="noise"),
    "direction": lambda agent, steps, site: patching.ablate(
        agent, steps, Direction.along(site, noise(*agent.sites[site])), value="resample"
    ),
    "zero": lambda agent, steps, site: patching.ablate(agent, steps, site, value="zero"),
    "edit": lambda agent, steps, site: patching.attribute(
        agent, *patching.pairs_by_edit(steps[:8], torch.neg), site
    ),
    "path": lambda agent, steps, site: patching.path_patch(agent, *pairs(steps), site),
    "knockout": lambda agent, steps, site: patching.knockout(agent, steps, site, 0, **PLAY),
    "attribution": lambda *twin: circuit(*twin, method="attribution", size=4),
    "acdc": lambda *twin: circuit(*twin, method="acdc"),
    "learn_and_play": lambda agent, steps, site: patching.play_circuit(
        agent,
        patching.learn_circuit(
            agent, steps, site, size=3, updates=1, play_steps=0, controls=1, act="sample"
        ),
        **PLAY,
    ),
    "decompose": lambda agent, steps, site: patching.decompose(agent, steps, site),
    "trace": lambda agent, steps, site: patching.trace(
        agent, *patching.episodes_by_concept(steps, "obs[2]", 3, steps=3)
    ),
    "prune": lambda agent, steps, site: (
        patching.prune(agent, {site: [0, 3], "act1": [1, 2, 5]}, steps)(steps).logits
    ),
    "network": lambda agent, *_: patching.distil(agent, student(agent.device), **DISTIL)[1],
    "tree": lambda agent, *_: patching.distil(agent, DecisionTreeClassifier(), **DISTIL)[1],
}
WITH_MEMORY = {"sweep", "learn_and_play", "trace", "network"}


@pytest.mark.parametrize("job", JOBS)
def test_a_device_agrees_with_the_cpu(device, job, tmp_path):
    assert_alike(JOBS[job], job in WITH_MEMORY, device, tmp_path)
