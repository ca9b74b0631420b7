"""Transitions to learn outcomes from, played by a policy that strays from the agent's own."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL, Generators
from mechrl.core.errors import NotApplicableError
from mechrl.core.output import Output
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.subject import Subject

EXPLORING = 0.4
# An episode that runs longer may be stuck, and would take up all of the steps.
LONGEST_EPISODE = 1000
LONGEST_LEAP = 16


class NeverEndsError(NotApplicableError):
    """A policy may never end its episode, so it has no undiscounted return."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """The steps of a rollout whose ending is known. `after` is the next row, unless `ended`."""

    keys: Float[Tensor, "row key"]
    row: Int[Tensor, " transition"]
    action: Shaped[Tensor, "transition *parts"]
    reward: Float[Tensor, " transition"]
    after: Int[Tensor, " transition"]
    ended: Bool[Tensor, " transition"]

    @classmethod
    def of(cls, subject: Subject, rollout: Rollout) -> "Transitions":
        after = rollout.future(torch.arange(len(rollout)).double(), 1)
        row = (rollout.terminated | ~after.isnan()).nonzero()[:, 0]
        if not len(row):
            raise ValueError("These rows hold no two steps in a row, and no ending.")
        parts = rollout.actions, rollout.rewards.float(), after.nan_to_num().long()
        return cls(subject.read(rollout).keys, row, *tree.take((*parts, rollout.terminated), row))

    def leaps(self, is_own: Bool[Tensor, " transition"], gamma: float) -> "Leaps":
        """Each transition, joined with those after it for as long as the agent's action was its own."""
        count = len(self.row)
        starting = torch.full((len(self.keys),), -1)
        starting[self.row[is_own]] = torch.arange(count)[is_own]
        following = starting[self.after].masked_fill(self.ended, -1)
        last, reward = torch.arange(count), self.reward.clone()
        discount = torch.full((count,), gamma)
        for _ in range(LONGEST_LEAP - 1):
            goes_on = following[last] >= 0
            last = following[last].where(goes_on, last)
            reward += discount * self.reward[last] * goes_on
            discount[goes_on] *= gamma
        return Leaps(reward, discount * ~self.ended[last], self.after[last])


class Leaps(NamedTuple):
    """The reward on the way from each transition to the row `after`, and that row's discount."""

    reward: Float[Tensor, " transition"]
    discount: Float[Tensor, " transition"]
    after: Int[Tensor, " transition"]


def require_markov(subject: Subject, job: str) -> None:
    if not subject.complete:
        raise NotApplicableError(
            f"{job} needs features that are all that the agent sees, so neither concepts nor a "
            "recurrent agent. mechrl.shapley.sampled plays outcomes out instead."
        )


def explore(subject: Subject, steps: int, seed: int) -> Rollout:
    """The agent's play, with some of its actions replaced by random ones."""
    with EnvPool(subject.agent, subject.env, 1) as pool:
        space = pool.first.action_space

    def act(output: Output, generators: Generators) -> Tensor:
        own = subject.quantity_of(output)
        strays = torch.tensor([[each.random() < EXPLORING] for each in generators])
        return draw(
            subject, _at_random(subject, output, space, generators).where(strays, own), generators
        )

    options: dict[str, Any] = {"max_steps": LONGEST_EPISODE, "progress": subject.progress}
    return record(subject.agent, subject.env, steps, sites=[], seed=seed, act=act, **options)


def draw(subject: Subject, policy: Float[Tensor, "row value"], generators: Generators) -> Tensor:
    """An action from each row's probabilities. A continuous action stays as it is."""
    if not subject.choices:
        return policy
    running = policy.cumsum(1)
    uniform = 1 - torch.tensor([[each.random()] for each in generators], dtype=policy.dtype)
    return torch.searchsorted(running, uniform * running[:, -1:])[:, 0]


def _at_random(
    subject: Subject, output: Output, space: spaces.Space[object], generators: Generators
) -> Tensor:
    if subject.masked and output.scores is not None:
        return (output.scores > ILLEGAL).cpu().double()
    if subject.choices:
        return torch.ones(len(generators), subject.choices).double()
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        raise NotApplicableError(f"Cannot draw random actions from {space}: it has no bounds.")
    drawn = np.stack([each.uniform(space.low, space.high).ravel() for each in generators])
    return torch.from_numpy(drawn)
