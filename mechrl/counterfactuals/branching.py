"""Saving moments of play, and playing on from each with a change, without it and with controls."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.counterfactuals.branches import Branch, Branches
from mechrl.counterfactuals.changes import Change, as_change
from mechrl.counterfactuals.moments import choose_moments, luck_for
from mechrl.rollouts.branching import Brancher, LocalPool, Saved
from mechrl.rollouts.columns import Keep, tick_columns
from mechrl.rollouts.concepts import Labeller, make_labeller
from mechrl.rollouts.environments import Env, EnvSource, env_name, is_atari
from mechrl.rollouts.games import Box
from mechrl.rollouts.play import Episode, Tick, progress_bar
from mechrl.rollouts.replayable import InexactError, checksum
from mechrl.rollouts.rollout import Concepts, Rollout, skeleton
from mechrl.rollouts.sight import can_observe, frames_stacked, observe
from mechrl.rollouts.snapshots import game_state
from mechrl.rollouts.totals import play_settings
from mechrl.saliency.boxes import Locator, stacked, union

# Each Atari game loads its ROM, and more of them at once gain little.
ATARI_GAMES_AT_ONCE = 8
# A score is drawn a frame after it is written.
FEWEST_ATARI_STEPS = 2


class BranchOptions(TypedDict, total=False):
    """The options of `branch`."""

    sham: Change | Callable[..., Any] | None
    episodes: int
    per_episode: int
    when: range
    where: Callable[[Env], Any] | None
    steps: int
    settle: int | None
    concepts: Mapping[str, Callable[[Env], Any]] | None
    objects: Mapping[str, Callable[[Env], Any]] | None
    seed: int
    act: Act | None
    verify: bool
    progress: bool


def branch(
    agent: Agent,
    change: Change | Callable[..., Any],
    env: EnvSource = None,
    *,
    sham: Change | Callable[..., Any] | None = None,
    episodes: int = 24,
    per_episode: int = 4,
    when: range = range(200),
    where: Callable[[Env], Any] | None = None,
    steps: int = 20,
    settle: int | None = None,
    concepts: Mapping[str, Callable[[Env], Any]] | None = None,
    objects: Mapping[str, Callable[[Env], Any]] | None = None,
    seed: int = 0,
    act: Act | None = None,
    verify: bool = True,
    progress: bool = True,
) -> Branches:
    """Save states at random from the episodes that `evaluate` plays, and branch from each.

    Each episode gives `per_episode` states, among the steps `when` at which `where(env)` holds. Each
    branch makes `steps` decisions. Before those come `settle` steps in which all take the untouched
    branch's actions: by default, as many as the agent needs to see all of the change.

    `sham` is a change that should not matter. Without one, the sham branch only has other luck,
    which is no control where the game and the agent are deterministic. `concepts` and `objects` add
    labels and boxes to the known ones, as functions of the environment. `verify` is as in `snapshot`,
    and the untouched branches of an environment that it doubts are also played twice.
    """
    require_positive(episodes=episodes, per_episode=per_episode, steps=steps)
    if not isinstance(when, range) or not when or when[0] < 0 or when.step < 0:
        raise ValueError(f"when= is a range of steps, such as range(50, 500), but got {when!r}.")
    example = agent.network.example
    size = sum(leaf.nbytes for leaf in tree.leaves((example.obs, example.state)))
    require_memory(16 * size * episodes * per_episode, "These branches", "Save fewer states.")
    changes = [as_change(change), *([] if sham is None else [as_change(sham)])]
    with LocalPool(agent, env, None) as pool:
        pool.size = min(pool.size, ATARI_GAMES_AT_ONCE) if is_atari(pool.first) else pool.size
        labeller = make_labeller(pool.first, concepts)
        player = Brancher(agent, pool, seed, act, labeller=labeller)
        player.stop(player.start(0))
        stage = _Stage(player, labeller, _settle(agent, pool.first, settle), steps, objects)
        left_out: Counter[str] = Counter()
        moments = choose_moments(
            player, changes, episodes, per_episode, when, where, left_out, verify, progress
        )
        played: list[list[_Run]] = []
        stage.is_in_doubt = any(saved.game.outside is not None for saved in moments)
        with progress_bar(len(moments), "state", "Branching", progress) as bar:
            for start in range(0, len(moments), pool.size):
                group = moments[start : start + pool.size]
                played += stage.play_arms(group, *changes)
                bar.update(len(group))
        settings = play_settings(agent, pool, seed, act, None) | stage.keep.settings()
    kept = [runs for runs in played if _is_usable(runs, left_out)]
    if not kept:
        reasons = " ".join(f"{why} ({count:,} times)" for why, count in left_out.most_common(3))
        reasons = reasons or "No step passed when= and where=."
        raise NotApplicableError(f"{changes[0].name} could be tried in no state. {reasons}")
    settings |= {"change": changes[0].name, "sham": changes[1].name if sham else "other luck"}
    settings |= {"settle": stage.settle, "steps": steps, "when": [when.start, when.stop, when.step]}
    untouched, changed, shams, unnoticed = map(stage.gather, zip(*kept, strict=True))
    unnoticed = replace(unnoticed, first=_with_decisions(unnoticed.first, untouched.first))
    return Branches(agent, untouched, changed, shams, unnoticed, dict(left_out), settings)


def _with_decisions(rows: Rollout, decided: Rollout) -> Rollout:
    """The game stays the changed one, or a measure that reads it would pass for the agent's doing."""
    own = {name: x for name, x in decided.columns.items() if name.startswith(("outputs/", "state"))}
    return replace(rows, columns={**rows.columns, **own})


def _settle(agent: Agent, env: Env, given: int | None) -> int:
    needed = 0 if can_observe(env) and not agent.actions.masked else frames_stacked(env)
    needed = max(needed, FEWEST_ATARI_STEPS) if is_atari(env) else needed
    if given is not None and (not isinstance(given, int) or given < needed):
        raise ValueError(f"The agent sees a change only after settle={needed}, but got {given!r}.")
    return needed if given is None else given


@dataclass(eq=False)
class _Run:
    """One branch from one state. `actions` begins at the change, and `later` at the first decision.

    `first` and each step of `later` are the columns of all the runs that were going, and this one's
    row in them.
    """

    episode: Episode
    actions: list[np.ndarray] = field(default_factory=list)
    frames: list[dict[str, Box]] = field(default_factory=list)
    first: tuple[dict[str, Tensor], int] | None = None
    later: list[tuple[dict[str, np.ndarray], int]] = field(default_factory=list)
    state_after: bytes | None = None
    checksum: int = 0


def _is_usable(runs: Sequence[_Run], left_out: Counter[str]) -> bool:
    untouched, changed = runs[:2]
    firsts = [run.first for run in runs if run.first]
    if len(firsts) < len(runs):
        left_out["The episode ended before the agent saw the change."] += 1
        return False
    seen = ([x[row] for n, x in own.items() if n.startswith("obs")] for own, row in firsts[:2])
    is_back = changed.state_after is not None and changed.state_after == untouched.state_after
    if is_back and all(map(torch.equal, *seen)):
        left_out["The game undid the change before the agent saw it."] += 1
        return False
    return True


class _Stage:
    """Plays the branches of a group of saved states, one arm at a time."""

    def __init__(
        self,
        player: Brancher,
        labeller: Labeller | None,
        settle: int,
        steps: int,
        objects: Mapping[str, Callable[[Env], Any]] | None,
    ) -> None:
        self.player, self.labeller, self.settle, self.steps = player, labeller, settle, steps
        self.keep, env = Keep.of(player.agent, [], False, None), player.pool.first
        self._framed = range(settle + 1 - frames_stacked(env), settle + 1)
        self._trees: dict[str, Any] = {}
        self.is_in_doubt = False
        try:
            self._locate: Callable[[Env], dict[str, Box]] = Locator(env, objects)
            if is_atari(env):
                self._locate(env)  # Its picture may be no crop and resize of the screen.
        except NotApplicableError:
            if objects:
                raise
            self._locate = lambda _: {}

    def play_arms(
        self, group: Sequence[Saved], change: Change, sham: Change | None = None
    ) -> list[list[_Run]]:
        untouched = self._play([self._begin(saved) for saved in group], [], 0, compared=True)
        seed, settle = self.player.seed, self.settle
        arms = [untouched]
        for made, stream, follows in (change, 0, settle), (sham, 1, settle), (change, 0, np.inf):
            runs = [self._begin(saved, made, luck_for(seed, saved, stream)) for saved in group]
            arms.append(self._play(runs, untouched, follows, compared=len(arms) == 1))
        if self.is_in_doubt:
            self._require_repeat(group, untouched)
        return [list(runs) for runs in zip(*arms, strict=True)]

    def _require_repeat(self, group: Sequence[Saved], untouched: Sequence[_Run]) -> None:
        """The agent's own play reaches states that a snapshot's random rehearsal does not."""
        again = self._play([self._begin(saved) for saved in group], untouched, np.inf)
        if [run.checksum for run in again] != [run.checksum for run in untouched]:
            raise InexactError(
                f"{env_name(self.player.pool.first)} plays out differently from one saved state "
                "with the same actions. Keep its state in plain attributes, and draw all of its "
                "randomness from self.np_random."
            )

    def _begin(
        self, saved: Saved, change: Change | None = None, luck: np.random.Generator | None = None
    ) -> _Run:
        episode = self.player.resume(saved, luck if change is None else None)
        if change is None or luck is None:
            return _Run(episode)
        env, moment = self.player.env_of(episode), saved.moment
        if not self.settle and checksum(observe(env)) != checksum(moment.obs):
            raise ValueError(
                "This game's observation depends on more than its state. Pass settle=1."
            )
        change.repeat(env, luck)
        if not self.settle:
            obs = copy.deepcopy(observe(env))
            labels = copy.deepcopy(self.labeller(env, {}, obs)) if self.labeller else moment.labels
            episode.now = lambda: moment._replace(obs=obs, labels=labels)
        return _Run(episode)

    def _play(
        self, runs: list[_Run], leaders: Sequence[_Run], follows: float, compared: bool = False
    ) -> list[_Run]:
        """Play on. For `follows` steps each run takes its leader's actions, while that has any.

        Runs that are `compared` note the game's state, to tell whether it has undone the change.
        """
        scripts = {run: leader.actions for run, leader in zip(runs, leaders, strict=False)}
        for step in range(self.settle + self.steps):
            going = [run for run in runs if not run.episode.ended]
            for run in going if step in self._framed else ():
                run.frames.append(self._locate(self.player.env_of(run.episode)))
            led = [run for run in going if step < min(follows, len(scripts.get(run, ())))]
            if led:
                forced = np.array([scripts[run][step] for run in led])
                self._advance(led, step, torch.from_numpy(forced))
            if free := [run for run in going if len(run.actions) == step]:
                self._advance(free, step, None)
            for run in going if compared and step + 1 == max(self.settle, 1) else ():
                run.state_after = game_state(self.player.env_of(run.episode))
        for run in runs:
            self.player.stop(run.episode)
        return runs

    def _advance(self, runs: Sequence[_Run], step: int, forced: Tensor | None) -> None:
        tick = self.player.advance([run.episode for run in runs], forced)
        for run, action in zip(runs, tick.actions.numpy(), strict=True):
            run.actions.append(action)
        for run, reward in zip(runs, tick.rewards, strict=True) if self.is_in_doubt else ():
            run.checksum = checksum((run.episode.now().obs, reward), run.checksum)
        if step >= self.settle:
            self._note(runs, tick)

    def _note(self, runs: Sequence[_Run], tick: Tick) -> None:
        columns = tick_columns(tick, self.keep, list(tick.labels[0]))
        given = {"obs": tick.inputs.obs, "state": tick.inputs.state}
        self._trees = {name: skeleton(name, x) for name, x in given.items() if x is not None}
        small = [name for name in columns if name.startswith(("actions", "rewards", "concepts/"))]
        later = {name: columns[name].float().numpy() for name in small}
        first = None if runs[0].first else tree.map_leaves(Tensor.clone, columns)
        for row, run in enumerate(runs):
            run.first = run.first if first is None else (first, row)
            run.later.append((later, row))

    def gather(self, runs: Sequence[_Run]) -> Branch:
        def over_time(name: str) -> Tensor:
            rows = [[step[name][row] for step, row in run.later] for run in runs]
            padded = np.full((len(runs), self.steps, *rows[0][0].shape), np.nan, np.float32)
            for steps, values in zip(padded, rows, strict=True):
                steps[: len(values)] = values
            return torch.from_numpy(padded)

        batches = groupby((run.first for run in runs if run.first), lambda first: id(first[0]))
        places = (zip(*batch, strict=True) for _, batch in batches)
        columns = tree.concatenate([tree.take(own[0], list(rows)) for own, rows in places])
        first = Rollout(columns, self._trees, self.keep.settings(), self.player.agent)
        frames = zip(*(run.frames for run in runs), strict=True)
        later = {name.removeprefix("concepts/"): over_time(name) for name in runs[0].later[0][0]}
        actions, rewards = later.pop("actions"), later.pop("rewards")
        return Branch(
            first, union(map(stacked, map(list, frames))), actions, rewards, Concepts(later)
        )
