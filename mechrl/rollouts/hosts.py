"""Where environments are stepped: in this process, or in workers while the agent thinks."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from joblib import cpu_count

from mechrl.rollouts.concepts import Labeller
from mechrl.rollouts.environments import Env, EnvPool, action_mask
from mechrl.rollouts.team_env import TEAMMATE_REWARDS, Accompanied
from mechrl.rollouts.workers import IN_A_WORKER

SECONDS_TO_CLOSE = 2
NO_LABELS: Mapping[str, Any] = {}


class Moment(NamedTuple):
    """What follows a reset or a step. The mask and the labels go with the new observation."""

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    mask: np.ndarray | None
    labels: Mapping[str, Any]
    teammate_rewards: np.ndarray | None = None


Now: TypeAlias = Callable[[], Moment]


@dataclass(frozen=True)
class AtEnd:
    """Labels that are read once: after an episode's last step, or after `max_steps` of them."""

    read: Labeller
    max_steps: int | None

    def __call__(self, env: Env, info: Mapping[str, Any], obs: Any) -> Mapping[str, Any]:
        return self.read(env, info, obs)


@dataclass(frozen=True)
class ToTheEnd:
    """Labels that are read at every step, and after an episode's last one too."""

    read: Labeller

    def __call__(self, env: Env, info: Mapping[str, Any], obs: Any) -> Mapping[str, Any]:
        return self.read(env, info, obs)


class Host:
    """Resets and steps environments in this process."""

    def __init__(self, pool: EnvPool, labeller: Labeller | None, masked: bool) -> None:
        self.pool, self.labeller, self.masked = pool, labeller, masked
        self._steps: dict[int, int] = {}

    def ask(self, method: str, slots: Sequence[int], given: Sequence[Any]) -> list[Now]:
        """Reset or step the slots, and return a function for each that gives its moment."""
        return [repeat(moment).__next__ for moment in getattr(self, method)(slots, given)]

    def reset(self, slots: Sequence[int], seeds: Sequence[tuple[int, int]]) -> list[Moment]:
        moments = []
        for slot, (env_seed, space_seed) in zip(slots, seeds, strict=True):
            env = self.pool[slot]
            env.action_space.seed(space_seed)
            obs, info = env.reset(seed=env_seed)
            self._steps[slot] = 0
            moments.append(self._moment(slot, env, obs, 0.0, False, False, info))
        return moments

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> list[Moment]:
        envs = [self.pool.opened[slot] for slot in slots]
        if isinstance(self.pool.first, Accompanied):
            self.pool.first.prepare(envs)
        return [
            self._moment(slot, env, *env.step(action))
            for slot, env, action in zip(slots, envs, actions, strict=True)
        ]

    def _moment(
        self, slot: int, env: Env, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Moment:
        goes_on = not (terminated or truncated)
        mask = action_mask(env, info) if self.masked and goes_on else None
        labels = NO_LABELS
        if self.labeller is not None:
            is_read = goes_on or isinstance(self.labeller, ToTheEnd)
            if isinstance(self.labeller, AtEnd):
                is_read = not goes_on or self._steps[slot] == self.labeller.max_steps
                self._steps[slot] += 1
            labels = _copied(self.labeller(env, info, obs)) if is_read else labels
        earned = reward if type(reward) is float else np.asarray(reward, dtype=float).item()
        own = info.get(TEAMMATE_REWARDS)
        # Twice as quick as Moment(...), in the innermost loop of all play.
        return tuple.__new__(
            Moment, (obs, earned, bool(terminated), bool(truncated), mask, labels, own)
        )


def _copied(labels: Mapping[str, Any]) -> Mapping[str, Any]:
    """An array may be the environment's own, and about to change."""
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in labels.items()}


class Worker:
    """A forked copy of a host, which answers in the order in which it is asked."""

    def __init__(self, host: Host, earlier: Sequence["Worker"]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        ours = [worker._connection for worker in (*earlier, self)]
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=_serve, args=(host, theirs, ours), daemon=True)
        self._process.start()
        theirs.close()
        self._awaited: deque[list[Moment]] = deque()

    def ask(self, method: str, slots: Sequence[int], given: Sequence[Any]) -> list[Now]:
        answer: list[Moment] = []
        self._awaited.append(answer)
        self._talk(self._connection.send, (method, (slots, given)))

        def wait(position: int) -> Moment:
            while not answer:
                received = self._talk(self._connection.recv)
                if isinstance(received, Exception):
                    raise received
                self._awaited.popleft().extend(received)
            return answer[position]

        return [partial(wait, position) for position in range(len(slots))]

    def close(self) -> None:
        self._connection.close()
        self._process.join(SECONDS_TO_CLOSE)
        self._process.kill()

    def _talk(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except (EOFError, ConnectionError) as error:
            raise RuntimeError(
                "An environment's worker process died. Pass envs=1 to run it in this process."
            ) from error


def open_hosts(pool: EnvPool, labeller: Labeller | None, masked: bool) -> Sequence[Host | Worker]:
    """Workers if the pool is worth them, which it then closes; else this process."""
    host, cores = Host(pool, labeller, masked), cpu_count() if pool.suits_workers else 1
    count = min(cores - 1, pool.size // 2)  # The agent is the slowest, and needs a core to itself.
    if count < 1 or IN_A_WORKER.get() or multiprocessing.current_process().daemon:
        return [host]
    workers: list[Worker] = []
    for _ in range(count):
        workers.append(Worker(host, workers))
        pool.on_exit.callback(workers[-1].close)
    # torch's threads spin while they wait, on cores that the workers need.
    pool.on_exit.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(max(min(cores - count, torch.get_num_threads()), 1))
    return workers


def _serve(host: Host, connection: Connection, inherited: Sequence[Connection]) -> None:
    for each in inherited:  # Otherwise this worker would not notice if the main process died.
        each.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # A fork has none of torch's other threads, and would wait for them.
    host.pool.on_exit.pop_all()  # What the main process has opened is its own to close.
    with host.pool:
        try:
            while True:
                method, args = connection.recv()
                connection.send(_answer(host, method, args))
        except (EOFError, ConnectionError):
            return


def _answer(host: Host, method: str, args: Sequence[Any]) -> list[Moment] | Exception:
    try:
        return getattr(host, method)(*args)
    except Exception as error:
        return error
