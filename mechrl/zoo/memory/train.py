"""Train a bundled memory agent with Stable-Baselines3's PPO.

python -m mechrl.zoo.memory.train transformer transformer.safetensors
python -m mechrl.zoo.memory.train gru gru.safetensors

Both networks learn from a stack of the last observations. The stack is longer than a solved
episode, so the GRU, unrolled over it, computes what it does when it runs one step at a time.
"""

import sys

import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from safetensors.torch import save_file
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from mechrl.zoo.memory.environment import make_env
from mechrl.zoo.memory.network import WIDTH, WINDOW, MemoryGru, MemoryTransformer

STEPS = 120_000


def is_real(stack: Tensor) -> Tensor:
    """Some wall is always in view, so only padding is all zeros."""
    return stack.flatten(2).any(-1)


class GruFeatures(BaseFeaturesExtractor):
    head, learning_rate = "head", 4e-3

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space, WIDTH)
        self.net = MemoryGru()

    def forward(self, stack: Tensor) -> Tensor:
        memory = stack.new_zeros(len(stack), WIDTH)
        for obs, real in zip(stack.unbind(1), is_real(stack).unbind(1), strict=True):
            memory = self.net.remember(obs, memory) * real[:, None]
        return memory


class TransformerFeatures(BaseFeaturesExtractor):
    head, learning_rate = "body.head", 1e-3

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space, WIDTH)
        self.net = MemoryTransformer()
        self.net.body.head = nn.Identity()
        # At their default size the position embeddings would drown the observations.
        nn.init.normal_(self.net.get_parameter("body.pos.weight"), std=0.02)

    def forward(self, stack: Tensor) -> Tensor:
        tokens = self.net.embed(stack.flatten(2))
        return self.net.body(inputs_embeds=tokens, attention_mask=is_real(stack))[:, -1]


def train(kind: str, path: str) -> None:
    torch.set_num_threads(1)
    kinds: dict[str, type[GruFeatures | TransformerFeatures]]
    kinds = {"gru": GruFeatures, "transformer": TransformerFeatures}
    model = PPO(
        "MlpPolicy",
        make_vec_env(
            lambda: FrameStackObservation(make_env(), WINDOW, padding_type="zero"), 32, seed=0
        ),
        n_steps=32,
        batch_size=128,
        n_epochs=4,
        learning_rate=lambda remaining: kinds[kind].learning_rate * remaining,
        gamma=0.9,
        ent_coef=0.02,
        policy_kwargs={"features_extractor_class": kinds[kind], "net_arch": []},
        seed=0,
        verbose=1,
    )
    policy = model.learn(STEPS, log_interval=10).policy
    weights = policy.get_submodule("features_extractor.net").state_dict()
    for part in ("weight", "bias"):
        heads = [policy.get_parameter(f"{head}.{part}") for head in ("action_net", "value_net")]
        weights[f"{kinds[kind].head}.{part}"] = torch.cat(tuple(heads)).detach()
    save_file(weights, path)


if __name__ == "__main__":
    train(*sys.argv[1:])
