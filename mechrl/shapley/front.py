"""One call that picks the exact, the sampled or the amortised method by its cost."""

from typing import Any, Literal, TypeAlias, Unpack, get_args

import torch

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.engine.coalitions import CHEAP_PLAYERS, MOST_EXACT_PLAYERS, SAMPLES
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.conditional import REPLICATES, table_costs
from mechrl.shapley.direct import exact_in, prepared, require_few_features, sampled_in
from mechrl.shapley.explanation import Explanation
from mechrl.shapley.fitting import FitOptions, fit_in, split_options
from mechrl.shapley.model import TooManyStatesError
from mechrl.shapley.population import Population, distinct
from mechrl.shapley.subject import Kind, Rows, Subject

Method: TypeAlias = Literal["auto", "exact", "sampled", "amortised"]

# Rough seconds on one core: a fit, and one unit of each other method's work.
FITTING, PER_COMPARISON, PER_PRODUCT, PER_STEP = 10.0, 3e-9, 3e-11, 2e-5
FITTING_MANY = 40.0  # With many features a fit is slower, and more often fails its check.
LONGEST_PLAY = 300.0


def explain(
    agent: Agent,
    states: Any = None,
    *,
    kind: Kind = "behaviour",
    at: Any = None,
    method: Method = "auto",
    samples: int | None = None,
    **options: Unpack[FitOptions],
) -> Explanation:
    """Shapley values by the most accurate method that costs no more than fitting an explainer.

    `settings["method"]` says which ran. The arguments are those of `exact`, `sampled` and `fit`.
    """
    if method not in get_args(Method):
        raise UnknownNameError("method", method, get_args(Method))
    recipe, others = split_options(options)
    subject = Subject.of(agent, states, kind, **others)
    if method == "exact":
        require_few_features(subject)
    population, explained = prepared(subject, states, at)
    chosen = cheapest(population, explained, samples) if method == "auto" else method
    try:
        if chosen == "exact":
            return exact_in(population, explained, recipe.steps, recipe.seed)
        if chosen == "sampled":
            return sampled_in(population, explained, samples, recipe.steps, recipe.seed)
    except TooManyStatesError:  # That shows only once the model has been followed.
        if method != "auto" or explained.episode is None:
            raise
    return fit_in(population, recipe).explain(subject, explained)


def spread_rows(rollout: Rollout, count: int, *, seed: int = 0) -> Rollout:
    """Some rows at random, in their order. Every nth one may keep step with the episodes."""
    require_positive(count=count)
    rows = torch.randperm(len(rollout), generator=torch.Generator().manual_seed(seed))[:count]
    return rollout[torch.isin(torch.arange(len(rollout)), rows)]


def cheapest(population: Population, explained: Rows, samples: int | None) -> str:
    subject, players = population.subject, len(population.live)
    games, is_outcome = len(distinct(explained.keys)[0]), subject.kind == "outcome"
    if population.repeats and (population.locate(explained.keys) < 0).any():
        return "amortised"
    is_modelled = population.repeats and subject.complete and subject.choices > 0
    can_be_exact = population.repeats and len(subject.features) <= MOST_EXACT_PLAYERS
    if (
        can_be_exact
        and (is_modelled or not is_outcome)
        and min(table_costs(population, games)) < FITTING
    ):
        return "exact"
    coalitions = 2**players if players <= CHEAP_PLAYERS else 2 * players * (samples or SAMPLES)
    columns = (subject.width + 1) * (1 if population.repeats else 1 + REPLICATES)
    seconds = coalitions * len(population) * (PER_COMPARISON + columns * PER_PRODUCT)
    if is_outcome and explained.step is not None:
        seconds += (subject.choices or coalitions) * (int(explained.step.max()) + 200) * PER_STEP
    if is_outcome and not is_modelled:
        # One action's effect on a long return is too faint to learn well, so that is never chosen.
        if games * seconds > LONGEST_PLAY:
            raise NotApplicableError(
                f"Playing out the outcomes of {games:,} states would take about "
                f"{games * seconds / 60:,.0f} minutes. Pick fewer with at=, or name a method."
            )
        return "sampled"
    fitting = FITTING if players <= CHEAP_PLAYERS else FITTING_MANY
    return "amortised" if len(subject.features) > 1 and games * seconds > fitting else "sampled"
