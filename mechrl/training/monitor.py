"""Watching a network's representations while it trains, without changing the run."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from os import PathLike as PathObject
from typing import Any, Literal, Protocol, TypeAlias, get_args

from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import DivergedError, UnknownNameError, require_positive
from mechrl.core.files import PathLike
from mechrl.core.step import CPU
from mechrl.probes.labels import Kinds
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout
from mechrl.training.fixed_states import StateSource
from mechrl.training.gauge import Gauge, Probing, parts_of
from mechrl.training.history import History
from mechrl.training.measurement import ALONE, Measurement
from mechrl.training.pacing import Pacer
from mechrl.training.stages import Witness, frozen, same_statistics

Concepts: TypeAlias = str | Sequence[str] | Mapping[str, Any] | Callable[..., Any] | None
WholeRead: TypeAlias = Literal["flat", "pooled"]

UNTRAINED_COPIES = 3
# Measurements are this share of the run so far apart at least, which keeps their number small.
SMALLEST_SPACING = 0.05
# Each stage that waits to be measured holds a copy of the weights.
MOST_WAITING = 4
# A guess at how much longer recording the states takes than checking the settings did.
RECORDING_OVER_CHECK = 10


class Writer(Protocol):
    """What the monitor uses of a TensorBoard `SummaryWriter`."""

    def add_scalar(self, tag: str, value: float, step: int, /) -> Any: ...
    def flush(self) -> Any: ...


class Monitor:
    """Tracks probe scores, CKA drift, idle units and teammate credit over a training run.

    Make it before training, call `update(step)` in the loop, and read `history()`. It measures copies
    of the weights on one fixed set of states, and leaves the run's random numbers alone.

    `agent` wraps the network that is being trained: an agent, a team or a world model. It may
    also be a function that wraps the network with its normalisation as that is now.

    The states are `steps` steps of the first weights' play in `env` (an id or a factory), in episodes
    cut at `max_steps`; or else `env` is a rollout. `concepts` are names of the states' concepts,
    functions of `(env)` or `(env, info)` by name, or with a rollout, labels by name. `kind`, `read`
    and `max_features` are as in `probes.fit`.

    It measures as often as `overhead`, a share of the training time, allows; or else `every` so many
    steps, whatever that costs. `tensorboard` is a folder or a `SummaryWriter`. `start` is the step
    that the weights are at now.
    """

    def __init__(
        self,
        agent: Agent | Callable[[], Agent],
        env: EnvSource | Rollout = None,
        *,
        concepts: Concepts = None,
        sites: SiteNames | None = None,
        every: int | None = None,
        overhead: float = 0.05,
        tensorboard: PathLike | Writer | None = None,
        steps: int = 1000,
        max_steps: int = 100,
        act: Act | None = None,
        kind: Kinds = None,
        read: WholeRead = "flat",
        max_features: int | None = 256,
        start: int = 0,
        seed: int = 0,
    ) -> None:
        require_positive(every=every, max_features=max_features)
        if not 0 < overhead < math.inf:
            raise ValueError(f"overhead is a share of the time, such as 0.05, but got {overhead}.")
        if read not in get_args(WholeRead):
            raise UnknownNameError("way for a monitor to read a site", read, get_args(WholeRead))
        self._agent, self._every = agent, every
        self._source = StateSource(env, concepts, steps, max_steps, act, seed)
        self._probing = Probing(self._source.names, kind, read, max_features, seed)
        self._measurements: dict[int, Measurement] = {}
        self._unmeasured: dict[int, str] = {}
        self._copies: list[Measurement] = []
        self._copied: tuple[Agent, Agent] | None = None
        self._reads_outside = self._is_prepared = False
        self._optional: list[int] = []
        self._next_copy_at = 0.0
        self._start = self._step = self._kept_step = start
        self._pacer = pacer = Pacer(overhead, CPU, seed)
        with pacer.aside():
            live = self._live()
        pacer.device = live.device
        with pacer.aside():
            self._sites = live.resolve(sites)
            if not self._sites:
                raise ValueError(f"{live.name} has no hidden layers to watch. Name some in sites=.")
            first, sample = frozen(live), self._source.sample(live)
            # A rollout that was given is long, and one step of it shows whether the agent fits.
            shown = sample[:1] if isinstance(env, Rollout) else sample
            shown = replay(live, shown, sites=self._sites, progress=False)
            self._probing.check(parts_of(live, shown))
            self._witness = Witness(first, shown.inputs, self._sites)
            self.writer = _writer(tensorboard)
        self._name, pacer.expected = live.name, RECORDING_OVER_CHECK * pacer.spent
        pacer.jobs.append((start, partial(self._prepare, first)))
        self._queue(start, live, first)
        pacer.run(everything=every is not None)

    @property
    def seconds(self) -> float:
        """The time that the monitor has taken so far."""
        return self._pacer.spent

    def update(self, step: int, *, force: bool = False) -> None:
        """Say how far training is. Call it as often as you like: most calls return at once.

        With `force`, these weights are measured whether or not it is their turn.
        """
        if not isinstance(step, Integral) or step < self._step:
            raise ValueError(
                f"step is a whole number that never falls, but got {step!r} after {self._step}."
            )
        self._step = step = int(step)
        pacer = self._pacer
        is_due = step > self._kept_step and (force or self._is_due(step))
        is_paid_for = bool(pacer.jobs) and pacer.can_afford
        if not (is_due or is_paid_for or (force and pacer.jobs)):
            return
        if self._finds_a_change_outside() or is_due:
            self._keep(step, is_optional=not force and self._every is None)
        at_once = self._every is not None or self._reads_outside
        pacer.run(everything=at_once, at_least_one=is_paid_for)

    def history(self) -> History:
        """The run up to the last `update`. Measurements that are still waiting are made now."""
        self.update(self._step, force=True)
        self._pacer.run(everything=True)
        if not self._measurements:
            raise DivergedError(f"Nothing could be measured: {[*self._unmeasured.values()][-1]}")
        if self._step > self._start and self._witness.has_the_weights_of(self._live()):
            warnings.warn(
                f"The weights of {self._name} are as they were at step {self._start:,}. Does the "
                "agent wrap the network that is being trained, and not a copy of it?",
                stacklevel=2,
            )
        states = self._gauge.states
        settings = {
            "agent": self._name,
            "env": states.settings.get("env"),
            "states": len(states),
            "episodes": len(states.episode.unique()),
            "states played by": "a given rollout"
            if isinstance(self._source.env, Rollout)
            else "the first weights",
            "seed": self._source.seed,
        }
        steps, found = list(self._measurements), list(self._measurements.values())
        skipped = {f"step {step}": reason for step, reason in self._unmeasured.items()}
        return History(steps, found, self._gauge.skipped | skipped, settings=settings)

    def _finds_a_change_outside(self) -> bool:
        """If copies of the weights do not fix what the agent computes, no stage can wait."""
        pacer = self._pacer
        with pacer.aside():
            if self._reads_outside or self._witness.agrees():
                return False
            self._reads_outside, self._optional = True, []
            lost = [step for step, _ in pacer.jobs if step != self._step]
            self._unmeasured |= dict.fromkeys(lost, "something outside the module changed first.")
            pacer.jobs.clear()
            if not self._is_prepared:
                pacer.jobs.append((self._step, partial(self._prepare, frozen(self._live()))))
        warnings.warn(
            f"{self._name} depends on something that changes outside its module, so from now on "
            "each step is measured at once, with new controls. If that is a layer that learns, wrap "
            "a module that holds it too, or the untrained copies will share its weights.",
            stacklevel=3,
        )
        return True

    def _is_due(self, step: int) -> bool:
        if self._every is not None:
            return step // self._every > self._kept_step // self._every
        pacer, gap, before = self._pacer, step - self._kept_step, self._kept_step - self._start
        if not pacer.jobs:
            return gap >= SMALLEST_SPACING * before and pacer.can_afford
        # While work is waiting, the early stages are kept at doubling steps.
        return gap >= before and pacer.training_seconds >= self._next_copy_at

    def _keep(self, step: int, is_optional: bool) -> None:
        pacer, before = self._pacer, self._pacer.spent
        with pacer.aside():
            live = self._live()
            self._queue(step, live, frozen(live))
        self._next_copy_at = pacer.training_seconds + 2 * (pacer.spent - before) / pacer.share
        waiting = [each for each in self._optional if each > pacer.jobs[0][0]]
        self._optional = waiting + [step] * is_optional
        if len(self._optional) > MOST_WAITING:
            pacer.drop(self._optional.pop(0))

    def _live(self) -> Agent:
        agent = self._agent
        is_factory = (
            callable(agent) and not isinstance(agent, Agent) and not hasattr(agent, "forward")
        )
        found = agent() if is_factory else agent  # type: ignore[call-arg]
        if not isinstance(found, Agent):
            raise TypeError(
                f"Monitor takes an agent, but got a {type(found).__name__}. Make one with mechrl.wrap; "
                "for Stable-Baselines3, use MonitorCallback."
            )
        return found

    def _queue(self, step: int, live: Agent, kept: Agent) -> None:
        jobs, (earlier, earlier_kept) = self._pacer.jobs, self._copied or (None, kept)
        # Controls must see inputs as the agent does, or better normalisation would pass for learning.
        if live is not earlier or self._reads_outside or not same_statistics(earlier_kept, kept):
            jobs.extend((step, partial(self._copy, kept, n)) for n in range(UNTRAINED_COPIES))
        jobs.append((step, partial(self._measure, step, kept)))
        self._copied, self._kept_step = (live, kept), step

    def _prepare(self, first: Agent) -> None:
        self._gauge = Gauge(first, self._source.states(first), self._sites, self._probing)
        self._is_prepared = True
        for reason in self._gauge.skipped.values() if self._probing.names else ():
            warnings.warn(f"The monitor leaves a concept out. {reason}", stacklevel=2)

    def _copy(self, agent: Agent, nth: int) -> None:
        with suppress(DivergedError):  # The agent's own measurement will say so.
            self._copies[nth:] = [self._gauge.measure(agent.untrained(self._source.seed + nth))]

    def _measure(self, step: int, agent: Agent) -> None:
        try:
            self._measurements[step] = found = self._gauge.measure(agent, self._copies)
        except DivergedError as error:  # Whether to stop is the training loop's decision.
            self._unmeasured[step] = str(error)
            warnings.warn(f"The monitor skips step {step}. {error}", stacklevel=2)
            return
        if self.writer is not None:
            _write(self.writer, step, found)


def _writer(given: PathLike | Writer | None) -> Writer | None:
    if isinstance(given, str | PathObject):
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(given))
    if given is not None and not hasattr(given, "add_scalar"):
        raise TypeError(f"tensorboard= is a folder or a SummaryWriter, but got {given!r}.")
    return given


def _write(writer: Writer, step: int, measurement: Measurement) -> None:
    for series, point in measurement.points().items():
        agent = "" if series.agent == ALONE else series.agent
        path = "/".join(filter(None, [series.concept, agent, series.site]))
        for arm, value in point.items():
            group = series.measure if arm == "value" else f"{series.measure}_{arm}"
            if math.isfinite(value):
                writer.add_scalar(f"{group}/{path}", value, step)
    writer.flush()
