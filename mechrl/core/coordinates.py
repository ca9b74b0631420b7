"""Edits that set some of a site's coordinates and leave the others as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.core.edits import Ablate, Edit, Rows, When
from mechrl.core.inputs import Context, as_tensor
from mechrl.core.sites import Site, SiteInfo


class Clamp(Edit):
    """Hold the coordinate along a Direction at `value`, or hold a unit: `Site("fc")[3]`.

    The value is in the site's own units, as `direction.coordinates` gives them; a subspace takes one
    for each of its vectors. A direction with one entry per channel is held at every position.
    """

    def __init__(
        self, what: Direction | Site | str, value: Any, *, carry: bool = False, when: When = None
    ) -> None:
        self.direction = what if isinstance(what, Direction) else None
        site = what.site if isinstance(what, Direction) else what
        super().__init__(site, lambda rows: rows, carry=carry, when=when)
        self.value, self._units = as_tensor(value), Ablate(site, value)

    def check(self, info: SiteInfo) -> None:
        if self.direction is None:
            return self._units.check(info)
        require_fit(self.direction, info)
        self._held(self.direction, info)
        return None

    def _held(self, direction: Direction, info: SiteInfo) -> Float[Tensor, "*position rank"]:
        if self.value.shape not in ((), (len(direction.basis),)):
            raise ValueError(
                f"Clamp at {self.site} needs one number, or one for each of the direction's "
                f"{len(direction.basis)} vectors, but got shape {tuple(self.value.shape)}."
            )
        return self.value

    def _transform(self, part: Rows, info: SiteInfo, context: Context) -> Rows:
        if self.direction is None:
            return self._units._transform(part, info, context)
        edited = _floating(part).clone(memory_format=torch.contiguous_format)
        vectors = _as_vectors(edited, self.direction, info)
        basis = self.direction.basis.flatten(1).to(edited)
        missing = self._held(self.direction, info).to(edited) - vectors @ basis.T
        vectors.add_(missing @ basis)
        return edited


class Project(Clamp):
    """Remove all variation along a Direction or within a subspace.

    The coordinates are held at zero, or at those of `mean`: one row of the site, or a batch of rows
    to average, such as `rollout[site]`. Zero may be far from anything that the agent has seen.
    """

    def __init__(
        self, direction: Direction, mean: Any = None, *, carry: bool = False, when: When = None
    ) -> None:
        if not isinstance(direction, Direction):
            raise TypeError(
                f"Project takes a Direction, but got {type(direction).__name__}. "
                "Make one with Direction.along(site, vector)."
            )
        super().__init__(direction, 0.0, carry=carry, when=when)
        self.mean = None if mean is None else _floating(as_tensor(mean))
        self._coordinates: dict[torch.Size, Tensor] = {}

    def _held(self, direction: Direction, info: SiteInfo) -> Float[Tensor, "*position rank"]:
        if self.mean is None:
            return self.value
        if info.shape not in self._coordinates:
            vectors = _mean_vectors(self.mean, direction, info)
            self._coordinates[info.shape] = vectors @ direction.basis.flatten(1).to(vectors).T
        return self._coordinates[info.shape]


class Write(Edit):
    """Set a site at one position: `Write("conv3", 5.5, at=(2, 4), channel=7)`.

    `at` indexes the axes other than the channels', wherever the network keeps those. Without
    `channel`, `value` is one number for all channels or one for each.
    """

    def __init__(
        self,
        site: str,
        value: Any,
        *,
        at: int | Sequence[int],
        channel: int | None = None,
        carry: bool = False,
        when: When = None,
    ) -> None:
        super().__init__(site, lambda rows: rows, carry=carry, when=when)
        self.value, self.channel = as_tensor(value), channel
        self.at: list[Any] = as_tensor(at).reshape(-1).tolist()

    def check(self, info: SiteInfo) -> None:
        if len(self.at) != len(info.shape) - 1 or self.site.index is not None:
            raise ValueError(
                f"Write needs a whole site, and an index in at= for each axis but the channels'. "
                f"It got at={tuple(self.at)} for {self.site}, of shape {tuple(info.shape)}."
            )
        self._narrowed(info).check(info)

    def apply(self, rows: Rows, info: SiteInfo, context: Context) -> Rows:
        return self._narrowed(info).apply(rows, info, context)

    def _narrowed(self, info: SiteInfo) -> Ablate:
        index = self.at.copy()
        index.insert(info.channel_axis, slice(None) if self.channel is None else self.channel)
        return Ablate(self.site[tuple(index)], self.value)


def require_fit(direction: Direction, info: SiteInfo) -> None:
    """Raise unless the direction has an entry for each of the site's, or one for each channel."""
    shape = direction.basis.shape[1:]
    if shape != info.shape and shape != info.shape[info.channel_axis :][:1]:
        raise ValueError(
            f"A direction at {info.name!r} needs the shape {tuple(info.shape)}, or one entry per "
            f"channel, but has shape {tuple(shape)}."
        )


def _as_vectors(
    rows: Rows, direction: Direction, info: SiteInfo
) -> Float[Tensor, "batch *position entry"]:
    """A view of contiguous rows, with what the direction spans on the last axis."""
    if direction.basis.shape[1:] == info.shape:
        return rows.view(len(rows), -1)
    return rows.movedim(info.channel_axis + 1, -1)


def _mean_vectors(mean: Tensor, direction: Direction, info: SiteInfo) -> Tensor:
    if info.shape in (mean.shape, mean.shape[1:]):
        return _as_vectors(mean.reshape(-1, *info.shape).mean(0, keepdim=True), direction, info)
    if direction.basis.shape[1:] in (mean.shape, mean.shape[1:]):  # From a pooled recording.
        return mean.reshape(-1, mean.shape[-1]).mean(0)
    raise ValueError(
        f"Project at {info.name!r} needs mean= to be a row of shape {tuple(info.shape)}, or a batch "
        f"of them, but got shape {tuple(mean.shape)}."
    )


def _floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()
