"""Stretches of play with their gradients, which the losses read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.selftalk.channel import SelfTalk, State


@dataclass(frozen=True, eq=False)
class Trajectory:
    """What the agent saw, heard and returned, with axes [step, batch] in every tensor."""

    obs: Tree
    heard: Float[Tensor, "step batch word"]
    output: Output

    @classmethod
    def of(cls, steps: Sequence[tuple[Tree, State, Output]]) -> "Trajectory":
        """From each step's `(obs, state, talk(obs, state))`, for a loop that acts with gradients."""
        rows = [(obs, state["message"], output.parts()) for obs, state, output in steps]
        obs, heard, parts = tree.map_leaves(lambda *leaves: torch.stack(leaves), *rows)
        return cls(obs, heard, Output(**parts))

    @property
    def shape(self) -> torch.Size:
        return self.heard.shape[:2]

    @property
    def memory(self) -> Tree:
        return self.output.state["memory"]

    @property
    def first(self) -> Bool[Tensor, "step batch"]:
        """The steps that begin an episode. Only there is nothing heard."""
        return ~self.heard.any(-1)

    def flags(self, name: str, given: Any) -> Bool[Tensor, "step batch"]:
        return _flags(name, given, self.shape).to(self.heard.device)


def unroll(
    talk: SelfTalk,
    obs: Tree,
    state: State | None = None,
    *,
    first: Bool[Tensor, "step batch"] | None = None,
    rollbacks: Bool[Tensor, "step batch"] | None = None,
) -> Trajectory:
    """Replay observations of shape [step, batch, ...] with gradients.

    `state` is the state before the first of them; by default, the initial one. `first` marks the steps
    whose observation begins an episode, and `rollbacks` those before which the memory was rolled back
    while acting.
    """
    obs = talk.placed(tree.map_leaves(as_tensor, obs))
    shape = tree.leaves(obs)[0].shape[:2]
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"unroll() needs the axes [step, batch, ...], but got {tuple(shape)}.")
    state = talk.initial_state(shape[1]) if state is None else state
    changes = [
        (change, _flags(name, given, shape))
        for name, change, given in (
            ("first", talk.reset, first),
            ("rollbacks", talk.roll_back, rollbacks),
        )
        if given is not None
    ]
    steps = []
    for step in range(shape[0]):
        for change, flags in changes:
            state = change(state, flags[step]) if flags[step].any() else state
        seen = tree.take(obs, step)
        output = talk(seen, state)
        steps.append((seen, state, output))
        state = output.state
    return Trajectory.of(steps)


def _flags(name: str, given: Any, shape: torch.Size) -> Bool[Tensor, "step batch"]:
    flags = as_tensor(given)
    if flags.shape != shape:
        raise ValueError(
            f"{name}= needs the shape [step, batch], which is {tuple(shape)}, but has "
            f"{tuple(flags.shape)}."
        )
    return flags.bool()
