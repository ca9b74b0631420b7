"""Shapley values of the objects in a picture, each hidden by painting over it."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.engine import coalitions
from mechrl.engine.coalitions import Present, Worths
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.masking import Masker
from mechrl.saliency.perturbation.objects import object_masks
from mechrl.saliency.question import Question
from mechrl.shapley.explanation import Explanation, explanation
from mechrl.shapley.features import FeatureGroups, offered_actions
from mechrl.shapley.subject import Kind, Rows, Subject


def removal(
    agent: Agent,
    states: Any,
    *,
    kind: Kind = "behaviour",
    objects: Mapping[str, Any] | None = None,
    fill: Any = None,
    env: EnvSource = None,
    act: str | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Explanation:
    """What the network reads: exact for up to ten objects, and sampled beyond.

    Unlike SVERL's values these give nothing to an object that merely moves with one that matters,
    but they show the agent pictures that it has never seen. The baseline is the picture without any
    of the objects. A recurrent agent keeps its memory of them.

    `objects` and `fill` are as in `mechrl.saliency.object_masking`. The default is a rollout's own
    objects, painted over with the background. The other arguments are those of `sampled`.
    """
    if kind == "outcome":
        raise ValueError("For the outcomes of objects, use sampled(..., features='objects').")
    if objects is None and isinstance(states, Rollout):
        objects = object_boxes(states, env)
    if not objects:
        raise NotApplicableError(
            "Removal needs to know where the objects are. Pass rollout[rows], or "
            "objects={'ball': (top, left, bottom, right)}."
        )
    names, actions = tuple(map(str, objects)), offered_actions(agent, states, env)
    features = FeatureGroups(names, torch.arange(0), actions=actions)
    subject = Subject.of(agent, states, kind, features=features, act=act)
    question = Question(agent, states, None, targets.value)
    masker = Masker(question, fill=fill)
    size = len(question) * len(names) * masker.size[0] * masker.size[1]
    require_memory(2 * size, "The objects' masks", "Explain fewer rows at a time.")
    each = [object_masks(masker, name, given) for name, given in objects.items()]
    is_shared = not any(masks.stride(0) for masks in each)  # Then one row's masks serve for all.
    masks = torch.stack([masks[:1] if is_shared else masks for masks in each], dim=1)
    actual, measures = subject.quantity(question.inputs), _measures(subject)

    def game(block: slice, present: Present) -> Worths:
        own, present = (masks if is_shared else masks[block]).flatten(2).float(), present.float()
        # Where two boxes overlap, the object that is present keeps its pixels.
        painted = ((1 - present) @ own > 0) & (present @ own == 0)
        part = masker
        if block.stop - block.start < len(question):
            asked = Question(agent, question.inputs[block], None, targets.value)
            part = Masker(asked, fill=masker.fill(block))
        effects = part.effects_on(painted.unflatten(2, masker.size), measures)
        return actual[block, None] + effects.cpu()

    shares = coalitions.shapley(
        game, len(actual), len(names), samples=samples, seed=seed, rows=1024
    )
    relies_on = [f"objects painted over with the fill {masker.fill_name!r}, which play never shows"]
    method = "sampled" if shares.samples else "exact"
    settings = {"method": method, "relies_on": relies_on, "samples": shares.samples, "seed": seed}
    when = (states.episode, states.step) if isinstance(states, Rollout) else ()
    rows = Rows(question.inputs, torch.zeros(len(actual), 0), *when)
    errors = shares.errors if shares.samples else None
    parts = (shares.values, shares.full, shares.empty, errors)
    return explanation(subject, rows, *parts, settings, actual)


def _measures(subject: Subject) -> list[Target]:
    """A target for each entry of the quantity, which is worked out once for all of them."""

    @lru_cache(maxsize=1)
    def quantity(output: Output) -> Tensor:
        return subject.quantity_of(output).to(subject.agent.device, torch.float)

    def entry(number: int, output: Output) -> Tensor:
        return quantity(output)[:, number]

    return [partial(entry, number) for number in range(subject.width)]
