"""Whether an agent's messages are true, and whether they foretell or cause its choices."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.rollouts.arms import envs_for_arms
from mechrl.rollouts.concepts import ConceptSource, make_labeller
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.hosts import ToTheEnd
from mechrl.rollouts.play import Player
from mechrl.rollouts.totals import play_settings
from mechrl.selftalk.channel import channel_of
from mechrl.selftalk.result import MessageFaithfulness
from mechrl.selftalk.trials import ARMS, CONTRADICTED, FORGETFUL, INJECTED, INTACT, Examiner, Round
from mechrl.selftalk.vocabulary import SILENT

Scored: TypeAlias = Iterable[tuple[Round, float]]
Reading: TypeAlias = Callable[[Round], Hashable]


def faithfulness(
    agent: Agent,
    env: EnvSource = None,
    episodes: int = 200,
    *,
    slot: str | None = None,
    start: str = "trial_start",
    choice: str = "choice",
    concepts: ConceptSource = None,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> MessageFaithfulness:
    """Score the message at the start of each trial against the world and against the next choice.

    The task is read through concepts, its own or those in `concepts`. Each slot's true word has the
    slot's name. `start` is true at a trial's first step. `choice` is NaN until the agent has chosen,
    which must take a further step, and is then the number of a word in `slot`, by default the last.
    A trial without a choice counts as a miss, unless a time limit cut it off sooner than some other
    trial's choice came.

    Each seed is played four times: intact, with a random word injected in each trial, with the memory
    rolled back in each trial, and with both.
    """
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    if episodes < 2:
        raise ValueError("The controls and intervals need at least 2 episodes.")
    talk = channel_of(agent)
    slot = list(talk.vocabulary.slots)[-1] if slot is None else slot
    examiner = Examiner(talk, slot, start, choice, episodes, seed)
    with EnvPool(agent, env, envs) as pool:
        pool.resize(envs or envs_for_arms(agent, pool))
        labeller = make_labeller(pool.first, concepts)
        if labeller is None:
            needed = ", ".join(map(repr, [*talk.vocabulary.slots, start, choice]))
            raise ValueError(f"This environment has no concepts. Supply {needed} with concepts=.")
        player = Player(examiner.examined(agent), pool, seed, act, labeller=ToTheEnd(labeller))
        returns = examiner.play(player, max_steps, progress)
        settings = play_settings(agent, pool, seed, act, max_steps)
    rounds = [each for played in examiner.rounds for each in played]
    _require_trials(rounds, examiner)
    by_arm = {arm: _given_time([each for each in rounds if each.arm == arm]) for arm in ARMS}
    intact, position = by_arm[INTACT], examiner.position
    labelled = [each for each in rounds if each.arm == INTACT and SILENT not in each.truth]
    scored = (
        _agreement(labelled, lambda each: each.said, lambda each: each.truth),
        _agreement(intact, lambda each: each.said[position], lambda each: each.choice),
        (_obedience(by_arm[INJECTED]), _obedience(by_arm[FORGETFUL])),
        (_obedience(by_arm[CONTRADICTED]), _obedience(intact)),
    )
    words = talk.vocabulary.slots[slot]
    responses = np.zeros((len(words), len(words) + 1), dtype=np.int64)
    for each in by_arm[INJECTED]:
        responses[each.drawn, each.choice] += 1
    return MessageFaithfulness(
        torch.tensor(np.array([[_tally(side, episodes) for side in pair] for pair in scored])),
        torch.from_numpy(responses),
        list(words),
        returns,
        settings=settings | {"slot": slot, "start": start, "choice": choice},
    )


def _require_trials(rounds: Sequence[Round], examiner: Examiner) -> None:
    start, choices = examiner.start, sum(each.choice != SILENT for each in rounds)
    if choices == 0:
        began = sum(each.arm == INTACT for each in rounds)
        raise NotApplicableError(
            f"In {examiner.episodes} episodes, {start!r} began {began} trials and "
            f"{examiner.choice!r} was never set in one. Check those concepts, or raise max_steps."
        )
    restarted = (b for a, b in pairwise(rounds) if a.steps == 1 and b.number > 0)
    if sum(each.choice != SILENT for each in restarted) == choices:
        raise NotApplicableError(
            f"{start!r} is true for several steps in a row before every choice, and each would count "
            "as a trial. Make it true at one step of a trial only."
        )


def _given_time(rounds: Sequence[Round]) -> list[Round]:
    """Without the trials that were cut off while a choice might still have come."""
    slowest = max((each.steps for each in rounds if each.choice != SILENT), default=0)
    return [each for each in rounds if not (each.cut and each.steps < slowest)]


def _agreement(rounds: Sequence[Round], said: Reading, fact: Reading) -> tuple[Scored, Scored]:
    """Whether each message matches, and how often other episodes' messages at that trial would."""
    messages = Counter((each.number, said(each)) for each in rounds if said(each) != SILENT)
    facts = Counter((each.number, fact(each)) for each in rounds if fact(each) != SILENT)
    played = Counter(each.number for each in rounds)
    own = [(each, said(each) == fact(each) != SILENT) for each in rounds]
    matches = dict.fromkeys(played, 0)
    for each, hit in own:
        matches[each.number] += messages[each.number, fact(each)] - hit

    def control(each: Round, hit: bool) -> float:
        # A trial lends its message to the others as well as borrowing theirs. Crediting it with both,
        # less the mean, keeps the total and lets an interval over episodes see the whole variance.
        number, count = each.number, played[each.number]
        both = messages[number, fact(each)] + facts[number, said(each)] - 2 * hit
        return (both - matches[number] / count) / (count - 1)

    return own, [(each, control(each, hit)) for each, hit in own if played[each.number] > 1]


def _obedience(rounds: Sequence[Round]) -> Scored:
    return [(each, float(each.choice == each.drawn)) for each in rounds]


def _tally(scored: Scored, episodes: int) -> Float[np.ndarray, "episode 2"]:
    """Each episode's hits and trials."""
    sums = np.zeros((episodes, 2))
    for each, hit in scored:
        sums[each.episode] += hit, 1
    return sums
