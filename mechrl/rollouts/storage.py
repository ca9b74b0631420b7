"""Recordings on disk: a folder of immutable safetensors shards and a manifest.

The manifest is written when a recording starts and again when it ends, so a killed run leaves a folder
that reads. A worker's shards wait in a folder of their own until the process that holds the lock
adopts them, so work that is done twice is stored once.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from jaxtyping import Int
from torch import Tensor

from mechrl.core.files import PathLike, replacing, require_readable
from mechrl.core.tree import Tree
from mechrl.rollouts.rollout import Rollout, row_bytes
from mechrl.rollouts.shards import (
    DamagedRecordingError,
    DiskColumn,
    Shards,
    ShardWriter,
    count_shards,
)

FORMAT_VERSION = 1
MANIFEST, LOCK, STAGING = "manifest.json", ".lock", ".workers"
# Rows are written as they come and read in the order of two columns: episode and step for play,
# and this one, twice, for a copy of a rollout.
ROW = "row"
SHARD_BYTES, SHARD_ROWS = 32_000_000, 32_768


def open_rollout(path: PathLike, *, surplus: bool = False) -> Rollout:
    """Open a recording without reading its activations. An unfinished one gives what it has.

    Episodes run side by side, so a few steps beyond those asked for may be stored: the `surplus`.
    """
    folder = Path(path).absolute()
    manifest = read_manifest(folder)
    shards = Shards(folder, count_shards(folder, manifest["shards"]))
    if not shards.count:
        raise ValueError(f"The recording in {folder} was stopped before it had written a shard.")
    stored, starts = _in_order(shards, manifest["order"])
    stored = stored[: manifest["steps"] if manifest["complete"] and not surplus else None]
    columns = {
        name: DiskColumn(shards, name, starts, stored, **_row_type(*row))
        for name, row in manifest["columns"].items()
        if name != ROW
    }
    trees = {name: _with_tuples(part) for name, part in manifest["trees"].items()}
    return Rollout(columns, trees, manifest["settings"] | {"complete": manifest["complete"]})


def save_rollout(rollout: Rollout, path: PathLike) -> Rollout:
    """Copy a rollout, or a part of one, to a new folder, and open the copy."""
    rollout = rollout.apart()
    spans = rollout.spans(sum(map(row_bytes, rollout.columns.values())))
    every_row = torch.arange(len(rollout))
    parts = (
        (every_row[s], {name: rollout[s].read(name) for name in rollout.columns}) for s in spans
    )
    return write(path, parts, rollout.trees, rollout.settings, len(rollout))


def write(
    path: PathLike,
    parts: Iterable[tuple[Tensor, Mapping[str, Tensor]]],
    trees: Mapping[str, Tree],
    settings: Mapping[str, Any],
    steps: int,
) -> Rollout:
    """Write a new recording from parts in any order, each with the numbers of its rows."""
    with writing(path, resume=False) as writer:
        for rows, part in parts:
            if not writer.manifest:
                writer.begin({**part, ROW: rows}, trees, settings, steps)
            writer.append({**part, ROW: rows})
        writer.finish(steps)
    return open_rollout(path)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no mechrl recording: {MANIFEST} is missing.")
    try:
        manifest = json.loads(path.read_bytes())
        require_readable(manifest["format_version"], FORMAT_VERSION, path)
        return dict(manifest)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise DamagedRecordingError(f"{path} is damaged: {error}") from error


class Writer:
    """Appends rows to the recording in a folder. Use `writing` to get one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
        self.shards = ShardWriter(folder, count_shards(folder, self.manifest.get("shards", 0)))

    def begin(
        self,
        first: Mapping[str, Tensor],
        trees: Mapping[str, Tree],
        settings: Mapping[str, Any],
        steps: int,
        stored: int = 0,
    ) -> None:
        """Check that what is not yet `stored` will fit, and write the manifest."""
        bytes_per_row = sum(map(row_bytes, first.values()))
        needed, free = bytes_per_row * (steps - stored), shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(
                f"{steps - stored:,} steps need {needed / 1e9:,.2f} GB, but the disk that holds "
                f"{self.folder} has {free / 1e9:,.2f} GB free. Record fewer steps or sites, or "
                "use pool=True or dtype=torch.float16."
            )
        self.shards.rows_per_shard = min(max(SHARD_BYTES // bytes_per_row, 1), SHARD_ROWS)
        columns = {name: [str(x.dtype), list(x.shape[1:])] for name, x in first.items()}
        self._write_manifest(
            format_version=FORMAT_VERSION,
            settings=dict(settings),
            columns=columns,
            trees=dict(trees),
            steps=int(steps),
            order=[ROW, ROW] if ROW in first else ["episode", "step"],
            complete=False,
        )

    def append(self, rows: Mapping[str, Tensor]) -> None:
        self.shards.append(rows)

    def packer(self) -> Callable[[Iterable[Mapping[str, Tensor]]], tuple[Path, int]]:
        """A function with which a worker writes its own shards, for `adopt` to take."""
        (self.folder / STAGING).mkdir(exist_ok=True)
        return partial(_stage, self.folder / STAGING, self.shards.rows_per_shard)

    def adopt(self, staged: tuple[Path, int]) -> None:
        self.shards.take_over(*staged)
        shutil.rmtree(staged[0])

    def finish(self, steps: int) -> None:
        self.shards.flush()
        self._write_manifest(steps=int(steps), complete=True)

    def _write_manifest(self, **entries: Any) -> None:
        self.manifest |= entries | {"shards": self.shards.count}
        with replacing(self.folder / MANIFEST) as temporary:
            temporary.write_text(json.dumps(self.manifest, indent=1), encoding="utf-8")


@contextmanager
def writing(path: PathLike, *, resume: bool) -> Iterator[Writer]:
    """Sole access to a folder that is new, empty or, with `resume`, a recording."""
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    taken = any(not entry.name.startswith(".") for entry in folder.iterdir())
    if taken and not (resume and (folder / MANIFEST).exists()):
        raise FileExistsError(f"{folder} already holds other files. Choose a new or empty folder.")
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise RuntimeError(f"Another run is writing to {folder}.") from error
    with lock:
        for left_by_a_killed_run in folder.glob(".*.partial.*"):
            left_by_a_killed_run.unlink()
        shutil.rmtree(folder / STAGING, ignore_errors=True)  # It would count against the disk.
        try:
            yield Writer(folder)
        finally:  # A worker that was given up on may still be writing there.
            shutil.rmtree(folder / STAGING, ignore_errors=True)


def _stage(
    staging: Path, rows_per_shard: int, rows: Iterable[Mapping[str, Tensor]]
) -> tuple[Path, int]:
    """In a worker: write shards to a new folder, and return it with their number."""
    if not staging.is_dir():
        raise FileNotFoundError(
            f"A worker cannot see {staging.parent}. Workers write their own shards, so path= must "
            "be on a file system that all of them share, under the same name."
        )
    shards = ShardWriter(staging / uuid.uuid4().hex, 0, rows_per_shard)
    shards.folder.mkdir()
    for each in rows:
        shards.append(each)
    shards.flush()
    return shards.folder, shards.count


def _in_order(shards: Shards, order: Sequence[str]) -> tuple[Int[Tensor, " row"], Tensor]:
    """Each row's position in the order of writing, and the position at which each shard starts."""
    major = [shards.read(shard, order[0]).clone() for shard in range(shards.count)]
    sizes = torch.tensor([len(part) for part in major])
    starts = sizes.cumsum(0) - sizes
    if order[0] == ROW:
        return torch.cat(major).argsort(), starts
    # An episode's steps count up from 0, so each row's place follows without a sort.
    lengths = torch.zeros(max(int(part.max()) for part in major) + 1, dtype=torch.long)
    for part in major:
        lengths.index_add_(0, part, torch.ones_like(part))
    firsts, stored = lengths.cumsum(0) - lengths, torch.full((int(sizes.sum()),), -1)
    for shard, (episode, start) in enumerate(zip(major, starts.tolist(), strict=True)):
        places = (firsts[episode] + shards.read(shard, "step")).clamp_max(len(stored) - 1)
        stored[places] = torch.arange(start, start + len(episode))
    if stored.min() < 0:
        raise DamagedRecordingError(f"{shards.folder} holds some steps twice, or lacks some.")
    return stored, starts


def _row_type(dtype: str, shape: Sequence[int]) -> dict[str, Any]:
    return {"dtype": getattr(torch, dtype.removeprefix("torch.")), "row_shape": torch.Size(shape)}


def _with_tuples(skeleton: Tree) -> Tree:
    """JSON has only lists."""
    if isinstance(skeleton, dict):
        return {key: _with_tuples(part) for key, part in skeleton.items()}
    return tuple(map(_with_tuples, skeleton)) if isinstance(skeleton, list) else skeleton
