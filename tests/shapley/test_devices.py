"""Shapley values of an agent on a GPU are those on the CPU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import mechrl
from mechrl import shapley
from mechrl.zoo import gridworld
from tests.shapley.tasks import Guess
from tests.support.data import noise

pytestmark = pytest.mark.device
close = partial(torch.testing.assert_close, atol=1e-2, rtol=1e-2)
BRIEF = {"updates": 2, "steps": 100}


def played(agent):
    return mechrl.record(agent, Guess, 40, sites=[])


def fitted(agent, **options):
    states = shapley.steady_state(agent)
    return shapley.fit(agent, states, **BRIEF, **options)(agent, states)


JOBS = {
    "exact": lambda agent: shapley.exact(agent, kind="outcome"),
    "neighbours": lambda agent: shapley.explain(agent, rows := played(agent), at=rows[:2]),
    "played": lambda agent: shapley.sampled(
        agent, rows := played(agent), kind="outcome", env=Guess, at=rows[:1]
    ),
    "model": lambda agent: fitted(agent, characteristic="model"),
    "off-policy": lambda agent: fitted(agent, kind="outcome"),
    "on-policy": lambda agent: fitted(agent, kind="outcome", outcome="on-policy"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_gpu_gives_the_same_values(job, device, tmp_path):
    is_grid = job not in ("neighbours", "played")
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4 if is_grid else 2))
    options = {"act": "sample", "env": gridworld.env if is_grid else Guess}
    expected, found = (
        JOBS[job](mechrl.wrap(each, torch.zeros(1, 2), **options))
        for each in (net, deepcopy(net).to(device))
    )
    close(found.values, expected.values)
    found.save(tmp_path / "values.csv")


def test_objects_are_painted_over_on_a_gpu(device):
    net = nn.Sequential(nn.Conv2d(1, 2, 5, 5), nn.Tanh(), nn.Flatten(), nn.Linear(32, 2))
    frames, objects = noise(2, 1, 20, 20), {"a": (0, 0, 5, 5), "b": (8, 8, 16, 16)}
    expected, found = (
        shapley.removal(mechrl.wrap(each, frames, act="sample"), frames, objects=objects, fill=0.0)
        for each in (net, deepcopy(net).to(device))
    )
    close(found.values, expected.values, atol=1e-5)
