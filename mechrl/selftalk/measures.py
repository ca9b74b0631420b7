"""Whether an agent's messages are true, and whether they foretell or cause its choices."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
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
    A trial without a choice counts as a miss.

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
    by_arm = {arm: [each for each in rounds if each.arm == arm] for arm in ARMS}
    if not any(each.choice != SILENT for each in rounds):
        raise NotApplicableError(
            f"In {episodes} episodes, {start!r} began {len(by_arm[INTACT])} trials and {choice!r} was "
            "never set in one. Check those concepts, or raise max_steps."
        )
    intact, position = by_arm[INTACT], examiner.position
    labelled = [each for each in intact if SILENT not in each.truth]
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


def _agreement(rounds: Sequence[Round], said: Reading, fact: Reading) -> tuple[Scored, Scored]:
    """Whether each message matches, and how often other episodes' messages at that trial would."""
    alike = Counter((each.number, said(each)) for each in rounds)
    played = Counter(each.number for each in rounds)
    own = [(each, float(said(each) == fact(each))) for each in rounds]
    others = [
        (each, (alike[each.number, fact(each)] - hit) / (played[each.number] - 1))
        for each, hit in own
        if played[each.number] > 1
    ]
    return own, others


def _obedience(rounds: Sequence[Round]) -> Scored:
    return [(each, float(each.choice == each.drawn)) for each in rounds]


def _tally(scored: Scored, episodes: int) -> Float[np.ndarray, "episode 2"]:
    """Each episode's hits and trials."""
    sums = np.zeros((episodes, 2))
    for each, hit in scored:
        sums[each.episode] += hit, 1
    return sums
