"""What a reader brings to a page: each generator yields the names for one example after another."""

import shutil
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn

import mechrl
from tests.support.networks import Mlp


def copy_run(agents, name, to):
    """A trained Stable-Baselines3 run, with its zip at `to`."""
    shutil.copytree(
        agents / name, Path(to).parent, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    next(Path(to).parent.glob("*-v1.zip")).rename(to)


def bring_your_own(agents):
    import minari
    from minari.data_collector import EpisodeBuffer
    from tensordict.nn import TensorDictModule
    from torchrl.modules import QValueActor

    from tests.adapters.test_cleanrl import Ppo

    yield {"net": Mlp(), "torch": torch, "mechrl": mechrl}

    Path("run").mkdir()
    saved = {name: nn.Linear(4, 2).state_dict() for name in ("online", "target")}
    torch.save(saved, "run/checkpoint.pt")
    yield {"MyNet": lambda: nn.Linear(4, 2)}

    torch.save(Ppo().state_dict(), "ppo.cleanrl_model")
    yield {"Agent": lambda envs: Ppo(), "envs": gym.make_vec("CartPole-v1")}
    yield {"net": Ppo(), "example": torch.zeros(1, 4)}

    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
    actor = QValueActor(nn.Linear(4, 2), action_space="categorical")
    yield {"actor": actor, "value_operator": critic}

    step = {"actions": [1], "rewards": [1.0], "terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=list(torch.rand(2, 4).numpy()), **step)
    minari.create_dataset_from_buffers("cartpole/expert-v0", [episode], env="CartPole-v1")
    yield {}


def stable_baselines3(agents):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    copy_run(agents, "sb3-ppo-Acrobot-v1", "logs/ppo/Acrobot-v1_1/Acrobot-v1.zip")
    copy_run(agents, "sb3-ppo-Acrobot-v1", "remote/model.zip")
    yield {"model": PPO("MlpPolicy", "Acrobot-v1")}

    games = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4"), 4)
    PPO("CnnPolicy", games, n_steps=64).save("breakout.zip")
    yield {}


class Reader(nn.Module):
    """Sums over its window, or over each window that ends at an earlier step."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 2)

    def forward(self, obs, *others):
        totals = self.embed(obs).cumsum(1)
        return totals if others else totals[:, -1]


def transformers(agents):
    from tests.adapters.test_decision_transformer import random_model

    yield {"net": Reader(), "obs": torch.zeros(1, 4), "mechrl": mechrl}
    yield {}
    agent = mechrl.load("memory-transformer")
    rollout = mechrl.record(agent, steps=20)
    given = {"obs": rollout.obs, "state": rollout.state, "fn": lambda z, hook: z * 0}
    yield {"agent": agent, "rollout": rollout, **given}
    yield {"model": random_model(), "mean": torch.zeros(3), "std": torch.ones(3)}


def a_cartpole_run(agents):
    copy_run(agents, "sb3-ppo-CartPole-v1", "run/model.zip")
    yield {}


READERS = {
    "agents.md": bring_your_own,
    "stable-baselines3.md": stable_baselines3,
    "transformers.md": transformers,
    "lasting-edits.md": a_cartpole_run,
}
