"""Wrapping, loading, and one step with a cache or an edit."""

import os
import warnings

import torch
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job, scratch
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


@job("Agent.edited", "a steered step")
def steered(scale):
    net, obs, agent = wrapped(16 * scale)
    vector = torch.randn(300)
    edited = agent.edited(mechrl.Steer("body.hidden", vector))

    @torch.no_grad()
    def hook():
        with net.body.hidden.register_forward_hook(lambda _, __, x: x + vector):
            return net(obs)[0]

    def agree(ours, theirs):
        torch.testing.assert_close(ours.logits, theirs)

    return Race("16 frames", lambda: edited(obs), [Peer("hooks", hook, agree)])


def deep(layers):
    return nn.Sequential(*(x for _ in range(layers) for x in (nn.Linear(256, 256), nn.GELU())))


@job("wrap")
def wrap(scale):
    net = deep(4 * scale)
    return Race("4 layers", lambda: mechrl.wrap(net, torch.zeros(1, 256)))


@job("load", "a state dict")
def load(scale):
    net, file = deep(4 * scale), scratch("weights.pt")
    torch.save(net.state_dict(), file)
    return Race("4 layers", lambda: mechrl.load(file, net, example=torch.zeros(1, 256)))


@job("load_result")
def load_result(scale):
    file = scratch("direction.safetensors")
    mechrl.Direction.along("hidden", torch.randn(100_000 * scale)).save(file)
    mechrl.load_result(file)
    return Race("0.4 MB", lambda: mechrl.load_result(file))


@job("to_hooked", "and its cache")
def to_hooked(scale):
    _, obs, agent = wrapped(64 * scale)
    mechrl.to_hooked(agent)
    return Race(
        "64 frames", lambda: mechrl.to_hooked(agent).run_with_cache(obs, names_filter=SITES)
    )


@job("from_minari")
def from_minari(scale):
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(scratch("datasets"))
    steps = {"actions": [1] * 500, "rewards": [1.0] * 500}
    endings = {"terminations": [False] * 500, "truncations": [False] * 499 + [True]}
    episodes = [EpisodeBuffer(observations=torch.rand(501, 4).numpy(), **steps, **endings)]
    with warnings.catch_warnings(action="ignore"):
        dataset = minari.create_dataset_from_buffers(
            "steps-v0", episodes * 20 * scale, env="CartPole-v1"
        )
    return Race("10,000 steps", lambda: mechrl.from_minari(dataset))
