"""Cutting a site into parts: channels, units, heads, tokens or positions."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.lens import PER_HEAD_HOOKS
from mechrl.core.sites import Site, SiteInfo

By: TypeAlias = Literal["site", "channel", "unit", "position", "head", "token", "direction"]


def part_count(info: SiteInfo) -> int:
    return info.shape[info.channel_axis] if info.shape else 1


def along(values: Shaped[Tensor, "*each part"], info: SiteInfo) -> Tensor:
    """One value per part, shaped to broadcast over rows of the site."""
    shape = [size if axis == info.channel_axis else 1 for axis, size in enumerate(info.shape)]
    return values.reshape((*values.shape[:-1], *shape))


def by_part(
    rows: Shaped[Tensor, "batch *site"], info: SiteInfo
) -> Shaped[Tensor, "batch part entry"]:
    moved = rows.movedim(info.channel_axis + 1, 1) if info.shape else rows
    return moved.reshape(len(rows), part_count(info), -1)


def cut(site: Site, info: SiteInfo, by: By) -> Int[Tensor, "*part entry"]:
    """The flat positions, within a row, of each part. Parts of a narrowed site form one list."""
    if by not in get_args(By):
        raise UnknownNameError("kind of part", by, get_args(By))
    entries = site.entries(info.shape)
    if by == "unit":
        return torch.atleast_1d(entries).unsqueeze(-1)
    axes = _axes(info, by)
    if axes is None:
        raise ValueError(
            f"{info.name!r}, of shape {tuple(info.shape)}, has no {by} axis. Name sites that do, such "
            "as attn.z for heads, the residual stream for tokens or a feature map for positions."
        )
    if not axes:
        return entries.reshape(1, -1)
    whole = torch.arange(info.shape.numel()).view(info.shape).movedim(axes, tuple(range(len(axes))))
    whole = whole.reshape(*whole.shape[: len(axes)], -1)
    return whole if site.index is None else _within(whole.flatten(0, -2), entries.flatten(), site)


def usual_sites(agent: Agent, by: By) -> list[str]:
    """The hidden layers that have such parts or, for heads, each attention layer's `z`."""
    if by not in get_args(By):
        raise UnknownNameError("kind of part", by, get_args(By))
    heads = [name for name in agent.sites if name.partition("@")[0].endswith((".z", "hook_z"))]
    names = heads if by == "head" else agent.sites.layers
    found = [
        name for name in names if by == "unit" or _axes(agent.sites.info(name), by) is not None
    ]
    # With none, `cut` names a layer and says why it does not fit.
    return found or list(agent.sites.layers)


def channel_mask(site: str, given: Any, count: int) -> Bool[Tensor, " channel"]:
    """The channels that a user has named: by one number, by several, or with a mask."""
    is_listed = isinstance(given, Iterable) and not hasattr(given, "shape")
    named = torch.as_tensor(list(given) if is_listed else given).cpu()
    if named.dtype == torch.bool and named.shape == (count,):
        named = named.nonzero()[:, 0]
    are_numbers = not (named.dtype == torch.bool or named.is_floating_point() or named.ndim > 1)
    if not (are_numbers and named.numel() and 0 <= named.min() <= named.max() < count):
        raise ValueError(
            f"{site!r} needs one or more of the channels 0 to {count - 1}, as whole numbers or a "
            f"mask, but got {named.tolist()}."
        )
    return torch.isin(torch.arange(count), named)


def _axes(info: SiteInfo, by: By) -> tuple[int, ...] | None:
    """The axes that tell one part from another, or None if the site has no such parts."""
    name, rank = info.name.partition("@")[0], len(info.shape)
    others = tuple(axis for axis in range(rank) if axis != info.channel_axis)
    has_heads = rank == 3 and (
        name.endswith(("pattern", "scores", *PER_HEAD_HOOKS)) or info.kind == "attention"
    )
    if by in ("site", "direction") or rank == 0:
        return ()
    if by == "channel" or (by == "head" and has_heads):
        return (info.channel_axis,)
    if by == "token" and (rank == 2 or has_heads):
        return others[:1]  # In an attention pattern, that is the query.
    if by == "position" and others:
        return others[:1] if has_heads else others
    return None


def _within(
    parts: Int[Tensor, "part entry"], picked: Tensor, site: Site
) -> Int[Tensor, "part entry"]:
    """The picked entries by part, with the parts in the order in which the index names them."""
    part_of = torch.empty(parts.numel(), dtype=torch.long)
    part_of[parts] = torch.arange(len(parts))[:, None]
    labels, order = part_of[picked].sort(stable=True)
    sizes = labels.unique_consecutive(return_counts=True)[1]
    if (sizes != sizes[0]).any():
        raise ValueError(f"{site} takes more of some parts than of others. Use by='unit'.")
    order = order.view(len(sizes), -1)
    return picked[order[order[:, 0].argsort()]]
