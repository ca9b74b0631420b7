"""Importance weights, for states that another policy visited."""

from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.subject import Subject

Weighting: TypeAlias = Literal["trajectory", "none", "plain", "normalised", "clipped"]

CLIP, FEWEST_EFFECTIVE_ROWS = 0.998, 20


def require_weighting(weights: str, known: tuple[str, ...] = get_args(Weighting)) -> None:
    if weights not in known:
        raise UnknownNameError("way to weight", weights, known)


def ratios(subject: Subject, rollout: Any, logged: Any) -> Float[Tensor, " row"]:
    """The agent's probability of each recorded action, over that of the policy that took it."""
    if not isinstance(rollout, Rollout):
        raise ValueError("logged= goes with a rollout, which holds the actions that were taken.")
    logged = as_tensor(logged).cpu().double()
    if logged.shape != (len(rollout),) or not ((logged > 0) & (logged <= 1)).all():
        raise ValueError(
            f"logged= is the probability, above 0 and up to 1, with which each of the {len(rollout)} "
            f"recorded actions was taken. It has shape {tuple(logged.shape)}."
        )
    return chance_of(rollout.actions, policy_of(subject).quantity(rollout)) / logged


def policy_of(subject: Subject) -> Subject:
    """The same subject's behaviour, which must be a choice of one discrete action."""
    options: dict[str, Any] = {"act": subject.act, "epsilon": subject.epsilon}
    policy = Subject.of(subject.agent, None, "behaviour", features=subject.features, **options)
    if policy.choices != policy.width:
        raise ValueError("Importance weights need an agent that picks one discrete action.")
    return policy


def chance_of(actions: Tensor, policy: Float[Tensor, "row action"]) -> Float[Tensor, " row"]:
    return policy.gather(1, actions.long().view(-1, 1))[:, 0]


def trajectory_weights(rollout: Rollout, ratio: Float[Tensor, " row"]) -> Float[Tensor, " row"]:
    """The product of the ratios of an episode's earlier steps.

    This turns the recorded states into the agent's steady state. A step's own ratio cannot, since it
    averages to 1 in every state.
    """
    order = time_order(rollout.episode, rollout.step)
    lengths = rollout.episode[order].unique_consecutive(return_counts=True)[1]
    start = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    if not torch.equal(rollout.step[order], torch.arange(len(order)) - start):
        raise ValueError("Importance weights need every step of an episode, from its first.")

    def earlier(values: Tensor) -> Tensor:
        before = values.cumsum(0) - values
        return before - before[start]

    ordered = ratio[order]
    logs = earlier(ordered.where(ordered > 0, 1).log())
    logs[earlier((ordered == 0).long()) > 0] = -torch.inf
    weights = torch.empty_like(logs).index_copy_(0, order, logs.softmax(0))
    if effective_rows(weights) < min(FEWEST_EFFECTIVE_ROWS, len(weights) / 2):
        raise ValueError(
            f"Once weighted, these {len(weights):,} steps are worth {effective_rows(weights):.0f} of "
            "the agent's own. Record the agent itself, or a policy that is closer to it."
        )
    return weights


def effective_rows(weights: Float[Tensor, " row"]) -> float:
    return float(weights.sum() ** 2 / weights.square().sum())


def batch_weights(ratio: Float[Tensor, " row"], weights: str, clip: float) -> Float[Tensor, " row"]:
    """The paper's weights for one batch. Its clip follows the normalisation, and so is a floor."""
    if weights in ("none", "plain"):
        return (ratio if weights == "plain" else torch.ones_like(ratio)) / len(ratio)
    normalised = ratio / ratio.sum().clamp_min(1e-30)
    return normalised.clamp(1 - clip, 1 + clip) if weights == "clipped" else normalised
