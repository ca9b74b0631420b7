"""Scoring masks that each contain the one before, as those of a deletion curve do.

A first convolution then runs once for all of them: each pixel's part in its output is added at the
stage that masks the pixel, and the stages are summed up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core import tree
from mechrl.core.layout import spread
from mechrl.core.output import Output
from mechrl.engine.graph import Ref, bind
from mechrl.engine.kernels import Convolution
from mechrl.engine.masking import Canvas, masked_effects
from mechrl.engine.variants import VARIANTS_CHECKED, Block, Variants, agree

# All stages of a few rows are held at once.
USUAL_ENTRIES, MOST_ENTRIES = 2_000_000, 25_000_000
# Spreading a pixel costs about as much as convolving this many channels of it.
FEWEST_PLANES = 32


@dataclass(frozen=True, eq=False)
class Nested:
    """Mask k covers the locations whose stage is at most k. A stage of `count` is never covered."""

    stages: Int[Tensor, "batch y x"]
    count: int

    @property
    def boxes(self) -> Int[Tensor, "mask 4"]:
        return torch.tensor([0, 0, *self.stages.shape[1:]]).expand(self.count, 4)

    def crop(self, masks: Tensor, rows: slice, ys: slice, xs: slice) -> Tensor:
        return self.stages[rows, ys, xs] <= masks.to(self.stages).view(-1, 1, 1, 1)


@torch.no_grad()
def nested_targets(
    variants: Variants, canvas: Canvas, masks: Nested
) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch mask"]]:
    """The target without a mask, and under each."""
    first = canvas.upright(tree.named_leaves("obs", variants.inputs.obs)[canvas.site][:1])
    if masks.count * first[0, 0, 0].numel() >= FEWEST_PLANES:
        blocks = ((block.before, _by_stages(block, canvas, masks)) for block in variants.blocks())
        found = list(takewhile(lambda x: x[1] is not None and x[1].isfinite().all(), blocks))
        if sum(len(before) for before, _ in found) == len(variants.inputs):
            return tree.concatenate(found)
    before, effects = masked_effects(variants, canvas, masks)
    return before, before[:, None] + effects


def _by_stages(block: Block, canvas: Canvas, masks: Nested) -> Float[Tensor, "row mask"] | None:
    """None unless the picture reaches the network through one convolution, pixel by pixel."""
    if block.graph is None or canvas.axes is None or canvas.whole:
        return None
    if block.agent.device.type != "cpu":  # A GPU is quick enough at whole convolutions.
        return None
    if (chain := _chain_to_convolution(block, canvas.site)) is None:
        return None
    assert isinstance(block.rows, slice)
    stages, fill = masks.stages[block.rows], canvas.fill(block.rows)
    own, base = block.values[chain[-2]], block.values[chain[-1]]
    if own.shape[2:] != stages.shape[1:] or masks.count * base[0].numel() > MOST_ENTRIES:
        return None
    node = block.graph.nodes[chain[-1]]
    args, kwargs = bind((node.args[1:], node.kwargs), block.values, len(own))
    conv = Convolution(*args, **kwargs)
    if not conv.is_plain or conv.weight.dtype not in (torch.float32, torch.float64):
        return None
    spreader, run = _Spreader(base.shape[2:], conv), block.on_graph([chain[-1]])

    def outputs(rows: Tensor, stages: Tensor, count: int) -> Output:
        change = _through(block, chain[:-1], fill[rows]) - own[rows]
        return run([spreader(base[rows], change, stages, count)], rows.repeat(count))

    # Any work on the way that mixes pixels shows under a mask that scatters them.
    sample = torch.linspace(0, len(own) - 1, VARIANTS_CHECKED).long()
    scattered = torch.randint(2, stages[sample].shape, generator=torch.Generator().manual_seed(0))
    hooked = _on_hooks(block, canvas, sample, fill[sample], scattered == 0)
    if not agree(outputs(sample, scattered, 1), hooked):
        return None
    scores, at_once = [], max(USUAL_ENTRIES // (masks.count * base[0].numel()), 1)
    for rows in torch.arange(len(own)).tensor_split(max(len(own) // max(at_once, 2), 1)):
        after = block.measure(outputs(rows, stages[rows], masks.count), rows.repeat(masks.count))
        scores.append(after.view(masks.count, -1).T)
    return torch.cat(scores)


def _on_hooks(block: Block, canvas: Canvas, rows: Tensor, fill: Tensor, mask: Tensor) -> Output:
    own = tree.named_leaves("obs", block.inputs.obs)[canvas.site][rows]
    picture = torch.where(spread(mask, fill.shape[1:], canvas.axes), fill, own)
    return block.on_picture(canvas.site, picture, rows)


def _chain_to_convolution(block: Block, site: str) -> list[int] | None:
    """The nodes from a site to the first convolution, if each is read by the next alone."""
    graph = block.graph
    assert graph is not None
    chain = [graph.sites[site]]
    while graph.nodes[chain[-1]].name != "conv2d":
        if (reader := block.sole_reader(chain[-1])) is None or site in block.variants.edits:
            return None
        node = graph.nodes[reader]
        has_rows = [x for x in node.reads if graph.nodes[x].layout is not None]
        if node.layout is None or has_rows != chain[-1:] or node.args[:1] != (Ref(chain[-1]),):
            return None
        chain.append(reader)
    return chain if len(block.values[chain[-2]]) == len(block.inputs) else None


def _through(block: Block, chain: Sequence[int], picture: Tensor) -> Tensor:
    assert block.graph is not None
    for previous, index in pairwise(chain):
        picture = block.graph.nodes[index].run(block.values | {previous: picture}, len(picture))
    return picture


class _Spreader:
    """A convolution, laid out by input pixel.

    The input is cut into cells of one stride. A pixel's place in its cell is its phase, and it reaches
    the outputs of a few cells above and to the left, which are its taps.
    """

    def __init__(self, size: Sequence[int], conv: Convolution) -> None:
        weight, stride = conv.weight, conv.steps
        self.size, self.padding = size, conv.margins
        self.phases = {"py": stride[0], "px": stride[1]}
        taps = [-(-side // step) for side, step in zip(weight.shape[2:], stride, strict=True)]
        cells = [side + reach - 1 for side, reach in zip(size, taps, strict=True)]
        self.canvas = [count * step for count, step in zip(cells, stride, strict=True)]
        whole = _placed(weight, [0, 0], [n * step for n, step in zip(taps, stride, strict=True)])
        self.weight = rearrange(whole, "o c (ty py) (tx px) -> (py px) c (ty tx o)", **self.phases)
        self.weight = self.weight.contiguous()
        y = np.subtract.outer(range(cells[0]), range(taps[0]))[:, None, :, None]
        x = np.subtract.outer(range(cells[1]), range(taps[1]))[None, :, None, :]
        inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
        self.reaches = torch.from_numpy(inside).flatten(2).flatten(0, 1)
        self.position = torch.from_numpy((y * size[1] + x) * inside).int().view_as(self.reaches)
        ones = self.reaches.to(self.weight).flatten().repeat(len(self.weight)).numpy()
        columns = np.arange(len(ones) + 1, dtype=np.int32)
        self._matrix = (ones, np.zeros_like(columns[1:]), columns)

    def __call__(
        self,
        base: Float[Tensor, "row out y x"],
        change: Float[Tensor, "row channel in_y in_x"],
        stages: Int[Tensor, "row in_y in_x"],
        count: int,
    ) -> Float[Tensor, "stage_and_row out y x"]:
        from scipy.sparse import csc_array

        change, stages = (
            rearrange(
                _placed(x, self.padding, self.canvas),
                "n c (y py) (x px) -> n (py px) (y x) c",
                **self.phases,
            )
            for x in (change, stages[:, None].int())
        )
        per_stage, weight = self.size[0] * self.size[1], self.weight.numpy()
        changes, joins, position = change.numpy(), stages.numpy(), self.position.numpy()
        outputs = base.new_empty(count, len(base), *self.size, base.shape[1])
        sums, bases = outputs.numpy(), base.permute(0, 2, 3, 1).numpy()
        adds = csc_array(self._matrix, ((count + 1) * per_stage, len(self._matrix[0])))
        # Row by row the parts stay in the processor's cache, which is three times as fast.
        for row, total in enumerate(bases):
            adds.indices = (position + joins[row] * per_stage).ravel()
            # A sparse product adds up short rows twice as fast as index_add_ does.
            added = adds @ (changes[row] @ weight).reshape(adds.shape[1], -1)
            for stage, part in enumerate(added.reshape(-1, *total.shape)[:count]):
                total = np.add(total, part, out=sums[stage, row])
        return outputs.flatten(0, 1).permute(0, 3, 1, 2)


def _placed(picture: Tensor, corner: Sequence[int], size: Sequence[int]) -> Tensor:
    """At `corner` of a blank picture of `size`, and cut off where it does not fit."""
    below, beside = (
        n - at - own for n, at, own in zip(size, corner, picture.shape[2:], strict=True)
    )
    return functional.pad(picture, (corner[1], beside, corner[0], below))
