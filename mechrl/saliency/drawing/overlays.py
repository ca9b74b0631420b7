"""Maps painted over pictures, on one scale for each episode."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.layout import FEW_CELLS, as_planes
from mechrl.saliency.drawing.screens import Region, locate

if TYPE_CHECKING:
    from mechrl.saliency.result import Saliency

# Yellow and blue, which colour-blind readers tell apart, over a dimmed picture.
RAISES, LOWERS, BACKDROP = "#FFE600", "#1EB4FF", "#3C3C3C"
BRIGHTNESS, OPACITY = 0.65, 0.9
# The scale ends at the peak of the frame at this quantile, so that a few frames do not blank the rest.
FULL_COLOUR_AT = 0.9
SIDE = 252


def overlay(
    saliency: "Saliency", pictures: Sequence[Image.Image] | None = None, *, part: str | None = None
) -> list[Image.Image]:
    """Each row's map over its picture: yellow for positive values, and blue for negative ones.

    The pictures default to those that `over` added. The part of them that the observation shows is
    found by comparing the two. Where it shows something else, or there are no pictures, the maps are
    drawn over the observation itself.
    """
    backdrops, region = backdrops_for(saliency, pictures, part)
    rows = zip(saliency.maps(part), backdrops, saliency.limits(part).tolist(), strict=True)
    return [paint(values, backdrop, limit, region) for values, backdrop, limit in rows]


def backdrops_for(
    saliency: "Saliency", pictures: Sequence[Image.Image] | None, part: str | None
) -> tuple[Sequence[Image.Image], Region | None]:
    """What to draw each row's map on, and the region of it that the map covers."""
    name, axes = saliency.part(part), saliency.axes(part)
    if axes is None:
        raise NotApplicableError(f"{name} is a vector, which has no picture. Use .plot() for bars.")
    if pictures is not None and len(pictures) != len(saliency):
        raise ValueError(f"There are {len(saliency)} maps, but {len(pictures)} pictures.")
    if pictures is None and saliency.screens is not None:
        pictures = [Image.fromarray(screen.numpy()) for screen in saliency.screens]
    if saliency.settings.get("site"):  # A hidden site's cells are not the observation's pixels.
        size = _enlarged(*saliency.maps(part).shape[1:])
        return [Image.new("RGB", size, BACKDROP)] * len(saliency), None
    planes = as_planes(tree.named_leaves("obs", saliency.obs)[name], axes)
    region = None if pictures is None else locate(planes, pictures)
    return (pictures, region) if pictures and region else (list(map(picture_of, planes)), None)


def paint(
    values: Float[Tensor, "y x"], picture: Image.Image, limit: float, region: Region | None = None
) -> Image.Image:
    """A map over a region of a picture, by default all of it. `limit` gets the full colour."""
    top, left, bottom, right = region or (0, 0, picture.height, picture.width)
    painted = Image.blend(Image.new("RGB", picture.size), picture.convert("RGB"), BRIGHTNESS)
    shares = (values.float().numpy() / (limit or 1)).clip(-1, 1) * (255 * OPACITY)
    resampling = (
        Image.Resampling.NEAREST if min(values.shape) < FEW_CELLS else Image.Resampling.BILINEAR
    )
    for colour, cover in ((RAISES, shares), (LOWERS, -shares)):
        if cover.max() >= 1:
            mask = Image.fromarray(cover.clip(min=0).astype("uint8"))
            painted.paste(
                colour, (left, top), mask.resize((right - left, bottom - top), resampling)
            )
    return painted


def picture_of(planes: Float[Tensor, "plane y x"]) -> Image.Image:
    """An observation, enlarged. Unless its planes are colours, it is grey, and later ones brighter."""
    pixels = planes.float().movedim(0, -1)
    if len(planes) != 3 or min(planes.shape[1:]) < FEW_CELLS:
        pixels = (pixels @ torch.arange(1.0, len(planes) + 1))[..., None].expand(-1, -1, 3)
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)
    picture = Image.fromarray((255 * pixels).byte().numpy())
    return picture.resize(_enlarged(*planes.shape[1:]), Image.Resampling.NEAREST)


def limits_of(
    peaks: Float[Tensor, " batch"], episode: Int[Tensor, " batch"] | None = None
) -> Float[Tensor, " batch"]:
    """Where each row's colour scale ends, from each row's largest magnitude."""
    episode = torch.zeros(len(peaks)) if episode is None else episode
    limits = torch.zeros(len(peaks))
    for index in episode[peaks > 0].unique():
        own = peaks[(episode == index) & (peaks > 0)].float()
        limits[episode == index] = own.quantile(FULL_COLOUR_AT, interpolation="higher")
    return limits


def _enlarged(height: int, width: int) -> tuple[int, int]:
    times = max(SIDE // max(height, width), 1)
    return width * times, max(height * times, SIDE // 4)
