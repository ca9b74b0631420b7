"""Sites that a network does not have by itself: a dictionary's features, and what they miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from mechrl.core.sites import Place, SiteInfo, Sites

Visitor: TypeAlias = Callable[[Shaped[Tensor, "batch *site"]], Shaped[Tensor, "batch *site"]]


class Code(Protocol):
    """A map from rows of one site to features, and from those to rows of the same or a later one."""

    @property
    def row_of_features(self) -> tuple[torch.Size, int]:
        """Its shape, and the axis that runs over features."""

    def encode(self, rows: Tensor, /) -> Tensor: ...
    def decode(self, features: Tensor, /) -> Tensor: ...
    def between(self, source: SiteInfo, target: SiteInfo, /) -> "Code":
        """This code for rows of these sites, or an error if they do not fit."""


class Names(NamedTuple):
    features: str
    error: str


@dataclass(frozen=True)
class Detour:
    """Writes the `target` site as `decode(features) + error`, which changes nothing by itself.

    The features are those of `source`. Both they and the error come just ahead of the target, so an
    edit of the features leaves the error as it was, and the target shows the sum.
    """

    name: str
    code: Code
    source: str
    target: str

    @property
    def names(self) -> Names:
        return Names(f"{self.name}.features", f"{self.name}.error")

    def infos(self, sites: Sites) -> list[SiteInfo]:
        source, target = sites.info(self.source), sites.info(self.target)
        require_in_order(sites, self.source, self.target)
        features = self.code.between(source, target).row_of_features
        layouts = features, (target.shape, target.channel_axis)
        return [
            SiteInfo(name, Place(name, 0), shape, kind, None, channel_axis=axis)
            for kind, name, (shape, axis) in zip(Names._fields, self.names, layouts, strict=True)
        ]

    def reroute(self, visitors: Mapping[str, Visitor], sites: Sites) -> Mapping[str, Visitor]:
        """`visitors`, with those at this detour's sites folded into the source's and the target's."""
        if not any(name in visitors for name in self.names):
            return visitors
        routed = {sites.info(name).name: visitor for name, visitor in visitors.items()}
        source, target = sites.info(self.source).name, sites.info(self.target).name
        code = self.code.between(sites.info(source), sites.info(target))
        at_features, at_error = (routed.pop(name, _as_it_is) for name in self.names)
        at_source, at_target = routed.get(source, _as_it_is), routed.get(target, _as_it_is)
        read: list[Tensor] = []

        def note(rows: Tensor) -> Tensor:
            rows = at_source(rows)
            read.append(rows.clone())  # An in-place ReLU may come next.
            return rows

        def rebuild(rows: Tensor) -> Tensor:
            features = code.encode(read.pop() if read else rows)
            decoded = code.decode(features)
            error = rows - decoded
            new_features, new_error = at_features(features), at_error(error)
            if new_features is features and new_error is error:
                return at_target(rows)
            if new_features is not features:
                decoded = code.decode(new_features)
            rebuilt = (decoded + new_error).contiguous()
            return at_target(rebuilt.to(rows.dtype) if rows.is_floating_point() else rebuilt)

        return routed | {source: note} | {target: rebuild}


def require_in_order(sites: Sites, source: str, target: str) -> None:
    order = list(sites)
    if order.index(sites.info(source).name) > order.index(sites.info(target).name):
        raise ValueError(
            f"{source!r} comes after {target!r} in a step, so it cannot stand in for it."
        )


def _as_it_is(rows: Tensor) -> Tensor:
    return rows
