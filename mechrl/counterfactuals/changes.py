"""Changes to a game's state, which the game then renders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import wants_second_argument
from mechrl.counterfactuals.ram import UnchangedError, UndoneError, write_checked
from mechrl.rollouts.atari import set_game_mode
from mechrl.rollouts.environments import Env, env_factory, is_atari
from mechrl.rollouts.replayable import checksum
from mechrl.rollouts.sight import can_observe, observe
from mechrl.rollouts.snapshots import game_state, restore, snapshot

# Breakout puts some bricks back until the ball is served, so an undone write is tried again a while.
MOST_UNDONE = 100


@dataclass(frozen=True)
class Change:
    """A named write to a game's state. Call it on an environment; `a + b` makes both or neither.

    `write(game)` or `write(game, rng)` gets the unwrapped environment. It raises
    `NotApplicableError` in a state where it makes no sense, before it has written anything.
    """

    name: str
    write: Callable[..., Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.write):
            raise TypeError("A Change takes a name and a function of the game, in that order.")

    def __repr__(self) -> str:
        return f"Change({self.name!r})"

    def __call__(self, env: Env, seed: int | np.random.Generator = 0) -> None:
        """Make the change. One that changes nothing, or that an emulator undoes, is an error."""
        game, rng = env.unwrapped, np.random.default_rng(seed)
        if is_atari(env):
            write_checked(game, self.name, lambda: self._write(game, rng))
            return
        before = game_state(env)
        self._write(game, rng)
        if before is not None and game_state(env) == before:
            raise UnchangedError(self.name)

    def repeat(self, env: Env, rng: np.random.Generator) -> None:
        """Make it in a state, and with luck, with which it is known to change something."""
        if is_atari(env):  # That also keeps it from being paid as a reward.
            self(env, rng)
        else:
            self._write(env.unwrapped, rng)

    def __add__(self, other: "Change") -> "Change":
        def both(game: Any, rng: np.random.Generator) -> None:
            # An emulator is put back by `write_checked`.
            can_copy = not is_atari(game) and game_state(game) is not None
            saved = snapshot(game, verify=False) if can_copy else None
            self._write(game, rng)
            try:
                other._write(game, rng)
            except NotApplicableError:
                if saved is not None:
                    restore(game, saved)
                raise

        return Change(f"{self.name} + {other.name}", both)

    def _write(self, game: Any, rng: np.random.Generator) -> None:
        self.write(*(game, rng)[: 1 + self._takes_rng])

    @cached_property
    def _takes_rng(self) -> bool:
        return wants_second_argument(self.write)


def as_change(change: Change | Callable[..., Any]) -> Change:
    if not callable(change):
        raise TypeError(f"Expected a Change, or a function of the game, but got {change!r}.")
    return change if isinstance(change, Change) else Change(_name_of(change), change)


def named(function: str, *values: Any, **options: Any) -> str:
    """A change's name is the call that made it, without the options that were left alone."""
    given = [f"{name}={x!r}" for name, x in options.items() if x is not None]
    return f"{function}({', '.join([*map(repr, values), *given])})"


def draw(value: Any, rng: np.random.Generator) -> int:
    """A whole number as it is, or one of a range or list of them."""
    if isinstance(value, Sequence) and value:
        value = value[int(rng.integers(len(value)))]
    if not isinstance(value, int | np.integer):
        raise TypeError(f"Expected a whole number, or a range or list of them, but got {value!r}.")
    return int(value)


def variant(
    agent: Agent,
    env: str | Callable[[], Env] | None = None,
    *,
    change: Change | Callable[..., Any] | None = None,
    every: int | Sequence[int] | None = None,
    mode: int | None = None,
    difficulty: int | None = None,
) -> Callable[[], Env]:
    """A factory of the agent's environment with something changed, to record, evaluate or rank in.

    `change` is made in each episode, at the first step where it applies, and again after `every`
    steps, which may be several counts to draw from. `mode` and `difficulty` are an Atari game's.
    """
    make = env_factory(agent, agent.env if env is None else env)
    if change is None and mode is None and difficulty is None:
        raise ValueError("A variant needs change=, mode= or difficulty=.")
    for count in every if isinstance(every, Sequence) else [every]:
        require_positive(every=count)

    tally = Tally()

    def make_variant() -> Env:
        made = make()
        if mode is not None or difficulty is not None:
            set_game_mode(made, mode, difficulty)
        return made if change is None else Changed(made, as_change(change), every, tally)

    return make_variant


@dataclass
class Tally:
    """What has come of a change in all the copies of a variant."""

    made: int = 0
    refusal: str = ""


class Changed(gym.Wrapper[Any, Any, Any, Any]):
    """Makes a change during play. `info["changes"]` counts the times in this episode."""

    def __init__(
        self, env: Env, change: Change, every: int | Sequence[int] | None, tally: Tally
    ) -> None:
        super().__init__(env)
        self._tally = lambda: tally  # A snapshot would copy it, and leaves a function alone.
        self._undone = 0
        self._change, self._every, self._rng = change, every, np.random.default_rng(0)
        self._can_observe = can_observe(env)
        self._wait: float = 0
        self._made = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        # Apart from the game's own generator, so that a seed gives the same luck with no change.
        self._rng = self._rng if seed is None else np.random.default_rng([seed, 1])
        self._wait = self._made = 0
        return self._changed(obs), info | {"changes": self._made}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._wait -= 1
        obs = obs if terminated or truncated else self._changed(obs)
        return obs, reward, terminated, truncated, info | {"changes": self._made}

    def close(self) -> None:
        """Play in which the change was never made would pass for play in a changed game."""
        super().close()
        tally = self._tally()
        refusal, tally.refusal = tally.refusal, ""
        if refusal and not tally.made:
            raise NotApplicableError(f"{self._change.name} was never made. {refusal}")

    def _changed(self, obs: Any) -> Any:
        if self._wait > 0:
            return obs
        tally = self._tally()
        shows_at_once = self._can_observe and checksum(observe(self.env)) == checksum(obs)
        try:
            self._change(self.env, self._rng)
        except NotApplicableError as refusal:
            tally.refusal = str(refusal)
            self._undone += isinstance(refusal, UndoneError)
            if self._undone >= MOST_UNDONE:
                tally.refusal = ""
                raise
            if isinstance(refusal, UnchangedError) and self._every is not None:
                self._wait = draw(self._every, self._rng)
            return obs
        self._made, self._undone, tally.made = self._made + 1, 0, tally.made + 1
        self._wait = np.inf if self._every is None else draw(self._every, self._rng)
        return observe(self.env) if shows_at_once else obs


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "<lambda>")
    return "the change" if name == "<lambda>" else name
