"""Dictionaries are trained and judged on a GPU as on the CPU."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import mechrl
from mechrl import sae
from tests.sae.support import planted

pytestmark = pytest.mark.device
close = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3, equal_nan=True)
SMALL = {"features": 16, "k": 2, "samples": 640, "batch_size": 64, "precision": "float32"}


class Snow(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1, 20, 20)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random((1, 20, 20), np.float32), float(action), False, False, {}


@pytest.mark.parametrize("kind", ["topk", "batchtopk", "jumprelu", "relu", "pca", "nmf"])
def test_a_gpu_learns_as_good_a_dictionary(kind, device, tmp_path):
    x = planted(16, 16, 2, 500)[0].abs()
    on_cpu = sae.train(x, kind=kind, **SMALL)
    for _ in range(2):  # The second call reads the checkpoint.
        on_gpu = sae.train(x.to(device), kind=kind, checkpoint=tmp_path / "run", **SMALL)
    assert on_gpu.W_dec.device.type == device.type
    on_gpu.save(tmp_path / "sae")
    expected = sae.score(on_cpu, x).variance_explained.mean
    for each in (on_gpu, sae.load(tmp_path / "sae")):
        assert sae.score(each, x).variance_explained.mean == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("moves_dictionary", [False, True])
def test_a_gpu_judges_a_dictionary_alike(device, moves_dictionary):
    net = nn.Sequential(nn.Conv2d(1, 8, 10, 10), nn.Flatten(), nn.Linear(32, 2))
    on_cpu, on_gpu = (
        mechrl.wrap(each, torch.zeros(1, 1, 20, 20), env=Snow)
        for each in (net, deepcopy(net).to(device))
    )
    rollout = mechrl.record(on_cpu, steps=40, sites=["0"], max_steps=5)
    dictionary, concepts = sae.train(rollout, **SMALL), {"step": rollout.step}

    def judged(agent, dictionary):
        cards = sae.cards(dictionary, rollout, 2, agent=agent, concepts=concepts)
        fidelity = sae.evaluate(dictionary, rollout, agent=agent, episodes=2, max_steps=2)
        steered = agent.edited(mechrl.Steer(dictionary.direction(0)))(rollout[:2]).logits.cpu()
        assert len(cards.to_frame()) == 2
        matches = sae.match(dictionary, rollout, concepts)
        return cards.values, cards.cards[0].obs, fidelity.kl, matches.values, steered

    moved = dictionary.to(device) if moves_dictionary else dictionary
    close(judged(on_gpu, moved), judged(on_cpu, dictionary))
