"""Finding the part of a rendered screen that an observation shows, from pairs of the two."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

# The top, left, bottom and right, in the screen's pixels.
Region: TypeAlias = tuple[int, int, int, int]

PAIRS_COMPARED = 8
# The two usual ways to make a picture grey: luminance, and the mean.
GREYS = ((0.299, 0.587, 0.114), (1 / 3, 1 / 3, 1 / 3))
LARGEST_CROP, CROPS_TRIED = 0.3, 64
# The share of the screen's variance that the observation must explain to be a picture of it.
LIKENESS = 0.8
# A crop is believed only if it leaves this much less unexplained than the whole screen does.
CROP_GAIN = 0.7


def locate(
    planes: Float[Tensor, "batch plane y x"], screens: Sequence[Image.Image]
) -> Region | None:
    """The region that was cropped and resized to give the observations.

    None if they are something else, such as the view from the agent's own position. Any linear
    mix of the observation's planes may stand for the screen's brightness.
    """
    rows = torch.linspace(0, len(screens) - 1, min(len(screens), PAIRS_COMPARED)).long().tolist()
    colours = torch.tensor(np.stack([screens[row].convert("RGB") for row in rows])).double()
    seen = planes[rows].double().movedim(1, -1)
    missed, region = min(_best_region(colours @ colours.new_tensor(x), seen) for x in GREYS)
    return region if missed < 1 - LIKENESS else None


def _best_region(
    grey: Float[Tensor, "pair y x"], seen: Float[Tensor, "pair cell_y cell_x plane"]
) -> tuple[float, Region]:
    """The share of the region's variance that is left unexplained, and the region."""
    top, bottom = _best_span(grey.mean(2), seen.mean(2))
    left, right = _best_span(grey[:, top:bottom].mean(1), seen.mean(1))
    if right - left < grey.shape[2]:
        top, bottom = _best_span(grey[:, :, left:right].mean(2), seen.mean(2))
    shrunk = _resized(grey, torch.tensor([[left, right]]), seen.shape[2])[:, :, 0]
    shrunk = _resized(shrunk.mT, torch.tensor([[top, bottom]]), seen.shape[1])[:, :, 0].mT
    return float(_unexplained(shrunk.reshape(1, -1), seen.flatten(0, 2))), (
        top,
        left,
        bottom,
        right,
    )


def _best_span(
    screen: Float[Tensor, "pair pixel"], seen: Float[Tensor, "pair cell plane"]
) -> tuple[int, int]:
    size = screen.shape[1]
    cuts = torch.linspace(0, LARGEST_CROP * size, CROPS_TRIED).round().long().unique()
    spans = torch.cartesian_prod(cuts, size - cuts).view(-1, 2)
    profiles = _resized(screen, spans, seen.shape[1]).transpose(0, 1).flatten(1)
    missed = _unexplained(profiles, seen.flatten(0, 1))
    best = missed.argmin() if missed.min() < CROP_GAIN * missed[0] - 1e-3 else 0
    return int(spans[best, 0]), int(spans[best, 1])


def _resized(lines: Float[Tensor, "*batch pixel"], spans: Tensor, cells: int) -> Tensor:
    """For each span, the mean of each of its equal cells: shape (*batch, span, cell)."""
    widths = (spans[:, 1:] - spans[:, :1]).double() / cells
    edges = spans[:, :1] + widths * torch.arange(cells + 1)
    pixel = edges.long().clamp_max(lines.shape[-1] - 1)
    up_to_edge = lines.cumsum(-1)[..., pixel] - lines[..., pixel] * (pixel + 1 - edges)
    return up_to_edge.diff() / widths


def _unexplained(screens: Float[Tensor, "span cell"], seen: Float[Tensor, "cell plane"]) -> Tensor:
    """One less the R² of a regression on the planes. A blank screen is not explained at all."""
    screens, seen = screens - screens.mean(1, keepdim=True), seen - seen.mean(0)
    basis, sizes, _ = torch.linalg.svd(seen, full_matrices=False)
    explained = (screens @ basis[:, sizes > 1e-6 * sizes[0]]).square().sum(1)
    return 1 - explained / screens.square().sum(1).clamp_min(1e-6)
