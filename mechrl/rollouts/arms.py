"""Playing several variants of an agent on the same seeds, all in one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, UnknownNameError, require_positive
from mechrl.core.output import Output
from mechrl.rollouts.concepts import measurer
from mechrl.rollouts.environments import ATARI_ENVS_AT_ONCE, EnvPool, EnvSource, is_atari
from mechrl.rollouts.evaluation import Played, as_numbers, play_out, play_settings
from mechrl.rollouts.hosts import AtEnd
from mechrl.rollouts.play import Episode, Player, Tick

Measure: TypeAlias = str | Callable[..., Any] | None
At: TypeAlias = Literal["steps", "end"]
NEVER = -1
# A small network takes little longer on this many rows than on one.
ENVS_FOR_SMALL_INPUTS, SMALL_INPUT_ENTRIES = 256, 2000


class Cost(NamedTuple):
    """How far each step's output is from the `original` agent's: `between(original's, played)`."""

    original: Agent
    between: Callable[[Output, Output], Float[Tensor, " batch"]]


class Outcomes(NamedTuple):
    """What came of each episode. One that diverged has NaN for its return, measure and cost."""

    played: Played
    cost: Float[Tensor, "arm episode"]
    diverged_at: Int[Tensor, "arm episode"]
    settings: dict[str, Any]


def play_arms(
    agent: Agent,
    env: EnvSource,
    arms: int,
    episodes: int,
    measure: Measure = None,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> tuple[Played, dict[str, Any]]:
    """Totals of shape [arm, episode], and the settings.

    The agent's edits tell the arms apart by `context.episode`, which is arm * episodes + episode.
    """
    outcomes = play_outcomes(
        agent, env, arms, episodes, measure, seed, max_steps, act, envs, progress
    )
    return outcomes.played, outcomes.settings


def play_outcomes(
    agent: Agent,
    env: EnvSource,
    arms: int,
    episodes: int,
    measure: Measure,
    seed: int,
    max_steps: int | None,
    act: Act | None,
    envs: int | None,
    progress: bool,
    *,
    at: At = "steps",
    cost: Cost | None = None,
    may_diverge: bool = False,
) -> Outcomes:
    """`play_arms` with a mean cost per step, a measure at the end, and arms that may reach NaN."""
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    if at not in ("steps", "end"):
        raise UnknownNameError("time to measure at", at, ("steps", "end"))
    keys = list(range(episodes)) * arms

    def play(kind: type[Player]) -> Outcomes:
        with _open_pool(agent, env, envs, len(keys)) as pool:
            labeller = None if measure is None else measurer(pool.first, measure)
            labeller = AtEnd(labeller, max_steps) if labeller and at == "end" else labeller
            player = kind(agent, pool, seed, act, labeller=labeller)
            ends = _Ends(len(keys), max_steps) if isinstance(labeller, AtEnd) else None
            shadow = None if cost is None else _Shadow(cost, len(keys), pool.size)
            watchers = [watch for watch in (ends, shadow) if watch is not None]
            played = play_out(player, keys, max_steps, progress, watchers)
            settings = play_settings(agent, pool, seed, act, max_steps)
        diverged_at = torch.full((len(keys),), NEVER)
        for episode in player.diverged if isinstance(player, _Forgiving) else ():
            diverged_at[episode.index] = episode.step
        costs = shadow.totals / played.lengths if shadow else played.returns * torch.nan
        returns, measured, costs = (
            totals.where(diverged_at == NEVER, torch.nan).view(arms, episodes)
            for totals in (played.returns, ends.values if ends else played.measured, costs)
        )
        lengths, cut, diverged_at = (
            totals.view(arms, episodes) for totals in (played.lengths, played.cut, diverged_at)
        )
        name = getattr(measure, "__name__", "<lambda>") if callable(measure) else measure
        name = "measure" if name == "<lambda>" else name
        played = Played(returns, lengths, cut, measured)
        return Outcomes(played, costs, diverged_at, settings | {"measure": name})

    try:
        return play(Player)
    except DivergedError:
        if not may_diverge:
            raise
    # The quicker player has steps in flight that an error loses. The same seeds play out the same.
    return play(_Forgiving)


def _open_pool(agent: Agent, env: EnvSource, envs: int | None, episodes: int) -> EnvPool:
    example = agent.network.example
    entries = sum(leaf.numel() for leaf in tree.leaves((example.obs, example.state)))
    if envs is not None or entries > SMALL_INPUT_ENTRIES:
        return EnvPool(agent, env, envs)
    pool = EnvPool(agent, env, min(episodes, ENVS_FOR_SMALL_INPUTS))
    if is_atari(pool.first):  # The agent reads its RAM.
        pool.size = min(pool.size, ATARI_ENVS_AT_ONCE)
    return pool


class _Forgiving(Player):
    """Drops each episode in which the agent reaches NaN, and plays on with the others."""

    diverged: tuple[Episode, ...] = ()

    def ticks(self, plan: Callable[[], Sequence[Episode]]) -> Iterator[Tick]:
        while episodes := list(plan()):
            yield from self._advance_the_finite(episodes)

    def _advance_the_finite(self, episodes: Sequence[Episode]) -> Iterator[Tick]:
        try:
            tick = self.advance(episodes)
        except DivergedError:
            if any(episode.stepping for episode in episodes):
                raise  # The step was taken, so the NaN is the environment's reward.
        else:
            yield tick
            return
        if len(episodes) == 1:
            self.diverged += (episodes[0],)
            self.stop(episodes[0])
        else:
            yield from self._advance_the_finite(episodes[: len(episodes) // 2])
            yield from self._advance_the_finite(episodes[len(episodes) // 2 :])


class _Ends:
    """Collects the label that follows each episode's last step."""

    def __init__(self, count: int, max_steps: int | None) -> None:
        self.values, self.max_steps = torch.full((count,), torch.nan).double(), max_steps

    def __call__(self, tick: Tick) -> None:
        for episode in tick.episodes:
            if episode.ended or episode.step == self.max_steps:
                self.values[episode.index] = as_numbers([episode.now().labels])[0]


class _Shadow:
    """The original agent, watching the same episodes with a memory of its own.

    Lending it the edited agent's memory would hide all that an edit has built up there.
    """

    def __init__(self, cost: Cost, count: int, slots: int) -> None:
        self.cost, self.totals = cost, torch.zeros(count, dtype=torch.float64)
        self.states = cost.original.initial_state(slots)

    def __call__(self, tick: Tick) -> None:
        original, inputs = self.cost.original, tick.inputs
        if original.recurrent:
            slots = [episode.slot for episode in tick.episodes]
            fresh = [episode.slot for episode in tick.episodes if episode.step == 1]
            self._remember(fresh, original.initial_state(1))
            inputs = replace(inputs, state=tree.take(self.states, slots))
        output = original.run(original.inputs(inputs))
        self.totals[inputs.episode] += self.cost.between(output, tick.output).cpu()
        if original.recurrent:
            rewards = torch.from_numpy(tick.rewards)
            self._remember(slots, original.after_step(output.state, tick.actions, rewards))

    def _remember(self, slots: list[int], state: tree.Tree) -> None:
        for held, new in zip(tree.leaves(self.states), tree.leaves(state), strict=True):
            held[slots] = new.to(held.dtype)
