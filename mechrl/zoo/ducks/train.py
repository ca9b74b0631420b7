"""Train a ducks agent with TorchRL's A2C loss and advantages, and a self-talk variant's loss.

python -m mechrl.zoo.ducks.train pd weights.safetensors
python -m mechrl.zoo.ducks.train pd sentences.safetensors sentences
"""

import sys

import numpy as np
import torch
from safetensors.torch import save_file
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import A2CLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from mechrl.core.step import forked_random_state
from mechrl.selftalk import SelfTalk, Trajectory, Variant, Vocabulary
from mechrl.zoo.ducks.environment import ROOMS, STEPS, Houses
from mechrl.zoo.ducks.network import ONE_HOT, SENTENCES, build

UPDATES, EPISODES = 500, 64
DISCOUNT, LAMBDA, LEARNING_RATE, ENTROPY, CRITIC = 0.9, 0.8, 1e-2, 0.02, 0.5
WEIGHTS, RAMP = {"mr": 1.0, "pd": 0.1}, 0.5


def play(
    talk: SelfTalk, variant: Variant, rng: np.random.Generator
) -> tuple[Trajectory, TensorDict]:
    """A batch of episodes, with gradients. The extra step only gives the last state's value."""
    houses, state = Houses(EPISODES, rng), talk.initial_state(EPISODES)
    noise = rng.gumbel(size=(STEPS + 1, EPISODES, len(ROOMS)))
    steps, rows = [], []
    for step, rollbacks in enumerate(variant.rollbacks(STEPS + 1, EPISODES)):
        state = talk.roll_back(state, rollbacks) if rollbacks.any() else state
        obs = torch.from_numpy(houses.observe())
        output = talk(obs, state)
        steps.append((obs, state, output))
        state, actions = output.state, (output.logits.detach().numpy() + noise[step]).argmax(1)
        rows.append((houses.wanted.copy(), houses.room, actions, houses.step(actions, rng)))
    columns = (torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True))
    played = dict(zip(("tag", "room", "action", "reward"), columns, strict=True))
    return Trajectory.of(steps), TensorDict(played, batch_size=(STEPS + 1, EPISODES))


def a2c_loss() -> A2CLoss:
    """Each batch is used once, so the loss reads the outputs that were acted on, and runs no layer."""
    actor = ProbabilisticActor(
        TensorDictModule(nn.Identity(), ["played_logits"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(nn.Identity(), ["played_value"], ["state_value"])
    return A2CLoss(actor, critic, entropy_coeff=ENTROPY, critic_coeff=CRITIC, functional=False)


def reinforce(loss: A2CLoss, run: Trajectory, played: TensorDict) -> Tensor:
    outputs, rows = run.output.parts(), played[:-1]
    values, rewards = outputs["value"][..., None], rows["reward"][..., None]
    rows["played_logits"], rows["played_value"] = outputs["logits"][:-1], values[:-1]
    # The time limit is not in the observation, so no state is terminal.
    values, never = values.detach(), torch.zeros_like(rewards, dtype=torch.bool)
    rows["advantage"], rows["value_target"] = generalized_advantage_estimate(
        DISCOUNT, LAMBDA, values[:-1], values[1:], rewards, never, time_dim=0
    )
    terms = loss(rows)
    return terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]


def train(
    name: str, vocabulary: Vocabulary = ONE_HOT, *, seed: int = 0, updates: int = UPDATES
) -> SelfTalk:
    variant = Variant(name, seed=seed)
    with forked_random_state(torch.device("cpu"), seed=seed):
        talk = build(vocabulary, hears=name != "decoder")
    loss, rng = a2c_loss(), np.random.default_rng(seed)
    optimiser = torch.optim.Adam(talk.parameters(), LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        LEARNING_RATE,
        updates,
        pct_start=0.08,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    for update in range(updates):
        # At full weight from the start, these losses can be met by ignoring the observations.
        variant.weight = WEIGHTS.get(name, 0.0) * min(update / (RAMP * updates), 1.0) ** 2
        run, played = play(talk, variant, rng)
        optimiser.zero_grad()
        (reinforce(loss, run, played) + variant.loss(talk, run, dict(played))).backward()
        nn.utils.clip_grad_norm_(talk.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        if update % 100 == 99:
            print(f"update {update + 1}: return {STEPS * played['reward'].mean():.2f}", flush=True)
    return talk.eval()


if __name__ == "__main__":
    torch.set_num_threads(1)
    trained = train(sys.argv[1], SENTENCES if sys.argv[3:] == ["sentences"] else ONE_HOT)
    save_file(trained.state_dict(), sys.argv[2])
