"""Directions, steering sweeps and lasting edits."""

from functools import partial

import numpy as np
import torch

import mechrl
from benchmarks.job import Peer, Race, job, scratch
from benchmarks.jobs._policies import (
    EPISODE,
    HIDDEN,
    MAP,
    QUIET,
    balancer,
    cached,
    close,
    hooked,
    play,
    played,
    viewer,
    watched,
)
from mechrl import steering

STRENGTHS = np.linspace(-1, 1, 9).tolist()


def rightward(site=HIDDEN):
    return steering.contrast(played(4000), site, played(4000).actions == 1)


def steered():
    return balancer().edited(mechrl.Steer(rightward(), strength=0.5))


@job("steering.contrast")
def contrast(scale):
    x = torch.randn(20_000 * scale, 300).relu_()
    rollout, positive = mechrl.Rollout.from_tensors({"x": x}, torch.zeros(len(x))), x[:, 0] > 0

    def loop():
        vector = x[positive].mean(0) - x[~positive].mean(0)
        return vector / vector.norm(), (x - x.mean(0)).square().sum(1).mean().sqrt()

    def agree(ours, theirs):
        close([*ours.vector, ours.spread], [*theirs[0], theirs[1]])

    ours = partial(steering.contrast, rollout, "x", positive)
    return Race("20,000 x 300", ours, [Peer("loop", loop, agree)])


@job("steering.quartiles")
def quartiles(scale):
    return Race("4,000 steps", partial(steering.quartiles, played(4000 * scale), "pole_angle"))


@torch.no_grad()
def difference_by_hand(obs):
    present, absent = (cached(viewer().module, [MAP], side)[0][MAP] for side in obs)
    return (present - absent).mean(0), present, absent


@job("steering.difference")
def difference(scale):
    obs = torch.rand(2, 64 * scale, 3, 60, 80)
    peer = Peer("hooks", partial(difference_by_hand, obs), lambda a, b: close(a, b[0]))
    return Race("64 pairs", partial(steering.difference, viewer(), MAP, *obs), [peer])


@job("steering.paired")
def paired(scale):
    obs = torch.rand(2, 64 * scale, 3, 60, 80)

    def hooks():
        vector, *both = difference_by_hand(obs)
        return vector / vector.norm(), torch.cat(both).var(0, correction=0).sum().sqrt()

    def agree(ours, theirs):
        close(ours.vector, theirs[0])
        close(ours.spread, theirs[1])

    ours = partial(steering.paired, viewer(), MAP, *obs)
    return Race("64 pairs", ours, [Peer("hooks", hooks, agree)])


def sweep_race(agent, direction, episodes, max_steps):
    """The loop plays each strength in turn, its episodes in one batch, with a second pass for KL."""
    net = agent.module

    def at_strength(strength):
        offset = strength * direction.spread * direction.vector
        kl, lengths = np.zeros((2, episodes))

        def policy(obs, running):
            runs = net(obs), hooked(net, direction.site, offset.add, obs)
            was, now = (logits.log_softmax(1) for logits, _ in runs)
            kl[running] += (was.exp() * (was - now)).sum(1).numpy()
            lengths[running] += 1
            return now.argmax(1)

        return play(agent.env, policy, episodes, max_steps), kl / lengths

    def agree(curve, theirs):
        close(curve.returns[0].mean(1), theirs[:, 0].mean(1), 0.02)
        close(curve.kl[0].mean(1), theirs[:, 1].mean(1), 0.02)

    options = {"episodes": episodes, "max_steps": max_steps, "control": False, **QUIET}
    return Race(
        "9 strengths x 4 episodes",
        partial(steering.sweep, agent, direction, None, STRENGTHS, **options),
        [Peer("hooks", lambda: np.array([at_strength(x) for x in STRENGTHS]), agree)],
    )


@job("steering.sweep", "CartPole")
def sweep(scale):
    return sweep_race(balancer(), rightward(), 4 * scale, EPISODE)


@job("steering.sweep", "the maze")
def sweep_maze(scale):
    agent = mechrl.load("maze", act="greedy")
    rollout = mechrl.record(agent, steps=300, sites="hidden", **QUIET)
    direction = steering.contrast(rollout, "hidden", rollout.actions == 1)
    return sweep_race(agent, direction, 4 * scale, 30)


@job("steering.search")
def search(scale):
    options = {"measure": "cart_position", "episodes": 3 * scale, "max_steps": EPISODE, **QUIET}
    directions = [rightward(site) for site in ("body.act1", HIDDEN)]
    ours = partial(steering.search, balancer(), directions, **options)
    return Race("2 directions, 3 episodes", ours)


@job("steering.optimise")
def optimise(scale):
    arguments = balancer(), played(4000), "body.act1", mechrl.targets.value
    return Race("128 states", partial(steering.optimise, *arguments, rows=128 * scale))


@job("steering.fold")
def fold(scale):
    agent = viewer().edited(mechrl.Steer(MAP, torch.randn(40)))
    return Race("80 frames", partial(steering.fold, agent, watched(80 * scale)))


def wide(scale):
    net = torch.nn.Linear(1000, 1000 * scale)
    return mechrl.wrap(net, example=torch.rand(1, 1000))


@job("steering.state_dict")
def state_dict(scale):
    return Race("1,000,000 weights", partial(steering.state_dict, wide(scale)))


@job("steering.export")
def export(scale):
    agent = wide(scale)

    def ours():
        return [path.unlink() for path in steering.export(agent, scratch("agent.safetensors"))]

    return Race("1,000,000 weights", ours)


@job("steering.changes")
def changes(scale):
    rollout, offset, net = played(4000 * scale), torch.randn(100), balancer().module

    @torch.no_grad()
    def hooks():
        runs = net(rollout.obs), hooked(net, HIDDEN, offset.add, rollout.obs)
        return torch.ne(*(logits.argmax(1) for logits, _ in runs))

    edited = balancer().edited(mechrl.Steer(HIDDEN, offset))
    peer = Peer("hooks", hooks, lambda a, b: close((a.values != b).float().mean(), 0, 1e-3))
    return Race("4,000 steps", partial(steering.changes, balancer(), edited, rollout), [peer])


@job("steering.rank_one")
def rank_one(scale):
    rollout = played(4000 * scale)
    arguments = "body.fc2", rollout[:1], 1 - rollout.actions[0], rollout
    return Race("4,000 reference states", partial(steering.rank_one, balancer(), *arguments))


@job("steering.p_clarc")
def p_clarc(scale):
    rollout, direction, net = played(4000 * scale), rightward(), balancer().module

    @torch.no_grad()
    def hooks():
        return cached(net, [HIDDEN], rollout.obs)[0][HIDDEN].mean(0) @ direction.vector

    def agree(agent, level):
        close(
            agent.run_with_cache(rollout[:1], sites=HIDDEN)[1][HIDDEN][0] @ direction.vector, level
        )

    ours = partial(steering.p_clarc, balancer(), direction, rollout)
    return Race("4,000 steps", ours, [Peer("hooks", hooks, agree)])


@job("steering.a_clarc")
def a_clarc(scale):
    rollout, direction = played(4000), rightward("body.act1")
    sets = rollout[rollout.actions == 0], rollout[rollout.actions == 1]
    return Race(
        "30 updates", partial(steering.a_clarc, balancer(), direction, *sets, steps=30 * scale)
    )


@job("steering.rr_clarc")
def rr_clarc(scale):
    arguments = balancer(), rightward("body.act1"), played(4000)
    return Race("30 updates", partial(steering.rr_clarc, *arguments, steps=30 * scale))


@job("steering.side_by_side")
def side_by_side(scale):
    ours = partial(steering.side_by_side, balancer(), steered(), max_steps=8 * scale)
    return Race("8 steps", ours)


@job("steering.preview")
def preview(scale):
    return Race("8 steps", partial(steering.preview, balancer(), steered(), max_steps=8 * scale))
