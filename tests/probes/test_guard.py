"""The guard on penalties may hide a concept from the score, but not from its interval."""

from dataclasses import replace

import torch

import mechrl
from mechrl import probes


def test_a_concept_that_fails_in_one_episode_is_not_surely_absent():
    episode = torch.arange(5).repeat_interleave(200)
    x = torch.randn(1000, 3)
    y = x[:, 0] * torch.where(episode == 4, -0.2, 1.0)
    rollout = mechrl.Rollout.from_tensors({"x": x}, episode=episode)

    scores = probes.fit(rollout, {"y": y, "noise": torch.randn(1000)})
    found = scores.to_frame().set_index("concept")

    assert found.score["y"] < 0.2
    assert found.high["y"] > 0.8 > replace(scores, best_tallies={}).to_frame().high[0]
    assert found.high["noise"] < 0.02
