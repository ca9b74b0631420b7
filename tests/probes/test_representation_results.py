"""The contract of tests/test_results.py, for the results about representations."""

from functools import cache

import pytest
import torch

import mechrl
from mechrl import Site, probes
from tests import test_results as contract
from tests.support.data import noise, rollout_of
from tests.support.networks import Cnn

HOSTILE = contract.HOSTILE


@cache
def results():
    net = torch.nn.ModuleDict({HOSTILE: Cnn()})
    frames = noise(40, 2, 16, 16)
    agent = mechrl.wrap(net, frames, step=net[HOSTILE], outputs=("logits", "value"), name=HOSTILE)
    site, vectors = f"{HOSTILE}.relu@1", noise(40, 3)
    rollout = mechrl.replay(agent, rollout_of(vectors, obs=frames), sites=site)
    checkpoints = {HOSTILE: agent, "fresh": agent.untrained()}
    return {
        "head": probes.head_lens(rollout),
        "tuned": probes.tuned_lens(rollout, observation=False),
        "frames": probes.prototypes(rollout, Site(f"{HOSTILE}.conv1")[0]),
        "bars": probes.prototypes(rollout_of(vectors, obs={HOSTILE: vectors}), Site("site")[0]),
        "maximised": probes.maximise(rollout, Site(f"{HOSTILE}.conv1")[0], steps=2),
        "cka": probes.cka(rollout),
        "map": probes.state_map(rollout, site, [HOSTILE, None, "other", "other"] * 10),
        "dynamics": probes.dynamics(checkpoints, rollout, {HOSTILE: vectors[:, 0]}, untrained=1),
    }


@pytest.mark.parametrize(
    "name", ["head", "tuned", "frames", "bars", "maximised", "cka", "map", "dynamics"]
)
def test_a_result_keeps_the_contract(name, tmp_path, monkeypatch):
    monkeypatch.setitem(contract.RESULTS, name, results()[name])
    contract.test_a_result_comes_back_whole_from_its_file(name, tmp_path)
    contract.test_a_users_names_stay_text_in_pages_and_spreadsheets(name, tmp_path)
