"""Scores of saliency maps beside Quantus, or beside a loop."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._maps import FORMATS, Logits, assert_near, on_cartpole, pictures, pong
from mechrl import saliency

QUIET = {"normalise": False, "disable_warnings": True}
ROWS, STEPS = 32, 12


def curves(method, scale):
    """On one plane, since Quantus deletes each channel's entries apart. Neither runs a control."""
    import quantus

    _, net, frames = pictures(ROWS * scale)
    net.body.conv1 = torch.nn.Conv2d(1, 24, 5, stride=2, padding=2)
    frames, deletes = frames[:, :1].clone(), method is saliency.deletion
    agent = mechrl.wrap(net, example=frames[:2], outputs=("logits", "value"))
    maps = torch.rand(len(frames), 60 * 80).argsort().view(-1, 60, 80).float()  # There are no ties.
    # Deleting in the reverse order leaves just what insertion has brought back.
    order = (maps if deletes else -maps)[:ROWS, None].numpy()
    given = frames[:ROWS].numpy(), agent(frames[:ROWS]).action.numpy(), order

    def theirs(model):
        metric = quantus.PixelFlipping(60 * 80 // STEPS, perturb_baseline=0.0, **QUIET)
        return np.array(metric(model, *given, softmax=True, device="cpu", batch_size=ROWS))

    def agree(ours, theirs):
        assert_near((ours.values if deletes else ours.values.flip(1))[:, 1:], theirs, 1e-5)

    ours = partial(
        method, agent, frames, maps, fill=0.0, steps=STEPS, spacing="even", control=False
    )
    peers = [Peer("Quantus", partial(theirs, Logits(net, x)), agree, 1 / scale) for x in FORMATS]
    return Race(f"{ROWS} frames, {STEPS} steps", ours, peers)


job("saliency.deletion")(partial(curves, saliency.deletion))
job("saliency.insertion")(partial(curves, saliency.insertion))


@job("saliency.pointing_game")
def pointing_game(scale):
    import quantus

    _, net, frames = pictures(128 * scale)
    maps = (
        torch.rand(len(frames), 60 * 80).argsort().view(-1, 1, 60, 80).float()
    )  # There are no ties.
    inside = torch.zeros(len(frames), 1, 60, 80, dtype=torch.bool)
    inside[..., 10:40, 20:50] = True
    given = [x.numpy() for x in (maps, torch.zeros(len(maps)).long(), maps, inside)]

    def theirs():
        return quantus.PointingGame(**QUIET)(net, *given, device="cpu")

    peer = Peer(
        "Quantus", theirs, lambda ours, hits: assert_near(ours.values, np.float32(hits), 1e-6)
    )
    return Race("128 maps", partial(saliency.pointing_game, maps[:, 0], (10, 20, 40, 50)), [peer])


@job("saliency.edges")
def edges(scale):
    from scipy.ndimage import sobel

    agent, _, frames = pictures(64 * scale)

    def loop():
        planes = frames[:64].flatten(0, 1).numpy()
        squares = [
            sobel(x, 0, mode="nearest") ** 2 + sobel(x, 1, mode="nearest") ** 2 for x in planes
        ]
        return np.reshape(squares, (64, 3, 60, 80)).sum(1) ** 0.5

    peer = Peer("SciPy", loop, lambda ours, theirs: assert_near(ours.maps(), theirs), 1 / scale)
    return Race("64 frames", partial(saliency.edges, agent, frames), [peer])


def gradient_of(net, obs):
    obs = obs.clone().requires_grad_()
    return torch.autograd.grad(net(obs)[0].log_softmax(1).amax(1).sum(), obs)[0]


@job("saliency.sanity_check")
def sanity_check(scale):
    from scipy.stats import spearmanr

    agent, net, frames = pictures(16 * scale)

    def loop():
        other = copy.deepcopy(net).to(memory_format=torch.channels_last)
        real = gradient_of(other, frames).norm(dim=1).flatten(1)
        for layer in [x for x in other.modules() if hasattr(x, "reset_parameters")][::-1]:
            layer.reset_parameters()
            maps = gradient_of(other, frames).norm(dim=1).flatten(1)
            yield [spearmanr(*pair).statistic for pair in zip(real, maps, strict=True)]

    ours = partial(saliency.sanity_check, agent, frames, "gradient")
    return Race("16 frames, 5 layers", ours, [Peer("loop", lambda: list(loop()))])


@job("saliency.masked_play")
def masked_play(scale):
    (agent, net), env = on_cartpole(), gym.make("CartPole-v1")

    def play(shift, seed):
        obs, ended, total = env.reset(seed=seed)[0], False, 0
        while not ended:
            obs = torch.tensor(obs)[None]
            if shift is not None:
                obs[0, (gradient_of(net, obs).abs().argmax() + shift) % 4] = 0
            with torch.no_grad():
                obs, reward, *endings, _ = env.step(int(net(obs)[0].argmax()))
            ended, total = any(endings), total + reward
        return total

    def loop():
        return [play(shift, seed) for shift in (None, 0, 1) for seed in range(16 * scale)]

    ours = partial(saliency.masked_play, agent, fill=0.0, episodes=16 * scale, progress=False)
    return Race("48 CartPole episodes", ours, [Peer("loop", loop)])


@job("saliency.benchmark")
def benchmark(scale):
    agent = mechrl.load("maze")
    rollout = mechrl.record(agent, steps=200, sites=[], progress=False)
    options = {"rollout": rollout, "rows": 16 * scale, "quick": True, "progress": False}
    return Race("16 maze steps, 7 methods", partial(saliency.benchmark, agent, **options))


@job("saliency.object_boxes")
def object_boxes(scale):
    rows = pong(64)[1][torch.arange(64).repeat(scale)]
    return Race("64 Pong steps", partial(saliency.object_boxes, rows))
