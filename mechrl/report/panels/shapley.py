"""Shapley values: which features explain the actions and the value estimate."""

from collections.abc import Iterator
from typing import Any

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Finding, Panel
from mechrl.report.study import Study
from mechrl.report.timeline import Series, View
from mechrl.report.tracing import MECHRL, Traced, finding, interval, panel
from mechrl.shapley.features import is_picture

STATES, NAMED = 128, 3
SUBJECTS = {"behaviour": "its action", "prediction": "its value estimate"}
CAPTIONS = {
    False: (
        "A hidden feature is averaged out over the visited states that match on the others. So a "
        "feature earns credit for what it tells, even if the network never reads it."
    ),
    True: (
        "An object is hidden by painting over it with the background. What the agent does with "
        "none of them in the picture is the baseline."
    ),
}


def shapley_values(study: Study) -> Iterator[Panel]:
    agent, timeline = study.agent.actual, study.timeline
    paints = is_picture(agent)
    # A function's policy cannot be read, and the usual one only adds random actions to the greedy.
    options: dict[str, Any] = {"act": "greedy"} if callable(agent.act) else {}
    for kind in list(SUBJECTS)[: 1 + ("Value" in timeline.lines)]:
        overall = _explain(study, study.spread(STATES), kind=kind, **options).named("explanation")
        check = overall.actual.check
        if check is None:  # Otherwise the timeline would cost a second fit.
            shown = _explain(study, study.rollout[timeline.rows], kind=kind, **options).actual
            if shown.check is None or not shown.check.failed:
                view = timeline.views.setdefault("Shapley values", View(CAPTIONS[paints]))
                view.bars[kind.title()] = Series(shown.features, shown.pick(shown.values))
        elif check.failed:
            raise NotApplicableError(repr(check))
        title = f"Which {'objects' if paints else 'features'} explain {SUBJECTS[kind]}"
        caption = " ".join([CAPTIONS[paints], *overall.actual.notes])
        yield panel(title, [_largest(overall, SUBJECTS[kind])], overall, caption)


def _explain(study: Study, at: Traced, **options: Any) -> Traced:
    options |= {"env": study.env, "seed": study.seed}
    if is_picture(study.agent.actual):
        return MECHRL.shapley.removal(study.agent, at, **options)
    return MECHRL.shapley.explain(study.agent, study.rollout, at=at, **options)


def _largest(explanation: Traced, subject: str) -> Finding:
    table = explanation.importance().set_index("feature").named("table")
    sizes = table.actual["importance"]
    names = sizes[sizes > 0].index[:NAMED].tolist()
    if not names:
        raise NotApplicableError(f"No feature has any bearing on {subject} in these states.")
    claim = f"The largest Shapley values for {subject} are those of {names[0]}, by their mean size."
    effects = {name: interval(table.loc[name], "importance") for name in names}
    if "control" in table.actual:
        label, control = "Pure noise", table.loc[names[0], "control"]
    else:
        label, control = "The average one", table["importance"].mean()
    holds = table.actual.loc[names[0], "low"] > control.actual
    return finding(claim, effects, {label: control}, holds, ".2g")
