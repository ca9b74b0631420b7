"""Saliency from the target's gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.gradients import value_and_gradient
from mechrl.engine.paths import mean_gradient
from mechrl.saliency.continuous import continuous_parts
from mechrl.saliency.question import Points, Question, as_float
from mechrl.saliency.result import Saliency


def gradient(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
) -> Saliency:
    """The target's gradient (Simonyan et al. 2014), per unit of the observation as it is given."""
    question = Question(agent, obs, state, target)
    found = _gradients(question, _points(question, site))
    return question.result("gradient", found, channels="length")


def integrated_gradients(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    baseline: Any = 0.0,
    state_baseline: Tree = None,
    steps: int = 50,
) -> Saliency:
    """Split the target's change from a baseline among the entries (Sundararajan et al. 2017).

    An entry that equals its baseline gets nothing, however much it matters.

    Args:
        baseline: A number, one observation or one for each row.
        state_baseline: "initial" or a state, to explain memory too. Otherwise it is held as it is.
        steps: Points of the midpoint rule. Raise it until `.relative_error` is small.
    """
    require_positive(steps=steps)
    question = Question(agent, obs, state, target)
    end = _points(question, site)
    if site is not None:
        blank = tree.map_named(
            lambda name, leaf: question.like(name, baseline, "baseline").to(leaf.dtype),
            "obs",
            question.inputs.obs,
        )
        start = {name: question.activations(name, blank) for name in end}
    else:
        start = {n: question.like(n, baseline, "baseline") for n in end if n.startswith("obs")}
        if state_baseline is not None:
            blank = agent.inputs(question.inputs, state_baseline).state
            start |= {
                n: as_float(x) for n, x in tree.named_leaves("state", blank).items() if n in end
            }
        end = {name: end[name] for name in start}
    mean = mean_gradient(question.at, start, end, steps, 256)
    return question.result(
        "integrated_gradients",
        {name: mean[name] * (end[name] - start[name]) for name in end},
        baseline=baseline,
        explained=question.value - question.at_every_row(start),
        steps=steps,
    )


def _points(question: Question, site: str | None) -> dict[str, Tensor]:
    if site is not None:
        return {site: question.activations(site)}
    remedy = "Pass site= to attribute at a later site, or use occlusion."
    return {name: as_float(question.leaves[name]) for name in continuous_parts(question, remedy)}


def _gradients(question: Question, points: Points) -> dict[str, Tensor]:
    found = {name: torch.zeros_like(values) for name, values in points.items()}
    for rows in question.blocks():
        _, block = value_and_gradient(partial(question.at, rows=rows), tree.take(points, rows))
        for name, values in block.items():
            if values is not None:
                found[name][rows] = values
    return found
