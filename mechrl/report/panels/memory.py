"""How far back an agent with memory looks."""

from collections.abc import Iterator
from statistics import NormalDist

from mechrl import saliency
from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Finding, Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Series
from mechrl.report.tracing import MECHRL, Traced, finding, interval, panel
from mechrl.saliency.memory.horizon import MOSTLY

LONGEST_SHOWN = 32


def horizon(study: Study) -> Iterator[Panel]:
    agent, seed = study.agent.actual, study.seed
    if not agent.recurrent:
        raise NotApplicableError("The agent keeps no state from one step to the next.")
    rows = study.spread(study.budget.states // (1 if study.budget.ample else 4))
    found = MECHRL.saliency.drop_frames(study.agent, rows, draws=1, seed=seed).named("horizon")
    caption = (
        f"For {len(rows.actual)} decisions, each earlier observation is swapped in turn for that of "
        "another episode, and the steps since are rerun. The curve is each step's share of how far "
        "that moves the chosen action's lead. What is the same in all episodes does not show. "
        f"{found.actual.summary()}"
    )
    yield panel("How far back it looks", [_strongest_lag(found)], found, caption)
    if 0 < max(study.timeline.step) < LONGEST_SHOWN:
        by_step = saliency.drop_frames(agent, study.shown, draws=8, seed=seed).values
        names = ["now", *(f"{lag} back" for lag in range(1, by_step.shape[1]))]
        study.timeline.always.bars["Effect of swapping each observation"] = Series(names, by_step)


def _strongest_lag(found: Traced) -> Finding | str:
    lag = found.actual.strongest_lag
    if lag is None or found.actual.older > MOSTLY:
        return found.actual.summary()
    # Recent steps count in any network with a memory, so the lead over an untrained copy decides.
    past = found.actual.to_frame()[1:]
    margin = (past["high"] - past["share"]).clip(lower=past["share"] - past["low"])
    widening = NormalDist().inv_cdf(1 - 0.025 / len(past)) / NormalDist().inv_cdf(0.975)
    leads = past["share"] - widening * margin - past["untrained"]
    holds = (leads > 0).any()
    lag = int(leads.idxmax()) if holds else lag
    verdict = "stands out most from an untrained copy" if holds else "counts most in a decision"
    row = found.to_frame().loc[lag].named("row")
    return finding(
        f"Of the earlier steps that were examined, the one {lag} back {verdict}.",
        {"Its share": interval(row, "share")},
        {"Untrained": row["untrained"]},
        holds,
        ".0%",
    )
