"""Synthetic recordings in which the right probe score is known."""

import torch

import mechrl


def walks(episodes, steps, width, seed):
    """Independent random walks: the smooth signals on which a careless probe finds anything."""
    noise = torch.randn(episodes, steps, width, generator=torch.Generator().manual_seed(seed))
    return noise.cumsum(1).flatten(0, 1)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rollout_of(activations, episodes=10, **options):
    sites = activations if isinstance(activations, dict) else {"site": activations}
    steps = len(next(iter(sites.values())))
    return mechrl.Rollout.from_tensors(sites, torch.arange(steps) * episodes // steps, **options)
