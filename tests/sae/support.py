"""Data with a known dictionary, and dictionaries with known weights."""

import torch
from torch.nn import functional as F

import mechrl
from mechrl.sae import Dictionary
from mechrl.sae.layout import SiteLayout


def planted(width, features, k, samples, seed=0):
    """Sums of k of some random unit vectors, and those vectors."""
    generator = torch.Generator().manual_seed(seed)
    atoms = F.normalize(torch.randn(features, width, generator=generator))
    active = torch.rand(samples, features, generator=generator).topk(k).indices
    sizes = 0.5 + torch.rand(samples, k, generator=generator)
    return F.embedding_bag(active, atoms, per_sample_weights=sizes, mode="sum"), atoms


def recovery(sae, atoms):
    return float((atoms @ F.normalize(sae.W_dec).T).amax(1).mean())


def in_episodes(x, length, **options):
    return mechrl.Rollout.from_tensors({"x": x}, torch.arange(len(x)) // length, **options)


def with_weights(site, encoder, decoder=None, k=None, target=None):
    """A ReLU or TopK dictionary without biases. The encoder is [entry, feature]."""
    decoder = encoder.T.clone() if decoder is None else decoder
    (width, count), written = encoder.shape, decoder.shape[1]
    weights = (encoder, torch.zeros(count), decoder, torch.zeros(written))
    layouts = SiteLayout(site, (width,)), SiteLayout(target or site, (written,))
    return Dictionary("topk" if k else "relu", *weights, *layouts, target is not None, k=k)


def exact(site, width):
    """Feature i is the positive part of entry i, and feature width + i its negative part."""
    return with_weights(site, torch.cat([torch.eye(width), -torch.eye(width)], dim=1))


def arbitrary(site, width, written=None, target=None):
    generator = torch.Generator().manual_seed(1)
    encoder = torch.randn(width, 11, generator=generator) / width**0.5
    decoder = F.normalize(torch.randn(11, written or width, generator=generator))
    return with_weights(site, encoder, decoder, k=4, target=target)
