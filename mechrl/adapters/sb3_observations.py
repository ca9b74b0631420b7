"""What Stable-Baselines3's vector wrappers do to an observation, done inside the step instead."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from mechrl.adapters import inert_pickle
from mechrl.core.files import PathLike
from mechrl.core.tree import Tree

# A part of a dict observation, or None for an observation that is one array.
Key: TypeAlias = str | None


def parts_of(whole: Any) -> dict[Key, Any]:
    return dict(whole) if isinstance(whole, Mapping) else {None: whole}


def map_parts(fn: Callable[[Key, Any], Any], whole: Any) -> Any:
    mapped = {key: fn(key, part) for key, part in parts_of(whole).items()}
    return mapped.get(None, mapped)


class Statistics(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    clip: float


def read_statistics(source: Any) -> dict[Key, Statistics]:
    """A frozen copy of the observation statistics in a VecNormalize, or in a file that it saved."""
    if isinstance(source, VecNormalize):
        return _statistics(vars(source), vars)
    if not isinstance(source, str | Path):
        raise TypeError(f"vecnormalize= is a VecNormalize, its file or False, but got {source!r}.")
    try:
        saved = inert_pickle.loads(Path(source).expanduser().read_bytes())
        return _statistics(saved.state, lambda moments: moments.state)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{source} is damaged, or was not written by VecNormalize.save(): {error}."
        ) from error


def _statistics(fields: Any, fields_of: Callable[[Any], Any]) -> dict[Key, Statistics]:
    if not fields["norm_obs"]:
        return {}
    found = {}
    for key, moments in parts_of(fields["obs_rms"]).items():
        mean, variance = (np.array(fields_of(moments)[name], float) for name in ("mean", "var"))
        found[key] = Statistics(
            mean, np.sqrt(variance + fields["epsilon"]), fields["clip_obs"] + 0.0
        )
    chosen = fields.get("norm_obs_keys") or found
    return {key: found[key] for key in chosen}


def image_keys(space: spaces.Space[Any]) -> set[Key]:
    """The parts of a policy's observation that VecTransposeImage could have produced."""
    parts = parts_of(space).items()
    return {key for key, part in parts if is_image_space(part) and np.argmin(part.shape) == 0}


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """From an observation as the environment gives it to one in the policy's `space`."""

    space: spaces.Space[Any]
    transposed: Collection[Key]
    constants: Mapping[Key, tuple[Tensor, Tensor, float]]

    @classmethod
    def fit(
        cls,
        space: spaces.Space[Any],
        transposed: Collection[Key],
        statistics: Mapping[Key, Statistics],
        source: PathLike,
    ) -> "Preprocessing":
        shapes = {key: part.shape for key, part in parts_of(space).items()}
        constants = {}
        for key, (mean, std, clip) in statistics.items():
            repeats = _repeats(mean.shape, shapes.get(key))
            if repeats is None:
                raise ValueError(
                    f"{source} has statistics of shape {mean.shape} for {key or 'the observation'}, "
                    f"but the policy observes {space}. Pass this run's own as vecnormalize=."
                )
            centre, scale = (torch.tensor(np.tile(x, repeats)).float() for x in (mean, std))
            constants[key] = centre, scale, clip
        return cls(space, transposed, constants)

    def example(self) -> Tree:
        def zeros(key: Key, part: Any) -> np.ndarray:
            row = np.zeros((1, *part.shape), part.dtype)
            return np.moveaxis(row, 1, -1) if key in self.transposed else row

        return map_parts(zeros, self.space)

    def __call__(self, obs: Tree) -> Tree:
        return map_parts(self._prepare, obs)

    def _prepare(self, key: Key, part: Tensor) -> Tensor:
        if key in self.transposed:
            part = part.permute(0, 3, 1, 2)
        if key not in self.constants:
            return part
        mean, std, clip = self.constants[key]
        return ((part - mean.to(part.device)) / std.to(part.device)).clamp(-clip, clip)


def _repeats(frame: tuple[int, ...], stack: tuple[int, ...] | None) -> list[int] | None:
    """How often statistics of one frame repeat along each axis, where frames were then stacked."""
    if stack is None or len(frame) != len(stack) or 0 in frame:
        return None
    counts = [divmod(whole, part) for whole, part in zip(stack, frame, strict=True)]
    return None if any(rest for _, rest in counts) else [count for count, _ in counts]
