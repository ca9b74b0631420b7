"""Train the bundled Pong agent from pixels with Stable-Baselines3's PPO.

python -m mechrl.zoo.pong.train weights.safetensors
"""

import sys

import torch
from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from safetensors.torch import save_file
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from mechrl.rollouts import environments
from mechrl.zoo.pong.network import HIDDEN_UNITS, PongNet

STEPS = 3_000_000


def make_env() -> environments.Env:
    # The preprocessing skips frames itself, and pools the last two.
    game = environments.make_env("ALE/Pong-v5", frameskip=1, obs_type="grayscale")
    return FrameStackObservation(AtariPreprocessing(game), stack_size=4, padding_type="zero")


class Features(BaseFeaturesExtractor):
    """PongNet's trunk; PPO supplies the two heads."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space, HIDDEN_UNITS)
        self.net = PongNet()

    def forward(self, frames: Tensor) -> Tensor:
        return self.net.features(frames.contiguous(memory_format=torch.channels_last))


class SaveWeights(BaseCallback):
    """Write PongNet's weights after every update, so that a stopped run leaves its agent."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        policy = self.model.policy
        weights = policy.get_submodule("features_extractor.net").state_dict()
        weights |= policy.get_submodule("action_net").state_dict(prefix="actor.")
        weights |= policy.get_submodule("value_net").state_dict(prefix="critic.")
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, self.path)

    _on_training_end = _on_rollout_start


def train(path: str) -> None:
    torch.set_num_threads(1)
    model = PPO(
        "CnnPolicy",
        make_vec_env(make_env, n_envs=16, seed=0),
        n_steps=128,
        batch_size=256,
        n_epochs=3,
        learning_rate=lambda remaining: 7e-4 * remaining,
        ent_coef=0.01,
        policy_kwargs={
            "features_extractor_class": Features,
            "net_arch": [],
            "normalize_images": False,
        },
        seed=0,
        verbose=1,
    )
    model.learn(STEPS, callback=SaveWeights(path), log_interval=10)


if __name__ == "__main__":
    train(sys.argv[1])
