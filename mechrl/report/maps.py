"""Saliency in the report: the methods' ranking, and the best ones' maps on the timeline."""

from collections.abc import Iterator

from mechrl import saliency
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Series, View
from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.faithfulness.maps import wants_boxes
from mechrl.saliency.faithfulness.ranking import CONTROL, Ranking

METHODS_SHOWN = 3


def ranked_maps(study: Study) -> Iterator[Panel]:
    ranking = saliency.benchmark(
        study.agent, study.env, rollout=study.rollout, quick=True, seed=study.seed
    )
    study.skipped |= {f"Saliency by {name}": why for name, why in ranking.skipped.items()}
    shown = [method for method in ranking.methods if method != CONTROL]
    shown.sort(key=lambda method: method != ranking.best)
    for method in shown[:METHODS_SHOWN]:
        study.timeline.views[method] = _view(study, method, _verdict(ranking, method))
    caption = (
        "A method scores by how much faster the chosen action is lost when its most salient "
        "locations are deleted, and regained when they are inserted, than in a random order. The "
        f"control, {CONTROL!r}, never looks at the agent. A method fails the sanity check if its maps "
        "stay alike under random weights. The timeline shows the best methods' maps."
    )
    code = f"mechrl.saliency.benchmark(agent, env, rollout=rollout, quick=True, seed={study.seed})"
    yield Panel("Which saliency map to trust", [_finding(ranking)], ranking, caption, code)


def _finding(ranking: Ranking) -> str:
    best = ranking.best
    if best is None:
        return "No saliency method both passes the sanity check and surely beats a random order."
    return (
        f"The most faithful saliency method here is {best}: it beats a random order by "
        f"{ranking.score(best):.2g}, and a control that ignores the agent by "
        f"{ranking.lead(best, CONTROL):.2g}."
    )


def _verdict(ranking: Ranking, method: str) -> str:
    score = ranking.score(method)
    doubts = [
        *["It is not shown to beat a random order."] * (not score.low > 0),
        *["It fails the sanity check."] * (not ranking.is_sane(method)),
    ]
    return " ".join(
        [f"The actor's map scores {score:.2g}, where a random order scores 0.", *doubts]
    )


def _view(study: Study, method: str, verdict: str) -> View:
    options = {"objects": object_boxes(study.shown, study.env)} if wants_boxes(method) else {}
    heads = saliency.actor_and_critic(study.agent, study.shown, method, **options)
    if heads["actor"].axes() is None:
        bars = {head.title(): Series(x.names(), x.maps()[:, 0]) for head, x in heads.items()}
        return View(verdict, bars=bars)
    pictures = {
        f"{head.title()}, full colour at {found.limits().max():.2g}": saliency.overlay(
            found, study.timeline.pictures or None
        )
        for head, found in heads.items()
    }
    return View(f"{verdict} Yellow is positive and blue negative.", pictures)
