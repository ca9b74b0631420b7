"""Named places in a network, and the catalogue of those that an agent has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from mechrl.core.errors import UnknownNameError


@dataclass(frozen=True, eq=False)
class Site:
    """A place in a network, whole or narrowed: `Site("conv2")[3]` is channel 3 of `conv2`.

    The index is applied to one row, so it leaves out the batch axis.
    """

    name: str
    index: Any = None

    def __getitem__(self, index: Any) -> "Site":
        if self.index is not None:
            raise ValueError(f"{self} is already narrowed. Give all of the index at once.")
        return Site(self.name, index)

    def __str__(self) -> str:
        return self.name if self.index is None else f"{self.name}[{_as_typed(self.index)}]"

    def select(self, rows: Shaped[Tensor, "batch *site"]) -> Shaped[Tensor, "batch *part"]:
        """This site's part of the whole site's activations."""
        if self.index is None:
            return rows
        entries = self.entries(rows.shape[1:]).to(rows.device)
        return rows.flatten(1)[:, entries]

    def part_shape(self, shape: torch.Size) -> torch.Size:
        """The shape of what the index picks from a row of the given shape."""
        return shape if self.index is None else self.entries(shape).shape

    def entries(self, shape: torch.Size) -> Tensor:
        """The flat positions, within one row, that the index picks."""
        everything = torch.arange(shape.numel()).reshape(shape)
        try:
            return everything if self.index is None else everything[self.index].contiguous()
        except IndexError as error:
            raise IndexError(f"{self} does not fit a site of shape {tuple(shape)}.") from error


def _as_typed(index: Any) -> str:
    """A slice as it is written between brackets. Other indices keep the form that recordings name."""
    if isinstance(index, slice):
        ends = [index.start, index.stop, *[index.step] * (index.step is not None)]
        return ":".join("" if end is None else str(end) for end in ends)
    if isinstance(index, tuple) and any(isinstance(part, slice) for part in index):
        return ", ".join(map(_as_typed, index))
    return str(index)


def as_site(site: "str | Site") -> Site:
    if isinstance(site, str):
        return Site(site)
    if not isinstance(site, Site):
        raise TypeError(f"A site is a name or a mechrl.Site, but got {type(site).__name__}.")
    return site


class Place(NamedTuple):
    """One firing: the `call`-th time in a step that `name` yields a tensor."""

    name: str
    call: int


@dataclass(frozen=True)
class SiteInfo:
    """What the survey of a network found out about one site.

    Sites are shown batch first whatever the network's own layout. `outer` counts the entries that
    the network keeps ahead of the batch axis, such as time steps. `module` is the module whose
    output this is, and None for an operation or an input.
    """

    name: str
    place: Place
    shape: torch.Size
    kind: str
    module: str | None
    calls: int = 1
    outer: int = 1
    channel_axis: int = 0

    def to_rows(self, raw: Tensor, batch: int) -> Shaped[Tensor, "batch *site"]:
        if self.outer > 1:
            raw = raw.reshape(self.outer, batch, -1).transpose(0, 1)
        return raw if raw.shape == (batch, *self.shape) else raw.reshape(batch, *self.shape)

    def from_rows(self, rows: Shaped[Tensor, "batch *site"], raw_shape: torch.Size) -> Tensor:
        if self.outer > 1:
            rows = rows.reshape(len(rows), self.outer, -1).transpose(0, 1).contiguous()
        return rows if rows.shape == raw_shape else rows.reshape(raw_shape)


class Sites(Mapping[str, torch.Size]):
    """An agent's sites in forward order, each with the shape of one row.

    `layers` names the hidden layers' outputs, which methods use when given no sites.
    """

    def __init__(
        self,
        infos: Iterable[SiteInfo],
        layers: Iterable[str],
        aliases: Mapping[str, str],
        silent: Iterable[str],
    ) -> None:
        self._infos = {info.name: info for info in infos}
        self._aliases = aliases
        self._silent = frozenset(silent)
        self.layers = tuple(layers)

    def info(self, name: str) -> SiteInfo:
        """Look a site up by its name, or by another name that its module is registered under."""
        if name in self._infos:
            return self._infos[name]
        base, at, call = str(name).partition("@")
        base = self._aliases.get(base, base)
        if base + at + call in self._infos:
            return self._infos[base + at + call]
        raise UnknownNameError("site", name, self, self._why_missing(base))

    def with_inserted(self, infos: Sequence[SiteInfo], before: str) -> "Sites":
        """These sites, with others ahead of the one named. They replace any of the same names."""
        names = {info.name for info in infos}
        kept = [info for info in self._infos.values() if info.name not in names]
        at = [info.name for info in kept].index(before)
        return Sites([*kept[:at], *infos, *kept[at:]], self.layers, self._aliases, self._silent)

    def _why_missing(self, base: str) -> str:
        parts = [name for name in self if name.startswith((f"{base}@", f"{base}["))]
        if parts:
            return f"{base!r} yields several tensors in a step; pick one of {', '.join(parts)}."
        if base in self._silent:
            return (
                f"The module {base!r} exists but never fires with a batch of rows: the step "
                "skips it, or calls its .forward() directly. Use a site that follows it."
            )
        if base.endswith((".features", ".error")) and base.rpartition(".")[0] in self._infos:
            return "An SAE's features are sites of agent.edited(sae.splice())."
        return "agent.sites lists them all."

    def __getitem__(self, name: str) -> torch.Size:
        return self.info(name).shape

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __repr__(self) -> str:
        width = max(map(len, self))
        return "\n".join(
            f"{info.name:<{width}}  {tuple(info.shape)!s:<16} {info.kind}"
            for info in self._infos.values()
        )
