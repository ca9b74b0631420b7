"""Keeping a side job within a share of a training run's time, and out of its random numbers."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import torch

from mechrl.core.generators import forked_python_and_numpy
from mechrl.core.step import forked_random_state


class Pacer:
    """A queue of jobs, each with its step, that wait until training has run long enough to pay.

    A job is expected to take as long as the last one did. If it takes longer, the next waits longer.
    """

    def __init__(self, share: float, device: torch.device, seed: int) -> None:
        self.share, self.device, self._seed = share, device, seed
        self.jobs: deque[tuple[int, Callable[[], None]]] = deque()
        self.spent = self.expected = 0.0
        self._began = perf_counter()

    @property
    def training_seconds(self) -> float:
        return perf_counter() - self._began - self.spent

    @property
    def can_afford(self) -> bool:
        return self.spent + self.expected <= self.share * self.training_seconds

    def drop(self, step: int) -> None:
        self.jobs = deque(job for job in self.jobs if job[0] != step)

    def run(self, *, everything: bool, at_least_one: bool = False) -> None:
        while self.jobs and (everything or at_least_one or self.can_afford):
            before, at_least_one = self.spent, False
            with self.aside():
                self.jobs[0][1]()
            self.jobs.popleft()  # Only now, so that an interrupted job is done again.
            self.expected = self.spent - before

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Times the block, and gives it global generators of its own.

        mechrl draws from none of them, but an environment or a concept's function may.
        """
        start = perf_counter()
        try:
            with forked_python_and_numpy(), forked_random_state(self.device, seed=self._seed):
                random.seed(self._seed)
                np.random.seed(self._seed % 2**32)
                yield
        finally:
            self.spent += perf_counter() - start
