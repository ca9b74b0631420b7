"""An agent's own environment, against the VecEnv pipeline that it was trained in."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import mechrl
from mechrl.adapters.sb3_envs import ATARI_WRAPPER
from tests.adapters.test_sb3 import make

ATARI = {"env_wrapper": [ATARI_WRAPPER], "frame_stack": 4}


def saved(model, folder, **files):
    model.save(folder / "model.zip")
    for name, text in files.items():
        (folder / f"{name}.yml").write_text(text)
    return folder / "model.zip"


@pytest.fixture(scope="module")
def invaders(tmp_path_factory):
    """A game with lives, FIRE and rewards above 1, and one whole game of it as SB3 plays it."""
    env_id = "SpaceInvadersNoFrameskip-v4"
    mechrl.make_env(env_id).close()
    venv = VecFrameStack(make_atari_env(env_id, seed=0), 4)
    model = make(PPO, None, "Cnn", env=venv)
    venv.seed(3)
    frames, actions, lives, info = [venv.reset()[0].copy()], [], 0, {}
    while "episode" not in info:
        actions.append(len(actions) // 7 % 6)
        obs, _, done, (info,) = venv.step(np.array(actions[-1:]))
        frames.append(obs[0].copy())
        lives += done[0]
    assert lives > 1
    path = saved(model, tmp_path_factory.mktemp("invaders"))
    return env_id, model, path, frames, actions, info["episode"]["r"]


@pytest.mark.parametrize("source", ["live", "zip"])
def test_atari_has_the_training_frames_but_whole_games_and_true_scores(invaders, source):
    env_id, model, path, frames, actions, score = invaders
    agent = mechrl.wrap(model) if source == "live" else mechrl.load(path, config=ATARI)
    env = agent.make_env(env_id)
    env.reset(seed=0)
    for _ in range(40):  # An episode that is cut short must not leak into the next.
        env.step(1)

    first = env.reset(seed=3)[0]
    seen, rewards, ended, *_ = zip(*map(env.step, actions), strict=True)

    np.testing.assert_array_equal([first, *seen[:-1]], frames[:-1])
    assert ended == (False,) * (len(actions) - 1) + (True,)
    assert sum(rewards) == score
    assert max(rewards) > 1


def test_atari_frames_are_skipped_once_and_a_missing_config_is_explained(invaders):
    env_id, _, path, *_ = invaders
    env = mechrl.load(path, config=ATARI).make_env("ALE/SpaceInvaders-v5")
    env.reset(seed=0)
    numbers = [env.step(0)[4]["episode_frame_number"] for _ in range(2)]
    assert numbers[1] - numbers[0] == 4
    with pytest.raises(ValueError, match=r"config=.*AtariWrapper.*'frame_stack': 4"):
        mechrl.evaluate(mechrl.load(path), env_id)


@pytest.mark.parametrize("normalise_first", [True, False])
def test_stacked_and_normalised_play_matches_the_vec_env(normalise_first, tmp_path):
    base = make_vec_env("Pendulum-v1", seed=0, env_kwargs={"g": 3.0})
    normalise = VecNormalize(base if normalise_first else VecFrameStack(base, 3))
    venv = VecFrameStack(normalise, 3) if normalise_first else normalise
    model = make(PPO, None, env=venv)
    venv.reset()
    for _ in range(50):
        venv.step(np.ones((1, 1)))
    normalise.training = False
    normalise.save(tmp_path / "vecnormalize.pkl")
    config = "{normalize: true, frame_stack: 3, env_kwargs: {g: 3.0}}"
    path = saved(model, tmp_path, config=config, args="env: Pendulum-v1")

    for agent in (mechrl.wrap(model), mechrl.load(path)):
        env = agent.make_env(agent.env)
        venv.seed(1)
        theirs, ours = venv.reset(), env.reset(seed=1)[0]
        for _ in range(6):
            value = model.policy.predict_values(torch.tensor(theirs))[:, 0]
            torch.testing.assert_close(agent(ours[None]).value, value, atol=1e-4, rtol=0)
            theirs, ours = venv.step(np.ones((1, 1)))[0], env.step(np.ones(1))[0]


def test_a_rollout_holds_raw_observations_and_no_step_across_a_reset(agents):
    agent = mechrl.load(agents / "sb3-ppo-Acrobot-v1" / "Acrobot-v1.zip")
    rollout = mechrl.record(agent, "Acrobot-v1", steps=200, envs=1)
    torch.testing.assert_close(rollout.obs[:, :2].norm(dim=1), torch.ones(200))
    ends = (rollout.episode.diff() != 0).nonzero()[:, 0]
    assert len(ends) > 0
    assert (rollout.obs[ends + 1, 0] > 0.99).all()
    assert (rollout.obs[ends, 0] < 0.9).all()


def test_allowed_wrappers_are_rebuilt(tmp_path):
    env_id = "MiniGrid-Empty-5x5-v0"
    model = make(PPO, None, env=ImgObsWrapper(mechrl.make_env(env_id, max_steps=7)))
    path = saved(
        model,
        tmp_path,
        config="env_wrapper: minigrid.wrappers.ImgObsWrapper",
        args=f"env: {env_id}",
        env_kwargs="max_steps: 7",
    )
    for agent in (mechrl.wrap(model), mechrl.load(path)):
        rollout = mechrl.record(agent, steps=16, envs=1)
        assert rollout.obs.shape[1:] == (7, 7, 3)
        assert rollout.episode.bincount().max() == 7
        expected = model.predict(rollout.obs.numpy(), deterministic=True)[0]
        np.testing.assert_array_equal(rollout.actions, expected)


def test_an_unknown_wrapper_is_never_ignored(tmp_path):
    class Mirror(gym.ObservationWrapper):
        def observation(self, obs):
            return -obs

    def mirrored(env_id="CartPole-v1"):
        return Mirror(gym.make(env_id))

    model = make(PPO, None, env=mirrored())
    with pytest.raises(ValueError, match="wrapper Mirror"):
        mechrl.evaluate(mechrl.wrap(model))
    for key in ("env_wrapper", "vec_env_wrapper"):
        path = saved(model, tmp_path, config=f"{key}: [my.Mirror: {{axis: 1}}]")
        with pytest.raises(ValueError, match=r"my\.Mirror.*make_env="):
            mechrl.load(path)

    loaded = mechrl.evaluate(mechrl.load(path, make_env=mirrored), "CartPole-v1", 3)
    assert torch.equal(loaded.returns, mechrl.evaluate(mechrl.wrap(model), mirrored, 3).returns)
