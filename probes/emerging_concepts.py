"""Concepts that emerge under the monitor: in PPO among distractors, and in a world model.

Run it from the repository's root: python -m probes.emerging_concepts
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import mechrl
from mechrl.training import Monitor, MonitorCallback
from mechrl.zoo import fog
from mechrl.zoo.fog.network import FogModel
from mechrl.zoo.fog.train import updates

HERE = Path(__file__).with_suffix("")
NAMES = ("cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity")
# Each entry's spread under random play, so that the state is no louder than a distractor.
SPREADS = np.array([0.1, 0.55, 0.1, 0.85])
DISTRACTORS, TIMESTEPS, SEEDS = 60, 61_440, 3
COLUMNS = ["concept", "start", "end", "untrained", "observation", "emerged"]


class Distracted(gym.Wrapper):
    """CartPole's four numbers among many random ones. With `pointless`, the reward is noise too."""

    def __init__(self, pointless=False):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4 + DISTRACTORS,))
        self.pointless = pointless

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self._seen(obs), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self._seen(obs), self.np_random.normal() if self.pointless else reward, *rest

    def _seen(self, obs):
        return np.append(obs / SPREADS, self.np_random.normal(size=DISTRACTORS)).astype(np.float32)


def ppo_run(seed, pointless):
    envs = make_vec_env(Distracted, 16, seed, env_kwargs={"pointless": pointless})
    options = {"n_steps": 64, "batch_size": 256, "learning_rate": 1e-3, "gae_lambda": 0.8}
    model = PPO(
        "MlpPolicy",
        envs,
        policy_kwargs={"net_arch": {"pi": [32, 8], "vf": [32, 32]}},
        seed=seed,
        **options,
    )
    callback = MonitorCallback(
        Distracted,
        concepts=lambda env: dict(zip(NAMES, env.unwrapped.state, strict=True)),
        sites="mlp_extractor.policy_net.3",
        every=4096,
        steps=2000,
    )
    model.learn(TIMESTEPS, callback=callback)
    played = mechrl.evaluate(mechrl.wrap(model), Distracted, episodes=10, progress=False)
    print(f"\nSeed {seed}, {'random' if pointless else 'real'} rewards: return {played.estimate}")
    print(callback.history().emergence()[COLUMNS].round(2).to_string(index=False))
    return callback.history()


def world_model_run():
    torch.manual_seed(0)
    network = FogModel()
    monitor = Monitor(
        fog.wrap(network), sites=["encoder", "memory", "block2"], every=50, steps=3200
    )
    for update, _ in enumerate(updates(network, 1000), start=1):
        monitor.update(update)
    history = monitor.history().select(measure="probe", concept=["mouse_x", "mouse_y"])
    print(history.emergence()[["site", *COLUMNS]].round(2).to_string(index=False))
    return history


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = [ppo_run(seed, pointless) for pointless in (False, True) for seed in range(SEEDS)]
    runs[0].select(measure="probe").save(f"{HERE}_ppo.png")
    world_model_run().save(f"{HERE}_world_model.png")
