"""Checking that restored branches replay exactly, in each family of environments."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

import mechrl
from mechrl.rollouts.replayable import checksum
from mechrl.rollouts.snapshots import restore, snapshot


def preprocessed_breakout():
    game = gym.make("BreakoutNoFrameskip-v0")
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game), 4)


def sticky(env_id, **options):
    return wrappers.StickyAction(mechrl.make_env(env_id, **options), 0.25)


def minigrid():
    from minigrid.wrappers import ImgObsWrapper

    game = sticky("MiniGrid-Dynamic-Obstacles-8x8-v0")
    return wrappers.FrameStackObservation(ImgObsWrapper(game), 2)


def particles():
    import mpe2  # noqa: F401
    import pettingzoo

    return pettingzoo.make("parallel", "mpe/simple_tag-v4", max_cycles=60)


# Every Atari id here has sticky actions, and Pong-v0 a random frame skip too.
FAMILIES = {
    "ALE/Pong-v5": lambda: mechrl.make_env("ALE/Pong-v5"),
    "Pong-v0": lambda: mechrl.make_env("Pong-v0"),
    "AtariPreprocessing": preprocessed_breakout,
    "make_atari": lambda: mechrl.make_atari("ALE/Breakout-v5"),
    "CartPole": lambda: wrappers.FrameStackObservation(sticky("CartPole-v1"), 3),
    "Acrobot": lambda: wrappers.NormalizeObservation(sticky("Acrobot-v1")),
    "MiniGrid": minigrid,
    "maze": lambda: sticky("mechrl.zoo.maze:mechrl/Maze-v0"),
    "MPE": particles,
}


def random_actions(env, rng, steps):
    if isinstance(env, gym.Env):
        return rng.integers(env.action_space.n, size=steps).tolist()
    names = env.possible_agents
    return [{n: int(rng.integers(env.action_space(n).n)) for n in names} for _ in range(steps)]


def play(env, actions):
    """A checksum of each step. An episode that ends is followed by an unseeded one."""
    seen = []
    for action in actions:
        answer = env.step(copy.copy(action))
        seen.append(checksum(answer[:4]))
        if any(any(x.values()) if isinstance(x, dict) else x for x in answer[2:4]):
            seen.append(checksum(env.reset()[0]))
    return seen


def identical_branches(make, branches, steps):
    """Each branch is restored after other play, by turns into its own environment and a second."""
    env, other, rng = make(), make(), np.random.default_rng(0)
    env.reset(seed=0)
    other.reset(seed=1)
    identical = 0
    for branch in range(branches):
        play(env, random_actions(env, rng, 7))
        saved, actions = snapshot(env), random_actions(env, rng, steps)
        truth = play(env, actions)
        target = other if branch % 2 else env
        play(target, random_actions(target, rng, 3))
        restore(target, saved)
        identical += play(target, actions) == truth
    return identical
