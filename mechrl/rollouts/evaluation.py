"""Scoring agents by their return, on seeds that pair up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.core.intervals import Estimate, mean_estimate
from mechrl.core.result import Result
from mechrl.rollouts.environments import EnvPool, EnvSource, env_name, innermost
from mechrl.rollouts.play import Episode, Player, Tick, act_name, progress_bar
from mechrl.rollouts.team_env import TeamEnv

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """Each episode's undiscounted return and length. `cut` marks those stopped by `max_steps`.

    A team also has `by_teammate`, each teammate's own return, in the order of its names.
    """

    returns: Float[Tensor, " episode"]
    lengths: Int[Tensor, " episode"]
    cut: Bool[Tensor, " episode"]
    by_teammate: Float[Tensor, "episode teammate"] | None = None

    @property
    def values(self) -> Float[Tensor, " episode"]:
        return self.returns

    @property
    def estimate(self) -> Estimate:
        """The mean return and its interval."""
        return mean_estimate(self.returns)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {"return": self.returns, "length": self.lengths, "cut": self.cut}
        if self.by_teammate is not None:
            own = zip(self.settings["teammates"], self.by_teammate.T, strict=True)
            columns |= {f"return of {name}": returns for name, returns in own}
        frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
        return frame.reset_index(names="episode")

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart

        return samples_chart(
            {self.settings.get("agent", "agent"): self.returns}, "Return", [self.cut]
        )

    def __repr__(self) -> str:
        return f"Evaluation(return {self.estimate:.4g} over {_count(self.cut)})"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Two agents on the same seeds. `values` is the second's return minus the first's."""

    first: Evaluation
    second: Evaluation

    @property
    def values(self) -> Float[Tensor, " episode"]:
        return self.second.returns - self.first.returns

    @property
    def estimate(self) -> Estimate:
        """The mean paired difference and its interval."""
        return mean_estimate(self.values)

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimate[1:]

    @property
    def cut(self) -> Bool[Tensor, " episode"]:
        return self.first.cut | self.second.cut

    def to_frame(self) -> "pd.DataFrame":
        return self.first.to_frame()[["episode"]].assign(
            first=self.first.returns.numpy(),
            second=self.second.returns.numpy(),
            difference=self.values.numpy(),
            cut=self.cut.numpy(),
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart

        both = {"first": self.first.returns, "second": self.second.returns}
        return samples_chart(both, "Return", [self.first.cut, self.second.cut])

    def __repr__(self) -> str:
        return f"Comparison(second minus first {self.estimate:.4g} over {_count(self.cut)})"


def evaluate(
    agent: Agent,
    env: EnvSource = None,
    episodes: int = 30,
    *,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Play whole episodes and report their returns.

    Args:
        env: An id, a function that makes one environment, or None for the agent's own.
        max_steps: Cut episodes at this length. Their returns count only the steps played.
        act: "greedy", "sample" or a function; by default, the agent's usual way.
        envs: How many episodes run at once. It changes the speed and not the episodes.
    """
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    with EnvPool(agent, env, envs) as pool:
        settings = play_settings(agent, pool, seed, act, max_steps)
        own = np.zeros((episodes, len(settings.get("teammates", ()))))

        def add_own(tick: Tick) -> None:
            own[np.asarray(tick.inputs.episode)] += tick.teammate_rewards

        player, watchers = Player(agent, pool, seed, act), [add_own] if own.size else []
        played = play_out(player, range(episodes), max_steps, progress, watchers)
    by_teammate = torch.from_numpy(own) if own.size else None
    return Evaluation(played.returns, played.lengths, played.cut, by_teammate, settings=settings)


def compare(
    first: Agent,
    second: Agent,
    env: EnvSource = None,
    episodes: int = 30,
    *,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Play two agents on the same seeds, for a paired interval. The options are `evaluate`'s."""
    env = first.env if env is None else env
    options: dict[str, Any] = {"max_steps": max_steps, "act": act, "envs": envs}
    one, other = (
        evaluate(agent, env, episodes, seed=seed, progress=progress, **options)
        for agent in (first, second)
    )
    return Comparison(one, other, settings=one.settings)


class Played(NamedTuple):
    """Totals by episode. `measured` is the mean of the player's one label, where it has one."""

    returns: Float[Tensor, " episode"]
    lengths: Int[Tensor, " episode"]
    cut: Bool[Tensor, " episode"]
    measured: Float[Tensor, " episode"]


def play_out(
    player: Player,
    keys: Sequence[int],
    max_steps: int | None,
    progress: bool,
    watchers: Sequence[Callable[[Tick], None]] = (),
) -> Played:
    """Play one episode for each key. Equal keys give the same start and the same luck."""
    returns, label_sums, label_counts = np.zeros((3, len(keys)))
    lengths, cut = np.zeros(len(keys), dtype=np.int64), np.zeros(len(keys), dtype=bool)
    waiting = list(enumerate(keys))[::-1]

    def plan() -> list[Episode]:
        while waiting and player.has_room:
            player.start(*waiting.pop())
        return player.running

    with progress_bar(len(keys), "episode", "Playing", progress) as bar:
        for tick in player.ticks(plan):
            indices = np.asarray(tick.inputs.episode)
            returns[indices] += tick.rewards
            for watch in watchers:
                watch(tick)
            if tick.labels[0]:
                labels = as_numbers(tick.labels)
                label_sums[indices] += np.nan_to_num(labels)
                label_counts[indices] += ~np.isnan(labels)
            for episode in tick.episodes:
                if episode.ended or episode.step == max_steps:
                    lengths[episode.index], cut[episode.index] = episode.step, not episode.ended
                    player.stop(episode)
                    bar.update()
    with np.errstate(invalid="ignore"):  # An episode without a label has no mean.
        return Played(*map(torch.from_numpy, (returns, lengths, cut, label_sums / label_counts)))


def as_numbers(labels: Sequence[Mapping[str, Any]]) -> Float[np.ndarray, " row"]:
    """Each row's one label, with NaN for None."""
    values = [list(row.values()) for row in labels]
    try:
        return np.array(values, dtype=float).reshape(len(labels))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A measure must give one number, a boolean or None, but gave {values[0][0]!r}. "
            "For a category, compare with it, as in goal == 'gem'."
        ) from error


def play_settings(
    agent: Agent, pool: EnvPool, seed: int, act: Act | None, max_steps: int | None
) -> dict[str, Any]:
    game = innermost(pool.first)
    team = {"teammates": list(game.names)} if isinstance(game, TeamEnv) else {}
    return team | {
        "agent": agent.name,
        "edits": [repr(edit) for edit in agent.edits],
        "env": env_name(pool.first),
        "seed": int(seed),
        "act": act_name(agent, act),
        "max_steps": max_steps,
    }


def _count(cut: Tensor) -> str:
    return f"{len(cut)} episodes" + (f", {int(cut.sum())} cut short" if cut.any() else "")
