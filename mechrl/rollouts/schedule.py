"""Which episodes to play so as to get the first N steps of episodes 0, 1, 2 and so on."""

from collections.abc import Mapping, Sequence

from mechrl.rollouts.play import Episode

GUESSED_LENGTH = 1000


class Schedule:
    """Plays later episodes beside earlier ones only as far as they are likely to be needed.

    The guesses affect how much work is thrown away at the end, and never which steps are kept.
    """

    def __init__(self, steps: int, longest: int | None, finished: Mapping[int, int]) -> None:
        """`finished` gives the length of each episode that an earlier run played to its end."""
        self.steps = steps
        self._first_guess = longest or GUESSED_LENGTH
        self._earlier = finished
        self._next_index = self._finished_count = self._finished_steps = 0
        # For each running episode, in order, the steps in the finished episodes before it.
        self._steps_before: dict[int, int] = {}
        self._skip_finished()

    def begin(self) -> int:
        """The index of the next episode."""
        index = self._next_index
        self._steps_before[index] = self._finished_steps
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
        usual = self._finished_steps / self._finished_count if self._finished_count else None
        needed, expected = [], 0.0
        for episode in running:
            if self._steps_before[episode.index] + expected + episode.step < self.steps:
                needed.append(episode)
            expected += max(usual or self._first_guess, episode.step * (1.1 if usual else 2))
        return needed, self._finished_steps + expected < self.steps

    def _skip_finished(self) -> None:
        while self._next_index in self._earlier:
            self._count(self._earlier[self._next_index])
            self._next_index += 1

    def _count(self, length: int) -> None:
        self._finished_count += 1
        self._finished_steps += length
