"""What pushing a layer along one concept does to the agent's behaviour, and what it costs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mechrl import steering
from mechrl.core.direction import Direction
from mechrl.core.edits import Steer
from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Finding, Panel
from mechrl.report.panels.probes import best_read
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, Traced, finding, panel
from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS

# Where the agent is: the concepts in which steering shows most plainly.
OWN_POSITION = ("player_y", "player_x", "cart_position")
ALL_STRENGTHS, BOTH_WAYS = (-1.0, -0.5, 0.5, 1.0), (-1.0, 1.0)


def curve(study: Study) -> Iterator[Panel]:
    concept, direction = _direction(study)
    measure = concept if _can_move(study, concept) else None
    strengths = ALL_STRENGTHS if study.budget.ample else BOTH_WAYS
    options = {"strengths": strengths, "measure": measure, **study.play}
    swept = MECHRL.steering.sweep(study.agent, direction, study.env, **options).named("curve")
    pushed = f"Steering layer {study.last_site} along {concept}"
    findings = [_behaviour(swept, pushed, concept)] if measure else []
    cost = " ".join([f"{pushed} changes the return by this much.", *swept.actual.notes])
    findings.append(_both_ways(cost, swept, swept.returns))
    caption = (
        f"The direction runs from the mean activation where {concept} is in its lowest quarter to that "
        "in its highest. An agent that is told that a quantity is high may well act to lower it. Bands "
        "are intervals of the paired change from strength 0."
    )
    video = _video(study, direction.actual, swept.actual)
    yield replace(panel("What steering does", findings, swept, caption), video=video)


def _direction(study: Study) -> tuple[str, Traced]:
    """Along the first concept that varies enough to give one."""
    concepts = sorted(
        best_read(study), key=lambda x: (not _can_move(study, x), x not in OWN_POSITION)
    )
    reasons = []
    for concept in concepts:
        try:
            high, low = MECHRL.steering.quartiles(study.rollout, concept).unpacked("high", "low")
            along = MECHRL.steering.contrast(study.rollout, study.last_site, high, low)
            return concept, along.named("direction")
        except NotApplicableError as reason:
            reasons.append(reason)
    raise reasons[0]


def _can_move(study: Study, concept: str) -> bool:
    """What is set for a whole episode, such as a goal or a cue, is no measure of behaviour."""
    rollout = study.rollout.actual
    change = rollout.future(concept, 1) - rollout.concepts[concept]
    return concept not in KNOWN_ONLY_AFTERWARDS and bool(change.nan_to_num().any())


def _behaviour(swept: Traced, pushed: str, concept: str) -> Finding:
    found = swept.actual
    is_steeper = found.slope_over_control().low > 0
    verdict = "moves" if is_steeper else "is not shown to move"
    claim = f"{pushed} {verdict} its mean {concept} more than random directions do."
    up, down = (found.change(found.measured, 0, level) for level in (-1, 0))
    if is_steeper and (up.high < 0 or down.low > 0):
        claim += " It goes against the push, as if the agent corrected for what it is told."
    return _both_ways(claim, swept, swept.measured, is_steeper)


def _both_ways(claim: str, swept: Traced, values: Traced, holds: bool | None = None) -> Finding:
    effects, controls = (
        {f"{name} {swept.actual.strengths[at]:+g}": swept.change(values, arm, at) for at in (-1, 0)}
        for arm, name in enumerate(("Strength", "Random,"))
    )
    return finding(claim, effects, controls, holds, "+.3g")


def _video(study: Study, direction: Direction, swept: steering.SteeringCurve) -> str:
    """At the strength that changes the behaviour most."""
    means = swept.values[0].mean(1)
    changes = (means - means[swept.strengths == 0]).abs().nan_to_num(-1)
    agent, strength = study.agent.actual, float(swept.strengths[changes.argmax()])
    if not changes.max() > 0:
        return ""
    steered = agent.edited(Steer(direction, strength=strength))
    longest = min(study.budget.frames, study.budget.max_steps)
    options = {"seed": study.play["seed"], "max_steps": longest}
    with suppress(NotApplicableError):  # The timeline's pictures fail alike, and give the reason.
        names = ("original", f"strength {strength:+g}")
        return steering.preview(agent, steered, study.env.actual, names=names, **options).data_uri
    return ""
