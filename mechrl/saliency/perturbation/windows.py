"""Occlusion: hiding one window at a time."""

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
from mechrl.core.errors import require_memory, require_positive
from mechrl.core.layout import Axes, part_named, picture_axes
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.masks import Separable
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question
from mechrl.saliency.result import Saliency

WINDOWS_PER_SIDE = 20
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

    `window` and `stride` are each a side, or a height and a width. The default window is a twentieth
    of a picture's side, and the default stride is the window. Vectors go entry by entry, and always
    do beside a picture. `by_channel` hides each channel and stacked frame on its own.

    `fill` is a number, one observation, one for each row, "background", "blur" or "mean". The
    default is "background" for pixels, where zeros would paint an object, and otherwise zero.

    `part` picks one part of a dictionary. The default is each in turn, but for one that says which
    actions are legal. `axes` names the two axes of a row that run down and across the picture, if
    they are guessed wrongly.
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
        values = hide(masker, window_masks(masker, *sizes))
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


def _hide(masker: Masker, windows: Separable) -> Float[Tensor, "batch *obs"]:
    return masker.like_obs(mean_over_windows(windows, -masker.effects(windows)))


def _hide_each_channel(masker: Masker, windows: Separable) -> Float[Tensor, "batch *obs"]:
    def fill_one(plane: Tensor, rows: slice) -> Tensor:
        return torch.where(plane, fill(rows), masker.leaf[rows])

    fill, found = masker.fill, torch.zeros(masker.leaf.shape)
    shape = [1 if axis in (masker.axes or ()) else n for axis, n in enumerate(found.shape[1:])]
    for plane in torch.eye(torch.Size(shape).numel(), dtype=torch.bool).view(-1, *shape):
        masker.fill = partial(fill_one, plane.to(masker.leaf.device))
        found.addcmul_(plane, _hide(masker, windows))
    return found


def window_masks(masker: Masker, window: Any, stride: Any) -> Separable:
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
    return on_grid(*lines)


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


def on_grid(down: Tensor, across: Tensor, peaks: Tensor | None = None) -> Separable:
    """A mask for each pair of a position down and a position across."""
    columns = down.repeat_interleave(len(across), 0)
    columns = columns if peaks is None else columns / peaks.view(-1, 1, 1)
    return Separable(columns, across.repeat(len(down), 1, 1))


def mean_over_windows(
    windows: Separable, scores: Float[Tensor, "batch mask"]
) -> Float[Tensor, "batch y x"]:
    sums = windows.weighted_sum(functional.pad(scores.cpu(), (0, 0, 0, 1), value=1))
    return sums[:-1] / sums[-1]
