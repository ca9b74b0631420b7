"""Recordings on disk: a folder of immutable safetensors shards and a manifest.

A shard appears whole or not at all, and holds a checksum for each of its columns. The manifest is
written when a recording starts and again when it ends, so a killed run leaves a folder that reads.
"""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mechrl.core import tree
from mechrl.core.files import PathLike, replacing, require_readable
from mechrl.core.tree import Tree
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.rollout import Rollout, row_bytes

FORMAT_VERSION = 1
MANIFEST, LOCK = "manifest.json", ".lock"
# Rows are written as they come and read in the order of two columns: episode and step for play,
# and this one, twice, for a copy of a rollout.
ROW = "row"
SHARD_BYTES, SHARD_ROWS = 32_000_000, 32_768


class DamagedRecordingError(ValueError):
    """A file of a recording is missing or does not match its checksum."""


def open_rollout(path: PathLike, *, surplus: bool = False) -> Rollout:
    """Open a recording without reading its activations. An unfinished one gives what it has.

    Episodes run side by side, so a few steps beyond those asked for may be stored: the `surplus`.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    shards = Shards(folder, _count_shards(folder, manifest))
    if not shards.count:
        raise ValueError(f"The recording in {folder} was stopped before it had written a shard.")
    major, minor = (
        [shards.read(shard, name).clone() for shard in range(shards.count)]
        for name in manifest["order"]
    )
    sizes = torch.tensor([len(part) for part in major])
    stored = time_order(torch.cat(major), torch.cat(minor))
    stored = stored[: manifest["steps"] if manifest["complete"] and not surplus else None]
    columns = {
        name: DiskColumn(shards, name, sizes.cumsum(0) - sizes, stored, **_row_type(*row))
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


@dataclass(eq=False)
class Shards:
    """A recording's shards. Each column of each is checked the first time that it is read."""

    folder: Path
    count: int
    _checked: set[tuple[int, str]] = field(default_factory=set)

    def read(self, shard: int, name: str) -> Tensor:
        """A column of one shard, mapped into memory for as long as the tensor lives."""
        path = _shard_path(self.folder, shard)
        try:
            with safe_open(path, framework="pt") as file:
                column, expected = file.get_tensor(name), (file.metadata() or {}).get(name)
        except (SafetensorError, FileNotFoundError) as error:
            raise DamagedRecordingError(f"The shard {path} cannot be read: {error}") from error
        if (shard, name) not in self._checked and _checksum(column) != expected:
            raise DamagedRecordingError(f"The shard {path} is damaged: {name} fails its checksum.")
        self._checked.add((shard, name))
        return column


@dataclass(frozen=True, eq=False)
class DiskColumn:
    """A column across all shards. `stored` gives each row's position in the order of writing."""

    shards: Shards
    name: str
    starts: Tensor
    stored: Tensor
    row_shape: torch.Size
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.stored), *self.row_shape])

    def __getitem__(self, rows: Any) -> Tensor:
        positions, order = self.stored[rows].sort()
        gathered = torch.empty(len(order), *self.row_shape, dtype=self.dtype)
        owners = torch.searchsorted(self.starts, positions, right=True) - 1
        shards, counts = (part.tolist() for part in owners.unique_consecutive(return_counts=True))
        for shard, at, into in zip(
            shards, positions.split(counts), order.split(counts), strict=True
        ):
            gathered[into] = self.shards.read(shard, self.name)[at - self.starts[shard]]
        return gathered


class ShardWriter:
    """Appends rows to the recording in a folder. Use `writing` to get one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
        self.shards = _count_shards(folder, self.manifest) if self.manifest else 0
        self._pending: list[Mapping[str, Tensor]] = []
        self._pending_rows = self._shard_rows = 0

    def begin(
        self,
        first: Mapping[str, Tensor],
        trees: Mapping[str, Tree],
        settings: Mapping[str, Any],
        steps: int,
        stored: int = 0,
    ) -> None:
        """Check that what is not yet `stored` will fit, and write the manifest."""
        bytes_per_row = sum(column[0].nbytes for column in first.values())
        needed, free = bytes_per_row * (steps - stored), shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(
                f"{steps - stored:,} steps need {needed / 1e9:,.2f} GB, but the disk that holds "
                f"{self.folder} has {free / 1e9:,.2f} GB free. Record fewer steps or sites, or "
                "use pool=True or dtype=torch.float16."
            )
        self._shard_rows = min(max(SHARD_BYTES // bytes_per_row, 1), SHARD_ROWS)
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
        self._pending.append(rows)
        self._pending_rows += len(rows["episode"])
        if self._pending_rows >= self._shard_rows:
            self._flush()

    def finish(self, steps: int) -> None:
        self._flush()
        self._write_manifest(steps=int(steps), complete=True)

    def _flush(self) -> None:
        if not self._pending:
            return
        columns = tree.concatenate(self._pending)
        checksums = {name: _checksum(column) for name, column in columns.items()}
        with replacing(_shard_path(self.folder, self.shards)) as temporary:
            temporary.write_bytes(save(columns, metadata=checksums))
        self.shards += 1
        self._pending, self._pending_rows = [], 0

    def _write_manifest(self, **entries: Any) -> None:
        self.manifest |= entries | {"shards": self.shards}
        with replacing(self.folder / MANIFEST) as temporary:
            temporary.write_text(json.dumps(self.manifest, indent=1), encoding="utf-8")


@contextmanager
def writing(path: PathLike, *, resume: bool) -> Iterator[ShardWriter]:
    """Sole access to a folder that is new, empty or, with `resume`, a recording."""
    folder = Path(path)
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
        yield ShardWriter(folder)


def _shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:06}.safetensors"


def _count_shards(folder: Path, manifest: Mapping[str, Any]) -> int:
    """Shards are numbered without gaps, so one that is missing is named when it is read."""
    numbers = [int(path.stem[-6:]) for path in folder.glob(f"shard-{'[0-9]' * 6}.safetensors")]
    return max(manifest["shards"], max(numbers, default=-1) + 1)


def _checksum(column: Tensor) -> str:
    content = zlib.crc32(column.reshape(-1).view(torch.uint8).numpy().data)
    return f"{column.dtype} {list(column.shape)} crc32 {content:08x}"


def _row_type(dtype: str, shape: Sequence[int]) -> dict[str, Any]:
    return {"dtype": getattr(torch, dtype.removeprefix("torch.")), "row_shape": torch.Size(shape)}


def _with_tuples(skeleton: Tree) -> Tree:
    """JSON has only lists."""
    if isinstance(skeleton, dict):
        return {key: _with_tuples(part) for key, part in skeleton.items()}
    return tuple(map(_with_tuples, skeleton)) if isinstance(skeleton, list) else skeleton
