"""The safetensors files of a recording. Each appears whole or not at all, and is never changed."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mechrl.core import tree
from mechrl.core.files import replacing


class DamagedRecordingError(ValueError):
    """A file of a recording is missing or does not match its checksum."""


@dataclass(eq=False)
class Shards:
    """A recording's shards. Each column of each is checked the first time that it is read."""

    folder: Path
    count: int
    _checked: set[tuple[int, str]] = field(default_factory=set)

    def read(self, shard: int, name: str) -> Tensor:
        """A column of one shard, mapped into memory for as long as the tensor lives."""
        path = shard_path(self.folder, shard)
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
    """Appends rows to a folder that has `count` shards, about `rows_per_shard` to a file."""

    def __init__(self, folder: Path, count: int = 0, rows_per_shard: int = 1) -> None:
        self.folder, self.count, self.rows_per_shard = folder, count, rows_per_shard
        self._pending: list[Mapping[str, Tensor]] = []
        self._pending_rows = 0

    def append(self, rows: Mapping[str, Tensor]) -> None:
        self._pending.append(rows)
        self._pending_rows += len(rows["episode"])
        if self._pending_rows >= self.rows_per_shard:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        columns = tree.concatenate(self._pending)
        checksums = {name: _checksum(column) for name, column in columns.items()}
        with replacing(shard_path(self.folder, self.count)) as temporary:
            temporary.write_bytes(save(columns, metadata=checksums))
        self.count += 1
        self._pending, self._pending_rows = [], 0

    def take_over(self, folder: Path, count: int) -> None:
        """Move another folder's shards here in order, so that a kill leaves no gap in an episode."""
        self.flush()
        for shard in range(count):
            shard_path(folder, shard).rename(shard_path(self.folder, self.count))
            self.count += 1


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:06}.safetensors"


def count_shards(folder: Path, at_least: int) -> int:
    """Shards are numbered without gaps, so one that is missing is named when it is read."""
    numbers = [int(path.stem[-6:]) for path in folder.glob(f"shard-{'[0-9]' * 6}.safetensors")]
    return max(at_least, max(numbers, default=-1) + 1)


def _checksum(column: Tensor) -> str:
    content = zlib.crc32(column.reshape(-1).view(torch.uint8).numpy().data)
    return f"{column.dtype} {list(column.shape)} crc32 {content:08x}"
