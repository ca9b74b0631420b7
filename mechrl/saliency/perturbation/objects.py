"""Saliency by object: what the target loses when each is painted over."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory
from mechrl.core.inputs import as_tensor
from mechrl.core.layout import Axes, box_masks
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.kernels import any_along
from mechrl.engine.masks import Drawn
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question
from mechrl.saliency.result import Saliency


def object_masking(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    objects: Mapping[str, Any] | None = None,
    fill: Any = None,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """The target, less the target with one object painted over (Iyer et al. 2018).

    `.objects` has each object's score, which is NaN where it is absent. The map shows it on the
    object, and the strongest where several overlap.

    `objects` gives, by name, the top, left, bottom and right in the observation's pixels or a
    boolean mask, for all rows or for each. NaN means absent. The default is a rollout's own
    `object_boxes`, and whatever has no box gets nothing. The other options are `occlusion`'s.
    """
    question = Question(agent, obs, state, target)
    masker = Masker(question, part, fill, axes)
    if objects is None and isinstance(obs, Rollout):
        objects = object_boxes(obs)
    if not objects or not isinstance(objects, Mapping):
        raise NotApplicableError(
            "Object masking needs to know where the objects are. Pass rollout[rows], or "
            "objects={'ball': (top, left, bottom, right)}."
        )
    size = len(question) * len(objects) * masker.size[0] * masker.size[1]
    require_memory(2 * size, "The objects' masks", "Explain fewer rows at a time.")
    each = [object_masks(masker, name, given) for name, given in objects.items()]
    rows = slice(None if any(masks.stride(0) for masks in each) else 1)  # One, if all share it.
    masks = torch.stack([masks[rows] for masks in each], dim=1)
    scores = -masker.effects(masks).cpu()
    maps = torch.zeros(len(question), *masker.size, dtype=scores.dtype)
    for index, (top, left, bottom, right) in enumerate(Drawn(masks).boxes.tolist()):
        part_of_maps, score = maps[:, top:bottom, left:right], scores[:, index, None, None]
        wins = masks[:, index, top:bottom, left:right] & (score.abs() > part_of_maps.abs())
        part_of_maps.copy_(score.where(wins, part_of_maps))
    scores = scores.where(any_along(masks.flatten(2), 2), torch.nan)
    by_name = dict(zip(map(str, objects), scores.unbind(1), strict=True))
    return replace(masker.result("object_masking", maps), objects=by_name)


def object_masks(masker: Masker, name: str, given: Any) -> Bool[Tensor, "batch y x"]:
    given, batch = as_tensor(given).cpu(), len(masker.leaf)
    row = masker.size if given.dtype == torch.bool else (4,)
    if given.shape not in (row, (batch, *row)):
        raise ValueError(
            f"{name!r} needs a box of 4 numbers or a boolean mask of shape {masker.size}, or one for "
            f"each of the {batch} rows, but has {given.dtype} of shape {tuple(given.shape)}."
        )
    given = given.reshape(-1, *row)
    if given.dtype == torch.bool:
        return given.expand(batch, -1, -1)
    masks, is_given = box_masks(given.float(), masker.size), not given.isnan().any(1).all()
    if is_given and not masks.any():
        raise ValueError(
            f"The box of {name!r} covers no pixel. A box is (top, left, bottom, right), within "
            f"an observation of size {masker.size}."
        )
    return masks.expand(batch, -1, -1)
