"""How well the agent plays, and what that looks like."""

from collections.abc import Iterator

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Film
from mechrl.report.tracing import MECHRL, finding, panel
from mechrl.rollouts.video import pictures_of


def returns(study: Study) -> Iterator[Panel]:
    if next(study.agent.actual.module.parameters(), None) is None:
        raise NotApplicableError(
            "The agent has no weights, so there is no untrained copy to compare it with. "
            "mechrl.evaluate gives its return."
        )
    untrained, play = study.agent.untrained(study.seed), study.play
    both = MECHRL.compare(untrained, study.agent, study.env, **play).named("both")
    is_better = both.actual.estimate.low > 0
    verdict = "plays better" if is_better else "is not shown to play better"
    cut = f", in its first {play['max_steps']:,} steps" * bool(both.actual.cut.any())
    found = finding(
        f"It {verdict} than an untrained copy of itself{cut}.",
        {"Return": both.second.estimate},
        {"Untrained": both.first.estimate},
        is_better,
    )
    caption = f"The returns of {play['episodes']} episodes each, with their mean and its interval."
    yield panel("How well it plays", [found], both, caption)


def pictures(study: Study) -> Iterator[Panel]:
    film = Film(pictures_of(study.agent.actual, study.env.actual, study.shown))
    study.timeline.always.films["Environment"] = film
    yield from ()
