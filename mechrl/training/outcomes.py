"""Whether the same action in the same latent state leads to the same outcome for two agents."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.intervals import sum_by
from mechrl.training.common_space import ROUNDING, Points

OUTCOMES = ("reward", "ending", "next state")
FOLDS, WIDTH, BATCH, LEARNING_RATE = 3, 64, 192, 1e-2
# Training takes this many passes over the rows, within these numbers of steps.
PASSES, FEWEST_STEPS, MOST_STEPS = 5, 500, 1000
# In rows. It pulls an agent's own model toward the common one where it has seen little.
RIDGE = 20.0
# Inputs are scaled up and the first weights down, which lets that layer learn sharp edges quickly.
INPUT_GAIN = 3.0


def excess_errors(
    points: Points, generator: torch.Generator
) -> list[Float[Tensor, "episode other statistic"]]:
    """For each agent's held-out episodes and each other agent: how much worse each outcome is
    predicted by one model of the pair than by the agent's own, and then the number of rows.

    The unit is the outcome's variance. The models are linear heads on one small network.
    A head for the pair has seen all that each has, so visiting different states is no disagreement.
    """
    ids, index = points.episode.unique(return_inverse=True)
    fold = (torch.randperm(len(ids), generator=generator) % FOLDS)[index]
    outcome = points.outcome - points.outcome.mean(0)
    sizes = _by_outcome(outcome.square().mean(0))
    varies = sizes > ROUNDING**2 * _by_outcome(points.outcome.square().mean(0))
    scale = sizes.rsqrt().where(varies, 0)
    outcome *= scale[torch.arange(outcome.shape[1]).clamp_max(2)]
    inputs = INPUT_GAIN * torch.cat([points.state, points.action], dim=1)
    features = _features(inputs, outcome, points.agent, fold, generator)
    excess = torch.zeros(len(fold), points.agents, len(OUTCOMES))
    for number, own in enumerate(features):
        excess[fold == number] = _held_out(own, outcome, points.agent, fold == number)
    counted = torch.cat([excess, torch.ones_like(excess[..., :1])], dim=-1).double()
    each = (points.agent == number for number in range(points.agents))
    return [sum_by(counted[rows], points.episode[rows]) for rows in each]


@torch.enable_grad()
def _features(
    inputs: Float[Tensor, "row entry"],
    outcome: Float[Tensor, "row entry"],
    agent: Int[Tensor, " row"],
    fold: Int[Tensor, " row"],
    generator: torch.Generator,
) -> Float[Tensor, "fold row unit"]:
    """For each fold, the last layer of a network that learns the outcomes in the other folds.

    It is trained with one head for all agents and with one for each, so its features favour neither.
    """
    agents, entries = int(agent.max()) + 1, outcome.shape[1]
    first = torch.randn(FOLDS, inputs.shape[1], WIDTH, generator=generator) / INPUT_GAIN
    second = torch.randn(FOLDS, WIDTH, WIDTH, generator=generator) / WIDTH**0.5
    biases, common = torch.zeros(2, FOLDS, 1, WIDTH), torch.zeros(FOLDS, WIDTH, entries)
    own = torch.zeros(FOLDS, agents, WIDTH, entries)
    weights = [x.requires_grad_() for x in (first, second, biases, common, own)]
    optimiser = torch.optim.Adam(weights, LEARNING_RATE, fused=True)

    def hidden(x: Tensor) -> Tensor:
        return torch.baddbmm(biases[1], torch.baddbmm(biases[0], x, first).relu(), second).relu()

    # Rare large outcomes, such as a sparse reward, are drawn more often and weighted down to match.
    chance = 1 + outcome.square().sum(1)
    batches = _batches(chance, agent, fold, generator)
    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(2 * (1 - step / len(batches)), 1)
        features = hidden(inputs[rows.flatten(1)])
        error = (features @ common).view(*rows.shape, -1) - outcome[rows]
        own_error = error + features.view(*rows.shape, -1) @ own
        optimiser.zero_grad()
        ((error.square() + own_error.square()) / chance[rows, None]).sum().backward()
        optimiser.step()
    with torch.no_grad():
        return hidden(inputs.expand(FOLDS, -1, -1))


def _batches(
    chance: Float[Tensor, " row"], agent: Tensor, fold: Tensor, generator: torch.Generator
) -> Int[Tensor, "step fold agent row"]:
    each = [(agent == number).nonzero()[:, 0] for number in range(int(agent.max()) + 1)]
    steps = min(max(PASSES * len(agent) // BATCH, FEWEST_STEPS), MOST_STEPS)
    draws, drawn = steps * max(BATCH // len(each), 8), []
    for rows in each:
        seen = fold[rows] != torch.arange(FOLDS)[:, None]
        seen |= ~seen.any(1, keepdim=True)  # All of an agent's few episodes may fall in one fold.
        drawn.append(rows[torch.multinomial(chance[rows] * seen, draws, True, generator=generator)])
    return torch.stack(drawn, dim=1).unflatten(2, (steps, -1)).permute(2, 0, 1, 3)


def _held_out(
    features: Float[Tensor, "row unit"], outcome: Tensor, agent: Tensor, tested: Tensor
) -> Float[Tensor, "tested other outcome"]:
    features = features - features[~tested].mean(0)
    features = features / features[~tested].square().mean().sqrt().clamp_min(ROUNDING)
    x, y = torch.cat([features, torch.ones(len(features), 1)], dim=1).double(), outcome.double()
    agents, ridge = int(agent.max()) + 1, RIDGE * torch.eye(x.shape[1])
    seen = [(agent == number) & ~tested for number in range(agents)]
    xx = torch.stack([x[rows].T @ x[rows] for rows in seen])
    residual = y - x @ torch.linalg.solve(xx.sum(0) + ridge, x[~tested].T @ y[~tested])
    xy = torch.stack([x[rows].T @ residual[rows] for rows in seen])
    found, limits = torch.zeros(len(x), agents, len(OUTCOMES)), outcome.aminmax(dim=0)
    for number in range(agents):
        others = (torch.arange(agents) != number)[:, None, None]  # With itself, an agent is alone.
        heads = torch.linalg.solve(xx[number] + xx * others + ridge, xy[number] + xy * others)
        rows = (agent == number) & tested
        guesses = x[rows].float() @ heads.float() + (y - residual)[rows].float()
        # A line may run far off in a state that is unlike any that it has seen.
        errors = _by_outcome((guesses.clamp(*limits) - outcome[rows]).square())
        found[rows] = (errors - errors[number]).transpose(0, 1)
    return found[tested]


def _by_outcome(entries: Float[Tensor, "*row entry"]) -> Float[Tensor, "*row outcome"]:
    return torch.cat([entries[..., :2], entries[..., 2:].sum(-1, keepdim=True)], dim=-1)
