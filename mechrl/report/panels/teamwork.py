"""Who in a team works with whom."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Finding, Panel
from mechrl.report.panels.credit import credit_options, sides
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, Traced, finding, interval, panel
from mechrl.teams.structure.interaction_maps import attention_sites
from mechrl.teams.structure.subteams import LEAST_SILHOUETTE
from mechrl.teams.team import require_team

STATES, DRAWS = 300, 64
# Pairs cost the square of the team's size, so a large team's get fewer draws.
FEW_DRAWS, FEW_TEAMMATES = 4, 6


def interactions(study: Study) -> Iterator[Panel]:
    team, options = require_team(study.agent.actual), credit_options(study)
    if "baseline" not in options:
        options["draws"] = DRAWS if len(team.names) <= FEW_TEAMMATES else FEW_DRAWS
    whole = MECHRL.teams.attribute(study.agent, study.spread(STATES), interactions=True, **options)
    credit = whole.named("credit")
    pairs, typical = credit.interactions.named("pairs"), credit.values.abs().mean()
    first, second = _strongest(pairs)
    claim = "No two teammates interact in the critic's value."
    is_there = pairs.actual.strength.max() > 1e-4 * typical.actual
    if is_there:
        claim = f"The strongest interaction in the critic's value is of {first} with {second}."
        if "baseline" not in options:
            claim += " Inputs that only make sense together interact too, without any teamwork."
    caption = (
        "What two teammates add to the value together beyond what they add apart. The graph shows "
        "its mean size, and the grid its mean: orange pairs complement each other, and blue ones "
        "stand in for each other."
    )
    found = _pair(claim, pairs, {"Own credit": typical}, is_there)
    yield panel("Who works with whom", [found], pairs, caption)


def attention(study: Study) -> Iterator[Panel]:
    sites = attention_sites(require_team(study.agent.actual))
    if not sites:
        raise NotApplicableError("No layer of this team attends over its teammates.")
    pairs = _map(study, site=sites[-1])
    first, second = _strongest(pairs)
    claim = (
        f"At {sites[-1]}, the most attention between two teammates goes from {first} to {second}."
    )
    found = _pair(claim, pairs, {"Untrained": _table(pairs).loc[first, second]["untrained"]})
    caption = "Averaged over heads. A network need not use what it attends to."
    yield panel("Who attends to whom", [found], pairs, caption)


def reactions(study: Study) -> Iterator[Panel]:
    pairs = _map(study, method="patching")
    first, second = _strongest(pairs)
    row, column = map(pairs.actual.names.index, (first, second))
    claim = "No teammate's decision depends on what it sees of the others."
    if is_there := pairs.actual.strength[row, column] > 0:
        claim = (
            f"The strongest reaction is {first}'s to {second}: this is how far patching what it "
            f"sees of {second} changes its decision."
        )
    caption = (
        "Whatever describes the column's teammate is taken from another state. The change is the "
        "total variation of a policy, the chance of another greedy choice, or a continuous action's "
        "distance. The diagonal patches the rest of a teammate's own observation."
    )
    found = _pair(claim, pairs, {"All else it sees": pairs.strength[row, row]}, is_there)
    yield panel("Who reacts to whom", [found], pairs, caption)


def groups(study: Study) -> Iterator[Panel]:
    if not require_team(study.agent.actual).roster.mixes:
        raise NotApplicableError("They are read off a QMIX mixer, and this team has none.")
    grouped = MECHRL.teams.mixer_groups(study.agent, study.rollout).named("groups")
    subteams = [", ".join(group) for group in grouped.actual.groups()]
    claim = "The mixer's weights show no sub-teams."
    if len(subteams) > 1:
        claim = f"The mixer's weights fall into sub-teams: {'; '.join(subteams)}."
    least = {"The least for a split": Traced(LEAST_SILHOUETTE, repr(LEAST_SILHOUETTE))}
    found = finding(claim, {"Silhouette": grouped.silhouette[0]}, least, len(subteams) > 1, ".2f")
    yield panel("Sub-teams", [found], grouped, "Teammates that feed the same units of the mixer.")


def strategies(study: Study) -> Iterator[Panel]:
    given = (study.agent, study.spread(STATES))
    shared = MECHRL.teams.relevance_clusters(*given, seed=study.seed).named("shared")
    clusters, count = shared.strategies, len(shared.actual.strategies)
    claim = "The teammates' relevance maps show no distinct strategies."
    if count > 1:
        claim = (
            f"The teammates' relevance maps fall into {count} strategies. Two teammates' shares of "
            f"them differ by {shared.actual.difference:.0%} (p = {shared.actual.p_value:.2g} with "
            "names shuffled within episodes)."
        )
    figures = {"Silhouette": clusters.silhouette}, {"Without clusters": clusters.control}
    caption = "The teammates' LRP maps are clustered together, and then counted by teammate."
    found = finding(claim, *figures, count > 1, ".2f")
    yield panel("Whether they decide alike", [found], shared, caption)


def _map(study: Study, **options: Any) -> Traced:
    given = (study.agent, study.spread(STATES))
    return MECHRL.teams.interaction_map(*given, **options, seed=study.seed).named("pairs")


def _table(pairs: Traced) -> Traced:
    others = pairs.to_frame().query("teammate != other")
    return others.set_index(["teammate", "other"]).named("table")


def _strongest(pairs: Traced) -> tuple[str, str]:
    if len(pairs.actual.names) < 2:
        raise NotApplicableError("A team of one has no pairs.")
    return _table(pairs).actual["strength"].idxmax()


def _pair(
    claim: str, pairs: Traced, controls: Mapping[str, Traced], is_there: object = True
) -> Finding:
    """The strongest pair, and a warning if its lead over the other pairs is chance."""
    table, values = _table(pairs), pairs.actual.values
    distinct = ~torch.eye(values.shape[1], dtype=torch.bool)
    distinct = distinct.triu() if torch.allclose(values, values.mT) else distinct
    sizes = values.abs()[:, distinct]
    found = sides(sizes, pairs.actual.episode) if is_there else None
    holds = None if found is None else bool(found[sizes.mean(0).argmax()] > 0)
    claim += " That pair is not shown to stand out from the others." * (holds is False)
    average = {"The average pair": table["strength"].mean()} if distinct.sum() > 1 else {}
    effect = {"The strongest pair": interval(table.loc[_strongest(pairs)], "strength")}
    return finding(claim, effect, {**average, **controls}, holds)
