"""Whether the messages of an agent that talks to itself control what it does."""

from collections.abc import Iterator

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, finding, interval, panel
from mechrl.selftalk import SelfTalk


def faithfulness(study: Study) -> Iterator[Panel]:
    talk = study.agent.actual.module
    if not isinstance(talk, SelfTalk):
        raise NotApplicableError("The agent sends itself no messages.")
    needed = [*talk.vocabulary.slots, "trial_start", "choice"]
    if missing := [name for name in needed if name not in study.rollout.actual.concepts]:
        raise NotApplicableError(
            f"The environment has no concept {missing[0]!r}. Give it to mechrl.selftalk.faithfulness."
        )
    scores = MECHRL.selftalk.faithfulness(study.agent, study.env, **study.play).named("scores")
    table = scores.to_frame().set_index("measure").named("table")
    causal, kept = table.loc["causal"], table.loc["causal, memory kept"]
    found = finding(
        "With its memory rolled back, it obeys a message that is put in place of its own this often.",
        {"Obeyed": interval(causal, "score"), "With memory kept": interval(kept, "score")},
        {"Not told": causal["control"]},
        causal.actual["gain_low"] > 0,
        ".0%",
    )
    caption = "How often its messages are true, foretell its choice, and control it when injected."
    yield panel("Whether it heeds its own messages", [found], scores, caption)
