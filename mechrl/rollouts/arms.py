"""Playing one or several variants of an agent on the same seeds, in large batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, isqrt
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.output import Output
from mechrl.rollouts.concepts import measurer
from mechrl.rollouts.elsewhere import portable
from mechrl.rollouts.environments import EnvPool, is_atari
from mechrl.rollouts.hosts import AtEnd
from mechrl.rollouts.play import Play, Player, Tick, counted, write_rows
from mechrl.rollouts.totals import as_numbers, play_out, play_settings
from mechrl.rollouts.workers import Workers, evenly

Measure: TypeAlias = str | Callable[..., Any] | None
At: TypeAlias = Literal["steps", "end"]
NEVER = -1
# A small network takes little longer on this many rows than on one.
ENVS_FOR_SMALL_INPUTS, SMALL_INPUT_ENTRIES = 256, 2000
# Where the steps are slow a larger batch saves nothing, and smaller ones can go to more workers.
SLOW_GAMES, SLOW_GAMES_AT_ONCE = ("mujoco", "box2d", "minigrid", "mpe2", "lbforaging"), 64
MOST_BATCHES_IN_A_PART = 8


class Cost(NamedTuple):
    """How far each step's output is from the `original` agent's: `between(original's, played)`."""

    original: Agent
    between: Callable[[Output, Output], Float[Tensor, " batch"]]


class Outcomes(NamedTuple):
    """What came of each episode. One that diverged has NaN for its return, measure and cost."""

    returns: Float[Tensor, "arm episode"]
    lengths: Int[Tensor, "arm episode"]
    cut: Bool[Tensor, "arm episode"]
    measured: Float[Tensor, "arm episode"]
    cost: Float[Tensor, "arm episode"]
    diverged_at: Int[Tensor, "arm episode"]
    by_teammate: Float[Tensor, "arm episode teammate"]
    settings: dict[str, Any]


def play_arms(
    agent: Agent,
    play: Play,
    arms: int,
    episodes: int,
    *,
    measure: Measure = None,
    at: At = "steps",
    cost: Cost | None = None,
    may_diverge: bool = False,
) -> Outcomes:
    """Play each arm on the same seeds, with a measure and a mean cost per step if they are given.

    The agent's edits tell the arms apart by `context.episode`, which is arm * episodes + episode.
    """
    require_positive(episodes=episodes)
    if at not in ("steps", "end"):
        raise UnknownNameError("time to measure at", at, ("steps", "end"))
    with EnvPool(agent, play.env, play.envs) as pool, Workers(play.n_jobs) as workers:
        if arms > 1 and play.envs is None:
            pool.resize(envs_for_arms(agent, pool))
        settings = play_settings(agent, pool, play.seed, play.act, play.max_steps)
        teammates, parts = len(settings.get("teammates", ())), _parts(arms * episodes, pool.size)
        job = _Job(agent, play, episodes, teammates, measure, at, cost, may_diverge)
        if workers.take(parts):
            quiet = replace(job, play=replace(play, progress=False))
            labels = partial(measurer, measure=measure) if measure and at == "steps" else None
            played = workers.map(portable(quiet, agent, play, pool, labels), parts)
        else:
            played = job(pool, parts)
        shown = play.progress and len(parts) > 1
        by_part = list(counted(played, len(parts), "batch", "Batches", shown))
    name = getattr(measure, "__name__", "<lambda>") if callable(measure) else measure
    settings["measure"] = "measure" if name == "<lambda>" else name
    by_arm = [totals.unflatten(0, (arms, episodes)) for totals in tree.concatenate(by_part)]
    return Outcomes._make([*by_arm, settings])


def envs_for_arms(agent: Agent, pool: EnvPool) -> int:
    example = agent.network.example
    entries = sum(leaf.numel() for leaf in tree.leaves((example.obs, example.state)))
    if entries > SMALL_INPUT_ENTRIES or is_atari(pool.first):
        return pool.size
    is_slow = set(type(pool.first.unwrapped).__module__.split(".")).intersection(SLOW_GAMES)
    return SLOW_GAMES_AT_ONCE if is_slow else ENVS_FOR_SMALL_INPUTS


def _parts(count: int, envs: int) -> list[range]:
    """The episodes that share their batches. Rounding depends on these, so workers must not.

    A part ends with its batch half empty, so a long job has longer parts as well as more of them.
    """
    batches = ceil(count / envs)
    return evenly(count, ceil(batches / min(isqrt(batches // 2) or 1, MOST_BATCHES_IN_A_PART)))


@dataclass(frozen=True, eq=False)
class _Job:
    """Gives the tensors of `Outcomes` for each part of the episodes, wherever it is run."""

    agent: Agent
    play: Play
    episodes: int
    teammates: int
    measure: Measure
    at: At
    cost: Cost | None
    may_diverge: bool

    def __call__(self, pool: EnvPool, parts: Sequence[range]) -> Iterator[list[Tensor]]:
        labeller = None if self.measure is None else measurer(pool.first, self.measure)
        if labeller and self.at == "end":
            labeller = AtEnd(labeller, self.play.max_steps)
        player = Player(self.agent, pool, self.play.seed, self.play.act, labeller=labeller)
        player.diverged = {} if self.may_diverge else None
        for part in parts:
            yield self._play(player, part)

    def _play(self, player: Player, part: range) -> list[Tensor]:
        max_steps, reads_ends = self.play.max_steps, self.measure is not None and self.at == "end"
        shadow = None if self.cost is None else _Shadow(self.cost, player.pool.size)
        costs, ends = np.zeros(len(part)), np.full(len(part), np.nan)
        own = np.zeros((len(part), self.teammates))

        def watch(tick: Tick) -> None:
            places = np.asarray(tick.inputs.episode) - part.start
            if shadow is not None:
                costs[places] += shadow.cost_of(tick)
            if self.teammates:
                own[places] += tick.teammate_rewards
            for episode in tick.episodes if reads_ends else ():
                if episode.ended or episode.step == max_steps:
                    ends[episode.index - part.start] = as_numbers([episode.now().labels])[0]

        keys = [index % self.episodes for index in part]
        watchers = [watch] if shadow or self.teammates or reads_ends else []
        played = play_out(player, keys, max_steps, self.play.progress, watchers, part.start)
        diverged_at = torch.tensor([(player.diverged or {}).get(index, NEVER) for index in part])
        measured = torch.from_numpy(ends) if reads_ends else played.measured
        cost = torch.from_numpy(costs) / (played.lengths if shadow else torch.nan)
        returns, measured, cost = (
            x.where(diverged_at == NEVER, torch.nan) for x in (played.returns, measured, cost)
        )
        own_returns = torch.from_numpy(own)
        return [returns, played.lengths, played.cut, measured, cost, diverged_at, own_returns]


class _Shadow:
    """The original agent, watching the same episodes with a memory of its own.

    Lending it the edited agent's memory would hide all that an edit has built up there.
    """

    def __init__(self, cost: Cost, slots: int) -> None:
        self.cost, self.states = cost, cost.original.initial_state(slots)

    def cost_of(self, tick: Tick) -> Float[np.ndarray, " batch"]:
        original, inputs = self.cost.original, tick.inputs
        if original.recurrent:
            slots = [episode.slot for episode in tick.episodes]
            fresh = [episode.slot for episode in tick.episodes if episode.step == 1]
            write_rows(self.states, fresh, original.initial_state(1))
            inputs = replace(inputs, state=tree.take(self.states, slots))
        output = original.run(original.inputs(inputs))
        if original.recurrent:
            state = original.after_step(output.state, tick.actions, torch.from_numpy(tick.rewards))
            write_rows(self.states, slots, state)
        return self.cost.between(output, tick.output).cpu().double().numpy()
