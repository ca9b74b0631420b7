"""How well the agent plays, and what that looks like."""

from collections.abc import Iterator
from typing import Any

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Film
from mechrl.report.tracing import MECHRL, finding, panel
from mechrl.rollouts.evaluation import evaluate
from mechrl.rollouts.video import pictures_of

# As a share of the untrained copies' range. Where actions cost, doing nothing leads them all by a hair.
LEAST_LEAD = 0.02


def returns(study: Study) -> Iterator[Panel]:
    if next(study.agent.actual.module.parameters(), None) is None:
        raise NotApplicableError(
            "The agent has no weights, so there is no untrained copy to compare it with. "
            "mechrl.evaluate gives its return."
        )
    # One untrained copy would often lose to another by luck alone.
    copies, play = _untrained_returns(study), study.play
    untrained = study.agent.untrained(max(copies, key=copies.__getitem__))
    both = MECHRL.compare(untrained, study.agent, study.env, **play).named("both")
    least = LEAST_LEAD * (max(copies.values()) - min(copies.values()))
    longest = max(float(x.lengths.double().mean()) for x in (both.actual.first, both.actual.second))
    more = study.budget.second_look(longest)
    if not both.actual.estimate.low > least and more >= 2 * play["episodes"]:
        play = play | {"episodes": more}  # The other findings' marks rest on this one.
        both = MECHRL.compare(untrained, study.agent, study.env, **play).named("both")
    study.is_skilled = is_better = both.actual.estimate.low > least
    verdict = "plays better" if is_better else "is not shown to play better"
    cut = f", in its first {play['max_steps']:,} steps" * bool(both.actual.cut.any())
    found = finding(
        f"It {verdict} than the best of {study.budget.copies} untrained copies of itself{cut}.",
        {"Return": both.second.estimate},
        {"Untrained": both.first.estimate},
        is_better,
    )
    caption = (
        f"The returns of {play['episodes']} episodes each, with their mean and its interval. The best "
        f"copy was picked on other episodes, and a lead over it counts from {least:.2g}."
    )
    yield panel("How well it plays", [found], both, caption)


def _untrained_returns(study: Study) -> dict[int, float]:
    """Each copy's mean return in a few episodes, by the seed of its weights."""
    agent, env = study.agent.actual, study.env.actual
    episodes = max(study.play["episodes"] // 3, 2)
    play: dict[str, Any] = study.play | {"episodes": episodes, "seed": study.seed}
    return {
        seed: evaluate(agent.untrained(seed), env, **play, progress=False).estimate.mean
        for seed in range(study.seed, study.seed + study.budget.copies)
    }


def pictures(study: Study) -> Iterator[Panel]:
    film = Film(pictures_of(study.agent.actual, study.env.actual, study.shown))
    study.timeline.always.films["Environment"] = film
    yield from ()
