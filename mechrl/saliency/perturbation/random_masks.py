"""RISE: hiding random cells of a grid, many at once."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import require_memory, require_positive
from mechrl.core.layout import Axes
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.masks import Separable
from mechrl.saliency.filters import interpolation
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question
from mechrl.saliency.result import Saliency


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

    Each of the `masks` has `cells` along each side, or a cell for each entry of a vector, and keeps
    each with the chance `keep`. So the map is coarse and noisy, and comes from inputs that are
    largely hidden. `fill`, `part` and `axes` are as in `occlusion`.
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
