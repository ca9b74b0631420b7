"""Shapley values in the report: which features explain the actions and the value estimate."""

from collections.abc import Iterator
from typing import Any

from mechrl import shapley
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate
from mechrl.report.page import Panel, keywords
from mechrl.report.study import Study
from mechrl.report.timeline import Series, View
from mechrl.shapley import Explanation
from mechrl.shapley.features import is_picture
from mechrl.shapley.front import spread_rows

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
    outputs, paints = study.shown.outputs, is_picture(study.agent)
    has_critic = outputs.value is not None or outputs.q is not None
    # A function's policy cannot be read, and the usual one only adds random actions to the greedy.
    options: dict[str, Any] = {"act": "greedy"} if callable(study.agent.act) else {}
    options["seed"], bars = study.seed, {}
    for kind in list(SUBJECTS)[: 1 + has_critic]:
        named = keywords({"kind": kind} | options)
        at = spread_rows(study.rollout, STATES, study.seed)
        overall = _explain(study, at, kind=kind, **options)
        if overall.check is None:  # Otherwise the timeline would cost a second fit.
            shown = _explain(study, study.shown, kind=kind, **options)
            if shown.check is None or not shown.check.failed:
                bars[kind.title()] = Series(shown.features, shown.pick(shown.values))
                study.timeline.views["Shapley values"] = View(CAPTIONS[paints], bars=dict(bars))
        elif overall.check.failed:
            raise NotApplicableError(repr(overall.check))
        call = "removal(agent, at" if paints else "explain(agent, rollout, at=at"
        code = (
            f"at = mechrl.shapley.spread_rows(rollout, {STATES}, seed={study.seed})\n"
            f"mechrl.shapley.{call}, env=env, {named})"
        )
        caption = " ".join([CAPTIONS[paints], *overall.notes])
        title = f"Which {'objects' if paints else 'features'} explain {SUBJECTS[kind]}"
        yield Panel(title, [_finding(overall, SUBJECTS[kind])], overall, caption, code)


def _explain(study: Study, at: Any, **options: Any) -> Explanation:
    if is_picture(study.agent):
        return shapley.removal(study.agent, at, env=study.env, **options)
    return shapley.explain(study.agent, study.rollout, at=at, env=study.env, **options)


def _finding(result: Explanation, subject: str) -> str:
    table = result.importance()
    table = table[table["importance"] > 0][:NAMED]
    if table.empty:
        raise NotApplicableError(f"No feature has any bearing on {subject} in these states.")
    first, *others = table.itertuples()
    rest = " and ".join(f"{row.feature} ({row.importance:.2g})" for row in others)
    control = f" A feature of pure noise gets {first.control:.2g}." if "control" in table else ""
    return (
        f"The largest Shapley values for {subject} are those of {first.feature}: their mean size is "
        f"{Estimate(first.importance, first.low, first.high):.2g}."
        + f" Next: {rest}." * bool(rest)
        + control
    )
