"""A team's report: who earned the value, whether the environment agrees, and who works with whom."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl import teams
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.report.page import Panel, keywords
from mechrl.report.study import Budget, Study
from mechrl.report.timeline import Series
from mechrl.rollouts.replayable import InexactError
from mechrl.teams.credit.baselines import has_no_op
from mechrl.teams.credit.result import Credit, InteractionMap
from mechrl.teams.structure.interaction_maps import attention_sites
from mechrl.teams.team import require_team

BUDGET = Budget(steps=2500, episodes=20, max_steps=200)
HORIZON, BRANCHES, MAP_STATES, MOST_PLAYED, MOST_NAMED, DRAWS = 10, 800, 300, 8, 4, 64
# Pairs cost the square of the team's size, so a large team's get fewer draws.
FEW_DRAWS, FEW_TEAMMATES = 4, 6
STRONG = 0.7


def play(study: Study) -> Iterator[Panel]:
    """The timeline's pictures, and its actions under the teammates' names."""
    own = require_team(study.agent).split(study.shown.actions)
    own = {name: x.reshape(len(x), -1) for name, x in own.items()}
    names = [
        name if x.shape[1] == 1 else f"{name}[{n}]"
        for name, x in own.items()
        for n in range(x.shape[1])
    ]
    study.timeline.bars["Action"] = Series(names, torch.cat(list(own.values()), dim=1))
    yield from study.draw()


def credit(study: Study) -> Iterator[Panel]:
    team, options = require_team(study.agent), _credit_options(study)
    found = teams.attribute(team, study.rollout, **options)
    shown = Series(found.names, found.values[: len(study.shown)])
    study.timeline.lines["Credit from the critic"] = shown
    study.timeline.bars["Credit from the critic"] = shown
    if "baseline" in options:
        finding = f"Against no-op actions, the critic gives a credit of {_ranked(team, found)}"
        caption = (
            "What each teammate's action adds to the critic's value, over action 0. Teammates are "
            "trained to please their critic, so this tends to be positive even where it is wrong."
        )
    else:
        finding = (
            "Each teammate's inputs move the critic's value, up or down, by "
            f"{_ranked(team, found, by_size=True)} This shows whom the critic watches, not who works."
        )
        caption = (
            "This critic reads no actions, or the game forbids idling, so each teammate's inputs are "
            "compared with those at other moments of the recording. The timeline has its course."
        )
    caption += " The units are the critic's own, which need not be those of the return."
    yield Panel(
        "Who earns the value", [finding], found, caption, _call("attribute", "rollout", options)
    )


def shares(study: Study) -> Iterator[Panel]:
    team = _small_team(study)
    found = teams.return_shares(team, study.env, **study.play)
    assert found.baseline_value is not None
    finding = (
        f"The team scores {found.explained.mean():.3g} more than with everyone idle, and its Shapley "
        f"shares of that are {_ranked(team, found)}"
    )
    caption = (
        "Coalitions play the same episodes while the other teammates take action 0, or zeros. A "
        "teammate's share includes the confusion that its absence causes."
    )
    code = _call("return_shares", "env", study.play)
    yield Panel("Who earns the return", [finding], found, caption, code)


def agreement(study: Study) -> Iterator[Panel]:
    team, options = _small_team(study), _credit_options(study)
    every = _every(study, BRANCHES // (len(team.scored) + 1))
    rows = study.rollout[::every]
    try:
        truth = teams.importance(team, rows, study.env, horizon=HORIZON)
    except InexactError as error:
        raise NotApplicableError(str(error)) from error
    found = teams.agreement(teams.attribute(team, rows, **options), truth)
    among, shuffled = found.among_teammates, found.to_frame()["shuffled"][1]
    finding = (
        "Sitting out one step costs every teammate alike, so nothing tests the critic's credit."
    )
    if math.isfinite(among.mean):
        verdict = "tracks" if among.low > STRONG else "partly tracks"
        verdict = verdict if among.low > max(shuffled, 0) else "is not shown to track"
        finding = (
            f"The critic's credit {verdict} which teammate matters at each step: its correlation "
            f"with the environment's is {among:.2f}, against {shuffled:.2f} with shuffled steps."
        )
    caption = (
        f"Each of {len(rows)} steps is played again with one teammate idle for that step, and the "
        f"next {HORIZON} rewards are compared. The correlation is among teammates, with each step's "
        "mean taken out."
    )
    if not team.critic().reads_actions:
        caption += (
            " A critic that reads no actions can predict the return well and still score zero."
        )
    code = (
        f"truth = {_call('importance', f'rollout[::{every}], env', {'horizon': HORIZON})}\n"
        f"mechrl.teams.agreement({_call('attribute', f'rollout[::{every}]', options)}, truth)"
    )
    yield Panel("Whether the critic is right", [finding], found, caption, code)


def interactions(study: Study) -> Iterator[Panel]:
    team, every = require_team(study.agent), _every(study, MAP_STATES)
    draws = DRAWS if len(team.names) <= FEW_TEAMMATES else FEW_DRAWS
    options: dict[str, Any] = _credit_options(study) | {"interactions": True}
    if "baseline" not in options:
        options["draws"] = draws
    whole = teams.attribute(team, study.rollout[::every], **options)
    assert whole.interactions is not None
    typical = float(whole.values.abs().mean())
    finding = "No two teammates interact in the critic's value."
    if whole.interactions.strength.max() > 1e-4 * typical:
        first, second, size = _strongest(whole.interactions)
        finding = (
            f"The strongest interaction in the critic's value is of {first} with {second}: {size:.3g}, "
            f"where a teammate's own credit is typically {typical:.3g}."
            f"{_if_pairs_alike(whole.interactions)}"
        )
        if "baseline" not in options:
            finding += " Inputs that only make sense together interact too, without any teamwork."
    caption = (
        "What two teammates add to the value together beyond what they add apart. The graph shows "
        "its mean size, and the grid its mean: orange pairs complement each other, and blue ones "
        "stand in for each other."
    )
    code = _call("attribute", f"rollout[::{every}]", options) + ".interactions"
    yield Panel("Who works with whom", [finding], whole.interactions, caption, code)


def attention(study: Study) -> Iterator[Panel]:
    team = require_team(study.agent)
    for site in attention_sites(team)[-1:]:
        found, code = _map(study, {"site": site})
        first, second, size = _strongest(found)
        assert found.control is not None
        untrained = found.control[:, found.names.index(first), found.names.index(second)].mean()
        finding = (
            f"At {site}, the most attention between two teammates goes from {first} to {second}: "
            f"{size:.2f}, against {untrained:.2f} with untrained weights.{_if_pairs_alike(found)}"
        )
        caption = "Averaged over heads. A network need not use what it attends to."
        yield Panel("Who attends to whom", [finding], found, caption, code)


def reactions(study: Study) -> Iterator[Panel]:
    found, code = _map(study, {"method": "patching"})
    first, second, size = _strongest(found)
    own = found.strength.diagonal()[found.names.index(first)]
    finding = "No teammate's decision depends on what it sees of the others."
    if size.mean:
        finding = (
            f"The strongest reaction is {first}'s to {second}: patching what shows {second} changes "
            f"its decision by {size}, and patching the rest of what it sees, by {own:.3g}."
            f"{_if_pairs_alike(found)}"
        )
    caption = (
        "Whatever describes the column's teammate is taken from another state. The change is the "
        "total variation of a policy, the chance of another greedy choice, or a continuous action's "
        "distance. The diagonal patches the rest of a teammate's own observation."
    )
    yield Panel("Who reacts to whom", [finding], found, caption, code)


def groups(study: Study) -> Iterator[Panel]:
    team = require_team(study.agent)
    if not team.roster.mixes:
        return
    found = teams.mixer_groups(team, study.rollout)
    named = "; ".join(", ".join(group) for group in found.groups())
    finding = "The mixer's weights show no sub-teams"
    if len(found.groups()) > 1:
        finding = f"The mixer's weights fall into sub-teams: {named}"
    caption = (
        "Teammates that feed the same units of the mixer. A silhouette under 0.25 is no split."
    )
    findings = [f"{finding} (silhouette {found.silhouette[0]:.2f})."]
    yield Panel("Sub-teams", findings, found, caption, _call("mixer_groups", "rollout", {}))


def strategies(study: Study) -> Iterator[Panel]:
    every, options = _every(study, MAP_STATES), {"seed": study.seed}
    found = teams.relevance_clusters(
        require_team(study.agent), study.rollout[::every], seed=study.seed
    )
    finding = found.strategies.summary().replace("The maps", "The teammates' relevance maps")
    if len(found.strategies) > 1:
        finding += (
            f" Two teammates' shares of them differ by {found.difference:.0%} (p = "
            f"{found.p_value:.2g} with names shuffled within episodes)."
        )
    caption = "The teammates' LRP maps are clustered together, and then counted by teammate."
    code = _call("relevance_clusters", f"rollout[::{every}]", options)
    yield Panel("Whether they decide alike", [finding], found, caption, code)


QUICK = {
    "Return": Study.returns,
    "Pictures": play,
    "Credit": credit,
    "Shares of the return": shares,
    "Agreement": agreement,
    "Interactions": interactions,
    "Attention": attention,
    "Reactions": reactions,
    "Sub-teams": groups,
}
SLOW = {"Relevance clusters": strategies, "Probes": Study.probe}


def _credit_options(study: Study) -> dict[str, Any]:
    can_idle = has_no_op(require_team(study.agent), study.rollout)
    return ({"baseline": "noop"} if can_idle else {}) | {"seed": study.seed}


def _small_team(study: Study) -> "teams.Team":
    team = require_team(study.agent)
    if len(team.scored) > MOST_PLAYED:
        raise NotApplicableError(
            f"With over {MOST_PLAYED} teammates this plays too long for a report. Call "
            "mechrl.teams.return_shares or mechrl.teams.importance."
        )
    return team


def _every(study: Study, rows: int) -> int:
    """A stride that does not keep hitting the same steps of equally long episodes."""
    every, length = max(len(study.rollout) // rows, 1), int(study.rollout.step.max()) + 1
    return next(x for x in range(every, every + length + 1) if math.gcd(x, length) == 1)


def _map(study: Study, options: Mapping[str, Any]) -> tuple[InteractionMap, str]:
    every, options = _every(study, MAP_STATES), {**options, "seed": study.seed}
    found = teams.interaction_map(require_team(study.agent), study.rollout[::every], **options)
    return found, _call("interaction_map", f"rollout[::{every}]", options)


def _strongest(found: InteractionMap) -> tuple[str, str, Estimate]:
    pairs = found.to_frame().query("teammate != other")
    if pairs.empty:
        raise NotApplicableError("A team of one has no pairs.")
    best = pairs.loc[pairs["strength"].idxmax()]
    return best["teammate"], best["other"], Estimate(*map(float, best[["strength", "low", "high"]]))


def _alike(values: Float[Tensor, "row rival"], episode: Tensor | None) -> bool:
    """Whether none of several is shown to differ from their mean. One of them always comes first."""
    if values.shape[1] < 2 or episode is None:
        return False
    leads = (values - values.mean(1, keepdim=True)).double()
    sums = sum_by(torch.stack([leads, torch.ones_like(leads)], dim=-1), episode)
    _, low, high = jackknife(sums, lambda x: x[..., 0] / x[..., 1], tests=values.shape[1])
    rounding = 1e-5 * values.abs().mean()
    return not ((low > rounding) | (high < -rounding)).any()


def _if_pairs_alike(found: InteractionMap) -> str:
    pairs = ~torch.eye(len(found.names), dtype=torch.bool)
    pairs = pairs.triu() if torch.allclose(found.values, found.values.mT) else pairs
    is_alike = _alike(found.values.abs()[:, pairs], found.episode)
    return " No pair is shown to differ from the others." if is_alike else ""


def _ranked(team: "teams.Team", found: Credit, by_size: bool = False) -> str:
    """The end of a sentence with the highest few and the lowest, and a warning if that is chance."""
    estimate, values = (
        (found.size, found.values.abs()) if by_size else (found.estimate, found.values)
    )
    order = sorted(found.names, key=lambda name: -estimate(name).mean)
    named = order if len(order) <= MOST_NAMED else [*order[: MOST_NAMED - 1], order[-1]]
    parts = [
        f"{estimate(name)} for {name if name in team.scored else f'the opponent {name}'}"
        for name in named
    ]
    joiner = " and " if named == order else ", down to "
    listed = joiner.join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    is_alike = _alike(values[:, [name in team.scored for name in found.names]], found.episode)
    return f"{listed}." + " No teammate is shown to differ from the others." * is_alike


def _call(function: str, data: str, options: Mapping[str, Any]) -> str:
    arguments = ", ".join(filter(None, ["agent", data, keywords(options)]))
    return f"mechrl.teams.{function}({arguments})"
