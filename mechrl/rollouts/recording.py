"""Recording an agent's play with its activations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch

from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import require_memory, require_positive
from mechrl.core.files import PathLike
from mechrl.rollouts import storage
from mechrl.rollouts.buffer import RowBuffer
from mechrl.rollouts.columns import Keep
from mechrl.rollouts.concepts import ConceptSource, time_order
from mechrl.rollouts.environments import ENVS_AT_ONCE, EnvPool, EnvSource, plain_name
from mechrl.rollouts.play import Play
from mechrl.rollouts.recorder import Recorder, Rows
from mechrl.rollouts.replay import replay
from mechrl.rollouts.resume import Earlier
from mechrl.rollouts.rollout import Rollout, row_bytes
from mechrl.rollouts.schedule import GUESSED_LENGTH
from mechrl.rollouts.totals import play_settings

# Episodes run side by side, so some steps are played beyond those that are kept.
ROOM_FOR_SURPLUS = 1.5


@runtime_checkable
class Onlooker(Protocol):
    """An agent that does not act, and is recorded on another's play, as a team's critic is."""

    @property
    def watches(self) -> Agent: ...


def record(
    agent: Agent,
    env: EnvSource = None,
    steps: int = 20_000,
    *,
    sites: SiteNames | None = None,
    seed: int = 0,
    path: PathLike | None = None,
    concepts: ConceptSource = None,
    act: Act | None = None,
    max_steps: int | None = None,
    pool: bool | SiteNames = False,
    dtype: torch.dtype | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Rollout:
    """Record the first `steps` steps of the episodes that `evaluate` plays with the same seed.

    `sites` are the activations to keep, by default the hidden layers. `pool` names those to average
    over positions (True for all), and `dtype` is a narrower type for them, such as torch.float16.
    `concepts` adds labels to the ready-made ones: functions of `(env)` or `(env, info)` by name, or
    one such function that returns a dict. None means that a label is missing.

    With `path`, the recording streams to that folder, where workers write their own shards. The same
    call resumes a run that was stopped, and a larger `steps` extends one that finished.

    The other options are `evaluate`'s. A few long episodes make wide intervals, and `max_steps` gets
    more episodes from the same steps.
    """
    require_positive(steps=steps)
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    if isinstance(agent, Onlooker):
        played = _record(Keep.of(agent.watches, [], False, None), play, steps, concepts, None)
        return replay(
            agent, played, sites=sites, path=path, pool=pool, dtype=dtype, progress=progress
        )
    return _record(Keep.of(agent, sites, pool, dtype), play, steps, concepts, path)


def _record(
    keep: Keep, play: Play, steps: int, concepts: ConceptSource, path: PathLike | None
) -> Rollout:
    with EnvPool(keep.agent, play.env, play.envs) as pool:
        if play.envs is None and steps >= ENVS_AT_ONCE * GUESSED_LENGTH:
            # So many steps repay the loading of more Atari games.
            pool.resize(max(pool.size, ENVS_AT_ONCE))
        recorder = Recorder(keep, play, concepts, pool)
        settings = play_settings(keep.agent, pool, play.seed, play.act, play.max_steps)
        settings |= keep.settings() | {"obs_of": plain_name(pool.first)}
        if path is None:
            return replace(_in_memory(recorder, steps, settings), agent=keep.agent)
        return replace(_on_disk(recorder, steps, settings, path), agent=keep.agent)


def _in_memory(recorder: Recorder, steps: int, settings: Mapping[str, Any]) -> Rollout:
    def allocate(sample: Rows) -> RowBuffer:
        capacity = int(steps * ROOM_FOR_SURPLUS)
        size = capacity * sum(map(row_bytes, sample.values()))
        remedy = "Stream it to disk with path=, or record fewer sites."
        require_memory(size, f"Recording {steps:,} steps", remedy)
        return RowBuffer(sample, capacity)

    buffer = recorder.fill(steps, allocate)
    order = time_order(buffer["episode"], buffer["step"])
    return Rollout(buffer.sorted(order, steps), recorder.trees, settings)


def _on_disk(
    recorder: Recorder, asked: int, settings: Mapping[str, Any], path: PathLike
) -> Rollout:
    with storage.writing(path, resume=True) as writer:
        earlier, steps = None, asked
        if writer.shards.count:
            earlier = Earlier(writer.folder, settings, recorder.player, recorder.columns)
            if writer.manifest["complete"]:  # Asking for less must not hide what is there.
                steps = max(asked, writer.manifest["steps"])

        def begin(sample: Rows) -> storage.Writer:
            writer.begin(sample, recorder.trees, settings, steps, earlier.steps if earlier else 0)
            return writer

        recorder.fill(steps, begin, earlier)
        writer.finish(steps)
    rollout = storage.open_rollout(path)
    return rollout if asked == len(rollout) else rollout[:asked]
