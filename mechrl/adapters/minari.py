"""Minari's offline datasets as rollouts."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import minari  # type: ignore[import-untyped]
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage, is_image_space  # type: ignore[import-untyped]
from minari.storage.datasets_root_dir import get_dataset_path  # type: ignore[import-untyped]
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import require_memory
from mechrl.core.files import PathLike
from mechrl.core.inputs import as_tensor
from mechrl.core.tree import Tree
from mechrl.rollouts import storage
from mechrl.rollouts.environments import KEEP_OBSERVATIONS
from mechrl.rollouts.rollout import Rollout, row_bytes, skeleton


def from_minari(dataset: minari.MinariDataset | str, *, path: PathLike | None = None) -> Rollout:
    """A dataset, or the id of one on this machine, as a rollout. `mechrl.replay` adds activations.

    Each episode's last observation, on which no action was taken, is left out, as is text. With
    `path`, episodes are streamed to that folder one at a time.
    """
    dataset = _open_local(dataset) if isinstance(dataset, str) else dataset
    _require_usable(dataset)
    steps, episodes = int(dataset.total_steps), dataset.iterate_episodes()
    first = next(episodes)
    trees = {"obs": skeleton("obs", _observations(first.observations, dataset.observation_space))}
    spec = dataset.env_spec
    settings = {"dataset": dataset.id, "env": spec.id if spec else ""}
    if spec and all(wrapper.name in KEEP_OBSERVATIONS for wrapper in spec.additional_wrappers):
        settings["obs_of"] = spec.id
    parts = _numbered(_columns(episode, dataset) for episode in chain([first], episodes))
    if path is not None:
        return storage.write(path, parts, trees, settings, steps)
    shapes = _columns(first, dataset)
    size = steps * sum(map(row_bytes, shapes.values()))
    require_memory(size, f"Reading {steps:,} steps", "Stream them to disk with path=.")
    columns = {name: x.new_empty(steps, *x.shape[1:]) for name, x in shapes.items()}
    for rows, part in parts:
        for name, column in columns.items():
            column[rows] = part[name]
    return Rollout(columns, trees, settings)


def _open_local(dataset_id: str) -> minari.MinariDataset:
    folder = get_dataset_path(dataset_id) / "data"
    if not folder.is_dir():
        raise FileNotFoundError(
            f"There is no Minari dataset in {folder.parent}, and mechrl downloads none. Fetch it "
            f"with minari.download_dataset({dataset_id!r})."
        )
    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
        raise ValueError(
            f"{dataset_id} does not state its spaces, so Minari would run the code that it names to "
            "find them. If you trust it, pass minari.load_dataset(id) instead of the id."
        )
    return minari.load_dataset(dataset_id, download=False)


def _require_usable(dataset: minari.MinariDataset) -> None:
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"Expected a MinariDataset or its id, but got {type(dataset).__name__}.")
    if not dataset.total_episodes:
        raise ValueError(f"{dataset.id} has no episodes.")
    if dataset.action_space.shape is None:
        raise ValueError(
            f"A rollout's actions are one array, but those of {dataset.id} are "
            f"{dataset.action_space}. Flatten them and use mechrl.Rollout.from_tensors."
        )
    has_pictures = any(map(is_image_space, tree.leaves(_plain(dataset.observation_space))))
    if has_pictures and dataset.storage.jpeg_encoding:
        warnings.warn(
            f"{dataset.id} stores its frames as JPEG, so they differ from what the agent saw. "
            "Collect with jpeg_encoding=False for exact ones.",
            stacklevel=3,
        )


def _plain(space: spaces.Space[Any]) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: _plain(part) for key, part in space.items()}
    return tuple(map(_plain, space)) if isinstance(space, spaces.Tuple) else space


def _observations(stored: Any, space: spaces.Space[Any]) -> Tree:
    if isinstance(space, spaces.Dict):
        numeric = {key: part for key, part in space.items() if not isinstance(part, spaces.Text)}
        return {key: _observations(stored[key], part) for key, part in numeric.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_observations, stored, space))
    if space.shape is None:
        raise ValueError(f"Observations must be arrays, or dicts or tuples of them, not {space}.")
    return as_tensor(np.asarray(stored[:-1], dtype=space.dtype))


def _columns(episode: Any, dataset: minari.MinariDataset) -> dict[str, Tensor]:
    steps, space = len(episode.rewards), dataset.action_space
    # Discrete actions count from 0 in a rollout.
    actions = np.asarray(episode.actions, dtype=space.dtype) - getattr(space, "start", 0)
    arrays = {
        "episode": np.full(steps, episode.id, dtype=np.int64),
        "step": np.arange(steps),
        "actions": actions if isinstance(space, spaces.Box) else actions.astype(np.int64),
        "rewards": np.asarray(episode.rewards, dtype=np.float64),
        "terminated": np.asarray(episode.terminations, dtype=bool),
        "truncated": np.asarray(episode.truncations, dtype=bool),
    }
    if len(masks := (episode.infos or {}).get("action_mask", ())) == steps + 1:
        arrays["mask"] = np.asarray(masks[:-1], dtype=bool)
    columns = {name: as_tensor(array) for name, array in arrays.items()}
    columns |= tree.named_leaves(
        "obs", _observations(episode.observations, dataset.observation_space)
    )
    for name, column in columns.items():
        if len(column) != steps:
            raise ValueError(
                f"Episode {episode.id} of {dataset.id} has {steps} rewards, and its {name} do not "
                "match. Minari stores one action for each reward, and one more observation."
            )
    return columns


def _numbered(
    episodes: Iterator[Mapping[str, Tensor]],
) -> Iterator[tuple[Tensor, Mapping[str, Tensor]]]:
    start = 0
    for columns in episodes:
        yield start + columns["step"], columns
        start += len(columns["step"])
