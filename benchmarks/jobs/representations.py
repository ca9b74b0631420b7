"""Lenses, prototypes, similarity and learning dynamics."""

import copy
from functools import partial

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._policies import (
    HIDDEN,
    MAP,
    QUIET,
    balancer,
    cached,
    close,
    hooked,
    played,
    viewer,
    watched,
)
from mechrl import Site, probes


@job("probes.head_lens")
def head_lens(scale):
    layers = [x for width in (4, 192, 192, 192) for x in (nn.Linear(width, 192), nn.GELU())]
    net, obs = nn.Sequential(*layers, nn.Linear(192, 5)), played(4000 * scale).obs
    rollout = mechrl.replay(mechrl.wrap(net, obs[:1]), played(4000 * scale), sites=[], **QUIET)

    @torch.no_grad()
    def hooks():
        kept, logits = cached(net, "1357", obs)
        real = logits.double().log_softmax(1)
        guesses = (hooked(net, "7", lambda _, x=x: x, obs).double() for x in kept.values())
        return [(real.exp() * (real - x.log_softmax(1))).sum(1).mean() for x in guesses]

    peer = Peer("hooks", hooks, lambda ours, theirs: close(ours.values, theirs))
    return Race("4,000 steps, 4 sites", partial(probes.head_lens, rollout), [peer])


@job("probes.tuned_lens")
def tuned_lens(scale):
    rollout = played(2000 * scale)
    return Race("2,000 steps, 2 sites", partial(probes.tuned_lens, rollout, **QUIET))


@job("probes.prototypes")
def prototypes(scale):
    rollout = watched(80 * scale)

    def loop():
        strength, episode, obs = rollout[MAP][:, 3].mean((1, 2)), rollout.episode, rollout.obs
        best = [int(strength.where(episode == x, -torch.inf).argmax()) for x in episode.unique()]
        rows = sorted(best, key=lambda row: -strength[row])[:6]
        return rows, obs[rows], obs.amin(0), obs.amax(0), torch.std_mean(obs, 0)

    peer = Peer("loop", loop, lambda ours, theirs: close(ours.rows, theirs[0]))
    return Race("80 frames", partial(probes.prototypes, rollout, Site(MAP)[3]), [peer])


@job("probes.maximise")
def maximise(scale):
    rollout, net, starts, steps = watched(80), viewer().module, 4 * scale, 20

    def hooks():
        obs = torch.rand(starts, 3, 60, 80)
        obs[0] = rollout.obs[rollout[MAP][:, 3].mean((1, 2)).argmax()]
        for step in range(steps):
            reached = cached(net, [MAP], obs.requires_grad_())[0][MAP][:, 3].mean((1, 2))
            slope = torch.autograd.grad(reached.sum(), obs)[0]
            obs = (obs.detach() + 0.1 * (1 - step / steps) * slope.sign()).clamp(0, 1)
        return reached.detach()

    ours = partial(probes.maximise, rollout, Site(MAP)[3], starts=starts, steps=steps)
    peer = Peer("hooks", hooks, lambda ours, theirs: close(ours.values[0], theirs[0], 0.02))
    return Race("4 starts, 20 steps", ours, [peer])


@job("probes.cka")
def cka(scale):
    rollout = played(2000 * scale)
    sites = [rollout[site] for site in rollout.sites]

    def kernel(x):
        """Centred for the unbiased estimator."""
        products, n = (x @ x.T).fill_diagonal_(0), len(x)
        sums = products.sum(0) / (n - 2)
        return (products - sums - sums[:, None] + sums.sum() / (n - 1)).fill_diagonal_(0).flatten()

    def loop():
        """Minibatch CKA with a shuffled control, and without intervals."""
        sums, centred = 0, [x - x.mean(0) for x in sites]
        for rows in torch.randperm(len(rollout)).split(1000):
            kernels = torch.stack([kernel(x[at]) for at in (rows, rows - 100) for x in centred])
            sums += kernels @ kernels.T
        return sums / sums.diag().outer(sums.diag()).sqrt()

    peer = Peer("loop", loop, lambda ours, theirs: close(ours.values, theirs[:2, :2], 0.01))
    return Race("2,000 steps, 2 sites", partial(probes.cka, rollout), [peer])


@job("probes.state_map")
def state_map(scale):
    rollout = watched(80 * scale)
    fit = partial(PCA(2, random_state=0).fit, rollout[MAP].flatten(1).numpy())

    def agree(ours, theirs):
        close(ours.variance, theirs.explained_variance_ratio_, 2e-3)

    ours = partial(probes.state_map, rollout, MAP, "step")
    return Race("80 x 2,520", ours, [Peer("scikit-learn", fit, agree)])


@job("probes.dynamics")
def dynamics(scale):
    rollout, nets = played(2000 * scale), [copy.deepcopy(balancer().module) for _ in range(3)]
    for at, net in enumerate(nets):
        net.body.fc1.weight.data.mul_(1 + at)
    wrap = partial(mechrl.wrap, example=rollout.obs[:1], outputs=("logits", "value"))
    angle = rollout.concepts["pole_angle"]

    @torch.no_grad()
    def loop():
        model, scores = RidgeCV(np.logspace(-3, 6, 10)), []
        for net in nets:
            x = cached(net, [HIDDEN], rollout.obs)[0][HIDDEN].double()
            guess = cross_val_predict(model, x, angle, groups=rollout.episode, cv=GroupKFold(5))
            scores.append(r2_score(angle, guess))
        return scores

    checkpoints = dict(enumerate(map(wrap, nets)))
    options = {"untrained": 0, "observation": False, **QUIET}
    ours = partial(probes.dynamics, checkpoints, rollout, "pole_angle", HIDDEN, **options)
    peer = Peer("scikit-learn", loop, lambda ours, theirs: close(ours.values.ravel(), theirs, 0.02))
    return Race("3 checkpoints, 2,000 steps", ours, [peer])
