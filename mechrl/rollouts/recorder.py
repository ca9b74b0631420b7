"""Playing the parts of a recording, here or in workers, and handing their rows to a store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from mechrl.core.tree import Tree
from mechrl.rollouts.columns import Keep, tick_columns
from mechrl.rollouts.concepts import ConceptSource, make_labeller
from mechrl.rollouts.elsewhere import portable
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.play import Episode, Play, Player, Tick, progress_bar
from mechrl.rollouts.resume import Earlier
from mechrl.rollouts.rollout import skeleton
from mechrl.rollouts.schedule import Part, Schedule, next_parts
from mechrl.rollouts.workers import Workers

Rows: TypeAlias = Mapping[str, Tensor]
Packer: TypeAlias = Callable[[Iterator[Rows]], Any]


class Store(Protocol):
    """Where rows go. A worker packs a part's rows, and this process adopts what it returns."""

    def append(self, rows: Rows, /) -> None: ...
    def packer(self) -> Packer: ...
    def adopt(self, packed: Any, /) -> None: ...


class Recorder:
    """Plays the episodes that a recording needs."""

    def __init__(self, keep: Keep, play: Play, concepts: ConceptSource, pool: EnvPool) -> None:
        self.keep, self.play, self.concepts = keep, play, concepts
        labeller = make_labeller(pool.first, concepts)
        self.player = Player(keep.agent, pool, play.seed, play.act, keep.names, labeller)
        self.trees: dict[str, Tree] = {}
        self.concept_names: list[str] | None = None
        self.steps_in_part = 0

    def columns(self, tick: Tick) -> dict[str, Tensor]:
        if self.concept_names is None:
            self.concept_names = list(dict.fromkeys(name for row in tick.labels for name in row))
            given = {"obs": tick.inputs.obs, "state": tick.inputs.state}
            self.trees = {name: skeleton(name, x) for name, x in given.items() if x is not None}
        return tick_columns(tick, self.keep, self.concept_names)

    def fill(
        self, steps: int, open_store: Callable[[Rows], Store], earlier: Earlier | None = None
    ) -> Any:
        """Store at least `steps` steps. The store is opened on a sample of the rows, and returned."""
        store: Store | None = None
        episodes = played = 0
        with (
            Workers(self.play.n_jobs) as workers,
            progress_bar(steps, "step", "Recording", self.play.progress) as bar,
        ):
            while played < steps:
                parts = next_parts(steps - played, episodes, played, *self._limits())
                # An earlier run's episodes are taken up here, where its rows can be read.
                taken_up = [x for x in parts if earlier and x.episodes.start < earlier.episodes]
                sent, arrivals = parts[len(taken_up) :], None
                for number, part in enumerate(parts):
                    if number < len(taken_up) or not workers.take(sent):
                        for rows in self.rows(part, earlier):
                            store = store or open_store(rows)
                            store.append(rows)
                            bar.update(min(len(rows["episode"]), steps - bar.n))
                        count = self.steps_in_part
                    else:
                        store = store or open_store(self._first_row())
                        arrivals = arrivals or workers.map(self._errand(store), sent)
                        count, packed = next(arrivals)
                        store.adopt(packed)
                    episodes, played = part.episodes.stop, played + count
                    bar.update(min(played, steps) - bar.n)
                    if played >= steps:
                        break
        return store

    def rows(self, part: Part, earlier: Earlier | None = None) -> Iterator[Rows]:
        """A part's new rows as they come. Afterwards `steps_in_part` counts them with the old."""
        player, max_steps = self.player, self.play.max_steps
        schedule = Schedule(part, earlier.finished if earlier else {})

        def plan() -> list[Episode]:
            needed, wants_another = schedule.plan(player.running)
            while wants_another and player.has_room:
                episode = player.start(schedule.begin())
                if earlier is not None:
                    earlier.catch_up(episode)
                needed, wants_another = schedule.plan(player.running)
            return needed

        for tick in player.ticks(plan):
            yield self.columns(tick)
            for episode in tick.episodes:
                if episode.ended or episode.step == max_steps:
                    schedule.end(episode)
                    player.stop(episode)
        self.steps_in_part = schedule.finished_steps + sum(x.step for x in player.running)
        for episode in list(player.running):
            player.stop(episode)

    def _limits(self) -> tuple[int, int | None]:
        """How many episodes run at once, and how long one can be."""
        pool = self.player.pool
        limit = getattr(pool.first.spec, "max_episode_steps", None)
        return pool.size, min(filter(None, [self.play.max_steps, limit]), default=None)

    def _first_row(self) -> Rows:
        (row,) = self.rows(Part(range(1), 1, 1, None))
        return row

    def _errand(self, store: Store) -> Callable[[Sequence[Part]], Iterator[tuple[int, Any]]]:
        play = replace(self.play, progress=False)
        errand = _Errand(self.keep, play, self.concepts, self.concept_names, store.packer())
        labels = partial(make_labeller, concepts=self.concepts)
        return portable(errand, self.keep.agent, play, self.player.pool, labels)


@dataclass(frozen=True, eq=False)
class _Errand:
    """What a worker does: for each part, its number of steps and its packed rows."""

    keep: Keep
    play: Play
    concepts: ConceptSource
    concept_names: list[str] | None
    pack: Packer

    def __call__(self, pool: EnvPool, parts: Sequence[Part]) -> Iterator[tuple[int, Any]]:
        recorder = Recorder(self.keep, self.play, self.concepts, pool)
        recorder.concept_names = self.concept_names
        for part in parts:
            packed = self.pack(recorder.rows(part))
            yield recorder.steps_in_part, packed
