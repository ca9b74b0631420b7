"""Spreading a job's parts over joblib's workers: local cores, Dask or Ray.

A job is cut into parts without regard to the number of workers, and their results come back in
order. That is what keeps a result the same on any number of them.
"""

import io
import pickle
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from numbers import Integral
from typing import Any, Self, TypeVar

import torch
from torch.nn.utils.parametrize import is_parametrized

Part = TypeVar("Part")
Done = TypeVar("Done")

# Ray's backend gives no result until it has all, so tasks go out in waves. A wave is also the most
# that waits in memory.
TASKS_PER_WORKER, MOST_PARTS_IN_A_TASK, ATTEMPTS = 4, 8, 3
IN_A_WORKER = ContextVar("in one of joblib's workers", default=False)
RAISED_THERE = "This was raised in a worker. n_jobs=1 runs the same in this process."
LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
CACHED_FUNCTION = type(cache(len))


def spread(
    work: Callable[[Sequence[Part]], Iterable[Done]], parts: Sequence[Part], n_jobs: int
) -> Iterator[Done]:
    """A result for each part. `work` takes a run of parts, so that it need set up only once."""
    with Workers(n_jobs) as workers:
        yield from workers.map(work, parts)


def require_jobs(n_jobs: int) -> None:
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs is a number of workers, or -1 for all, but got {n_jobs!r}.")


class Workers:
    """The workers of joblib's active backend, which start when they are first needed."""

    def __init__(self, n_jobs: int) -> None:
        require_jobs(n_jobs)
        self.n_jobs, self._on_exit = int(n_jobs), ExitStack()
        self._parallel: Any = None
        self._answers: Generator[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        with self._on_exit:
            if not failed:
                self._wait()
            elif self._answers is not None:
                with warnings.catch_warnings(action="ignore"):  # That tasks were cancelled.
                    self._answers.close()

    def take(self, parts: Sized) -> bool:
        """Whether these parts would leave this process."""
        return self.n_jobs != 1 and len(parts) > 1

    def map(
        self, work: Callable[[Sequence[Part]], Iterable[Done]], parts: Sequence[Part]
    ) -> Iterator[Done]:
        """As `spread`. `work` may run twice on a part, if a worker dies."""
        if not self.take(parts):
            yield from work(parts)
            return
        import joblib

        packed = _pack(work)
        if self._parallel is None:
            # Results are taken as they come, so that an interrupted recording keeps them.
            streams = joblib.parallel.get_active_backend()[0].supports_return_generator
            options = {"pre_dispatch": "all", "return_as": "generator" if streams else "list"}
            parallel = joblib.Parallel(self.n_jobs, batch_size=1, **options)
            self._parallel = self._on_exit.enter_context(parallel)
        start = 0
        while start < len(parts):
            tasks = TASKS_PER_WORKER * joblib.effective_n_jobs(self.n_jobs)
            wave = parts[start : start + tasks * MOST_PARTS_IN_A_TASK]
            runs = [_pack(wave[span.start : span.stop]) for span in evenly(len(wave), tasks)]
            for answer in self._run_wave(packed, runs):
                yield from pickle.loads(answer)
            start += len(wave)

    def _run_wave(self, work: bytes, runs: Sequence[bytes]) -> Iterator[bytes]:
        """Dask replaces a dead worker itself. The others raise an error, and start new workers."""
        self._wait()
        done = failures = 0
        while done < len(runs):
            self._answers = self._send(work, runs[done:])
            try:
                for answer in self._answers:
                    done, failures = done + 1, 0
                    yield answer
            except Exception as error:
                if RAISED_THERE in getattr(error, "__notes__", ()):
                    raise
                if (failures := failures + 1) == ATTEMPTS:
                    raise RuntimeError(
                        f"The workers failed {ATTEMPTS} times on the same work, the last time with "
                        f"{type(error).__name__}. If they ran out of memory, lower n_jobs or envs."
                    ) from error

    def _send(self, work: bytes, runs: Sequence[bytes]) -> Generator[bytes]:
        from joblib import delayed

        yield from self._parallel(delayed(_run_task)(work, run) for run in runs)

    def _wait(self) -> None:
        """Let tasks finish whose results were not needed. Cancelling them would kill the workers."""
        with suppress(Exception):
            deque(self._answers or (), maxlen=0)


def evenly(count: int, pieces: int) -> list[range]:
    """`range(count)` in that many pieces of nearly one length, or in fewer if it is too short."""
    pieces = min(pieces, count)
    return [range(count * at // pieces, count * (at + 1) // pieces) for at in range(pieces)]


def _run_task(work: bytes, parts: bytes) -> bytes:
    """Everything travels as bytes. Dask would otherwise keep a large argument on one worker, and
    lose it with that worker; and tasks on one worker's threads would share an environment."""
    token, threads = IN_A_WORKER.set(True), torch.get_num_threads()
    try:
        run = _unpack(work)
        torch.set_num_threads(1)
        with thread_pools().limit(limits=1):
            return _pack(list(run(_unpack(parts))))
    except Exception as error:
        error.add_note(RAISED_THERE)
        if _can_travel(error):
            raise
        stand_in = RuntimeError(f"{type(error).__name__}: {error}")
        stand_in.add_note(RAISED_THERE)
        raise stand_in from error
    finally:
        IN_A_WORKER.reset(token)
        torch.set_num_threads(threads)


def _can_travel(error: Exception) -> bool:
    """One that cannot be unpickled would break the pool, and pass for a dead worker."""
    try:
        pickle.loads(_pack(error))
    except Exception:
        return False
    return True


@cache
def thread_pools() -> Any:
    """The thread pools of BLAS and OpenMP, which take a while to find."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _pack(value: Any) -> bytes:
    import cloudpickle

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.nn.Module) and is_parametrized(value):
                # torch refuses these for their made-up classes, which cloudpickle can send.
                return object.__new__, (type(value),), vars(value)
            return _made_afresh(value) or super().reducer_override(value)

    file = io.BytesIO()
    try:
        Packer(file).dump(value)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"n_jobs sends the agent, its environment and your functions to other processes, and "
            f"one of them cannot be sent: {error}. Open such a thing inside the function that "
            "uses it, or pass n_jobs=1."
        ) from error
    return file.getvalue()


def _made_afresh(value: Any) -> tuple[Any, ...] | None:
    """A lock belongs to one process, and so does the cache of a function that cannot be imported."""
    if type(value) in LOCKS:
        return LOCKS[type(value)], ()
    if type(value) is not CACHED_FUNCTION:
        return None
    module = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    if module is not None and "<locals>" not in value.__qualname__:
        return None
    return lru_cache(**value.cache_parameters()), (value.__wrapped__,)


def _unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A worker cannot import {error.name}. Install it where the workers run, or send its "
            "code along with cloudpickle.register_pickle_by_value(module)."
        ) from error
