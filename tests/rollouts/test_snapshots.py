import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers

import mechrl
from mechrl.rollouts.replayable import InexactError, Replayable, checksum
from mechrl.rollouts.snapshots import restore, snapshot
from tests.support.branching import FAMILIES, identical_branches, play, random_actions
from tests.support.environments import Countdown


@pytest.mark.parametrize("family", FAMILIES)
def test_restored_branches_replay_identically(family):
    assert identical_branches(FAMILIES[family], branches=8, steps=25) == 8


def test_the_action_that_is_about_to_stick_is_saved_where_the_emulator_loses_it():
    env = mechrl.make_env("ALE/Pong-v5", obs_type="ram", frameskip=1)
    env.reset(seed=0)
    ale, rng, lost = env.unwrapped.ale, np.random.default_rng(0), 0
    for _ in range(100):
        play(env, random_actions(env, rng, 3))
        actions, bare = random_actions(env, rng, 8), ale.cloneState(include_rng=True)
        saved = snapshot(env)
        truth = play(env, actions)
        ale.restoreState(bare)
        lost += play(env, actions) != truth
        restore(env, saved)
        assert play(env, actions) == truth
    assert lost > 5


def test_taking_snapshots_leaves_the_game_and_its_screen_as_they_were():
    watched, alone = (mechrl.make_env("ALE/Breakout-v5", render_mode="rgb_array") for _ in "ab")
    for env in (watched, alone):
        env.reset(seed=1)
    for action in random_actions(alone, np.random.default_rng(0), 60):
        assert play(watched, [action]) == play(alone, [action])
        saved = snapshot(watched)
        assert np.array_equal(watched.render(), alone.render())
    play(watched, [2] * 9)
    assert not np.array_equal(watched.render(), alone.render())
    restore(watched, saved)
    assert np.array_equal(watched.render(), alone.render())


def test_the_observation_and_the_memory_come_back_as_fresh_copies():
    env = Countdown((20, 30))
    obs, _ = env.reset(seed=0)
    first, memory = obs.copy(), (torch.ones(1, 3), torch.zeros(1, 3))
    saved = snapshot(env, obs, memory)
    for _ in range(2):
        env.step(1)
        memory[0].add_(1)
        obs, memory = restore(env, saved)
        assert np.array_equal(obs, first)
        assert memory[0].eq(1).all()


def test_a_rendered_game_is_saved_and_drawn_again():
    env = mechrl.make_env("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    picture, saved = env.render(), snapshot(env)
    play(env, [1] * 6)
    restore(env, saved)
    assert np.array_equal(env.render(), picture)


class Sealed(gym.Env):
    """Its state cannot be copied, as a physics engine's cannot."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lock, self.walk = threading.Lock(), self._walk()
        return next(self.walk), {}

    def _walk(self):
        position = np.zeros(1, np.float32)
        while True:
            position = position + self.draw()
            position = position + (yield position)

    def draw(self):
        return self.np_random.normal()

    def step(self, action):
        return self.walk.send(float(action)), 0.0, False, False, {}


class Unseeded(Sealed):
    def draw(self):
        return np.random.default_rng().normal()


def test_what_cannot_be_copied_is_replayed_under_its_wrappers():
    def make():
        return wrappers.FrameStackObservation(Replayable(wrappers.TimeLimit(Sealed(), 40)), 3)

    assert identical_branches(make, branches=8, steps=25) == 8


def test_a_replay_takes_back_a_setting_that_was_changed_after_the_snapshot():
    env = Replayable(Countdown((20, 30)))
    env.unwrapped.gravity = 9.8
    env.reset(seed=0)
    saved = snapshot(env)
    env.unwrapped.gravity = 1.6
    restore(env, saved)
    assert env.unwrapped.gravity == 9.8


def test_make_env_makes_an_unknown_game_replayable_even_without_a_seed():
    gym.register("Sealed-v0", Sealed)
    env = mechrl.make_env("Sealed-v0")
    env.reset()
    play(env, [0, 1])
    saved = snapshot(env)
    truth = play(env, [1, 0, 1])
    restore(env, saved)
    assert play(env, [1, 0, 1]) == truth
    assert gym.make(env.spec).spec.id == gym.registry.pop("Sealed-v0").id


def with_a_counter_in_a_closure():
    calls = iter(range(1000))
    game = mechrl.make_env("CartPole-v1")
    return wrappers.TransformObservation(game, lambda obs: obs + next(calls), None)


class Aliased(Countdown):
    """A plain copy would part the view from its array."""

    def __init__(self):
        super().__init__((20, 30))
        self.view = self.obs[2:]

    def step(self, action):
        self.view[0] += 1
        return super().step(action)


class Slippery(gym.ActionWrapper):
    """It slips too seldom for that to show in a rehearsal."""

    def __init__(self, draw):
        super().__init__(mechrl.make_env("CartPole-v1"))
        self.draw = draw

    def action(self, action):
        return 0 if self.draw() < 1e-9 else action


class Tallied(gym.RewardWrapper):
    steps = made = 0

    def __init__(self):
        super().__init__(mechrl.make_env("CartPole-v1"))
        Tallied.made += 1

    def reward(self, reward):
        Tallied.steps += 1
        return reward * (Tallied.steps < 1e9)


class Sampling(gym.ActionWrapper):
    def action(self, action):
        return self.action_space.sample() if self.np_random.random() < 0.02 else action


@pytest.mark.parametrize("make", [Aliased, lambda: Sampling(mechrl.make_env("MountainCar-v0"))])
def test_views_of_arrays_and_the_generators_of_unseeded_spaces_come_back(make):
    assert identical_branches(make, branches=2, steps=300) == 2


def test_a_restore_is_refused_once_a_variable_out_of_its_reach_has_changed():
    scale = {"reward": 1.0}
    env = wrappers.TransformReward(mechrl.make_env("CartPole-v1"), lambda x: x * scale["reward"])
    env.reset(seed=0)
    saved, unchecked = snapshot(env), snapshot(env, verify=False)
    restore(env, saved)
    scale["reward"] = 2.0
    restore(env, unchecked)
    with pytest.raises(InexactError, match="uses scale in"):
        restore(env, saved)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Sealed, "cannot be copied"),
        (lambda: Replayable(Unseeded()), "did not repeat"),
        (with_a_counter_in_a_closure, "uses calls in"),
        (Tallied, "uses Tallied.steps"),
        (lambda: Slippery(lambda: random.random()), "plays out differently"),
        (lambda: Slippery(lambda: np.random.rand()), "plays out differently"),
        (lambda: Slippery(lambda: torch.rand(())), "plays out differently"),
    ],
)
def test_an_inexact_copy_is_an_error(make, message):
    env = make()
    env.reset(seed=0)
    with pytest.raises(InexactError, match=message):
        snapshot(env)


def test_a_snapshot_fits_only_its_own_kind_of_environment():
    env = mechrl.make_env("CartPole-v1")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="does not fit"):
        restore(mechrl.make_env("Acrobot-v1"), snapshot(env))
    with pytest.raises(ValueError, match="does not fit"):
        restore(wrappers.FrameStackObservation(env, 2), snapshot(env))
    with pytest.raises(TypeError, match="one Gymnasium or PettingZoo"):
        snapshot(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(TypeError, match="one Gymnasium or PettingZoo"):
        snapshot("CartPole-v1")


def test_the_checksum_sees_every_part_of_an_observation():
    obs = {"image": np.zeros(3), "mission": "go"}
    others = [obs | {"mission": "stay"}, obs | {"image": np.eye(3)[1]}]
    assert len({checksum(each) for each in [obs, *others]}) == 3


def test_a_wrapper_that_alters_only_some_observations_in_its_step_is_not_skipped():
    class Clipping(gym.Wrapper):
        def step(self, action):
            obs, *rest = self.env.step(action)
            return obs.clip(-1, 1), *rest

    plain = gym.wrappers.ClipReward(mechrl.make_env("CartPole-v1"), 0, 1)
    obs, _ = plain.reset(seed=0)
    assert (mechrl.counterfactuals.observe(plain) == obs).all()
    with pytest.raises(ValueError, match=r"a step\(\) of its own"):
        mechrl.counterfactuals.observe(Clipping(plain))
