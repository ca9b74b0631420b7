"""What a benchmark job is, and how one is timed."""

import importlib
import pkgutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import jobs

REPEAT_FOR_SECONDS, MOST_CALLS = 0.6, 30


@dataclass
class Peer:
    """Another way to do the job. List a peer once for each setting: the fastest one counts.

    A slow peer may do only a `share` of the job, and its time is then scaled up. `agree` gets
    mechrl's result and the peer's, and raises if they differ.
    """

    name: str
    run: Callable
    agree: Callable | None = None
    share: float = 1.0


@dataclass
class Race:
    """One input, described in a few words, and the calls that are timed on it."""

    input: str
    ours: Callable
    peers: list[Peer] = field(default_factory=list)


@dataclass
class Job:
    """`prepare(scale)` gives the Race on the small input (1) or on ten times that (10)."""

    method: str
    prepare: Callable[[int], Race]
    case: str = ""
    target: float | None = None

    @property
    def name(self):
        return f"`{self.method}`" + (f", {self.case}" if self.case else "")


@dataclass
class Timing:
    input: str
    first: float
    best: float
    peer: str | None = None
    peer_best: float | None = None


_JOBS = []
_SCRATCH = tempfile.TemporaryDirectory()


def job(method, case="", *, target=None):
    """Register a job for a public method ("probes.fit") or a command ("mechrl probe").

    `target` is the ratio to the best peer that it should reach.
    """

    def register(prepare):
        _JOBS.append(Job(method, prepare, case, target))
        return prepare

    return register


def scratch(name):
    """A new path, in a folder that is deleted when the run ends."""
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / name


def all_jobs():
    for module in pkgutil.iter_modules(jobs.__path__):
        importlib.import_module(f"{jobs.__name__}.{module.name}")
    return sorted(_JOBS, key=lambda job: (" " in job.method, "." in job.method, job.method))


def measure(job, scale, clock=time.perf_counter):
    torch.manual_seed(0)
    race = job.prepare(scale)
    result, first, best = _repeated(race.ours, clock)
    timings = []
    for peer in race.peers:
        theirs, _, seconds = _repeated(peer.run, clock)
        if peer.agree:
            peer.agree(result, theirs)
        timings.append((seconds / peer.share, peer.name))
    peer_best, peer_name = min(timings, default=(None, None))
    return Timing(race.input, first, best, peer_name, peer_best)


def _repeated(run, clock):
    """The result, and the seconds of the first call and of the best."""
    seconds = []
    while len(seconds) < MOST_CALLS and _needs_another(seconds):
        start = clock()
        result = run()
        seconds.append(clock() - start)
    return result, seconds[0], min(seconds)


def _needs_another(seconds):
    """A first call may pay for imports, so it stands alone only if it is too long for that to show."""
    if len(seconds) == 1:
        return seconds[0] < 3
    return sum(seconds[1:]) < REPEAT_FOR_SECONDS
