"""Whether teammates decide in the same ways: SpRAy on all of their relevance maps together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import jackknife, sum_by
from mechrl.core.result import Result
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.relevance.layerwise import lrp
from mechrl.saliency.relevance.strategies import Strategies, spray
from mechrl.saliency.result import Saliency
from mechrl.teams.team import Team, require_team

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

SHUFFLES, BLOCK = 999, 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class SharedStrategies(Result):
    """How many of each teammate's decisions in each episode fall under each of the `strategies`."""

    names: Sequence[str]
    values: Float[Tensor, "episode teammate strategy"]
    strategies: Strategies

    @property
    def shares(self) -> Float[Tensor, "teammate strategy"]:
        """The share of each teammate's decisions that each strategy has."""
        return _shares(self.values.sum(0))

    @property
    def difference(self) -> float:
        """The mean total variation between two teammates' shares: 0 is alike, and 1 is disjoint."""
        return float(_difference(self.values.sum(0)))

    @property
    def p_value(self) -> float:
        """How often they differ as much when their names are shuffled within each episode."""
        generator, hits = torch.Generator().manual_seed(self.settings["seed"]), 0
        for shuffles in torch.arange(SHUFFLES).split(max(BLOCK // self.values.numel(), 1)):
            order = torch.rand(len(shuffles), *self.values.shape[:2], 1, generator=generator)
            counts = self.values[None].take_along_dim(order.argsort(2), 2).sum(1)
            hits += int((_difference(counts) >= self.difference - 1e-12).sum())
        return (hits + 1) / (SHUFFLES + 1)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        levels = [self.names, range(self.values.shape[2])]
        index = pd.MultiIndex.from_product(levels, names=["teammate", "strategy"])
        columns = zip(("share", "low", "high"), jackknife(self.values, _shares), strict=True)
        shown = {name: x.flatten().clamp(0, 1).numpy() for name, x in columns}
        return pd.DataFrame(shown, index).reset_index()

    def plot(self) -> "alt.TopLevelMixin":
        """The shares. `strategies.plot()` shows what each strategy looks at."""
        from mechrl.teams.structure.charts import strategies_chart

        return strategies_chart(self.to_frame())


def relevance_clusters(
    team: Team,
    rollout: Rollout,
    teammates: Sequence[str] | None = None,
    *,
    clusters: int | None = None,
    seed: int = 0,
) -> SharedStrategies:
    """Cluster the LRP maps of several teammates' decisions, and compare who uses which cluster.

    Maps are compared entry by entry, so the observations must be laid out alike. `teammates`
    defaults to all but the opponents, and `clusters` is as in `mechrl.saliency.spray`.
    """
    names = list(require_team(team).scored if teammates is None else teammates)
    if not isinstance(rollout, Rollout):
        raise TypeError(f"This needs the team's rollout, but got {type(rollout).__name__}.")
    views = [team[name].view(rollout) for name in names]
    shapes = [tree.map_leaves(lambda x: tuple(x.shape[1:]), view[:1].obs) for view in views]
    if len(set(names)) < 2 or any(shape != shapes[0] for shape in shapes):
        raise NotApplicableError(
            "Relevance can be compared between two or more teammates with observations of one "
            f"shape, but they have {dict(zip(names, shapes, strict=True))}. Pick with teammates=."
        )
    maps = [lrp(team[name], view) for name, view in zip(names, views, strict=True)]
    values, obs, target = tree.concatenate([(x.values, x.obs, x.target) for x in maps])
    episode = torch.cat([view.episode for view in views])
    pooled = Saliency(values, obs, target, episode=episode, settings=maps[0].settings)
    found = spray(pooled, clusters=clusters, seed=seed)
    owner = torch.arange(len(names)).repeat_interleave(torch.tensor([len(x) for x in views]))
    counts = sum_by(_counted(owner, found.values, len(names), len(found)), episode)
    return SharedStrategies(names, counts, found, settings={"seed": seed})


def _counted(
    owner: Int[Tensor, " row"], strategy: Int[Tensor, " row"], teammates: int, strategies: int
) -> Float[Tensor, "row teammate strategy"]:
    """A map of zeros has the strategy -1, and counts for none."""
    which = functional.one_hot(strategy + 1, strategies + 1)[:, None, 1:]
    return (functional.one_hot(owner, teammates)[:, :, None] * which).double()


def _shares(counts: Float[Tensor, "*batch strategy"]) -> Float[Tensor, "*batch strategy"]:
    return counts / counts.sum(-1, keepdim=True).clamp_min(1)


def _difference(counts: Float[Tensor, "*batch teammate strategy"]) -> Float[Tensor, "*batch"]:
    shares, teammates = _shares(counts), counts.shape[-2]
    return torch.cdist(shares, shares, p=1).sum((-2, -1)) / (2 * teammates * (teammates - 1))
