"""The report's panel on how far back an agent with memory looks."""

from collections.abc import Iterator

from mechrl import saliency
from mechrl.patching.samples import sample
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Series

DECISIONS, LONGEST_SHOWN = 128, 32


def horizon(study: Study) -> Iterator[Panel]:
    agent, seed = study.agent, study.seed
    if not agent.recurrent:
        return
    found = saliency.drop_frames(agent, sample(study.rollout, DECISIONS, seed), draws=1, seed=seed)
    caption = (
        f"For {len(found.values)} decisions, each earlier observation is swapped in turn for that of "
        "another episode, and the steps since are rerun. The curve is each step's share of how far "
        "that moves the chosen action's lead. What is the same in all episodes does not show."
    )
    code = (
        f"rows = mechrl.patching.samples.sample(rollout, {DECISIONS}, seed={seed})\n"
        f"mechrl.saliency.drop_frames(agent, rows, draws=1, seed={seed})"
    )
    yield Panel("How far back it looks", [found.summary()], found, caption, code)
    if 1 < len(study.shown) <= LONGEST_SHOWN:
        by_step = saliency.drop_frames(agent, study.shown, draws=8, seed=seed).values
        names = ["now", *(f"{lag} back" for lag in range(1, by_step.shape[1]))]
        study.timeline.bars["Effect of swapping each observation"] = Series(names, by_step)
