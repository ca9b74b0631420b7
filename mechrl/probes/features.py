"""A site's activations as a matrix that is read a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import DivergedError, UnknownNameError, require_memory
from mechrl.engine.kernels import linear
from mechrl.rollouts.rollout import Column, Rollout

Read: TypeAlias = Literal["flat", "pooled", "position"]
Samples: TypeAlias = Int[Tensor, " sample"]
Matrix: TypeAlias = Float[Tensor, "sample feature"]

BATCH_ENTRIES = 2_000_000
# A matrix up to this size is kept between passes, and a larger one is read again for each.
KEPT_ENTRIES = 128_000_000
ROWS_FOR_ORIGIN = 256
# Up to this width the dual form saves nothing, however few the samples.
ALWAYS_NARROW = 512
# The principal subspace is found on this many samples for each of its dimensions.
SAMPLES_PER_COMPONENT = 5


def as_features(rows: Float[Tensor, "step *site"], read: Read, channel_axis: int) -> Matrix:
    """One sample per step, flattened or averaged over positions; or one per position."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float))
    if read == "flat" or rows.ndim <= 2:
        return rows.reshape(len(rows), -1)
    by_position = rows.movedim(channel_axis + 1, -1).flatten(1, -2)
    return by_position.mean(1) if read == "pooled" else by_position.flatten(0, 1)


class Features:
    """Samples of one or more columns side by side, with a rough mean (`origin`) taken off."""

    def __init__(
        self, name: str, columns: Sequence[Column], read: Read = "flat", channel_axis: int = 0
    ) -> None:
        if read not in get_args(Read):
            raise UnknownNameError("way to read a site", read, get_args(Read))
        self.name, self.columns, self.read, self.channel_axis = name, columns, read, channel_axis
        steps, self.shape = columns[0].shape[0], columns[0].shape[1:]
        if steps == 0:
            raise ValueError("The rollout has no steps: the mask or slice left none.")
        others = [size for axis, size in enumerate(self.shape) if axis != channel_axis]
        self.positions = torch.Size(others if read == "position" else [])
        self.count = steps * self.positions.numel()
        sample = self._of_steps(torch.linspace(0, steps - 1, min(steps, ROWS_FOR_ORIGIN)).long())
        self.width = sample.shape[1]
        # Taken as a difference from one row, so that a constant feature becomes exactly zero.
        self.origin = sample[0] + (sample - sample[0]).mean(0)
        self.description: str = read if len(self.shape) > 1 else "flat"

    @classmethod
    def of(
        cls, rollout: Rollout, site: str, read: Read = "flat", channel_axis: int | None = None
    ) -> "Features":
        """A recorded site, or "obs" for all of the observation."""
        is_tree = site in rollout.trees
        keys = tree.leaves(rollout.trees[site]) if is_tree else [rollout.site_column(site)]
        columns = [rollout.column(key) for key in keys]
        axis = rollout.channel_axis(keys[0]) if channel_axis is None else channel_axis
        return cls(site, columns, read, axis)

    def take(self, samples: Samples) -> Matrix:
        if not self.positions:
            return self._of_steps(samples).sub_(self.origin)
        each = self.positions.numel()
        steps, which = (samples // each).unique(return_inverse=True)
        return self._of_steps(steps)[which * each + samples % each].sub_(self.origin)

    def batches(self, samples: Samples | None = None) -> Iterator[tuple[Samples, Matrix]]:
        """The given samples, by default all, in order."""
        samples = torch.arange(self.count) if samples is None else samples
        for part in samples.split(self.batch_size):
            yield part, self.take(part)

    @property
    def batch_size(self) -> int:
        read_per_sample = sum(column.shape[1:].numel() for column in self.columns)
        # Products of matrices are slow on very few rows.
        return max(BATCH_ENTRIES * self.positions.numel() // read_per_sample, 512)

    def lift(self, weights: Float[Tensor, "*model feature"]) -> Float[Tensor, "*model feature"]:
        """Weights on these features as weights on the site's own."""
        return weights

    def require_finite(self, sums: Tensor) -> None:
        if not sums.isfinite().all():
            raise DivergedError(
                f"The activations at {self.name!r} hold a NaN or an infinity. Drop those steps with "
                "rollout[rows], or record the site again."
            )

    def _of_steps(self, steps: Tensor) -> Matrix:
        parts = [as_features(_rows(x, steps), self.read, self.channel_axis) for x in self.columns]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Components(Features):
    """Wide features in a basis of their leading principal subspace, which takes no labels to find.

    A penalty on weights is the same in any orthonormal basis, so with as many components as samples
    a probe is exactly what it would be on the features themselves: this is the dual form.
    """

    @torch.no_grad()
    def __init__(self, source: Features, count: int, seed: int) -> None:
        vars(self).update(vars(source))
        self.source, self.width = source, min(count, source.count)
        self.basis = _principal_subspace(source, self.width, seed)
        self._kept: Tensor | None = None
        kept, inside, total = [], 0.0, 0.0
        for _, x in source.batches():
            projected = linear(x, self.basis)
            inside, total = (
                inside + float(projected.square().sum()),
                total + float(x.square().sum()),
            )
            kept += [projected] if self.count * self.width <= KEPT_ENTRIES else []
        self._kept = torch.cat(kept) if kept else None
        if self.width < source.count:
            share = inside / total if total else 1.0
            self.description = f"{self.width:,} components ({share:.1%} of variance)"

    def take(self, samples: Samples) -> Matrix:
        if self._kept is None:
            return linear(self.source.take(samples), self.basis)
        return self._kept.index_select(0, samples)

    @property
    def batch_size(self) -> int:
        return self.source.batch_size if self._kept is None else BATCH_ENTRIES // self.width

    def lift(self, weights: Float[Tensor, "*model component"]) -> Float[Tensor, "*model feature"]:
        return weights.to(self.basis.dtype) @ self.basis


def narrowed(features: Features, most: int | None, seed: int = 0) -> Features:
    """`features` with no more columns than `most`, nor than they have samples."""
    width = _narrowed_width(features, most)
    return features if width == features.width else Components(features, width, seed)


def require_room(
    features: Features, most: int | None, folds: int, remedy: str = "Lower max_features."
) -> None:
    """Refuse features whose moments for each fold would not fit in memory, once `narrowed`."""
    size = 8 * (folds + 5) * _narrowed_width(features, most) ** 2
    require_memory(size, f"Probing {features.name}", remedy)


def _narrowed_width(features: Features, most: int | None) -> int:
    return min(features.width, most or features.width, max(features.count, ALWAYS_NARROW))


def _principal_subspace(source: Features, rank: int, seed: int) -> Float[Tensor, "rank feature"]:
    """A randomised range finder with one power iteration (Halko, Martinsson and Tropp, 2011)."""
    if rank == source.count:
        rows = source.take(torch.arange(rank))
        source.require_finite(rows)
        return _orthonormal(rows)
    generator, basis = torch.Generator().manual_seed(seed), None
    samples = torch.randperm(source.count, generator=generator)[
        : max(SAMPLES_PER_COMPONENT * rank, 2048)
    ]
    for _ in range(2):
        sketch = torch.zeros(rank, source.width, dtype=source.origin.dtype)
        for _, x in source.batches(samples.sort().values):
            mixing = (
                torch.randn(rank, len(x), generator=generator, dtype=x.dtype)
                if basis is None
                else linear(basis, x)
            )
            sketch += linear(mixing, x.T)
        source.require_finite(sketch)
        basis = _orthonormal(sketch)
    return sketch if basis is None else basis


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T.contiguous()


def _rows(column: Column, steps: Tensor) -> Tensor:
    return column.index_select(0, steps) if isinstance(column, Tensor) else column[steps]
