"""The monitor under Stable-Baselines3, where it must change nothing."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

from mechrl.training import MonitorCallback

FEW = {"steps": 40, "max_steps": 10}
SMALL = {"net_arch": [8]}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100, "train_freq": 4}


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.net = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout())

    def forward(self, obs):
        return self.net(obs)


class Pixels(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 18)
        self.net = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.ReLU(), nn.Flatten())

    def forward(self, obs):
        return self.net(obs)


def pictures():
    env = FakeImageEnv(screen_height=12, screen_width=12, n_channels=3)
    env.observation_space.seed(0)
    return env


def masked():
    return InvalidActionEnvDiscrete(dim=4, n_invalid_actions=1)


def normalised(env_id):
    return VecNormalize(make_vec_env(env_id, 2, seed=0))


def model_of(kind, env, network=(), policy="MlpPolicy", **options):
    return kind(policy, env, policy_kwargs=SMALL | dict(network), seed=0, **options)


NORMED = {"features_extractor_class": Normed}
RUNS = {
    "PPO, VecNormalize and gSDE": lambda: model_of(
        PPO, normalised("Pendulum-v1"), use_sde=True, sde_sample_freq=4, **ON_POLICY
    ),
    "A2C, batch norm and dropout": lambda: model_of(A2C, "CartPole-v1", NORMED),
    "PPO, pixels": lambda: model_of(
        PPO, pictures(), {"features_extractor_class": Pixels}, **ON_POLICY
    ),
    "RecurrentPPO": lambda: model_of(
        RecurrentPPO, "CartPole-v1", {"lstm_hidden_size": 4}, "MlpLstmPolicy", **ON_POLICY
    ),
    "MaskablePPO": lambda: model_of(MaskablePPO, masked(), **ON_POLICY),
    "DQN, batch norm": lambda: model_of(
        DQN, "CartPole-v1", NORMED, target_update_interval=8, **OFF_POLICY
    ),
    "SAC, VecNormalize and gSDE": lambda: model_of(
        SAC, normalised("Pendulum-v1"), use_sde=True, **OFF_POLICY
    ),
    "TD3, action noise": lambda: model_of(
        TD3, "Pendulum-v1", action_noise=NormalActionNoise(np.zeros(1), np.ones(1)), **OFF_POLICY
    ),
}
FACTORIES = {"PPO, pixels": pictures, "MaskablePPO": masked}


def everything_in(model):
    env = model.get_env()
    found = {"weights": model.policy.state_dict(), "last": model._last_obs}
    found["drawn"] = [torch.rand(()).item(), np.random.randn(), random.random()]
    found["envs"] = [each.random() for each in env.get_attr("np_random")]
    found["sampled"] = model.action_space.sample()
    if isinstance(env, VecNormalize):
        found["statistics"] = [vars(env.obs_rms), vars(env.ret_rms)]
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_monitored_run_is_the_same_to_the_bit(name):
    expected = everything_in(RUNS[name]().learn(64))
    concepts = {"noise": lambda env: random.random() + np.random.rand() + torch.rand(()).item()}
    callback = MonitorCallback(FACTORIES.get(name), concepts=concepts, every=32, **FEW)
    model = RUNS[name]().learn(64, callback=callback)
    history = callback.history()
    assert_close(everything_in(model), expected, rtol=0, atol=0)
    assert len(history.steps) == 3
    assert history.select(measure="drift").values[-1].abs().max() > 0


def test_controls_see_observations_as_they_are_normalised_at_each_step():
    """Nothing is learned, and only the statistics change."""
    model = model_of(PPO, normalised("CartPole-v1"), learning_rate=0.0, **ON_POLICY)
    callback = MonitorCallback(concepts="pole_angle", every=128, steps=300, max_steps=20)
    model.learn(128, callback=callback)
    with pytest.warns(UserWarning, match="as they were at step 0"):
        history = callback.history()
    assert (history.emergence()["change"] > 0.05).all()
    assert history.emergence()["emerged"].isna().all()


def test_an_even_concept_that_any_update_reveals_has_not_emerged():
    callback = MonitorCallback(concepts={"tilt": lambda env: abs(env.unwrapped.state[2])})
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(20, callback=callback)
    found = callback.history().emergence()
    assert found["change_low"].max() > 0.2
    assert found["emerged"].isna().all()


def test_waiting_measurements_are_of_the_weights_at_their_steps():
    def history(**options):
        callback = MonitorCallback(concepts="pole_angle", **FEW, **options)
        model = model_of(A2C, "CartPole-v1", learning_rate=0.1).learn(20, callback=callback)
        model.learn(20)
        return callback.history()

    waited, at_once = history(overhead=1e-9), history(every=5)
    rows = [at_once.steps.index(step) for step in waited.steps]
    assert waited.steps == [0, 5, 20]
    assert_close(waited.values, at_once.values[rows], rtol=0, atol=0)


def test_the_models_tensorboard_log_is_complete_after_each_learn(tmp_path):
    model, callback = model_of(A2C, "CartPole-v1", tensorboard_log=tmp_path), MonitorCallback(**FEW)
    model.learn(10, callback=callback).learn(20, callback=callback)
    logs = [EventAccumulator(str(folder)).Reload() for folder in sorted(tmp_path.iterdir())]
    tag = "probe/pole_angle/mlp_extractor.policy_net.1"
    steps = [[event.step for event in log.Scalars(tag)] for log in logs]
    assert (steps[0][0], steps[0][-1], steps[1][-1]) == (0, 10, 30)
    assert callback.history().steps == steps[0] + steps[1]


def test_mistakes_name_their_remedy():
    with pytest.raises(ValueError, match="Did you mean 'every'"):
        MonitorCallback(evry=5)
    with pytest.raises(ValueError, match=r"model\.learn"):
        MonitorCallback().history()
    model = model_of(A2C, gym.wrappers.TimeLimit(masked(), 5))
    with pytest.raises(ValueError, match="an id or a factory"):
        model.learn(5, callback=MonitorCallback())
    with pytest.raises(TypeError, match="environments of its own"):
        model.learn(5, callback=MonitorCallback(model.get_env()))
