"""Where the picture is in an observation."""

from collections.abc import Sequence
from typing import TypeAlias

from jaxtyping import Shaped
from torch import Tensor

# The axes of one row that run down and across its picture.
Axes: TypeAlias = tuple[int, int]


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
