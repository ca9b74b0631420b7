"""The same moments of play, with a change and without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.output import Output
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.boxes import Boxes
from mechrl.steering.directions import paired


@dataclass(frozen=True, eq=False)
class Branch:
    """What followed each saved state, from the agent's first decision on seeing the change.

    `first` is that decision, with its memory and `boxes`. The rest is NaN once an episode has ended.
    """

    first: Rollout
    boxes: Boxes
    actions: Float[Tensor, "state step *parts"]
    rewards: Float[Tensor, "state step"]
    concepts: Mapping[str, Float[Tensor, "state step *label"]]

    @property
    def outputs(self) -> Output:
        """The agent's logits, Q-values or value at the first decision."""
        return self.first.outputs

    @property
    def returns(self) -> Float[Tensor, " state"]:
        return self.rewards.nansum(1)


@dataclass(frozen=True, eq=False, repr=False)
class Branches:
    """Branches from the same saved states, row for row.

    `untouched` is the episode as it went on, and `changed` has the same luck after the change.
    `sham` has other luck and no change, or the sham change that was given. `unnoticed` is the changed
    game, with the untouched branch's actions and outputs. `left_out` counts, by reason, how often the
    change could not be made or did not last.
    """

    agent: Agent
    untouched: Branch
    changed: Branch
    sham: Branch
    unnoticed: Branch
    left_out: Mapping[str, int]
    settings: Mapping[str, object]

    def __len__(self) -> int:
        return len(self.episode)

    def __repr__(self) -> str:
        episodes = len(self.episode.unique())
        return f"Branches({self.settings['change']}, {len(self)} states in {episodes} episodes)"

    @property
    def episode(self) -> Int[Tensor, " state"]:
        return self.untouched.first.episode

    @property
    def pairs(self) -> tuple[Rollout, Rollout]:
        """`(clean, corrupt)` for patching: the first decision without the change, and with it."""
        return self.untouched.first, self.changed.first

    def contrast(self, site: str, *, pool: bool = False) -> Direction:
        """A direction for steering, from the untouched states to the changed. See `steering.paired`."""
        return paired(self.agent, site, self.changed.first, self.untouched.first, pool=pool)


Behaviour = str | Callable[[Branch], Float[Tensor, " state"]]


def policy_distance(branch: Branch, untouched: Branch) -> Float[Tensor, " state"]:
    """The probability that moves to other actions at the first decision.

    For Q-values it is 1 where the best action differs. For a continuous action it is how far that
    moves, in units of its spread over the untouched states. Only actions that are legal in both
    count, since a change in the rules moves any agent.
    """
    now, before = branch.outputs, untouched.outputs
    if now.scores is not None and before.scores is not None:
        scores = torch.stack([now.scores, before.scores])
        ours, theirs = scores.masked_fill((scores <= ILLEGAL).any(0), ILLEGAL)
        if now.logits is None:
            moved = (ours.argmax(-1) != theirs.argmax(-1)).float()
        else:
            moved = (ours.softmax(-1) - theirs.softmax(-1)).abs().sum(-1) / 2
    else:
        ours, theirs = (_continuous(each) for each in (branch, untouched))
        moved = (ours - theirs).norm(dim=1) / (theirs.std(0).norm().nan_to_num() or torch.ones(()))
    return moved.reshape(len(moved), -1).mean(1)


def _continuous(branch: Branch) -> Float[Tensor, "state part"]:
    actions = branch.first.actions if branch.outputs.mean is None else branch.outputs.mean
    return actions.reshape(len(actions), -1).float()
