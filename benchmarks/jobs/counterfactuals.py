"""Branching from saved states, beside a loop over deep copies of the environment."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._maps import on_cartpole
from mechrl import counterfactuals
from mechrl.counterfactuals import Change, grid

TILT = Change("tilt", lambda game: game.state.put(2, game.state[2] / 2))


@job("counterfactuals.branch")
def branch(scale):
    (agent, net), env = on_cartpole(), gym.make("CartPole-v1")

    @torch.no_grad()
    def act(env):
        return int(net(torch.tensor(env.unwrapped.state).float()[None])[0].argmax())

    def play(saved, change=None, actions=()):
        env, taken = copy.deepcopy(saved), []
        if change:
            change.write(env.unwrapped)
        for step in range(20):
            taken.append(actions[step] if step < len(actions) else act(env))
            if env.step(taken[-1])[2]:
                break
        return taken

    def loop():
        for seed in range(24):
            env.reset(seed=seed)
            for _ in range(4):
                untouched = play(env)
                play(env, TILT), play(env), play(env, TILT, untouched)
                env.step(act(env))

    options = {"episodes": 24 * scale, "when": range(4), "progress": False}
    ours = partial(counterfactuals.branch, agent, TILT, **options)
    return Race("96 CartPole states", ours, [Peer("loop", loop, share=1 / scale)])


def in_the_maze(scale):
    options = {"episodes": 8 * scale, "per_episode": 2, "when": range(8), "progress": False}
    return mechrl.load("maze"), {"change": grid.move("cheese"), **options}


@job("counterfactuals.hypothesis")
def hypothesis(scale):
    agent, options = in_the_maze(scale)
    claim = {"concept": "cheese", "behaviour": "policy"}
    return Race("16 maze states", partial(counterfactuals.hypothesis, agent, **claim, **options))


@job("counterfactuals.judge")
def judge(scale):
    agent, options = in_the_maze(scale)
    branches = counterfactuals.branch(agent, steps=4, **options)
    claim = {"concept": "cheese", "behaviour": "return"}
    return Race("16 maze states", partial(counterfactuals.judge, branches, **claim))


@job("counterfactuals.variant")
def variant(scale):
    env = counterfactuals.variant(on_cartpole()[0], change=TILT, every=20)()
    actions = np.arange(2000 * scale) % 2

    def play():
        env.reset(seed=0)
        for action in actions:
            if env.step(action)[2]:
                env.reset()

    return Race("2,000 CartPole steps", play)
