"""One tiny agent on the CPU and on another device, each with its own recording."""

import copy
from functools import cache

import pandas as pd
import torch

import mechrl
from mechrl.core.result import Result
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of

PLAY = {"episodes": 2, "max_steps": 4, "progress": False}


@cache
def twins(recurrent, device):
    """For each device: the agent, its rollout and a site."""
    kind, site = ("gru_cell", "memory") if recurrent else ("mlp", "act2")
    torch.manual_seed(0)
    net = NETWORKS[kind]()
    agents = [agent_of(x, env=Countdown) for x in (net, copy.deepcopy(net).to(device))]
    options = {"steps": 48, "max_steps": 4, "sites": site, "progress": False}
    return [(agent, mechrl.record(agent, **options), site) for agent in agents]


def assert_alike(job, recurrent, device, folder):
    """`job(agent, rollout, site)` gives a result or tensors."""
    expected, found = (job(*twin) for twin in twins(recurrent, device))
    if isinstance(found, Result):
        found.save(folder / "result.safetensors")
        pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=2e-3, rtol=2e-3)
    else:
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3, check_device=False)
