"""Saliency: the methods' ranking, and the best ones' maps on the timeline."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool
from PIL import Image
from torch import Tensor

from mechrl import saliency
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.timeline import MOST_BARS, Film, Series, View
from mechrl.report.tracing import MECHRL, Traced, finding, panel
from mechrl.rollouts.team_env import ACTIVE
from mechrl.saliency import Ranking, Saliency
from mechrl.saliency.drawing.overlays import BACKDROP, LOWERS, RAISES
from mechrl.saliency.faithfulness.maps import wants_boxes
from mechrl.saliency.faithfulness.ranking import CONTROL
from mechrl.teams.team import require_team

METHODS_SHOWN, MOST_TEAMMATES, BARS_FOR_A_TEAMMATE = 3, 4, 6
ONE_PASS = ["gradient", "input_x_gradient", "lrp"]


def ranked_maps(study: Study) -> Iterator[Panel]:
    ranking = _ranking(study, study.agent, study.rollout)
    yield _panel(ranking, "here")
    shown, screens = study.shown, study.timeline.always.films.get("Environment")
    for method, view in _views(study, ranking.actual).items():
        boxes = (
            {"objects": saliency.object_boxes(shown, study.env.actual)}
            if wants_boxes(method)
            else {}
        )
        heads = saliency.actor_and_critic(study.agent.actual, shown, method, **boxes)
        for head, found in heads.items():
            _add(
                view,
                f"{head.capitalize()}'s saliency",
                found,
                screens.pictures if screens else None,
            )
        study.timeline.views[method] = view


def teammates_maps(study: Study) -> Iterator[Panel]:
    team, shown = require_team(study.agent.actual), study.shown
    first = study.agent[team.scored[0]].named("teammate")
    ranking = _ranking(study, first, first.view(study.rollout))
    yield _panel(ranking, f"for {team.scored[0]}")
    active = dict(zip(team.names, shown.read(f"obs.{ACTIVE}").bool().T, strict=True))
    for method, view in _views(study, ranking.actual).items():
        for name in [name for name in team.scored if active[name].any()][:MOST_TEAMMATES]:
            found = saliency.METHODS[method](team[name], team[name].view(shown))
            _add(view, f"Saliency: {name}", found, None, active[name], BARS_FOR_A_TEAMMATE)
        study.timeline.views[method] = view


def _ranking(study: Study, agent: Traced, rollout: Traced) -> Traced:
    options = {"rollout": rollout, "rows": study.budget.frames // 4, "seed": study.seed}
    if not study.budget.perturbs:
        options["methods"] = ONE_PASS
        study.skipped["Saliency by other methods"] = "They are slow here, and --full adds them."
    ranking = MECHRL.saliency.benchmark(agent, study.env, quick=True, **options).named("ranking")
    study.skipped |= {f"Saliency by {name}": why for name, why in ranking.actual.skipped.items()}
    return ranking


def _panel(ranking: Traced, where: str) -> Panel:
    best = ranking.actual.best
    method = best or _ranked(ranking.actual)[0]
    claim = (
        f"The most faithful saliency method {where} is {best}: this is its lead over a random order."
        if best
        else f"No saliency method {where} both passes the sanity check and surely beats a random order."
    )
    holds = best and ranking.actual.lead(method, CONTROL).low > 0
    controls = {"Ignoring the agent": ranking.score(CONTROL)}
    found = finding(claim, {method: ranking.score(method)}, controls, bool(holds), ".2g")
    caption = (
        "A method scores by how much faster the chosen action is lost when its most salient "
        "locations are deleted, and regained when they are inserted, than in a random order. The "
        f"control, {CONTROL!r}, never looks at the agent. A method fails the sanity check if its maps "
        "stay alike under random weights. The verdict compares it with the control step by step. "
        "The timeline shows the best methods' maps."
    )
    return panel("Which saliency map to trust", [found], ranking, caption)


def _ranked(ranking: Ranking) -> list[str]:
    methods = [method for method in ranking.methods if method != CONTROL]
    return sorted(methods, key=lambda method: method != ranking.best)


def _views(study: Study, ranking: Ranking) -> Mapping[str, View]:
    """An empty view for each of the best methods, which says how far to trust it."""
    views = {}
    for method in _ranked(ranking)[: METHODS_SHOWN if study.budget.ample else 1]:
        score = ranking.score(method)
        note = f"This method scores {score:.2g}, where a random order scores 0."
        note += " It is not shown to beat that." * (not score.low > 0)
        views[method] = View(note + " It fails the sanity check." * (not ranking.is_sane(method)))
    return views


def _add(
    view: View,
    title: str,
    found: Saliency,
    screens: Sequence[Image.Image] | None,
    present: Bool[Tensor, " frame"] | None = None,
    most: int = MOST_BARS,
) -> None:
    """`found` has a row for each frame that is `present`. All get one scale."""
    present = torch.ones(len(found), dtype=torch.bool) if present is None else present
    rows = (present.cumsum(0) - 1).clamp_min(0)
    if found.axes() is None:
        values = found.maps()[rows, 0].where(present[:, None], math.nan)
        view.bars[title] = Series(found.names(), values, most=most)
        return
    found = replace(found, episode=None)
    painted, limit = saliency.overlay(found, screens), float(found.limits().max())
    blank = Image.new("RGB", painted[0].size, BACKDROP)
    pictures = [
        painted[row] if is_there else blank for row, is_there in zip(rows, present, strict=True)
    ]
    legend = [(LOWERS, f"{-limit:.2g}"), (BACKDROP, "0"), (RAISES, f"{limit:.2g}")]
    view.films[title] = Film(pictures, legend if (found.maps() < 0).any() else legend[1:])
