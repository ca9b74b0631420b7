"""Saliency from hiding a part of the observation and running the agent again."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.core import targets
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.core.inputs import Context
from mechrl.core.layout import Axes, part_named, picture_axes
from mechrl.core.output import Output
from mechrl.core.targets import PerRow, Target
from mechrl.core.tree import Tree
from mechrl.engine.masks import Separable
from mechrl.saliency.filters import filtered, gaussian, interpolation
from mechrl.saliency.masking import BLUR_PER_RADIUS, Masker
from mechrl.saliency.question import Question, as_float
from mechrl.saliency.result import Saliency

WINDOWS_PER_SIDE = 20
# A spot ends where it has faded to this share of its peak.
SPOT_EDGE = 1e-3
# A target that falls by this much has had its action made illegal.
FORBIDDEN = -ILLEGAL / 2


def occlusion(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    window: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    fill: Any = None,
    by_channel: bool = False,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """The target, less the target with a window filled in (Zeiler and Fergus 2014).

    Each entry gets the mean over the windows that cover it. Two places that back each other up can
    both get nothing.

    Args:
        window: A side, or a height and a width. The default is a twentieth of a picture's side, and
            one entry of a vector. Vectors beside a picture always go entry by entry.
        stride: The default is the window.
        fill: A number, one observation, one for each row, "background", "blur" or "mean". The
            default is "background" for pixels, where zeros would paint an object, and otherwise zero.
        by_channel: Hide each channel and stacked frame on its own, and not all together.
        part: One part of a dictionary. The default is each in turn, but for one that says which
            actions are legal.
        axes: The axes of a row that run down and across the picture, if they are guessed wrongly.
    """
    question = Question(agent, obs, state, target)
    names = list(question.obs_parts) if part is None and axes is None else [part]
    has_picture = any(picture_axes(leaf.shape[1:]) for leaf in question.obs_parts.values())
    largest = part_named(None, question.obs_parts)
    found, used, fills = {}, {}, set()
    for name in names:
        masker = Masker(question, name, fill, axes)
        sizes = (window, stride) if masker.axes or not has_picture else (1, 1)
        hide = _hide_each_channel if by_channel and masker.axes else _hide
        values = hide(masker, _windows(masker, *sizes))
        if len(names) > 1 and name != largest and values.max() > FORBIDDEN:
            continue
        found[masker.name], used[masker.name] = values, masker.axes
        fills.add(masker.fill_name)
    return question.result(
        "occlusion",
        found,
        baseline=fills.pop() if len(fills) == 1 else " and ".join(sorted(map(str, fills))),
        channels="sum" if by_channel else "same",
        axes=used,
        window=window,
        stride=stride,
    )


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

    Args:
        radius: The spot's standard deviation. The default is a sixteenth of the picture's side,
            which is 5 on Atari. The blur's own is 0.6 of it.
        stride: The distance between spots. The default is the radius.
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

    Args:
        fill: With it, a picture is hidden in square windows of side `radius`, and not blurred in
            spots. Vectors and grids of tiles always are, by default with zeros.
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
        windows = _windows(masker, None if radius is None else round(radius), stride)
        maps = _mean_over_windows(windows, masker.effects(windows, _specific_and_relevant))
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


def rise(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    masks: int = 2000,
    cells: int = 8,
    keep: float = 0.5,
    fill: Any = None,
    seed: int = 0,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """How much higher the target is, over random masks, where an entry is kept (Petsiuk et al. 2018).

    It is the paper's map less the mean target, which adds only noise, and divided by `1 - keep`.
    It finds places that back each other up, which occlusion misses.

    Args:
        cells: The masks' resolution along each side. A vector's entries are each a cell.
        keep: The chance that a cell is kept.
        fill: As in `occlusion`. The default is "background" for pixels, and otherwise zero.
    """
    require_positive(masks=masks, cells=cells)
    if not 0 < keep < 1 or masks < 2:
        raise ValueError(f"RISE needs 0 < keep < 1 and masks >= 2, but got {keep} and {masks}.")
    masker = Masker(Question(agent, obs, state, target), part, fill, axes)
    size = 4 * masks * (2 * cells * sum(masker.size) + 2 * len(masker.leaf))
    require_memory(size, "RISE", "Lower masks=, or explain fewer rows.")
    hidden = _random_cells(masker, masks, cells, keep, torch.Generator().manual_seed(seed))
    effects = masker.effects(hidden).cpu()
    maps = hidden.weighted_sum(effects.mean(1, keepdim=True) - effects) / (
        masks * keep * (1 - keep)
    )
    return masker.result("rise", maps, masks=masks, cells=cells, keep=keep, seed=seed)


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
        self.masks = _on_grid(down, across, peaks)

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


def _on_grid(down: Tensor, across: Tensor, peaks: Tensor | None = None) -> Separable:
    """A mask for each pair of a position down and a position across."""
    columns = down.repeat_interleave(len(across), 0)
    columns = columns if peaks is None else columns / peaks.view(-1, 1, 1)
    return Separable(columns, across.repeat(len(down), 1, 1))


def _windows(masker: Masker, window: Any, stride: Any) -> Separable:
    usual = max(min(masker.size) // WINDOWS_PER_SIDE, 1)
    window = _height_and_width(masker, "window", usual if window is None else window)
    stride = window if stride is None else _height_and_width(masker, "stride", stride)
    lines = []
    for size, width, step in zip(masker.size, window, stride, strict=True):
        if width > size or (step > width and width < size):
            raise ValueError(
                f"Windows must fit {masker.name}, of size {masker.size}, and leave no gaps, but got "
                f"window={window} and stride={stride}."
            )
        offsets = torch.arange(size) - torch.arange(0, size - width + step, step)[:, None]
        lines.append(((offsets >= 0) & (offsets < width)).float()[:, None])
    count = len(lines[0]) * len(lines[1])
    require_memory(4 * count * (sum(masker.size) + len(masker.leaf)), "Occlusion", "Raise stride=.")
    return _on_grid(*lines)


def _height_and_width(masker: Masker, name: str, given: Any) -> tuple[int, int]:
    pair = tuple(given) if isinstance(given, Sequence) else (given if masker.axes else 1, given)
    if len(pair) != 2:
        raise ValueError(
            f"{name}= is a side, or a height and a width, but got {given!r}. A window covers all "
            "channels, unless by_channel=True."
        )
    for side in pair:
        require_positive(**{name: side})
    return pair


def _mean_over_windows(
    windows: Separable, scores: Float[Tensor, "batch mask"]
) -> Float[Tensor, "batch y x"]:
    sums = windows.weighted_sum(functional.pad(scores.cpu(), (0, 0, 0, 1), value=1))
    return sums[:-1] / sums[-1]


def _hide(masker: Masker, windows: Separable) -> Float[Tensor, "batch *obs"]:
    return masker.like_obs(_mean_over_windows(windows, -masker.effects(windows)))


def _hide_each_channel(masker: Masker, windows: Separable) -> Float[Tensor, "batch *obs"]:
    def fill_one(plane: Tensor, rows: slice) -> Tensor:
        return torch.where(plane, fill(rows), masker.leaf[rows])

    fill, found = masker.fill, torch.zeros(masker.leaf.shape)
    shape = [1 if axis in (masker.axes or ()) else n for axis, n in enumerate(found.shape[1:])]
    for plane in torch.eye(torch.Size(shape).numel(), dtype=torch.bool).view(-1, *shape):
        masker.fill = partial(fill_one, plane.to(masker.leaf.device))
        found.addcmul_(plane, _hide(masker, windows))
    return found


def _random_cells(
    masker: Masker, count: int, cells: int, keep: float, generator: torch.Generator
) -> Separable:
    """Random grids, stretched and shifted by a part of a cell."""

    def stretch(size: int) -> Float[Tensor, "mask pixel cell"]:
        if size < 2 * cells:
            return torch.eye(size).expand(count, -1, -1)
        width = -(-size // cells)
        pixels = torch.arange(size) + torch.randint(width, (count, 1), generator=generator)
        positions = (pixels + 0.5) * cells / ((cells + 1) * width) - 0.5
        return interpolation(positions.round() if masker.is_codes else positions, cells)

    if masker.axes is None:
        hidden = torch.rand(count, *masker.size, generator=generator) >= keep
        return Separable(torch.ones(count, 1, 1), hidden.float())
    down, across = map(stretch, masker.size)
    hidden = torch.rand(count, down.shape[2], across.shape[2], generator=generator) >= keep
    return Separable(down.mT, hidden.float() @ across.mT)
