"""Recording an agent's play with its activations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import require_memory, require_positive
from mechrl.core.files import PathLike
from mechrl.core.tree import Tree
from mechrl.rollouts import storage
from mechrl.rollouts.buffer import RowBuffer
from mechrl.rollouts.columns import Keep, tick_columns
from mechrl.rollouts.concepts import ConceptSource, make_labeller, time_order
from mechrl.rollouts.environments import EnvPool, EnvSource, plain_name
from mechrl.rollouts.evaluation import play_settings
from mechrl.rollouts.play import Episode, Player, Tick, progress_bar
from mechrl.rollouts.replay import replay
from mechrl.rollouts.resume import Earlier
from mechrl.rollouts.rollout import Rollout, skeleton
from mechrl.rollouts.schedule import Schedule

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
    progress: bool = True,
) -> Rollout:
    """Record the first `steps` steps of the episodes that `evaluate` plays with the same seed.

    Args:
        env: An id, a function that makes one environment, or None for the agent's own.
        sites: The activations to keep; by default, the hidden layers.
        path: A folder to stream the recording to. The same call resumes a run that was stopped,
            and a larger `steps` extends one that finished.
        concepts: Labels to add to the ready-made ones: functions of `(env)` or `(env, info)` by
            name, or one such function that returns a dict. None means that a label is missing.
        act: "greedy", "sample" or a function; by default, the agent's usual way.
        max_steps: Cut episodes at this length, to get more of them from the same steps.
        pool: The sites to average over positions, leaving a value per channel; True for all.
        dtype: A narrower type for the activations, such as torch.float16.
        envs: How many episodes run at once. It changes the speed and not the episodes.
    """
    require_positive(steps=steps, max_steps=max_steps, envs=envs)
    if isinstance(agent, Onlooker):
        options: dict[str, Any] = {"concepts": concepts, "max_steps": max_steps, "envs": envs}
        played = record(
            agent.watches, env, steps, sites=[], seed=seed, act=act, progress=progress, **options
        )
        return replay(
            agent, played, sites=sites, path=path, pool=pool, dtype=dtype, progress=progress
        )
    keep = Keep.of(agent, sites, pool, dtype)
    with EnvPool(agent, env, envs) as envs_:
        player = Player(agent, envs_, seed, act, keep.names, make_labeller(envs_.first, concepts))
        settings = play_settings(agent, envs_, seed, act, max_steps) | keep.settings()
        settings["obs_of"] = plain_name(envs_.first)
        recorder = Recorder(player, keep, steps, max_steps, progress)
        if path is None:
            return replace(_in_memory(recorder, settings), agent=agent)
        return replace(_on_disk(recorder, settings, path), agent=agent)


class Recorder:
    """Plays the episodes that a recording needs, and yields their rows as they come."""

    def __init__(
        self, player: Player, keep: Keep, steps: int, max_steps: int | None, progress: bool
    ) -> None:
        self.player, self.keep, self.progress = player, keep, progress
        self.steps, self.max_steps = steps, max_steps
        self.trees: dict[str, Tree] = {}
        self._concept_names: list[str] | None = None

    def columns(self, tick: Tick) -> dict[str, Tensor]:
        if self._concept_names is None:
            self._concept_names = list(dict.fromkeys(name for row in tick.labels for name in row))
            given = {"obs": tick.inputs.obs, "state": tick.inputs.state}
            self.trees = {name: skeleton(name, x) for name, x in given.items() if x is not None}
        return tick_columns(tick, self.keep, self._concept_names)

    def rows(self, earlier: Earlier | None = None) -> Iterator[dict[str, Tensor]]:
        player = self.player
        schedule = Schedule(
            self.steps, self._longest_episode(), earlier.finished if earlier else {}
        )

        def plan() -> list[Episode]:
            needed, wants_another = schedule.plan(player.running)
            while wants_another and player.has_room:
                episode = player.start(schedule.begin())
                if earlier is not None:
                    earlier.catch_up(episode)
                needed, wants_another = schedule.plan(player.running)
            return needed

        with progress_bar(self.steps, "step", "Recording", self.progress) as bar:
            bar.update(earlier.steps if earlier else 0)
            for tick in player.ticks(plan):
                yield self.columns(tick)
                for episode in filter(self._is_over, tick.episodes):
                    schedule.end(episode)
                    player.stop(episode)
                bar.update(min(len(tick.episodes), self.steps - bar.n))

    def _is_over(self, episode: Episode) -> bool:
        return episode.ended or episode.step == self.max_steps

    def _longest_episode(self) -> int | None:
        limit = getattr(self.player.pool.first.spec, "max_episode_steps", None)
        return min(filter(None, [self.max_steps, limit]), default=None)


def _in_memory(recorder: Recorder, settings: Mapping[str, Any]) -> Rollout:
    rows = recorder.rows()
    first = next(rows)
    capacity = int(recorder.steps * ROOM_FOR_SURPLUS)
    size = capacity * sum(column[0].nbytes for column in first.values())
    remedy = "Stream it to disk with path=, or record fewer sites."
    require_memory(size, f"Recording {recorder.steps:,} steps", remedy)
    buffer = RowBuffer(first, capacity)
    for tick in chain([first], rows):
        buffer.append(tick)
    order = time_order(buffer["episode"], buffer["step"])
    return Rollout(buffer.sorted(order, recorder.steps), recorder.trees, settings)


def _on_disk(recorder: Recorder, settings: Mapping[str, Any], path: PathLike) -> Rollout:
    with storage.writing(path, resume=True) as writer:
        earlier, asked = None, recorder.steps
        if writer.shards:
            earlier = Earlier(writer.folder, settings, recorder.player, recorder.columns)
            if writer.manifest["complete"]:  # Asking for less must not hide what is there.
                recorder.steps = max(asked, writer.manifest["steps"])
        stored = earlier.steps if earlier else 0
        for count, rows in enumerate(recorder.rows(earlier)):
            if count == 0:
                writer.begin(rows, recorder.trees, settings, recorder.steps, stored)
            writer.append(rows)
        writer.finish(recorder.steps)
    rollout = storage.open_rollout(path)
    return rollout if asked == len(rollout) else rollout[:asked]
