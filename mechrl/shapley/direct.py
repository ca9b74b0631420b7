"""Exact and sampled Shapley values, worked out state by state."""

from dataclasses import replace
from typing import Any, Unpack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.engine import coalitions
from mechrl.engine.coalitions import MOST_EXACT_PLAYERS, Game, Shares
from mechrl.shapley import conditional
from mechrl.shapley.explanation import Explanation, explanation
from mechrl.shapley.model import TooManyStatesError, modelled_returns, steady_state
from mechrl.shapley.outcome import outcome_game, played_game
from mechrl.shapley.population import Population, distinct
from mechrl.shapley.subject import Kind, Options, Rows, Subject

STEPS, DECOY_STATES = 20_000, 64
# A value below this share of the worths themselves is rounding error.
ROUNDING = 1e-12
OTHER_WAYS = "Use mechrl.shapley.sampled for a few states, or mechrl.shapley.fit for many."


def exact(
    agent: Agent,
    states: Any = None,
    *,
    kind: Kind = "behaviour",
    at: Any = None,
    steps: int = STEPS,
    seed: int = 0,
    **options: Unpack[Options],
) -> Explanation:
    """Exact SVERL values (Beechey, Smith and Şimşek, 2023), for states that repeat.

    A hidden feature is averaged out over the visited states that match on the others. So a feature
    earns credit for what it tells about the answer, even if the network never reads it.

    `states` is a rollout or visited observations, whose frequencies give the steady state, or a
    `SteadyState`; None solves it from the environment's model. `at` picks the states to explain: by
    default, every row. `kind="behaviour"` explains each action's probability, "prediction" the
    agent's own value estimate, and "outcome" the return.

    `features` names the observation's entries, or groups them as `{name: members}`, whose members
    are entries (by name, number, slice or mask) or recorded concepts; or it is "objects". The
    policy to explain is `act`, "greedy" with tied actions sharing equally or "sample", mixed with a
    share `epsilon` of random actions. By default it is the way that the rollout or the agent plays.

    Outcomes are earned in `env`, by default the agent's own, and discounted by `gamma`, by default
    not at all. Where the environment has no known model, one is counted from `steps` steps of play.
    """
    subject = Subject.of(agent, states, kind, **options)
    require_few_features(subject)
    return exact_in(*prepared(subject, states, at), steps, seed)


def sampled(
    agent: Agent,
    states: Any = None,
    *,
    kind: Kind = "behaviour",
    at: Any = None,
    samples: int | None = None,
    steps: int = STEPS,
    seed: int = 0,
    **options: Unpack[Options],
) -> Explanation:
    """Shapley values with standard errors, for any number of features and for continuous ones.

    Beyond ten features it draws `samples` orders of them. Where states never repeat, their nearest
    neighbours stand in for exact matches, which blurs the answer in a way that the errors do not show.
    The other arguments are those of `exact`.
    """
    subject = Subject.of(agent, states, kind, **options)
    return sampled_in(*prepared(subject, states, at), samples, steps, seed)


def require_few_features(subject: Subject) -> None:
    count = len(subject.features)
    if count > MOST_EXACT_PLAYERS:
        raise NotApplicableError(
            f"Exact values of {count} features need 2^{count} coalitions for each state, and the "
            f"limit is {MOST_EXACT_PLAYERS} features. {OTHER_WAYS}"
        )


def visited(subject: Subject, states: Any) -> Rows:
    if states is None:
        states = steady_state(subject.agent, subject.env, act=subject.act, epsilon=subject.epsilon)
    return subject.read(states)


def prepared(subject: Subject, states: Any, at: Any) -> tuple[Population, Rows]:
    """The steady state, and the rows to explain."""
    population = Population.of(subject, visited(subject, states))
    explained = population.rows if at is None else subject.read(at)
    size = 16 * len(explained) * len(subject.features) * subject.width
    require_memory(size, f"Explaining {len(explained):,} states", "Pick fewer with at=.")
    return population, explained


def exact_in(population: Population, explained: Rows, steps: int, seed: int) -> Explanation:
    require_positive(steps=steps)
    subject = population.subject
    if not population.can_match:
        raise NotApplicableError(
            "Exact values condition on states that match exactly, but these (almost) never repeat, "
            f"as continuous ones do not. {OTHER_WAYS} If you know their weights, pass "
            "mechrl.shapley.SteadyState(obs, weights)."
        )
    first, state_of = distinct(explained.keys)
    states = _among_visited(population, explained, first)
    game, rows = conditional.every_coalition(population, states)
    game = _restricted(game, subject, explained.keys[first])
    relies_on = [population.describe()]
    if subject.kind == "outcome":
        returns, model = modelled_returns(population, states, steps, seed)
        game = outcome_game(game, returns, subject, explained.keys[first])
        relies_on.append(model)
    shares = coalitions.shapley(game, len(states), len(population.live), method="exact", rows=rows)
    return _finished(population, explained, shares, state_of, "exact", relies_on, seed)


def sampled_in(
    population: Population, explained: Rows, samples: int | None, steps: int, seed: int
) -> Explanation:
    found = sampled_without_control(population, explained, samples, steps, seed)
    if population.repeats or population.subject.kind == "outcome":
        return found
    control = _decoy(population, explained, samples, seed)
    return replace(found, control=control.view(found.full.shape))


def _decoy(
    population: Population, explained: Rows, samples: int | None, seed: int
) -> Float[Tensor, "state value"]:
    """What nearest neighbours give to a feature of pure noise, in some states. The rest are NaN."""
    subject, players = population.subject, len(population.live) + 1
    order = torch.randperm(len(explained), generator=torch.Generator().manual_seed(seed))
    rows = order[:DECOY_STATES].sort().values
    asked = explained[rows]
    game = conditional.nearest(population, asked, subject.quantity(asked.source), seed, decoy=True)
    game = _restricted(game, subject, asked.keys)
    values = coalitions.shapley(game, len(rows), players, samples=samples, seed=seed).values
    control = values.new_full((len(explained), subject.width), torch.nan)
    return control.index_copy_(0, rows, values[:, -1, 0])


def sampled_without_control(
    population: Population, explained: Rows, samples: int | None, steps: int, seed: int
) -> Explanation:
    require_positive(steps=steps)
    subject, relies_on = population.subject, [population.describe()]
    first, state_of = distinct(explained.keys)
    if subject.kind == "outcome" and not subject.complete:  # Each row has its own future.
        first = state_of = torch.arange(len(explained))
    asked = explained[first]
    if population.repeats:
        states = _among_visited(population, explained, first)
        game = conditional.matched(population, states)
    else:
        game = conditional.nearest(population, asked, subject.quantity(asked.source), seed)
        relies_on.append("nearest neighbours in place of exact matches, which blur fine detail")
    game = _restricted(game, subject, asked.keys)
    if subject.kind == "outcome":
        game, source = _sampled_outcome(game, population, asked, steps, seed)
        relies_on.append(source)
    players = len(population.live)
    shares = coalitions.shapley(game, len(first), players, samples=samples, seed=seed)
    if shares.samples:
        relies_on.append(f"{shares.samples} random orders of the features, each with its reverse")
    return _finished(population, explained, shares, state_of, "sampled", relies_on, seed)


def _sampled_outcome(
    policies: Game, population: Population, asked: Rows, steps: int, seed: int
) -> tuple[Game, str]:
    """From a model where its states can be listed, and otherwise from play."""
    subject = population.subject
    is_listed = population.repeats and subject.complete and subject.choices
    can_replay = asked.episode is not None
    if is_listed and not (can_replay and len(subject.features) > MOST_EXACT_PLAYERS):
        try:
            returns, model = modelled_returns(
                population, population.locate(asked.keys), steps, seed
            )
            return outcome_game(policies, returns, subject, asked.keys), model
        except TooManyStatesError:
            if not can_replay:
                raise
    return played_game(policies, population, asked, seed)


def _among_visited(population: Population, explained: Rows, first: Tensor) -> Int[Tensor, " game"]:
    states = population.locate(explained.keys[first])
    if (states < 0).any():
        row = int(first[states < 0].min())
        raise ValueError(
            f"Row {row} of at= is not among the visited states, so no state matches it on every "
            "feature. Record more steps, add it to states=, or use mechrl.shapley.fit."
        )
    return states


def _restricted(game: Game, subject: Subject, keys: Tensor) -> Game:
    return lambda block, present: subject.restrict(game(block, present), keys[block])


def _finished(
    population: Population,
    explained: Rows,
    shares: Shares,
    state_of: Tensor,
    method: str,
    relies_on: list[str],
    seed: int,
) -> Explanation:
    """Take the estimate from the replicates, and add their spread to the engine's error."""
    values, variance, samples = shares.values[:, :, 0], shares.errors[:, :, 0] ** 2, shares.samples
    if shares.values.shape[2] > 1:
        variance = variance + (shares.values[:, :, 1:] - values[:, :, None]).square().mean(2)
        samples = min(samples or conditional.REPLICATES, conditional.REPLICATES)
    full, empty = shares.full[state_of, 0], shares.empty[state_of, 0]
    errors = population.spread_out(variance.sqrt())[state_of] if samples else None
    settings = {"method": method, "relies_on": relies_on, "samples": samples, "seed": seed}
    values = population.spread_out(values)[state_of]
    values = values.where(values.abs() > ROUNDING * full.abs().maximum(empty.abs())[:, None], 0)
    return explanation(population.subject, explained, values, full, empty, errors, settings)
