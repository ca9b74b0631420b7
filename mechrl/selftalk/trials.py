"""Playing a task trial by trial, with and without injected messages, all in one batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import Context
from mechrl.rollouts.play import Episode, Player, Tick
from mechrl.rollouts.totals import play_out
from mechrl.selftalk.channel import SelfTalk
from mechrl.selftalk.injection import HEARD, initial_memory, reworded
from mechrl.selftalk.vocabulary import SILENT


class Arm(NamedTuple):
    """What is done to the agent after the first step of each trial."""

    forgets: bool
    is_told: bool


INTACT, INJECTED, FORGETFUL, CONTRADICTED = ARMS = (
    Arm(forgets=False, is_told=False),
    Arm(forgets=True, is_told=True),
    Arm(forgets=True, is_told=False),
    Arm(forgets=False, is_told=True),
)


@dataclass
class Round:
    """One trial, in words' numbers. Every arm draws a word, though only some are told it.

    `steps` counts up to its choice, or else to its end. It is `cut` if a time limit came first.
    """

    arm: Arm
    episode: int
    number: int
    said: tuple[int, ...]
    truth: tuple[int, ...]
    drawn: int
    choice: int = SILENT
    steps: int = 1
    cut: bool = False


class Examiner:
    """Follows each episode's trials through its labels, and intervenes at the start of each."""

    def __init__(
        self, talk: SelfTalk, slot: str, start: str, choice: str, episodes: int, seed: int
    ) -> None:
        self.talk, self.slot, self.start, self.choice = talk, slot, start, choice
        self.position, self.episodes, self.seed = talk.vocabulary.position(slot), episodes, seed
        count = len(ARMS) * episodes
        self.rounds: list[list[Round]] = [[] for _ in range(count)]
        # What each episode's next step is to undergo.
        self._told = np.full((count, len(talk.vocabulary.slots)), SILENT)
        self._forgets = np.zeros(count, dtype=bool)

    def examined(self, agent: Agent) -> Agent:
        def tell(heard: Tensor, context: Context) -> Tensor:
            words = torch.from_numpy(self._told)[context.episode.cpu()]
            return reworded(self.talk.vocabulary, heard, words)

        def forget(blank: Tensor, memory: Tensor, context: Context) -> Tensor:
            rows = torch.from_numpy(self._forgets)[context.episode.cpu()].to(memory.device)
            return torch.where(rows.view(-1, *[1] * (memory.ndim - 1)), blank, memory)

        blanks = initial_memory(self.talk).items()
        return agent.edited(Edit(HEARD, tell), *(Edit(at, partial(forget, x)) for at, x in blanks))

    def play(self, player: Player, max_steps: int | None, progress: bool) -> Tensor:
        """Play every arm, and give the intact one's returns."""
        keys, watcher = list(range(self.episodes)) * len(ARMS), partial(self._follow, max_steps)
        return play_out(player, keys, max_steps, progress, [watcher]).returns[: self.episodes]

    def _follow(self, max_steps: int | None, tick: Tick) -> None:
        indices = [episode.index for episode in tick.episodes]
        self._told[indices], self._forgets[indices] = SILENT, False
        messages = self.talk.vocabulary.words(tick.output.state["message"]).tolist()
        rows = zip(tick.episodes, tick.labels, messages, tick.terminated, strict=True)
        for episode, labels, said, terminated in rows:
            rounds, is_over = self.rounds[episode.index], episode.ended or episode.step == max_steps
            if _number(labels, self.start, 2) != 1:
                if rounds and rounds[-1].choice == SILENT:
                    last = rounds[-1]
                    last.choice, last.steps = self._choice(episode), last.steps + 1
                    last.cut = is_over and not terminated and last.choice == SILENT
            elif not is_over:  # Else nobody hears the message.
                rounds.append(self._begin(episode, labels, tuple(said)))

    def _choice(self, episode: Episode) -> int:
        words = self.talk.vocabulary.sizes[self.position]
        return _number(episode.now().labels, self.choice, words)

    def _begin(self, episode: Episode, labels: Mapping[str, Any], said: tuple[int, ...]) -> Round:
        if self._choice(episode) != SILENT:
            raise NotApplicableError(
                f"{self.choice!r} is already set one step after {self.start!r}, and a message takes "
                "that step to be heard. Start each trial a step before the choice can be made, and "
                f"keep {self.choice!r} at NaN until it has been."
            )
        vocabulary, index = self.talk.vocabulary, episode.index
        arm, key = ARMS[index // self.episodes], index % self.episodes
        slots, number = vocabulary.slots.items(), len(self.rounds[index])
        truth = tuple(_number(labels, slot, len(words)) for slot, words in slots)
        # The second entry keeps this stream apart from the environment's and the actions'.
        sequence = np.random.SeedSequence(self.seed, spawn_key=(key, number))
        drawn = int(sequence.generate_state(1)[0]) % vocabulary.sizes[self.position]
        self._forgets[index] = arm.forgets
        self._told[index, self.position] = drawn if arm.is_told else SILENT
        return Round(arm, key, number, said, truth, drawn)


def _number(labels: Mapping[str, Any], name: str, count: int) -> int:
    """A label that counts from 0, or SILENT where it is missing."""
    if name not in labels:
        raise UnknownNameError("concept", name, labels, "Supply it with concepts=.")
    value = labels[name]
    is_scalar = isinstance(value, int | float) or np.ndim(value) == 0
    if is_scalar and (value is None or value != value):
        return SILENT
    if not is_scalar or value not in range(SILENT, count):
        raise ValueError(
            f"The concept {name!r} must be a whole number from 0 to {count - 1}, or NaN where it is "
            f"missing, but is {value!r}."
        )
    return int(value)
