"""What the methods here share: states read a batch at a time, and a policy's distance from another."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks
from mechrl.rollouts.rollout import Rollout

BATCH = 128


def as_source(agent: Agent, obs: Any, state: Tree) -> Rollout | Inputs:
    """Checked inputs, or a rollout as it is, so that one on disk is never read whole."""
    return obs if isinstance(obs, Rollout) and state is None else agent.inputs(obs, state)


def as_mask(name: str, values: Any, steps: int) -> Bool[Tensor, " step"]:
    mask = as_tensor(values).cpu()
    if mask.dtype != torch.bool or mask.shape != (steps,):
        raise ValueError(
            f"{name}= needs one boolean for each of the {steps} steps, but is {mask.dtype} of shape "
            f"{tuple(mask.shape)}."
        )
    return mask


class States:
    """Observations or a rollout, which stays on disk if it is there."""

    def __init__(self, agent: Agent, name: str, given: Any, state: Tree = None) -> None:
        if isinstance(given, Rollout) and not len(given):
            raise ValueError(f"{name}= holds no states, and at least one is needed.")
        self.agent, self.source = agent, as_source(agent, given, state)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice | Tensor) -> Inputs:
        return self.agent.inputs(self.source[rows])

    def __iter__(self) -> Iterator[Inputs]:
        return (self[rows] for rows in row_blocks(self.agent, len(self)))

    def draw(self, generator: torch.Generator) -> Int[Tensor, " batch"]:
        return torch.randint(len(self), (BATCH,), generator=generator)


def departure(output: Output, teacher: Output) -> Float[Tensor, ""]:
    """KL from the teacher's policy, plus the squared error in its other outputs and its memory."""
    terms, ours = [], output.parts()
    for name, theirs in teacher.parts().items():
        if name == "logits":
            was, now = theirs.log_softmax(-1), ours[name].log_softmax(-1)
            terms.append(torch.where(was.exp() > 0, was.exp() * (was - now), 0.0).sum(-1).mean())
        elif name != "cache":
            pairs = zip(tree.leaves(ours[name]), tree.leaves(theirs), strict=True)
            terms += [_relative_error(*pair) for pair in pairs if pair[1].is_floating_point()]
    return torch.stack(terms).sum()


def _relative_error(ours: Tensor, theirs: Tensor) -> Float[Tensor, ""]:
    """So that a critic whose values are in the hundreds does not drown the policy."""
    size = theirs[theirs > ILLEGAL].square().median()
    return (ours - theirs).square().mean() / size.clamp_min(1)


def trainable_action(output: Output) -> Tensor:
    """A continuous action, with the gradient of its Gaussian's mean, which clipping would cut off."""
    action = as_tensor(output.action)
    if output.mean is None:
        return action
    return action.detach() + (output.mean - output.mean.detach()).view_as(action)
