"""Collecting a recording in memory with one copy of each row."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import tree

# Rows of this many bytes or more are put in order in place, one by one.
WIDE_ROW = 4096
PENDING_BYTES = 250_000


class RowBuffer:
    """Columns that are filled in the order of play, and then put in order.

    Touching fresh memory costs more than copying into it, so no wide column is allocated twice.
    """

    def __init__(self, first: Mapping[str, Tensor], capacity: int) -> None:
        self.columns = {name: _allocate(column, capacity) for name, column in first.items()}
        self.count, self._row_bytes = 0, sum(column[0].nbytes for column in first.values())
        self._pending: list[Mapping[str, Tensor]] = []

    def append(self, rows: Mapping[str, Tensor]) -> None:
        """Narrow rows are copied many steps at a time, since a copy costs more than its bytes."""
        self._pending.append(rows)
        if len(self._pending) * len(rows["episode"]) * self._row_bytes >= PENDING_BYTES:
            self._flush()

    adopt = append

    def packer(self) -> Callable[[Iterator[Mapping[str, Tensor]]], Mapping[str, Tensor]]:
        return lambda rows: tree.concatenate(list(rows))

    def __getitem__(self, name: str) -> Tensor:
        self._flush()
        return self.columns[name][: self.count]

    def _flush(self) -> None:
        pending, self._pending, start = self._pending, [], self.count
        self.count += sum(rows["episode"].shape[0] for rows in pending)
        for name, column in self.columns.items() if pending else ():
            if self.count > len(column):
                self.columns[name] = _allocate(column, 2 * self.count)
                self.columns[name][:start] = column[:start]
            parts = [rows[name] for rows in pending]
            self.columns[name][start : self.count] = (
                parts[0] if len(parts) == 1 else torch.cat(parts)
            )

    def sorted(self, order: Int[Tensor, " row"], keep: int) -> dict[str, Tensor]:
        """The first `keep` rows of each column in the given order. The buffer is used up."""
        cycles: list[list[int]] = []
        ordered = {}
        for name in self.columns:
            column = self[name]
            if column[0].nbytes < WIDE_ROW:
                ordered[name] = column.index_select(0, order[:keep])
                continue
            cycles = cycles or _cycles(order.tolist())
            rows = column.flatten(1).view(torch.uint8).numpy()
            for cycle in cycles:
                first = rows[cycle[0]].copy()
                for row, source in pairwise(cycle):
                    rows[row] = rows[source]
                rows[cycle[-1]] = first
            ordered[name] = column[:keep]
        return ordered


def _allocate(like: Tensor, rows: int) -> Tensor:
    """NumPy asks the system for huge pages, and torch does not."""
    shape = (rows, *like.shape[1:])
    raw = np.empty(math.prod(shape) * like.dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(raw).view(like.dtype).view(shape)


def _cycles(order: list[int]) -> list[list[int]]:
    """Each row of a cycle takes the next one's values."""
    cycles = []
    for start in range(len(order)):
        cycle, row = [], start
        while order[row] != row:
            cycle.append(row)
            order[row], row = row, order[row]
        if cycle:
            cycles.append(cycle)
    return cycles
