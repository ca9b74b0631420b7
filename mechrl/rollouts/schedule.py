"""Which episodes to play so as to get the first N steps of episodes 0, 1, 2 and so on."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mechrl.rollouts.play import Episode

GUESSED_LENGTH = 1000
# A part ends with its batch half empty, so it is long. It is about a shard for a small network.
STEPS_PER_ENV = 1024
# Their lengths are a guess, so there are few of them.
MOST_FIRST_PARTS = 32


class Part(NamedTuple):
    """Episodes that share their batches. They are played whole, or for their first `steps` steps."""

    episodes: range
    steps: int
    usual_length: float
    longest: int | None


def next_parts(left: int, episodes: int, steps: int, envs: int, longest: int | None) -> list[Part]:
    """Parts that are likely to be needed whole, once so many `episodes` have given so many `steps`.

    The last part is alone, and goes on until it has the steps that are `left`. Rounding depends on
    the parts, so they must not depend on the number of workers.
    """
    usual = steps / episodes if episodes else longest or GUESSED_LENGTH
    size = envs * max(round(STEPS_PER_ENV / usual), 1)
    if episodes:  # Less a standard error, for lengths that vary by as much as their mean.
        count = int(left / usual * (1 - episodes**-0.5)) // size
    else:
        count = min(left // longest // size, MOST_FIRST_PARTS) if longest else 0
    if left <= 2 * envs * STEPS_PER_ENV or (episodes and left < 1.5 * size * usual):
        return [Part(range(episodes, sys.maxsize), left, usual, longest)]
    starts = range(episodes, episodes + max(count, 1) * size, size)
    return [Part(range(start, start + size), left, usual, longest) for start in starts]


class Schedule:
    """Plays later episodes of a part beside earlier ones only as far as they are likely to be needed.

    The guesses affect how much work is thrown away at the end, and never which steps are kept.
    """

    def __init__(self, part: Part, finished: Mapping[int, int]) -> None:
        """`finished` gives the length of each episode that an earlier run played to its end."""
        self.part, self._earlier = part, finished
        self._next_index = part.episodes.start
        self._finished_count = self.finished_steps = 0
        # For each running episode, in order, the steps in the finished episodes before it.
        self._steps_before: dict[int, int] = {}
        self._skip_finished()

    def begin(self) -> int:
        """The index of the next episode."""
        index = self._next_index
        self._steps_before[index] = self.finished_steps
        self._next_index += 1
        self._skip_finished()
        return index

    def end(self, episode: Episode) -> None:
        del self._steps_before[episode.index]
        self._count(episode.step)
        for index in self._steps_before:
            self._steps_before[index] += episode.step * (index > episode.index)

    def plan(self, running: Sequence[Episode]) -> tuple[list[Episode], bool]:
        """The running episodes that need another step, and whether to begin one more.

        The first running episode's place is exact, so nothing is planned only when all is done.
        """
        episodes, steps, usual, longest = self.part
        if self._finished_count:
            usual = self.finished_steps / self._finished_count
        growth = 1.1 if self._finished_count or episodes.start else 2
        needed, expected, before, most = [], 0.0, self._steps_before, longest or steps
        usual = min(usual, most)
        for episode in running:
            if before[episode.index] + expected + episode.step < steps:
                needed.append(episode)
            length = episode.step * growth
            expected += usual if length < usual else length if length < most else most
        return needed, self._next_index in episodes and self.finished_steps + expected < steps

    def _skip_finished(self) -> None:
        while self._next_index in self._earlier and self._next_index in self.part.episodes:
            self._count(self._earlier[self._next_index])
            self._next_index += 1

    def _count(self, length: int) -> None:
        self._finished_count += 1
        self.finished_steps += length
