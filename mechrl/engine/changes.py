"""Variants of a batch that each replace one part of one row of a site."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from mechrl.engine.kernels import any_along
from mechrl.engine.sparse import Sparse

# The flat positions, within a row of a site, of each of its parts.
Entries: TypeAlias = Int[Tensor, "part entry"]


@dataclass(frozen=True, eq=False)
class Changes:
    """Variant i is row `rows[i]` with `values[i]` in the part `parts[i]`.

    Where the parts are equal, consecutive blocks of a row, as channels are, `blocks` numbers them.
    """

    site: str
    entries: Entries
    blocks: Int[Tensor, " part"] | None
    rows: Int[Tensor, " variant"]
    parts: Int[Tensor, " variant"]
    values: Shaped[Tensor, "variant entry"]

    def written_into(
        self, site: Shaped[Tensor, "variant *site"]
    ) -> Shaped[Tensor, "variant *site"]:
        flat = site.reshape(len(site), -1).to(self.values.dtype)
        return flat.scatter(1, self.entries[self.parts], self.values).view(site.shape)

    def written_from(self, start: int, site: Shaped[Tensor, "row *site"]) -> Tensor:
        """A site whose rows from `start` on begin with these variants."""
        stop = start + len(self.rows)
        return torch.cat([site[:start], self.written_into(site[start:stop]), site[stop:]])

    def made_to(self, base: Shaped[Tensor, "batch *site"]) -> Sparse | Tensor:
        """The site in each variant, without copying the rest of it where that can be avoided."""
        if self.blocks is None or not base.is_floating_point():
            return self.written_into(base.index_select(0, self.rows))
        return Sparse(base, self.rows, self.blocks[self.parts], self.values.to(base.dtype))


class Replacements:
    """Every pair of a part and a row in which `source` differs from `base`, ordered by part.

    At a site that is `rectified`, only a ReLU reads it, so what is negative in both does not differ.
    """

    def __init__(
        self, site: str, base: Tensor, entries: Entries, source: Tensor, rectified: bool
    ) -> None:
        self.site, self.entries = site, entries.to(base.device)
        self.blocks = _as_blocks(self.entries, base[0].numel())
        dtype = torch.promote_types(source.dtype, base.dtype)
        self.source = self._by_part(source.to(base.device, dtype)).expand(len(base), -1, -1)
        own = self._by_part(base)
        differs = self.source.relu() != own.relu() if rectified else self.source != own
        self.parts, self.rows = any_along(differs, -1).T.nonzero().unbind(1)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, variants: slice | Tensor) -> Changes:
        rows, parts = self.rows[variants], self.parts[variants]
        return Changes(self.site, self.entries, self.blocks, rows, parts, self.source[rows, parts])

    def sample(self, count: int) -> Changes:
        return self[torch.linspace(0, len(self) - 1, count).long()]

    def _by_part(self, site: Shaped[Tensor, "batch *site"]) -> Shaped[Tensor, "batch part entry"]:
        if self.blocks is None:
            return site.reshape(len(site), -1)[:, self.entries]
        by_block = site.reshape(len(site), -1, self.entries.shape[1])
        is_all = torch.equal(self.blocks, torch.arange(by_block.shape[1], device=site.device))
        return by_block if is_all else by_block.index_select(1, self.blocks)


def _as_blocks(entries: Entries, row_size: int) -> Int[Tensor, " part"] | None:
    size = entries.shape[1]
    blocks = entries[:, 0] // size
    whole = blocks[:, None] * size + torch.arange(size, device=entries.device)
    return blocks if row_size % size == 0 and torch.equal(entries, whole) else None
