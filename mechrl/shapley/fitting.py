"""Fitting an amortised explainer."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any, Unpack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley import importance
from mechrl.shapley.conditional import episodes_or_stretches
from mechrl.shapley.direct import visited
from mechrl.shapley.experience import NeverEndsError, require_markov
from mechrl.shapley.explainer import Explainer
from mechrl.shapley.outcome import REMEDY
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Kind, Options, Rows, Subject
from mechrl.shapley.training import Characteristic, Outcome, Recipe, Training

HELD_OUT, FEWEST_ROWS_TO_SPARE = 0.1, 200
SOURCES = {
    "model": "a learned characteristic",
    "exact": "exact matches",
    "sample": "single samples of the matches",
}


class FitOptions(Options, total=False):
    """With the fields of a `Recipe`."""

    characteristic: Characteristic
    outcome: Outcome
    updates: int | None
    batch_size: int | None
    width: int | None
    learning_rate: float | None
    steps: int
    weights: str
    clip: float
    seed: int


def fit(
    agent: Agent,
    states: Any = None,
    *,
    kind: Kind = "behaviour",
    logged: Any = None,
    experience: Rollout | None = None,
    **options: Unpack[FitOptions],
) -> Explainer:
    """Train a network to give Shapley values (FastSVERL), and check it on held-out episodes.

    Read the explainer's `check` before relying on it: a low training loss does not show accuracy.
    `states`, `kind`, `features`, `env`, `act`, `epsilon` and `gamma` are those of `exact`.

    `characteristic` is where the worths of coalitions come from. "model" learns them. Where states
    repeat, "exact" averages the matching states, and "sample" draws one of them. "auto" is "exact"
    for a few thousand repeating states, and otherwise "model". `outcome="off-policy"` learns
    returns from `experience`, a rollout of any policy, which by default is `steps` steps of the
    agent with random actions mixed in. "on-policy" plays the masked policy for `steps` steps.

    If another policy visited `states`, `logged` is its probability of each action that it took.
    `weights="trajectory"` then recovers the agent's steady state. The paper's "none", "plain",
    "normalised" and "clipped" (by `clip`) weight each step by its own ratio.

    Each network gets 300 to 4,000 `updates`, by the number of states. The defaults of `batch_size`,
    `width` and `learning_rate` go by the problem's size too.
    """
    recipe, others = split_options(options, logged is not None)
    subject = Subject.of(agent, states, kind, **others)
    rows, ratios = visited(subject, states), None
    if logged is not None:
        ratios = importance.ratios(subject, states, logged)
        rows = replace(rows, weights=importance.trajectory_weights(states, ratios))
    return fit_in(Population.of(subject, rows), recipe, ratios, experience)


def split_options(
    options: Mapping[str, Any], is_logged: bool = False
) -> tuple[Recipe, dict[str, Any]]:
    """The options of training, and the others."""
    names = {field.name for field in fields(Recipe)}
    recipe = Recipe(**{name: x for name, x in options.items() if name in names})
    importance.require_weighting(recipe.weights)
    if recipe.weights not in ("trajectory", "none") and not is_logged:
        raise ValueError(f"weights={recipe.weights!r} needs logged=, the actions' probabilities.")
    return recipe, {name: x for name, x in options.items() if name not in names}


def fit_in(
    population: Population,
    recipe: Recipe,
    ratios: Float[Tensor, " row"] | None = None,
    experience: Rollout | None = None,
) -> Explainer:
    """The check always uses `population`, even where the paper's weights train on another."""
    subject, trained_on = population.subject, population
    _require_learnable(population, recipe, experience)
    held_out = _held_out(population.rows, recipe.seed)
    if ratios is not None and recipe.weights != "trajectory":
        weights = None if recipe.weights == "none" else ratios
        trained_on = Population.of(subject, replace(population.rows, weights=weights))
        ratios = ratios.masked_fill(held_out, torch.nan)
    else:
        ratios = None
    is_trained = population.state_of.bincount(~held_out, len(population)) > 0
    with torch.inference_mode(False), torch.enable_grad():
        training = Training(trained_on, recipe, trained_on.weights * is_trained, ratios, experience)
        total = training.updates * len(training.phases)
        with progress_bar(total, "update", "Fitting the explainer", subject.progress) as bar:
            for _ in training.run():
                bar.update()
    relies_on = [population.describe(), f"a network trained on {SOURCES[training.method]}"]
    if subject.kind == "outcome":
        relies_on.append(f"returns learned {recipe.outcome}")
    chosen = {
        "characteristic": training.method,
        "updates": training.updates,
        "relies_on": relies_on,
    }
    explainer = Explainer.of(training.values.model, trained_on, asdict(recipe) | chosen)
    checked = (held_out if held_out.any() else ~held_out).nonzero()[:, 0]
    return explainer.checked(population, checked, is_trained, recipe.steps)


def _require_learnable(population: Population, recipe: Recipe, experience: Rollout | None) -> None:
    subject, source = population.subject, population.rows.source
    if len(subject.features) < 2:
        raise NotApplicableError("One feature gets all of the credit. Use mechrl.shapley.sampled.")
    if experience is not None and (subject.kind, recipe.outcome) != ("outcome", "off-policy"):
        raise ValueError("experience= serves only kind='outcome' with outcome='off-policy'.")
    if subject.kind != "outcome":
        return
    require_markov(subject, "Learning outcomes")
    is_rollout = isinstance(source, Rollout) and "truncated" in source.columns
    if is_rollout and subject.gamma == 1 and source.truncated.any():  # type: ignore[union-attr]
        raise NeverEndsError(
            f"Some of {subject.agent.name}'s episodes do not end until the time limit, so its "
            f"undiscounted return may not exist. {REMEDY}"
        )
    if not (population.repeats and subject.choices) and not is_rollout:
        raise ValueError("Checking these outcomes replays episodes, so pass a rollout as states.")


def _held_out(rows: Rows, seed: int) -> Bool[Tensor, " row"]:
    """A tenth of the episodes. A steady state or a short list has no row to spare."""
    if len(rows) < FEWEST_ROWS_TO_SPARE or rows.is_steady_state:
        return torch.zeros(len(rows), dtype=torch.bool)
    ids, episode = episodes_or_stretches(rows).unique(return_inverse=True)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))
    return order[episode] < max(round(HELD_OUT * len(ids)), 2)
