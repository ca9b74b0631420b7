"""Who in a team earns the value and the return, and whether the critic is right about that."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl import teams
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import jackknife, sum_by
from mechrl.report.page import Finding, Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Series
from mechrl.report.tracing import MECHRL, Traced, finding, panel
from mechrl.teams.credit.baselines import has_no_op
from mechrl.teams.team import Team, require_team

HORIZON, BRANCHES, MOST_PLAYED, MOST_NAMED = 10, 800, 8, 4
# Credit costs a pass for each coalition in each row.
COALITIONS, FEWEST_ROWS, FEWEST_EPISODES = 6400, 60, 4
STRONG = 0.7


def from_the_critic(study: Study) -> Iterator[Panel]:
    team, options = require_team(study.agent.actual), credit_options(study)
    rows = study.spread(max(COALITIONS // 2 ** len(team.names), FEWEST_ROWS))
    credit = MECHRL.teams.attribute(study.agent, rows, **options).named("credit")
    shown = Series(team.names, teams.attribute(team, study.shown, **options).values, most=8)
    study.timeline.lines["Credit from the critic"] = shown
    study.timeline.always.bars["Credit from the critic"] = shown
    if "baseline" in options:
        claim = (
            "This is what each teammate's action adds to the critic's value, over doing nothing."
        )
        caption = (
            "Each action is compared with action 0. Teammates are trained to please their critic, so "
            "this tends to be positive even where the critic is wrong."
        )
    else:
        claim = (
            "This is how far each teammate's inputs move the critic's value, up or down. It shows whom "
            "the critic watches, not who works."
        )
        caption = (
            "This critic reads no actions, or the game forbids idling, so each teammate's inputs are "
            "compared with those at other moments of the recording. The timeline has its course."
        )
    caption += " The units are the critic's own, which need not be those of the return."
    found = _ranked(claim, team, credit, by_size="baseline" not in options)
    yield panel("Who earns the value", [found], credit, caption)


def from_play(study: Study) -> Iterator[Panel]:
    team = _small_team(study)
    rollout, play = study.rollout.actual, dict(study.play)
    steps_for_each = 2 ** len(team.scored) * len(rollout) / len(rollout.episode.unique())
    play["episodes"] = int(min(play["episodes"], study.budget.coalition_steps / steps_for_each))
    if play["episodes"] < min(FEWEST_EPISODES, study.play["episodes"]):
        raise NotApplicableError(
            "Playing every coalition of this team is slow, and --full adds it."
        )
    shares = MECHRL.teams.return_shares(study.agent, study.env, **play).named("shares")
    claim = "These are the teammates' Shapley shares of what the team scores over everyone idling."
    caption = (
        f"Coalitions play the same {play['episodes']} episodes while the others take action 0, "
        "or zeros. A teammate's share includes the confusion that its absence causes."
    )
    yield panel("Who earns the return", [_ranked(claim, team, shares)], shares, caption)


def agreement(study: Study) -> Iterator[Panel]:
    team = _small_team(study)
    rows = study.spread(BRANCHES // (len(team.scored) + 1))
    truth = MECHRL.teams.importance(study.agent, rows, study.env, horizon=HORIZON).named("truth")
    credit = MECHRL.teams.attribute(study.agent, rows, **credit_options(study)).named("credit")
    agreed = MECHRL.teams.agreement(credit, truth).named("agreement")
    among = agreed.among_teammates
    if not math.isfinite(among.actual.mean):
        raise NotApplicableError(
            "Sitting out one step costs every teammate alike, or the critic credits them alike, so "
            "there is nothing to correlate."
        )
    shuffled = agreed.to_frame()["shuffled"][1]
    tracks = among.actual.low > max(shuffled.actual, 0)
    verdict = "tracks" if among.actual.low > STRONG else "partly tracks"
    found = finding(
        f"The critic's credit {verdict if tracks else 'is not shown to track'} which teammate matters "
        "at each step, as replaying the step finds it.",
        {"Correlation": among},
        {"Shuffled steps": shuffled},
        tracks,
        ".2f",
    )
    caption = (
        f"Each of {len(rows.actual)} steps is played again with one teammate idle for that step, and "
        f"the next {HORIZON} rewards are compared. The correlation is among teammates, with each "
        "step's mean taken out."
    )
    if not team.critic().reads_actions:
        caption += (
            " A critic that reads no actions can predict the return well and still score zero."
        )
    yield panel("Whether the critic is right", [found], agreed, caption)


def credit_options(study: Study) -> dict[str, Any]:
    can_idle = has_no_op(require_team(study.agent.actual), study.rollout.actual)
    return ({"baseline": "noop"} if can_idle else {}) | {"seed": study.seed}


def sides(
    values: Float[Tensor, "row rival"], episode: Tensor | None
) -> Int[Tensor, " rival"] | None:
    """For each of several, 1 if it is surely above their mean, -1 if surely below, and else 0."""
    if values.shape[1] < 2 or episode is None:
        return None
    leads = (values - values.mean(1, keepdim=True)).double()
    sums = sum_by(torch.stack([leads, torch.ones_like(leads)], dim=-1), episode)
    _, low, high = jackknife(sums, lambda x: x[..., 0] / x[..., 1], tests=values.shape[1])
    rounding = 1e-5 * values.abs().mean()
    return (low > rounding).long() - (high < -rounding).long()


def _small_team(study: Study) -> Team:
    team = require_team(study.agent.actual)
    if len(team.scored) > MOST_PLAYED:
        raise NotApplicableError(
            f"With over {MOST_PLAYED} teammates this plays too long for a report. Call "
            "mechrl.teams.return_shares or mechrl.teams.importance."
        )
    return team


def _ranked(claim: str, team: Team, credit: Traced, by_size: bool = False) -> Finding:
    """The highest few and the lowest, and a warning if their order is chance."""
    names, measure = credit.actual.names, credit.size if by_size else credit.estimate
    order = sorted(names, key=lambda name: -measure.actual(name).mean)
    if len(order) > MOST_NAMED:
        order = [*order[: MOST_NAMED - 1], order[-1]]
        claim += f" Of the {len(names)}, these are the highest and the lowest."
    scored = [at for at, name in enumerate(names) if name in team.scored]
    values = credit.values if len(scored) == len(names) else credit.values[:, scored]
    values = values.abs() if by_size else values
    found = sides(values.actual, credit.actual.episode)
    holds = None if found is None else bool(found.any())
    claim += " No teammate is shown to differ from the others." * (holds is False)
    effects = {name + ", an opponent" * (name not in team.scored): measure(name) for name in order}
    return finding(claim, effects, {"An equal split": values.mean()}, holds)
