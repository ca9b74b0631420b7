"""Wrapping, loading, and one step with a cache or an edit."""

import tempfile
from pathlib import Path

import torch

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.networks import unseen_cnn

SITES = ["body.act2", "body.hidden"]


def wrapped(rows):
    net, obs = unseen_cnn(), torch.rand(rows, 3, 60, 80)
    return net, obs, mechrl.wrap(net, example=obs[:2], outputs=("logits", "value"))


@job("Agent.run_with_cache")
def cache(scale):
    net, obs, agent = wrapped(64 * scale)

    @torch.no_grad()
    def hooks():
        kept = {}
        handles = [
            net.get_submodule(site).register_forward_hook(
                lambda _, __, x, site=site: kept.update({site: x.clone()})
            )
            for site in SITES
        ]
        net(obs)
        for handle in handles:
            handle.remove()
        return kept

    def agree(ours, theirs):
        torch.testing.assert_close(dict(ours[1]), theirs)

    return Race(
        "64 frames", lambda: agent.run_with_cache(obs, sites=SITES), [Peer("hooks", hooks, agree)]
    )
