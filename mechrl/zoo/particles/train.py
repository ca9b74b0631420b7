"""Train a bundled team with TorchRL's MAPPO loss.

python -m mechrl.zoo.particles.train spread spread.safetensors
python -m mechrl.zoo.particles.train speaker-listener speaker-listener.safetensors
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import MAPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from mechrl.zoo.particles.dynamics import STEPS, SpeakerListener, Spread
from mechrl.zoo.particles.network import SpeakerAndListener, SpreadTeam

# The network, the game, its teammates, and the rounds of play to learn from.
TEAMS = {
    "spread": (SpreadTeam, Spread, 3, 1200),
    "speaker-listener": (SpeakerAndListener, SpeakerListener, 2, 400),
}
EPISODES, EPOCHS, MINIBATCH = 256, 2, 800
DISCOUNT, LAMBDA, LEARNING_RATE, ENTROPY = 0.95, 0.8, 2e-3, 0.02


class ValueForEach(nn.Module):
    """MAPPO's loss wants the team's value once for each teammate."""

    def __init__(self, critic: nn.Module, teammates: int) -> None:
        super().__init__()
        self.critic, self.teammates = critic, teammates

    def forward(self, state: Tensor) -> Tensor:
        return self.critic(state)[:, None].expand(-1, self.teammates, 1)


@torch.no_grad()
def play(game: Any, actor: Callable[..., Any], critic: Callable[..., Any]) -> TensorDict:
    """One episode in each copy of the game, as rows with their advantages."""
    rows, rewards = [], []
    for _ in range(STEPS):
        rows.append(critic(actor(TensorDict(state=game.observe(), batch_size=EPISODES))))
        rewards.append(game.step(rows[-1]["action"]))
    played: Any = torch.stack(rows, dim=1)
    last = critic(TensorDict(state=game.observe(), batch_size=EPISODES))["state_value"]
    values = torch.cat([played["state_value"], last[:, None]], dim=1)
    played["reward"] = torch.stack(rewards, dim=1)[..., None, None].expand_as(values[:, 1:])
    # The time limit is not in the observation, so the last state's value stands for what follows.
    never = torch.zeros_like(played["reward"], dtype=torch.bool)
    played["advantage"], played["value_target"] = generalized_advantage_estimate(
        DISCOUNT, LAMBDA, values[:, :-1], values[:, 1:], played["reward"], never, time_dim=1
    )
    return played.reshape(-1)


def train(name: str) -> nn.Module:
    torch.manual_seed(0)
    architecture, game, teammates, rounds = TEAMS[name]
    network: Any = architecture()
    actor = ProbabilisticActor(
        TensorDictModule(network.forward, ["state"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        default_interaction_type="random",
        return_log_prob=True,
    )
    critic = TensorDictModule(ValueForEach(network.critic, teammates), ["state"], ["state_value"])
    loss = MAPPOLoss(actor, critic, entropy_coeff=ENTROPY, functional=False)
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.02, rounds)
    for round_ in range(rounds):
        played = play(game(EPISODES), actor, critic)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(played)).split(MINIBATCH):
                terms = loss(played[rows])
                optimiser.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                optimiser.step()
        schedule.step()
        print(f"round {round_}: return {STEPS * played['reward'].mean():.2f} each", flush=True)
    return network


if __name__ == "__main__":
    save_file(train(sys.argv[1]).state_dict(), sys.argv[2])
