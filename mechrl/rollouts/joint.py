"""Several teammates' actions as one tensor, so that a team plays as one agent does."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn import functional

from mechrl.core.inputs import as_tensor

Space: TypeAlias = spaces.Space[Any]
ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)


class JointSpace:
    """The teammates' action spaces side by side.

    A joint action is [batch, teammate, ...] where the teammates' actions have one shape, and flat
    otherwise. In a `mixed` team, of discrete and continuous teammates, the discrete ones are one-hot.
    """

    def __init__(self, own: Mapping[str, Space]) -> None:
        for name, space in own.items():
            if not isinstance(space, ACTION_SPACES):
                raise TypeError(
                    f"{name}'s actions are {space}. Discrete, MultiDiscrete, MultiBinary and Box "
                    "spaces can be played."
                )
        self.own = dict(own)
        boxes = [isinstance(space, spaces.Box) for space in own.values()]
        self.discrete, self.mixed = not any(boxes), any(boxes) and not all(boxes)
        self.widths = [
            spaces.flatdim(space) if self.mixed else _shape(space).numel() for space in own.values()
        ]
        shapes = {_shape(space) for space in own.values()}
        is_even = len(shapes) == 1 and not self.mixed
        self.shape = (len(own), *shapes.pop()) if is_even else (sum(self.widths),)

    def space(self) -> Space:
        if self.discrete:
            counts = np.concatenate([choices(space) for space in self.own.values()])
            return spaces.MultiDiscrete(counts.reshape(self.shape))
        boxes: list[Any] = [spaces.flatten_space(space) for space in self.own.values()]
        low, high = (
            np.concatenate([getattr(box, end) for box in boxes]).reshape(self.shape)
            for end in ("low", "high")
        )
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def join(self, actions: Mapping[str, Any]) -> Shaped[Tensor, "batch *joint"]:
        parts = [as_tensor(actions[name]) for name in self.own]
        if self.mixed:
            parts = list(map(encode, self.own.values(), parts))
        flat = torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)
        return flat.reshape(-1, *self.shape)

    def split(self, joint: Shaped[Tensor, "batch *joint"]) -> dict[str, Tensor]:
        if tuple(joint.shape[1:]) != self.shape:
            raise ValueError(
                f"This team's actions have rows of shape {self.shape}, but got {tuple(joint.shape)}."
            )
        parts = zip(self.own.items(), joint.flatten(1).split(self.widths, dim=1), strict=True)
        return {
            name: _decode(space, part) if self.mixed else part.reshape(-1, *_shape(space))
            for (name, space), part in parts
        }


def choices(space: Space) -> list[int]:
    """How many choices each part of a discrete action has."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [int(space.n)] if isinstance(space, spaces.Discrete) else [2] * _shape(space).numel()


def encode(space: Space, action: Shaped[Tensor, "batch *parts"]) -> Float[Tensor, "batch entry"]:
    """An action as a critic reads it: flat, and one-hot where it is a choice."""
    flat = action.reshape(action.shape[0], -1)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return flat if flat.is_floating_point() else flat.float()
    parts = zip(flat.long().unbind(1), choices(space), strict=True)
    return torch.cat([functional.one_hot(part, count) for part, count in parts], dim=1).float()


def _decode(space: Space, flat: Float[Tensor, "batch entry"]) -> Tensor:
    if isinstance(space, spaces.MultiBinary):
        flat = flat.round().long()
    elif not isinstance(space, spaces.Box):
        flat = torch.stack([part.argmax(1) for part in flat.split(choices(space), dim=1)], dim=1)
    return flat.reshape(-1, *_shape(space))


def _shape(space: Space) -> torch.Size:
    return torch.Size(space.shape or ())
