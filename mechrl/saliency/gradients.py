"""Saliency from the target's gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.gradients import require_no_effect, value_and_gradient
from mechrl.engine.paths import mean_gradient_on_graph, noisy_gradient_on_graph
from mechrl.engine.variants import Block
from mechrl.saliency.continuous import continuous_parts
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Points, Question, as_float, described, require_room
from mechrl.saliency.result import Saliency

LATER_SITE = "Pass site= to attribute at a later site, or use occlusion."
# Points along a path, each tried in the rows whose sum the last left off by more than this share.
STEPS, SUM_TOLERANCE = (50, 200, 800), 0.05
ROUNDING = 1e-5


def gradient(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
) -> Saliency:
    """The target's gradient (Simonyan et al. 2014), per unit of the observation as it is given.

    `site` attributes to a hidden site, as for an observation of codes, which has no gradient. It is
    blind to whatever has saturated, and lights up empty space in which something would matter.
    """
    question = Question(agent, obs, state, target)
    _, found = real_gradients(question, site)
    return question.result("gradient", found, channels="length")


def input_x_gradient(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
) -> Saliency:
    """Each entry times its gradient (Shrikumar et al. 2016): to first order, the cost of zeroing it.

    `site` is as in `gradient`. An entry of zero gets nothing, however much it matters.
    """
    question = Question(agent, obs, state, target)
    real, gradients = real_gradients(question, site)
    found = {name: x * real[name] for name, x in gradients.items()}
    return question.result("input_x_gradient", found, baseline=0.0)


@torch.inference_mode(False)
def integrated_gradients(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    baseline: Any = 0.0,
    state_baseline: Tree = None,
    steps: int | None = None,
) -> Saliency:
    """Split the target's change from a baseline among the entries (Sundararajan et al. 2017).

    An entry that equals its baseline gets nothing, however much it matters. `baseline` is a number,
    one observation, one for each row, "background", "blur" or "mean". At a hidden `site`, the path
    starts from its value on the baseline. Memory is held as it is, unless `state_baseline` gives
    "initial" or a state to explain it from.

    `steps` counts the points of the midpoint rule. The default is 50, and up to 800 in rows whose
    sum is off, and `.checks` then has each row's number.
    """
    require_positive(steps=steps)
    question = Question(agent, obs, state, target)
    end = real_points(question, site)
    start = _starts(question, end, baseline, state_baseline)
    end = {name: end[name] for name in start}
    variants = question.variants([name for name in end if name not in question.leaves])
    blocks = [
        _integrate(question, block, tree.take(start, block.rows), tree.take(end, block.rows), steps)
        for block in variants.blocks()
    ]
    found, question.value, explained, used = _joined(blocks)
    _require_connected(question, end, found)
    result = question.result(
        "integrated_gradients", found, baseline=baseline, explained=explained, steps=steps
    )
    return result if steps else replace(result, checks={"steps": used.cpu()})


def _integrate(
    question: Question, block: Block, start: Points, end: Points, steps: int | None
) -> tuple[Points, Tensor, Tensor, Tensor]:
    """A block's shares, its target, the change that they explain, and the steps that they took."""

    def shares(block: Block, start: Points, end: Points, steps: int) -> Points:
        mean = mean_gradient_on_graph(block, question.at, start, end, steps, question.at_once)
        return {name: (end[name] - start[name]).mul_(mean[name]) for name in end}

    rows = question.rows[block.rows]
    with torch.no_grad():
        explained = block.before - question.at(start, rows)
    first, *more = STEPS if steps is None else [steps]
    found, used = shares(block, start, end, first), torch.full_like(rows, first)
    for count in more:
        if not (off := _is_off(found, explained, block.before)).any():
            break
        again = Block(block.variants, rows[off])
        finer = shares(again, tree.take(start, off), tree.take(end, off), count)
        used[off] = count
        for name, values in finer.items():
            found[name][off] = values
    return found, block.before, explained, used


def _is_off(found: Points, explained: Tensor, value: Tensor) -> Tensor:
    """Shares may cancel and leave little to explain, so their own length is a yardstick too."""
    flat = torch.cat([values.reshape(len(values), -1) for values in found.values()], dim=1)
    size = torch.maximum(explained.abs(), flat.norm(dim=1))
    return (flat.sum(1) - explained).abs() > SUM_TOLERANCE * size + ROUNDING * value.abs()


@torch.inference_mode(False)
def smoothgrad(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    samples: int = 50,
    noise: float = 0.15,
    std: Any = None,
    seed: int = 0,
) -> Saliency:
    """The mean gradient under Gaussian noise (Smilkov et al. 2017). The state is held as it is.

    `noise` is the standard deviation as a share of the range of each row's entries. For a vector
    whose entries have different units, give `std` itself: a number, or one for each entry. All rows
    meet the same draws, so a row's map does not depend on the others. Noise can drown a small object.
    """
    require_positive(samples=samples)
    if not 0 <= noise < torch.inf or (std is not None and site is not None):
        raise ValueError("noise= must be at least 0, and std= is for observations, not for a site.")
    question = Question(agent, obs, state, target)
    real = real_points(question, site)
    real = {name: x for name, x in real.items() if name in question.obs_parts or site}
    size = 4 * samples * sum(x[0].numel() for x in real.values())
    require_memory(size, "Noise", "Lower samples=.")
    generator, draws, spreads = torch.Generator().manual_seed(seed), {}, {}
    for name, values in real.items():
        draws[name] = torch.randn(samples, *values.shape[1:], generator=generator).to(values)
        spreads[name] = noise * _range(values) if std is None else question.like(name, std, "std")

    def smoothed(block: Block) -> tuple[Points, Tensor]:
        centre, spread = tree.take((real, spreads), block.rows)
        found = noisy_gradient_on_graph(block, question.at, centre, spread, draws, question.at_once)
        return found, block.before

    variants = question.variants([name for name in real if name not in question.leaves])
    found, question.value = _joined(list(map(smoothed, variants.blocks())))
    _require_connected(question, real, found)
    amount = {"noise": noise} if std is None else {"std": described(std)}
    return question.result(
        "smoothgrad", found, channels="length", samples=samples, seed=seed, **amount
    )


def real_points(
    question: Question, site: str | None, remedy: str = LATER_SITE
) -> dict[str, Tensor]:
    """A site's values, or else those of each part of the input that has a gradient."""
    name = site and question.agent.sites.info(site).name
    if name and name not in question.leaves:
        values = question.activations(name)
        if not values.is_floating_point():
            raise NotApplicableError(f"{site!r} holds whole numbers. Use a site that follows it.")
        return {name: values}
    parts = continuous_parts(question, remedy)
    if name and name not in parts:
        raise NotApplicableError(f"No gradient reaches {name}. Use a site that follows it.")
    return {part: as_float(question.leaves[part]) for part in ([name] if name else parts)}


def real_gradients(question: Question, site: str | None) -> tuple[Points, Points]:
    """The real values of a site or of the input's parts, and the target's gradient there."""
    name = site and question.agent.sites.info(site).name
    hidden = name if name not in question.leaves else None
    if hidden:  # Zeros are added to it, so that one pass gives both.
        shape = question.agent.sites[hidden]
        require_room(16 * len(question) * shape.numel(), f"A result at {site!r}")
        points = {
            hidden: torch.zeros((), device=question.agent.device).expand(len(question), *shape)
        }
    else:
        points = real_points(question, site)
    values, blocks = [], []
    seen: list[Any] = []

    def target(span: slice, block: Points) -> Tensor:
        rows = question.rows[span]
        output = question.run(tree.take(question.leaves, span) | block, rows, added=bool(hidden))
        seen.append(hidden and (output.cache or {})[hidden].data)
        return question.measure_real(output, rows)

    for rows in question.spans():
        block = tree.take(points, rows)
        value, found = value_and_gradient(partial(target, rows), block)
        values.append(value)
        blocks.append({n: torch.zeros_like(block[n]) if x is None else x for n, x in found.items()})
    question.value, found = torch.cat(values), _joined(blocks)
    real = {hidden: _joined(seen)} if hidden else points
    _require_connected(question, real, found)
    return real, found


def _joined(blocks: list[Tree]) -> Tree:
    return tree.concatenate(blocks) if len(blocks) > 1 else blocks[0]


def _require_connected(question: Question, real: Points, found: Points) -> None:
    for name, values in found.items():
        if not values[0].count_nonzero():
            require_connected(question, name, real[name][:1])


def is_connected(question: Question, name: str, first_row: Tensor) -> bool:
    """Whether the target has a gradient at a site, be it zero."""
    target = partial(question.at, rows=question.rows[:1])
    return value_and_gradient(target, {name: first_row})[1][name] is not None


def require_connected(question: Question, name: str, first_row: Tensor) -> None:
    """A gradient of zero is an answer only if the target does not get there some other way."""
    if not is_connected(question, name, first_row):
        target = partial(question.at, rows=question.rows[:1])
        require_no_effect(target, name, first_row, "Use occlusion.")


def _starts(question: Question, end: Points, baseline: Any, state_baseline: Tree) -> Points:
    def blank(name: str) -> Tensor:
        if isinstance(baseline, str):
            return Masker(question, name, baseline).fill(slice(None))
        return question.like(name, baseline, "baseline")

    def in_own_type(name: str, leaf: Tensor) -> Tensor:
        values = blank(name)
        cast = values.to(leaf.dtype)
        return cast if torch.equal(cast.to(values), values) else values

    if not end.keys() <= question.leaves.keys():
        if state_baseline is not None:
            raise ValueError(
                "state_baseline= explains the state itself, so it cannot go with site=."
            )
        obs = tree.map_named(in_own_type, "obs", question.inputs.obs)
        return {name: question.activations(name, obs) for name in end}
    start = {name: blank(name) for name in end if name in question.obs_parts}
    if state_baseline is not None:
        state = question.agent.inputs(question.inputs, state_baseline).state
        start |= {n: as_float(x) for n, x in tree.named_leaves("state", state).items() if n in end}
    if not start:
        raise ValueError("A path to the state needs state_baseline=, such as 'initial'.")
    return start


def _range(values: Tensor) -> Tensor:
    flat = values.reshape(len(values), -1)
    return (flat.amax(1) - flat.amin(1)).view(-1, *[1] * (values.ndim - 1))
