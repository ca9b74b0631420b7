"""Spreading a job's parts over joblib's workers: local cores, Dask or Ray.

A job is cut into parts without regard to the number of workers, and their results come back in
order. That is what keeps a result the same on any number of them.
"""

import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, lru_cache
from numbers import Integral
from typing import Any, Self, TypeVar

import torch

Part = TypeVar("Part")
Done = TypeVar("Done")

# Ray's backend gives no result until it has all, so tasks go out in waves. A wave is also the most
# that a dead worker can cost.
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._on_exit.close()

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
        from joblib import Parallel, effective_n_jobs

        packed = _pack(work)
        if self._parallel is None:
            parallel = Parallel(self.n_jobs, batch_size=1, pre_dispatch="all")
            self._parallel = self._on_exit.enter_context(parallel)
        start = 0
        while start < len(parts):
            tasks = TASKS_PER_WORKER * effective_n_jobs(self.n_jobs)
            wave = parts[start : start + tasks * MOST_PARTS_IN_A_TASK]
            runs = [_pack(wave[span.start : span.stop]) for span in evenly(len(wave), tasks)]
            answers, start = self._run_wave(packed, runs), start + len(wave)
            while answers:
                yield from pickle.loads(answers.pop(0))

    def _run_wave(self, work: bytes, runs: Sequence[bytes]) -> list[bytes]:
        """Dask replaces a dead worker itself. The others raise an error, and start new workers."""
        from joblib import delayed

        for _ in range(ATTEMPTS):
            try:
                return self._parallel(delayed(_run_task)(work, run) for run in runs)
            except Exception as error:
                if RAISED_THERE in getattr(error, "__notes__", ()):
                    raise
                failure = error
        raise RuntimeError(
            f"The workers failed {ATTEMPTS} times on the same work, the last time with "
            f"{type(failure).__name__}. If they ran out of memory, lower n_jobs or envs."
        ) from failure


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
        raise
    finally:
        IN_A_WORKER.reset(token)
        torch.set_num_threads(threads)


@cache
def thread_pools() -> Any:
    """The thread pools of BLAS and OpenMP, which take a while to find."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _pack(value: Any) -> bytes:
    import cloudpickle

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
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
