"""Where the picture is in an observation."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from mechrl.core.errors import UnknownNameError

# The axes of one row that run down and across its picture.
Axes: TypeAlias = tuple[int, int]
# A picture with fewer cells than this along a side is taken for a grid of tiles, and not of pixels.
FEW_CELLS = 32


def picture_axes(shape: Sequence[int]) -> Axes | None:
    """The two neighbouring axes that are largest and most alike in length. A vector has none.

    The others are colours, features or stacked frames, before or after them.
    """
    if len(shape) < 2:
        return None
    first = max(
        reversed(range(len(shape) - 1)),
        key=lambda axis: min(shape[axis : axis + 2]) ** 2 / max(shape[axis : axis + 2]),
    )
    return first, first + 1


def checked_axes(shape: Sequence[int], axes: Axes | None) -> Axes | None:
    """The axes that a user gave, or else the likely ones."""
    if axes is None:
        return picture_axes(shape)
    if len(axes) != 2 or axes[0] == axes[1] or not all(0 <= axis < len(shape) for axis in axes):
        raise ValueError(
            f"axes= names two axes of one observation, of shape {tuple(shape)}, counted from 0, but "
            f"got {axes!r}."
        )
    return axes[0], axes[1]


def part_named(name: str | None, parts: Mapping[str, Tensor]) -> str:
    """The full name of a part of the observation. The default is the largest."""
    if name is None:
        return max(parts, key=lambda each: parts[each].numel())
    if name not in parts and f"obs.{name}" not in parts:
        raise UnknownNameError("part", name, parts)
    return name if name in parts else f"obs.{name}"


def box_masks(boxes: Shaped[Tensor, "*batch 4"], size: Sequence[int]) -> Bool[Tensor, "*batch y x"]:
    """The pixels that each (top, left, bottom, right) touches. A box of NaN has none."""
    top, left, bottom, right = boxes[..., None].unbind(-2)
    ys, xs = (torch.arange(length, device=boxes.device) for length in size)
    down = (ys + 1 > top) & (ys < bottom) & (top < bottom)
    across = (xs + 1 > left) & (xs < right) & (left < right)
    return down[..., :, None] & across[..., None, :]


def as_planes(
    rows: Shaped[Tensor, "batch *obs"], axes: Axes | None
) -> Shaped[Tensor, "batch plane y x"]:
    """Every channel of every frame as a plane. A vector is one plane with one line."""
    if axes is None:
        return rows.reshape(len(rows), 1, 1, -1)
    rows = rows.movedim((axes[0] + 1, axes[1] + 1), (-2, -1))
    return rows.reshape(len(rows), -1, *rows.shape[-2:])


def spread(
    maps: Shaped[Tensor, "batch y x"], shape: Sequence[int], axes: Axes | None
) -> Shaped[Tensor, "batch *obs"]:
    """A view that repeats each map in every channel and frame of an observation."""
    if axes is None:
        return maps.reshape(len(maps), *shape)
    maps = maps.reshape(len(maps), *[1] * (len(shape) - 2), *maps.shape[1:])
    return maps.movedim((-2, -1), (axes[0] + 1, axes[1] + 1)).expand(len(maps), *shape)
