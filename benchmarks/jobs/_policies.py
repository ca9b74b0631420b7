"""Agents, recordings and hand-written loops for the jobs of probes, patching and steering."""

from functools import cache

import gymnasium as gym
import numpy as np
import torch
from torch.nn import functional

import mechrl
from benchmarks.networks import unseen_cnn, unseen_mlp

QUIET = {"progress": False}
HIDDEN, MAP, EPISODE = "body.hidden", "body.act2", 100


@cache
def balancer():
    """An MLP whose head is fitted to push CartPole's cart the way that the pole falls."""
    torch.manual_seed(0)
    net, states = unseen_mlp(), torch.randn(4096, 4) * 0.3
    push = states @ torch.tensor([0.5, 1.0, 10.0, 3.0])
    with torch.no_grad():
        features = functional.pad(net.body(states), (0, 1), value=1.0).double()
        gram = features.T @ features + torch.eye(101)
        fit = torch.linalg.solve(gram, features.T @ torch.stack([-push, push], 1).double())
        net.actor.weight.copy_(fit[:-1].T)
        net.actor.bias.copy_(fit[-1])
    return mechrl.wrap(net, example=states[:1], outputs=("logits", "value"), env="CartPole-v1")


@cache
def played(steps):
    return mechrl.record(balancer(), steps=steps, max_steps=EPISODE, envs=40, **QUIET)


@cache
def viewer():
    torch.manual_seed(0)
    return mechrl.wrap(unseen_cnn(), example=torch.rand(1, 3, 60, 80), outputs=("logits", "value"))


@cache
def watched(frames):
    """Noise as the CNN sees it, in episodes of eight frames."""
    obs = torch.rand(frames, 3, 60, 80, generator=torch.Generator().manual_seed(0))
    steps = mechrl.Rollout.from_tensors({}, torch.arange(frames) // 8, obs=obs)
    return mechrl.replay(viewer(), steps, sites=[MAP, HIDDEN], **QUIET)


def hooked(net, site, hook, *inputs):
    with net.get_submodule(site).register_forward_hook(lambda _, __, out: hook(out)):
        return net(*inputs)


def cached(net, sites, *inputs):
    """The sites' activations, and the network's output."""
    kept = {}
    handles = [
        net.get_submodule(site).register_forward_hook(
            lambda _, __, out, site=site: kept.update({site: out})
        )
        for site in sites
    ]
    output = net(*inputs)
    for handle in handles:
        handle.remove()
    return kept, output


@torch.no_grad()
def play(env, policy, episodes, max_steps=None):
    """The returns of `policy(obs, running) -> actions`, with all episodes in one batch."""
    envs = [gym.make(env, max_episode_steps=max_steps) for _ in range(episodes)]
    seen = {at: each.reset(seed=_env_seed(at))[0] for at, each in enumerate(envs)}
    returns = np.zeros(episodes)
    while running := list(seen):
        actions = policy(torch.from_numpy(np.stack(list(seen.values()))), running)
        for at, action in zip(running, actions.tolist(), strict=True):
            seen[at], reward, terminated, truncated, _ = envs[at].step(action)
            returns[at] += reward
            if terminated or truncated:
                del seen[at]
    return returns


def play_hooked(hooks, episodes):
    """The balancer's returns with each `hook(activations, running)` at its last hidden layer."""

    def policy(hook, obs, running):
        return hooked(balancer().module, HIDDEN, lambda x: hook(x, running), obs)[0].argmax(1)

    return np.stack(
        [play("CartPole-v1", lambda *x, h=h: policy(h, *x), episodes, EPISODE) for h in hooks]
    )


def same_first_arms(trial, returns):
    """The controls' random draws differ."""
    np.testing.assert_allclose(trial.returns[:2].mean(1), returns[:2].mean(1), rtol=0.02)


def close(found, expected, tolerance=1e-4):
    found, expected = torch.as_tensor(found).double(), torch.as_tensor(expected).double()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def _env_seed(episode):
    """The seed that mechrl gives this episode, so that both sides play the same ones."""
    sequence = np.random.SeedSequence(0, spawn_key=(episode,))
    return int(sequence.generate_state(1, np.uint64)[0] >> 33)
