"""The sanity check of Adebayo et al. (2018): a map of the agent must change when its weights do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.generators import forked_python_and_numpy
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.core.tree import Tree
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.boxes import Boxes, object_boxes
from mechrl.saliency.faithfulness.maps import (
    Maps,
    Method,
    by_episode,
    episodes_of,
    maps_of,
    method_name,
    run_method,
    wants_boxes,
)

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# A method fails if a random network's maps still account for half of the variance in rank.
MOST_SIMILAR = 0.5**0.5
# One random network often ranks a few locations like the agent by luck.
FEW_LOCATIONS, DRAWS_FOR_FEW = 256, 8


@dataclass(frozen=True, eq=False, repr=False)
class Sanity(Result):
    """Each map's rank correlation with the real one, once all layers down to each are random."""

    layers: list[str]
    values: Float[Tensor, "batch layer"]
    episode: Int[Tensor, " batch"]

    @property
    def similarity(self) -> Estimate:
        """The correlation that is left when every weight is random."""
        return by_episode(self.values[:, -1], self.episode)

    @property
    def passes(self) -> bool:
        return self.similarity.mean < MOST_SIMILAR

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"random_down_to": layer, **by_episode(column, self.episode)._asdict()}
            for layer, column in zip(self.layers, self.values.T, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.saliency.faithfulness.charts import intervals_chart

        title = "Rank correlation with the real map"
        return intervals_chart(self.to_frame(), "random_down_to", title, limit=MOST_SIMILAR)

    def __repr__(self) -> str:
        verdict = "passes" if self.passes else "fails"
        return f"Sanity({self.settings['method']} {verdict}: similarity {self.similarity})"


def sanity_check(
    agent: Agent,
    obs: Any,
    method: Method,
    *,
    state: Tree = None,
    boxes: Boxes | None = None,
    cascade: bool = True,
    seed: int = 0,
) -> Sanity:
    """Randomise the layers from the output down, and compare each map's sizes with the real one's.

    `cascade=False` randomises all layers at once, which is enough for `.passes`. `boxes` is for a
    method that works by object, and defaults to a rollout's own. Passing does not make a map right.
    """
    inputs = agent.inputs(obs, state)
    if boxes is None and wants_boxes(method) and isinstance(obs, Rollout):
        boxes = object_boxes(obs)
    maps_for = _same_noise()(lambda each: maps_of(run_method(method, each, inputs, boxes)))
    real, layers = maps_for(agent), _layers_from_the_output(agent)
    likeness = RankCorrelation(real)
    stages = range(1 if cascade else len(layers), len(layers) + 1)
    draws = DRAWS_FOR_FEW if real[0].numel() <= FEW_LOCATIONS else 1
    own, total = agent.network.step.copy_of_weights(), torch.zeros(len(real), len(stages))
    for draw in range(draws):
        fresh = agent.untrained(seed * draws + draw).network.step.weights or {}
        for column, stage in enumerate(stages):
            drawn = {name: x for name, x in fresh.items() if _owner(name) in layers[:stage]}
            maps = maps_for(agent.with_weights({**own, **drawn}))
            total[:, column] += likeness(maps)
    settings = {"agent": agent.name, "method": method_name(method), "seed": seed, "draws": draws}
    names = [layers[stage - 1] or "the network" for stage in stages]
    return Sanity(names, total / draws, episodes_of(obs, len(real)), settings=settings)


@contextmanager
def _same_noise() -> Iterator[None]:
    """Rewinds the global generators, or a method's own noise would pass for an effect of weights."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with forked_python_and_numpy(), torch.random.fork_rng(gpus):
        yield


class RankCorrelation:
    """Spearman's, between sizes. It leaves out what is zero in both, as a blank background may be."""

    def __init__(self, first: Maps) -> None:
        self._first = _ranks(first)

    def __call__(self, second: Maps) -> Float[Tensor, " batch"]:
        ranks, is_zero = map(torch.stack, zip(self._first, _ranks(second), strict=True))
        used = ~(is_zero[0] & is_zero[1])
        # Without the unused, all ranks fall alike, but for those of the zeros that were tied with them.
        ranks = (ranks + is_zero * (~used).sum(1, keepdim=True) / 2) * used
        mean = ranks.sum(2, keepdim=True) / used.sum(1, keepdim=True).clamp(min=1)
        one, other = (ranks - mean) * used
        correlation = (one * other).sum(1) / (one.norm(dim=1) * other.norm(dim=1))
        # Flat maps have no correlation. They are alike if they cover the same locations.
        alike = (is_zero[0] == is_zero[1]).all(1) & (one == other).all(1)
        return correlation.where(correlation.isfinite(), alike.double()).float()


def _ranks(maps: Maps) -> tuple[Float[Tensor, "batch location"], Bool[Tensor, "batch location"]]:
    """Each size's rank, with ties at their mean, and whether it is zero.

    SciPy's `rankdata` takes a stable sort, which is several times slower.
    """
    sizes = maps.flatten(1).abs()
    order = torch.from_numpy(sizes.numpy().argsort())
    ranks = torch.empty(sizes.shape, dtype=torch.double)
    for row, places, ordered in zip(ranks, order, sizes.gather(1, order), strict=True):
        _, tie, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        row.scatter_(0, places, (counts.cumsum(0) - counts.double() / 2).take(tie))
    return ranks, sizes == 0


def _layers_from_the_output(agent: Agent) -> list[str]:
    owners = list(dict.fromkeys(_owner(name) for name in agent.network.step.copy_of_weights()))
    if not owners:
        raise NotApplicableError(f"{agent.name} has no weights to randomise.")
    step = agent.network.step
    modules = [step.modules.get(agent.sites.info(site).module or "") for site in agent.sites]
    when = {id(module): place for place, module in reversed(list(enumerate(modules)))}
    return sorted(owners, key=lambda x: when.get(id(agent.module.get_submodule(x)), -1))[::-1]


def _owner(weight: str) -> str:
    return weight.rpartition(".")[0]
