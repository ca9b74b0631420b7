"""The ways to split a critic's value among players."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.engine import coalitions
from mechrl.engine.gradients import value_and_gradient
from mechrl.engine.paths import mean_gradient
from mechrl.engine.relevance import propagate
from mechrl.teams.credit import additive
from mechrl.teams.credit.baselines import Reference
from mechrl.teams.credit.game import CriticGame, games
from mechrl.teams.credit.masks import Masks
from mechrl.teams.credit.subject import Leaves, Subject

# Capturing a graph costs about as much as this many rows of a small critic.
ROWS_WORTH_A_GRAPH = 50_000
STATES_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Split:
    """Credit by player. `luck` is the standard error that a drawn background gives its mean."""

    values: Float[Tensor, "batch *players"]
    value: Float[Tensor, " batch"]
    baseline_value: Float[Tensor, " batch"] | None = None
    errors: Float[Tensor, "batch *players"] | None = None
    samples: int = 0
    luck: Float[Tensor, "*players"] | None = None


def shapley(
    subject: Subject,
    reference: Reference,
    masks: Masks,
    method: Any,
    samples: int | None,
    seed: int,
    pairs: bool = False,
) -> Split:
    """Shapley values or, with `pairs`, interaction indices. Samples are spread over the draws."""
    players, draws = masks.players, reference.draws
    solve = coalitions.interactions if pairs else coalitions.shapley
    coalitions.plan(players, method, samples, pairs)
    each = max(-(-(samples or coalitions.SAMPLES) // draws), 2)
    is_sampled = bool(coalitions.plan(players, method, samples and each, pairs))
    per_state = draws * (each * coalitions.cost(players, pairs) if is_sampled else 2**players)
    reference.require(masks.owned)
    is_long = per_state * len(subject) >= ROWS_WORTH_A_GRAPH and per_state > 4 * players
    cut = additive.find_cut(subject, masks) if is_long else None

    def solved() -> Iterator[tuple[CriticGame, coalitions.Shares]]:
        for number, game in enumerate(games(subject, reference, masks)):
            played, rows = additive.faster(game, cut)
            how: Any = "sampled" if is_sampled else "exact"
            options = {"samples": each, "seed": seed + 7919 * number, "rows": rows}
            yield game, solve(played, len(game), players, method=how, **options)

    split = _averaged(solved(), reference)
    return replace(split, samples=draws * (each - 1) + 1 if is_sampled else 0)


def leave_one_out(subject: Subject, reference: Reference, masks: Masks) -> Split:
    """What the value loses without each player alone."""
    without = ~torch.eye(masks.players, dtype=torch.bool)
    present = torch.cat([without[:1] | True, without[:1] & False, without])[None]

    def solve(game: CriticGame) -> coalitions.Shares:
        found = coalitions.worths(game, len(game), present, game.rows)
        values = found[:, :1] - found[:, 2:]
        return coalitions.Shares(values, torch.zeros_like(values), found[:, 0], found[:, 1])

    return _averaged(((x, solve(x)) for x in games(subject, reference, masks)), reference)


def integrated_gradients(subject: Subject, reference: Reference, masks: Masks, steps: int) -> Split:
    _require_gradients(subject, masks)
    ends = torch.tensor([[False], [True]]).expand(2, masks.players)[None]

    def integrate(game: CriticGame, pairs: slice) -> Tensor:
        start, end = (game.inputs(pairs, ends[:, [side]]) for side in (0, 1))
        held = {name: x for name, x in end.items() if name not in masks.owned}
        start, end = ({name: x[name] for name in masks.owned} for x in (start, end))
        mean = mean_gradient(partial(_at, subject, held), start, end, steps, game.rows)
        return masks.totals({name: mean[name] * (end[name] - start[name]) for name in end})

    def solve(game: CriticGame) -> coalitions.Shares:
        found = coalitions.worths(game, len(game), ends, game.rows)
        values = torch.cat([integrate(game, x) for x in coalitions.blocks(len(game), game.rows)])
        return coalitions.Shares(values, torch.zeros_like(values), found[:, 1], found[:, 0])

    return _averaged(((x, solve(x)) for x in games(subject, reference, masks)), reference)


def squared_gradients(subject: Subject, masks: Masks) -> Split:
    _require_gradients(subject, masks)

    def explain(point: Leaves) -> tuple[Tensor, Leaves]:
        value, found = _gradients(subject, masks, point)
        return value, {n: point[n] * 0 if x is None else x.square() for n, x in found.items()}

    return _by_entry(subject, masks, explain)


def relevance(subject: Subject, masks: Masks) -> Split:
    """A part that is held is a constant, like a weight."""
    _require_gradients(subject, masks)

    def explain(point: Leaves) -> tuple[Tensor, Leaves]:
        moving = {name: point[name] for name in masks.owned}
        found = propagate(lambda leaves: subject.value(point | leaves), moving)
        return found.value, found.relevance

    return _by_entry(subject, masks, explain)


def _by_entry(
    subject: Subject, masks: Masks, explain: Callable[[Leaves], tuple[Tensor, Leaves]]
) -> Split:
    values, totals = [], []
    for rows in coalitions.blocks(len(subject), STATES_AT_ONCE):
        value, entries = explain(tree.take(subject.point, rows))
        values.append(value.cpu().double())
        totals.append(masks.totals(entries))
    found = torch.cat(totals)
    if not (found.isfinite().all() and torch.cat(values).isfinite().all()):
        raise DivergedError("The critic's value or its gradient is NaN or infinite in some state.")
    return Split(found, torch.cat(values))


def _averaged(
    solved: Iterable[tuple[CriticGame, coalitions.Shares]], reference: Reference
) -> Split:
    blocks, by_draw = [], torch.zeros((), dtype=torch.double)
    for game, shares in solved:
        columns = [shares.values, shares.full, shares.empty, shares.errors]
        if game.draws > 1 or reference.is_sample:
            values, full, empty, errors = map(game.by_draw, columns)
            columns = [values.mean(1), full.mean(1), empty.mean(1), errors.norm(dim=1) / game.draws]
            by_draw = by_draw + values.sum(0)
        blocks.append(columns)
    values, value, baseline_value, errors = map(torch.cat, zip(*blocks, strict=True))
    luck = None
    if reference.is_sample:  # One draw shows no spread, and this is then NaN.
        deviations = (by_draw - by_draw.mean(0)) / len(values)
        luck = (deviations.square().mean(0) / (reference.draws - 1)).sqrt()
    return Split(values, value, baseline_value, errors, luck=luck)


def _at(subject: Subject, held: Leaves, moving: Leaves, rows: Any) -> Float[Tensor, " point"]:
    return subject.value(tree.take(held, rows) | moving)


def _gradients(subject: Subject, masks: Masks, point: Leaves) -> tuple[Tensor, dict[str, Any]]:
    moving = {name: point[name] for name in masks.owned}
    return value_and_gradient(lambda leaves: subject.value(point | leaves), moving)


def _require_gradients(subject: Subject, masks: Masks) -> None:
    """A part that the critic reads as a code would get zero, however much it matters."""
    point = tree.take(subject.point, slice(STATES_AT_ONCE))
    blind = [name for name in masks.owned if not point[name].is_floating_point()]
    if not blind:
        value, found = _gradients(subject, masks, point)
        for name in (name for name, gradient in found.items() if gradient is None):
            others = (point[name].roll(1, 0), point[name].roll(1, -1), point[name] * 0)
            if any(not torch.allclose(subject.value(point | {name: x}), value) for x in others):
                blind.append(name)
    if blind:
        raise NotApplicableError(
            f"No gradient reaches {', '.join(blind)}: whole numbers, an argmax or no_grad are in the "
            "way. Use method='shapley', give actions as one-hot floats, or leave them out with "
            "parts='obs'."
        )
