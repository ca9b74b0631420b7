"""Blurring one spot at a time, and scoring that as Greydanus et al. do or as SARFA does."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Context
from mechrl.core.layout import Axes
from mechrl.core.output import Output
from mechrl.core.targets import PerRow, Target
from mechrl.core.tree import Tree
from mechrl.saliency.filters import filtered, gaussian, interpolation
from mechrl.saliency.masking import BLUR_PER_RADIUS, Masker
from mechrl.saliency.perturbation.windows import mean_over_windows, on_grid, window_masks
from mechrl.saliency.question import Question, as_float
from mechrl.saliency.result import Saliency

# A spot ends where it has faded to this share of its peak.
SPOT_EDGE = 1e-3


def policy_change(output: Output, context: Context) -> PerRow:
    """How far the logits, the Q-values or a continuous action have moved: a Euclidean distance."""
    now, before = (x.action if x.scores is None else x.scores for x in (output, context.baseline))
    if now is None or before is None:
        raise ValueError("This target needs an action, which the agent does not return.")
    return as_float(now - before).reshape(len(now), -1).norm(dim=1)


def blur(
    agent: Agent,
    obs: Any,
    *,
    target: Target = policy_change,
    state: Tree = None,
    radius: float | None = None,
    stride: int | None = None,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """Half the squared change in the target when one spot is blurred (Greydanus et al. 2018).

    The default target gives the paper's actor map, and `targets.value` its critic map. Blurring
    leaves a large, even area as it is, so that gets nothing.

    `radius` is the spot's standard deviation, by default a sixteenth of the picture's side, which is
    5 on Atari. The blur's own is 0.6 of it. `stride` is the distance between spots, by default the
    radius. `part` and `axes` are as in `occlusion`.
    """
    return blur_each(agent, obs, [target], state, radius, stride, part, axes)[0]


def blur_each(
    agent: Agent,
    obs: Any,
    each: Sequence[Target],
    state: Tree = None,
    radius: float | None = None,
    stride: int | None = None,
    part: str | None = None,
    axes: Axes | None = None,
) -> list[Saliency]:
    """`blur` for several targets, from the same passes. Only the first may read a site."""
    first = Question(agent, obs, state, each[0])
    maskers = [Masker(first.about(target), part, "blur", axes) for target in each]
    spots = Spots(maskers[0], radius, stride)
    scores = maskers[0].effects_on(spots.masks, each) ** 2 / 2
    return [
        masker.result("blur", spots.maps(own), radius=spots.radius, stride=spots.stride)
        for masker, own in zip(maskers, scores.unbind(2), strict=True)
    ]


def sarfa(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    radius: float | None = None,
    stride: int | None = None,
    fill: Any = None,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """From 0 to 1: what supports the chosen action and leaves the others alone (Puri et al. 2020).

    Q-values are read as logits, so an agent whose Q-values lie close together gets small scores.

    Pixels are blurred in spots, as in `blur`. With `fill`, they are hidden in square windows of side
    `radius` instead. Vectors and grids of tiles always are, by default with zeros.
    """
    question = Question(agent, obs, state, target)
    if target is not targets.chosen_action:
        raise NotApplicableError("SARFA explains the chosen action. For other targets, use blur.")
    masker = Masker(question, part, 0.0 if fill is None else fill, axes)
    if fill is None and masker.is_pixels:
        spots = Spots(masker, radius, stride)
        maps = spots.maps(masker.effects(spots.masks, _specific_and_relevant))
        radius, stride = spots.radius, spots.stride
    else:
        windows = window_masks(masker, None if radius is None else round(radius), stride)
        maps = mean_over_windows(windows, masker.effects(windows, _specific_and_relevant))
    return masker.result("sarfa", maps, radius=radius, stride=stride)


def _specific_and_relevant(output: Output, context: Context) -> PerRow:
    before, now = context.baseline.scores, output.scores
    if before is None or now is None or now.ndim != 2:
        raise NotApplicableError("SARFA needs one discrete action. Use blur or occlusion.")
    chosen = functional.one_hot(before.argmax(1), before.shape[1]).bool()
    drop = (before.softmax(1) - now.softmax(1)).mul(chosen).sum(1).relu()
    was, is_now = (
        x.masked_fill(chosen, torch.finfo(x.dtype).min).log_softmax(1) for x in (before, now)
    )
    divergence = torch.where(is_now.exp() > 0, is_now.exp() * (is_now - was), 0).sum(1)
    relevance = 1 / (1 + divergence)
    return 2 * relevance * drop / (relevance + drop)


class Spots:
    """Greydanus's masks: on a grid, five pixels in a cross, blurred and scaled to a peak of one."""

    def __init__(self, masker: Masker, radius: float | None, stride: int | None) -> None:
        if radius is not None and not 0 < radius <= max(masker.size):
            raise ValueError(
                f"radius must be above 0 and at most {max(masker.size)}, not {radius}."
            )
        require_positive(stride=stride)
        self.radius = radius or masker.usual_radius
        self.stride, self.size = stride or max(round(self.radius), 1), masker.size
        masker.fill, masker.fill_name = masker.blurred(BLUR_PER_RADIUS * self.radius), "blur"
        (dot_y, arms_y), (dot_x, arms_x) = map(self._dots_and_arms, self.size)
        down, across = torch.stack([dot_y + arms_y, dot_y], 1), torch.stack([dot_x, arms_x], 1)
        peaks = torch.stack([(line.T @ across).amax((1, 2)) for line in down])
        self.masks = on_grid(down, across, peaks)

    def _dots_and_arms(self, size: int) -> tuple[Tensor, Tensor]:
        """Each centre, and its two neighbours together, after blurring."""
        dots = functional.pad(gaussian(size, self.radius).T, (0, 0, 1, 1))
        dots, arms = dots[1 : -1 : self.stride], (dots[:-2] + dots[2:])[:: self.stride]
        inside = dots + arms > SPOT_EDGE * (dots + arms).amax(1, keepdim=True)
        return dots * inside, arms * inside

    def maps(self, scores: Float[Tensor, "batch mask"]) -> Float[Tensor, "batch y x"]:
        """Each score at its spot's centre, and interpolated in between."""
        counts = [-(-size // self.stride) for size in self.size]
        positions = [torch.arange(size) / self.stride for size in self.size]
        return filtered(scores.cpu().unflatten(1, counts), *map(interpolation, positions, counts))
