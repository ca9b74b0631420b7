"""What the perturbation methods share: one part of the observation, and what replaces it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.layout import FEW_CELLS, Axes, as_planes, checked_axes, part_named, spread
from mechrl.core.targets import Target, checked
from mechrl.engine.masking import Canvas, masked_effects
from mechrl.engine.masks import Drawn, Masks
from mechrl.saliency.continuous import takes_fractions
from mechrl.saliency.filters import filtered, gaussian
from mechrl.saliency.question import Question, as_float, described
from mechrl.saliency.result import Saliency

FILLS = ("background", "blur", "mean")
# Greydanus et al. blur 80x80 frames by 3 pixels, under masks of radius 5.
BLUR_PER_RADIUS, RADII_PER_SIDE = 0.6, 16


class Masker:
    """Masks one part of a question's observations.

    `part` is a part of a dictionary, by default the largest, and `axes` run down and across its
    picture. `fill` shows under a mask: a number, one observation or one for each row; "background",
    each picture plane's median; "blur"; or "mean", the mean of these observations. None is
    `for_pixels` on a picture of pixels, and zero on a vector or a grid of tiles.
    """

    def __init__(
        self,
        question: Question,
        part: str | None = None,
        fill: Any = 0.0,
        axes: Axes | None = None,
        for_pixels: str = "background",
    ) -> None:
        self.question, self.name = question, part_named(part, question.obs_parts)
        self.leaf = question.leaves[self.name]
        self.axes = checked_axes(self.leaf.shape[1:], axes)
        height, width = as_planes(self.leaf[:1], self.axes).shape[2:]
        self.size = (height, width)
        self.is_codes = not takes_fractions(question, self.name)
        self.is_pixels = min(self.size) >= FEW_CELLS and not self.is_codes
        if fill is None:
            fill = for_pixels if self.is_pixels else 0.0
        self.fill_name = described(fill)
        self.fill = self._filler(fill)

    @property
    def usual_radius(self) -> int:
        return max(round(min(self.size) / RADII_PER_SIDE), 1)

    @property
    def canvas(self) -> Canvas:
        whole = self.is_codes and not self.leaf.is_floating_point()
        return Canvas(self.name, self.axes, self.fill, whole)

    def require_picture(self, method: str) -> None:
        """Refuse a method that blends neighbouring entries where that means nothing."""
        if self.axes is None or self.is_codes:
            kind = "a vector" if self.axes is None else "read as whole-number codes"
            raise NotApplicableError(
                f"{method} needs a picture, and {self.name} is {kind}. Use occlusion."
            )

    def blurred(self, sigma: float) -> Callable[[slice], Tensor]:
        self.require_picture("Blurring")
        down, across = (gaussian(size, sigma) for size in self.size)
        return self._by_plane(lambda planes: filtered(planes, down, across))

    def effects(
        self, masks: Masks | Shaped[Tensor, "*batch mask y x"], target: Target | None = None
    ) -> Float[Tensor, "batch mask"]:
        """The target under each mask, less the real one. A mask is 1 where the fill shows."""
        return self.effects_on(masks, [target or self.question.target])[..., 0]

    def effects_on(
        self, masks: Masks | Shaped[Tensor, "*batch mask y x"], targets: Sequence[Target]
    ) -> Float[Tensor, "batch mask target"]:
        """`effects` for several targets from the same passes. Only the first may read a site."""
        if isinstance(masks, Tensor):
            masks = self._drawn(masks)
        variants = self.question.variants([self.name], targets[0])
        measures = list(map(checked, targets))
        variants.measure = lambda *seen: torch.stack([each(*seen) for each in measures], dim=1)
        before, effects = masked_effects(variants, self.canvas, masks)
        if targets[0] is self.question.target:  # That spares the result a pass.
            self.question.value = before[:, 0]
        return effects

    def like_obs(self, maps: Float[Tensor, "batch y x"]) -> Float[Tensor, "batch *obs"]:
        return spread(maps.cpu(), self.leaf.shape[1:], self.axes)

    def result(self, method: str, maps: Float[Tensor, "batch y x"], **settings: Any) -> Saliency:
        return self.question.result(
            method,
            {self.name: self.like_obs(maps)},
            channels="same",
            axes={self.name: self.axes},
            baseline=settings.pop("baseline", self.fill_name),
            **settings,
        )

    def _drawn(self, masks: Tensor) -> Drawn:
        batch = masks[None] if masks.ndim == 3 else masks
        if batch.ndim != 4 or batch.shape[2:] != self.size or len(batch) not in (1, len(self.leaf)):
            raise ValueError(
                f"Masks need the shape (mask, {self.size[0]}, {self.size[1]}), or that for each of "
                f"the {len(self.leaf)} rows, but have {tuple(masks.shape)}."
            )
        return Drawn(batch.to(self.leaf.device))

    def _filler(self, fill: Any) -> Callable[[slice], Tensor]:
        if isinstance(fill, str):
            if fill not in FILLS:
                raise UnknownNameError("fill", fill, FILLS, "Or pass a number or an observation.")
            if fill == "blur":
                return self.blurred(BLUR_PER_RADIUS * self.usual_radius)
            if fill == "background":
                return self._background()
            if len(self.leaf) < 2:
                raise ValueError("fill='mean' needs several rows: the mean of one is itself.")
            fill = as_float(self.leaf).mean(0)
        values = self.question.like(self.name, fill, "fill")
        one = values[:1] if values.stride(0) == 0 else values
        if self.is_codes and not torch.equal(one, one.round()):
            raise NotApplicableError(
                f"The agent reads {self.name} as whole-number codes, so fill= must be codes too."
            )
        return values.__getitem__

    def _background(self) -> Callable[[slice], Tensor]:
        if self.axes is None:
            raise NotApplicableError(
                f"{self.name} is a vector, which has no background. Pass fill='mean' or a number."
            )
        return self._by_plane(
            lambda x: x.flatten(-2).median(-1).values[..., None, None].expand_as(x)
        )

    def _by_plane(self, fn: Callable[[Tensor], Tensor]) -> Callable[[slice], Tensor]:
        assert self.axes is not None
        axes = (self.axes[0] + 1, self.axes[1] + 1)
        return lambda rows: fn(as_float(self.leaf[rows]).movedim(axes, (-2, -1))).movedim(
            (-2, -1), axes
        )
