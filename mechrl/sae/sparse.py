"""Picking the few features that fire, and products that touch only those."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

Scores: TypeAlias = Float[Tensor, "sample feature"]

# Features are searched in groups of up to this many, and most groups are ruled out by their maximum.
GROUP = 16
_SAME_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


class Entries(NamedTuple):
    """Some entries of a matrix, in the order of their rows."""

    row: Int[Tensor, " entry"]
    column: Int[Tensor, " entry"]
    value: Float[Tensor, " entry"]

    def where(self, keep: Tensor) -> "Entries":
        return self if keep.all() else self._taken(keep.nonzero()[:, 0])

    def transposed(self) -> "Entries":
        order = self.column.int().sort(stable=True).indices
        return Entries(self.column, self.row, self.value)._taken(order)

    def times(self, dense: Float[Tensor, "column width"], rows: int) -> Float[Tensor, "row width"]:
        """This matrix, which has so many `rows`, times a dense one."""
        return functional.embedding_bag(
            self.column, dense, self._starts(rows), mode="sum", per_sample_weights=self.value
        )

    def row_sums(self, values: Float[Tensor, " entry"], rows: int) -> Float[Tensor, " row"]:
        """Unlike `index_add`, this adds in the same order every time on a GPU."""
        every = torch.arange(len(values), device=values.device)
        return functional.embedding_bag(every, values[:, None], self._starts(rows), mode="sum")[
            :, 0
        ]

    def dots(
        self, left: Float[Tensor, "row width"], right: Float[Tensor, "column width"]
    ) -> Float[Tensor, " entry"]:
        """`left @ right.T`, at these entries only."""
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            left, right, self.column, self._starts(len(left)), self.row, 0
        )

    def _starts(self, rows: int) -> Int[Tensor, " row"]:
        return torch.searchsorted(self.row, torch.arange(rows, device=self.row.device))

    def _taken(self, entries: Int[Tensor, " entry"]) -> "Entries":
        return Entries(*(part.index_select(0, entries) for part in self))


def largest_in_rows(scores: Scores, k: int) -> Entries:
    """Those of each row's k largest entries that are positive.

    They all lie in the k groups with the largest maxima, so only those are searched.
    """
    groups, maxima = _grouped(scores, at_least=4 * k)
    best = _largest(maxima, k)
    candidates = groups.gather(2, best[:, None].expand(-1, groups.shape[1], -1)).flatten(1)
    chosen = _largest(candidates, k)
    column = chosen // k * groups.shape[2] + best.gather(1, chosen % k)
    row = torch.arange(len(scores), device=scores.device).repeat_interleave(k)
    value = candidates.gather(1, chosen).flatten().float()
    return Entries(row, column.flatten(), value).where(value > 0)


def largest_overall(scores: Scores, count: int) -> Entries:
    """Those of the whole matrix's `count` largest entries that are positive."""
    groups, maxima = _grouped(scores, at_least=4 * count // len(scores))
    least = maxima.flatten()[_largest(maxima.view(1, -1), count)[0]].min()
    found = _at_least(groups, maxima, max(float(least), torch.finfo(scores.dtype).tiny))
    if len(found.value) <= count:
        return found
    return found._taken(_largest(found.value[None], count)[0].sort().values)


def positive(scores: Scores) -> Entries:
    return _at_least(*_grouped(scores, at_least=1), torch.finfo(scores.dtype).tiny)


def _grouped(
    scores: Scores, at_least: int
) -> tuple[Float[Tensor, "sample member group"], Float[Tensor, "sample group"]]:
    """`at_least` so many groups, and each one's maximum where that is positive."""
    features = scores.shape[1]
    fits = (n for n in range(GROUP, 1, -1) if features % n == 0 and features // n >= at_least)
    groups = scores.view(len(scores), next(fits, 1), -1)
    # Positive floats are ordered as their bits are, and integers are compared several times faster.
    return groups, groups.view(_SAME_BITS[scores.dtype]).amax(1).view(scores.dtype)


def _at_least(groups: Tensor, maxima: Tensor, least: float) -> Entries:
    row, group = (maxima >= least).nonzero(as_tuple=True)
    members = groups[row, :, group]
    which, member = (members >= least).nonzero(as_tuple=True)
    column = member * groups.shape[2] + group[which]
    return Entries(row[which], column, members[which, member].float())


def _largest(values: Float[Tensor, "row entry"], k: int) -> Int[Tensor, "row k"]:
    if not values.is_cpu:
        return values.topk(k, sorted=False).indices
    # NumPy's selection is vectorised, and torch's is not.
    return torch.from_numpy(np.argpartition(values.float().numpy(), -k)[:, -k:]).contiguous()
