"""Learning the smallest mask that undoes a decision, or that is enough for it."""

from dataclasses import replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.layout import Axes, part_named, spread
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.gradients import value_and_gradient
from mechrl.saliency.filters import filtered, interpolation
from mechrl.saliency.gradients import real_points, require_connected
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question, as_float
from mechrl.saliency.result import Saliency

GAMES = ("delete", "keep")
LEARNING_RATE = 0.1
# A fill that moves the target by less than this share of it leaves nothing to explain.
NO_EFFECT = 1e-5
SHIFTS = 8


@torch.inference_mode(False)
def minimal_mask(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    game: Literal["delete", "keep"] = "delete",
    fill: Any = None,
    cells: int = 21,
    sparsity: float = 1.0,
    smoothness: float = 1.0,
    steps: int = 100,
    seed: int = 0,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """From 0 to 1: the smallest part that accounts for the target (Fong and Vedaldi 2017).

    Filling in the whole observation moves the target by some amount. With "delete", filling in the
    mask alone should do the same; with "keep", filling in all else should leave the target alone.
    `.checks` has the share of that move which the mask accounts for, the same for the mask shifted
    to random places, the move itself, and the mask's area. The mask is optimised against the
    network, so it may exploit it.

    The mask has at most `cells` along each side, and is learned in `steps` updates. Where missing
    the whole move costs 1, `sparsity` is the cost of covering everything, and `smoothness` that of
    the mean squared step between neighbouring cells. `fill` is as in `occlusion`, but "blur" for
    pixels by default. `seed` only places the shifted control.
    """
    require_positive(cells=cells, steps=steps)
    if game not in GAMES:
        raise UnknownNameError("game", game, GAMES)
    if not (sparsity >= 0 and smoothness >= 0):
        raise ValueError(f"Costs must be at least 0, but got {sparsity} and {smoothness}.")
    question = Question(agent, obs, state, target)
    name = part_named(part, question.obs_parts)
    if name not in real_points(question, None, "Use occlusion."):
        raise NotApplicableError(f"No gradient reaches {name}. Use occlusion.")
    masker = Masker(question, name, fill, axes, for_pixels="blur")
    require_connected(question, name, as_float(masker.leaf[:1]))
    found = []
    for rows in question.spans():
        play = _Game(masker, rows, game == "delete")
        masks = play.learn(cells, sparsity, smoothness, steps)
        found.append((masks, play.effect, play.accounted_for(masks), play.shifted(masks, seed)))
    masks, effect, real, control = (
        torch.cat(each).float().cpu() for each in zip(*found, strict=True)
    )
    settings = {"game": game, "cells": cells, "sparsity": sparsity, "smoothness": smoothness}
    return replace(
        masker.result("minimal_mask", masks, steps=steps, seed=seed, **settings),
        checks={
            "area": masks.mean((1, 2)),
            "fill_effect": effect,
            "accounted_for": real,
            "shifted": control,
        },
    )


class _Game:
    """Some rows, between two ends: a mask of zeros shows `empty`, and one of ones adds `change`."""

    def __init__(self, masker: Masker, rows: slice, deletes: bool) -> None:
        self.masker, self.rows = masker, masker.question.rows[rows]
        ends = [as_float(masker.leaf[rows]).clone(), masker.fill(rows).clone()]
        self.empty, full = ends if deletes else ends[::-1]
        self.change = full - self.empty
        with torch.no_grad():
            self.start, end = (self._target(x) for x in (self.empty, full))
        self.effect = end - self.start if deletes else self.start - end
        self.moves = (end - self.start).abs() > NO_EFFECT * end.abs()
        self.move = torch.where(self.moves, end - self.start, 1)

    def progress(self, masks: Float[Tensor, "row y x"]) -> Float[Tensor, " row"]:
        weights = spread(masks, self.empty.shape[1:], self.masker.axes)
        return (self._target(self.empty.addcmul(self.change, weights)) - self.start) / self.move

    def learn(self, cells: int, sparsity: float, smoothness: float, steps: int) -> Tensor:
        is_picture = self.masker.axes is not None
        counts = [min(size, cells) if is_picture else size for size in self.masker.size]
        down, across = (
            interpolation((torch.arange(size) + 0.5) * count / size - 0.5, count).to(self.empty)
            for size, count in zip(self.masker.size, counts, strict=True)
        )

        def loss_gradient(coarse: Tensor) -> Tensor:
            """Of the squared miss and the costs. By hand, since autograd takes longer on these."""
            masks = filtered(coarse, down, across)
            progress, slope = value_and_gradient(self.progress, masks)
            slope = torch.zeros_like(masks) if slope is None else slope
            cost = torch.full_like(coarse, sparsity)
            for axis in (1, 2) if is_picture else ():
                rise = 2 * smoothness * coarse.diff(dim=axis)
                cost.narrow(axis, 1, rise.shape[axis]).add_(rise)
                cost.narrow(axis, 0, rise.shape[axis]).sub_(rise)
            missed = (1 - progress).relu().to(coarse)[:, None, None]
            return cost / (counts[0] * counts[1]) - 2 * missed * filtered(slope, down.T, across.T)

        coarse = self.empty.new_full((len(self.rows), *counts), 0.5)
        mean, mean_square = torch.zeros_like(coarse), torch.zeros_like(coarse)
        for step in range(steps):
            # Adam, written out: torch's optimisers take a second to import.
            gradient = loss_gradient(coarse)
            mean = mean.lerp(gradient, 0.2 / (1 - 0.8 ** (step + 1)))
            mean_square = mean_square.lerp(gradient.square(), 0.1 / (1 - 0.9 ** (step + 1)))
            rate = LEARNING_RATE * min(1, 2 * (1 - step / steps))
            coarse = (coarse - rate * mean / (mean_square.sqrt() + 1e-12)).clamp(0, 1)
        return filtered(coarse * self.moves[:, None, None], down, across)

    @torch.no_grad()
    def accounted_for(self, masks: Tensor) -> Float[Tensor, " row"]:
        return self.progress(masks).where(self.moves, torch.nan)

    def shifted(self, masks: Tensor, seed: int) -> Float[Tensor, " row"]:
        height, width = self.masker.size
        generator = torch.Generator().manual_seed(seed)
        places = torch.randint(1, max(height * width, 2), (SHIFTS,), generator=generator).tolist()
        moved = (masks.roll(divmod(place, width), (1, 2)) for place in places)
        return torch.stack(list(map(self.accounted_for, moved))).mean(0)

    def _target(self, obs: Tensor) -> Float[Tensor, " row"]:
        return self.masker.question.at({self.masker.name: obs}, self.rows)
