"""Scoring many masked copies of a batch of observations.

Masks that lie close together run as one batch, in which only their box is recomputed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.nn import functional

from mechrl.core import tree
from mechrl.core.errors import DivergedError
from mechrl.core.layout import Axes
from mechrl.core.output import Output
from mechrl.engine.blocks import row_blocks
from mechrl.engine.kernels import any_along
from mechrl.engine.masks import Masks
from mechrl.engine.regions import Region, whole_box
from mechrl.engine.variants import Block, Variants, agree, chunk_rows

# How many times more variants run at once when only a small box of each is computed.
MOST_GAIN = 8
# Following a box that covers more of the picture than this costs more than it saves.
LARGEST_BOX = 0.6


@dataclass(frozen=True, eq=False)
class Canvas:
    """The part of an observation that is masked, and what shows where it is.

    `axes` run down and across a row's picture. Without them, the row is one line. `fill` gives the
    replacement for some rows. With `whole`, masked copies keep the part's integer type.
    """

    site: str
    axes: Axes | None
    fill: Callable[[slice], Shaped[Tensor, "row *site"]]
    whole: bool = False

    def upright(self, rows: Shaped[Tensor, "row *site"]) -> Shaped[Tensor, "row y x *plane"]:
        if self.axes is None:
            return rows.reshape(len(rows), 1, -1)
        return rows.movedim((self.axes[0] + 1, self.axes[1] + 1), (1, 2))


@torch.no_grad()
def masked_effects(
    variants: Variants, canvas: Canvas, masks: Masks
) -> tuple[Float[Tensor, "batch *score"], Float[Tensor, "batch mask *score"]]:
    """The target, and its change when each mask blends each row with its fill."""
    agent, batch, boxes = variants.agent, len(variants.inputs), masks.boxes
    leaf = tree.named_leaves("obs", variants.inputs.obs)[canvas.site]
    area = canvas.upright(leaf[:1]).shape[1:3].numel()
    dense = chunk_rows(agent, 2)

    def room(box_area: int) -> int:
        """How many variants run at once."""
        return int(dense * min(area / max(box_area, 1), MOST_GAIN))

    usual = int((boxes[:, 2:] - boxes[:, :2]).prod(1).median())
    # More rows under one mask only spread its fixed costs, whereas more masks widen the box.
    most = min(2 * room(usual), next(row_blocks(agent, batch)).stop)
    # Equal blocks, so that the last is not left with few rows.
    size = -(-batch // -(-batch // most))
    blocks = (slice(start, min(start + size, batch)) for start in range(0, batch, size))
    found = [_Sheet(variants, canvas, masks, rows).effects(room) for rows in blocks]
    before, effects = tree.concatenate(found)
    if not effects.isfinite().all():
        raise DivergedError(
            f"The target is NaN or infinite, with or without a mask on {canvas.site}."
        )
    return before, effects


class _Sheet:
    """Some rows, ready to be masked."""

    def __init__(self, variants: Variants, canvas: Canvas, masks: Masks, rows: slice) -> None:
        self.canvas, self.masks, self.rows = canvas, masks, rows
        self.count = rows.stop - rows.start
        # A graph is never run on one row, so a single one is held twice.
        self.block = Block(variants, rows if self.count > 1 else torch.tensor([rows.start] * 2))
        self.leaf = tree.named_leaves("obs", self.block.inputs.obs)[canvas.site][: self.count]
        fill = canvas.fill(rows)
        self.own, self.change = (
            canvas.upright(x).to(fill.dtype, copy=True, memory_format=torch.contiguous_format)
            for x in (self.leaf, fill)
        )
        self.change -= self.own
        # The agent's own edits of the observation come after a mask, and before the graph's changes.
        is_plain = canvas.site not in variants.edits and not canvas.whole
        graph = self.block.graph if is_plain else None
        self.on_graph = self.block.on_graph([graph.sites[canvas.site]]) if graph else None

    def effects(
        self, room: Callable[[int], int]
    ) -> tuple[Tensor, Float[Tensor, "row mask *score"]]:
        boxes, matters, before = self.masks.boxes, self._matters(), self.block.before[: self.count]
        after = before.expand(len(boxes), *before.shape).clone()
        wanted = matters.any(0).nonzero().flatten().cpu()
        if self.on_graph is not None and len(wanted):
            sample = wanted[len(wanted) // 2].repeat(2)
            if not agree(self._run(sample, 1), self._on_hooks(sample, 1)):
                self.on_graph = None
        limit = room if self.on_graph is not None else lambda _: room(self.own.numel())
        for group in _neighbours(boxes, wanted, lambda area: limit(area) // self.count):
            rows = torch.arange(self.count, device=after.device).repeat(len(group))
            scores = self.block.measure(self._run(group, self.count), rows)
            after[group] = scores.unflatten(0, (len(group), -1))
        effects = (after - before).transpose(0, 1)
        return before, effects * matters.view(*matters.shape, *[1] * (before.ndim - 1))

    def _matters(self) -> Bool[Tensor, "row mask"]:
        """Whether anything in a mask's box differs from the fill."""
        differs = any_along(self.change.reshape(*self.change.shape[:3], -1).bool(), 3)
        counts = functional.pad(differs, (1, 0, 1, 0)).int().cumsum_(1).cumsum_(2)
        top, left, bottom, right = self.masks.boxes.unbind(1)
        inside = counts[:, bottom, right] - counts[:, top, right] - counts[:, bottom, left]
        return inside + counts[:, top, left] > 0

    def _run(self, group: Int[Tensor, " mask"], count: int) -> Output:
        """The first `count` rows under each mask in turn."""
        if self.on_graph is None or len(group) * count == 1:
            return self._on_hooks(group, count)
        rows = torch.arange(count, device=self.own.device).repeat(len(group))
        return self.on_graph([self._masked(group, count, _around(self.masks.boxes[group]))], rows)

    def _on_hooks(self, group: Int[Tensor, " mask"], count: int) -> Output:
        masked = self._masked(group, count, (0, 0, *self.own.shape[1:3]))
        assert isinstance(masked, Tensor)
        masked = masked.round().to(self.leaf.dtype) if self.canvas.whole else masked
        rows = torch.arange(count, device=self.own.device).repeat(len(group))
        return self.block.on_picture(self.canvas.site, masked, rows)

    def _masked(self, group: Tensor, count: int, box: tuple[int, ...]) -> Region | Tensor:
        axes, rows = self.canvas.axes, slice(self.rows.start, self.rows.start + count)
        size = self.own.shape[1:3]
        if axes is None or (box[2] - box[0]) * (box[3] - box[1]) > LARGEST_BOX * size.numel():
            box = (0, 0, *size)
        ys, xs = slice(box[0], box[2]), slice(box[1], box[3])
        change = self.change[:count, ys, xs]
        weights = self.masks.crop(group, rows, ys, xs).to(change)
        # Repeated for each plane, since broadcasting along a short last axis is slow.
        weights = weights.view(*weights.shape, *[1] * (change.ndim - 3))
        weights = weights.expand(-1, -1, *change.shape[1:]).contiguous()
        if change.shape[1:] == self.own.shape[1:]:
            return self._as_given(torch.addcmul(self.own[:count], weights, change).flatten(0, 1))
        spans = dict(enumerate(whole_box(self.leaf))) | dict(zip(axes or (), (ys, xs), strict=True))
        weights = self._as_given(weights.flatten(0, 1)).unflatten(0, (len(group), -1))
        terms = (weights, self._as_given(change)[None])
        return Region(self._as_given(self.own[:count]), tuple(spans.values()), terms)

    def _as_given(self, upright: Tensor) -> Tensor:
        axes = self.canvas.axes
        if axes is None:
            return upright.reshape(-1, *self.leaf.shape[1:])
        return upright.movedim((1, 2), (axes[0] + 1, axes[1] + 1))


def _around(boxes: Int[Tensor, "mask 4"]) -> tuple[int, ...]:
    return (*boxes[:, :2].amin(0).tolist(), *boxes[:, 2:].amax(0).tolist())


def _neighbours(
    boxes: Int[Tensor, "mask 4"], masks: Int[Tensor, " mask"], most: Callable[[int], int]
) -> Iterator[Int[Tensor, " mask"]]:
    """The masks in compact groups, halved until `most(area)` of them share a box of that area."""
    if not len(masks):
        return
    own = boxes[masks]
    top, left, bottom, right = _around(own)
    count = max(most((bottom - top) * (right - left)), 1)
    if len(masks) <= count or (own == own[0]).all():
        yield from masks.split(count)
        return
    centres = own[:, :2] + own[:, 2:]
    along = centres[:, (centres.amax(0) - centres.amin(0)).argmax()]
    for half in masks[along.argsort(stable=True)].chunk(2):
        yield from _neighbours(boxes, half, most)
