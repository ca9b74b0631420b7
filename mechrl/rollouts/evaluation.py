"""Scoring agents by their return, on seeds that pair up."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.intervals import Estimate, mean_estimate
from mechrl.core.result import Result
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play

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

        names = [each.settings.get("agent") for each in (self.first, self.second)]
        first, second = names if len(set(filter(None, names))) == 2 else ("first", "second")
        both = {str(first): self.first.returns, str(second): self.second.returns}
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
    n_jobs: int = 1,
    progress: bool = True,
) -> Evaluation:
    """Play whole episodes and report their returns.

    `env` is an id, a function that makes one environment, or None for the agent's own. `act` is
    "greedy", "sample" or a function, by default the agent's usual way. An episode that `max_steps`
    cuts is marked, and its return counts only the steps played.

    `envs` episodes share each forward pass. Their number moves outputs by a rounding error, which
    a long episode of continuous actions can magnify. `n_jobs` spreads those same batches over
    joblib's workers, so it changes nothing; a job of one batch stays in this process.
    """
    return _evaluate(agent, Play(env, seed, max_steps, act, envs, n_jobs, progress), episodes)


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
    n_jobs: int = 1,
    progress: bool = True,
) -> Comparison:
    """Play two agents on the same seeds, for a paired interval. The options are `evaluate`'s."""
    play = Play(first.env if env is None else env, seed, max_steps, act, envs, n_jobs, progress)
    one, other = (_evaluate(agent, play, episodes) for agent in (first, second))
    return Comparison(one, other, settings=one.settings)


def _evaluate(agent: Agent, play: Play, episodes: int) -> Evaluation:
    played = play_arms(agent, play, 1, episodes)
    totals = (played.returns[0], played.lengths[0], played.cut[0])
    by_teammate = played.by_teammate[0] if played.by_teammate.numel() else None
    del played.settings["measure"]
    return Evaluation(*totals, by_teammate, settings=played.settings)


def _count(cut: Tensor) -> str:
    return f"{len(cut)} episodes" + (f", {int(cut.sum())} cut short" if cut.any() else "")
