"""SpRAy (Lapuschkin et al. 2019): grouping decisions by what their relevance looks like."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.layout import as_planes
from mechrl.core.result import Result
from mechrl.saliency.result import Saliency

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

By: TypeAlias = Literal["position", "channel"]

GRID, COMPONENTS, NEIGHBOURS, MOST_CLUSTERS, FEWEST_MAPS, CONTROLS = 21, 32, 10, 8, 30, 3
# How far a silhouette must be above that of every control. Stretches of play alone make faint ones.
MARGIN, FAINTEST = 0.05, 0.25
# The share of a map's links that is spread over all others, so that a few outliers are no cluster.
FAINT_LINKS = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Strategies(Result):
    """The strategy of each decision, numbered from the most common.

    `values` has each row's strategy, or -1 where its map is all zero. `maps` has each row's map,
    pooled to a small grid, and `channels` its sums for and against the target, both as shares of
    its total size. `centrality` is 0 for a row that lies on its strategy's mean, and otherwise less.

    `silhouette` says how distinct the best clusters are, up to 1, and `control` is the highest in
    single Gaussian clouds of the same spread. Unless that is clearly beaten, or a number of clusters
    was asked for, all rows get one strategy.
    """

    values: Int[Tensor, " row"]
    maps: Float[Tensor, "row y x"]
    channels: Float[Tensor, "row side=2 channel"]
    centrality: Float[Tensor, " row"]
    silhouette: float
    control: float
    target: Float[Tensor, " row"]
    episode: Int[Tensor, " row"] | None = None

    def __len__(self) -> int:
        return int(self.values.max()) + 1

    @property
    def is_clear(self) -> bool:
        return _is_clear(self)

    def examples(self, strategy: int, count: int = 4) -> Int[Tensor, " example"]:
        """The rows that are most typical of a strategy."""
        if not 0 <= strategy < len(self):
            raise ValueError(f"The strategies are 0 to {len(self) - 1}, but got {strategy}.")
        rows = (self.values == strategy).nonzero()[:, 0]
        return rows[self.centrality[rows].argsort(descending=True, stable=True)[:count]]

    def summary(self) -> str:
        scores = (
            f"a silhouette of {self.silhouette:.2f}, against {self.control:.2f} without clusters"
        )
        if not self.is_clear:
            return f"The maps show no distinct strategies: the best split has {scores}."
        return f"The maps fall into {len(self)} strategies by {self.settings['by']}, with {scores}."

    def to_frame(self) -> "pd.DataFrame":
        """One line per strategy. One that is seen in few episodes may be a stretch of play."""
        import pandas as pd

        lines = []
        for strategy in range(len(self)):
            own = self.values == strategy
            episodes = {} if self.episode is None else {"episodes": len(self.episode[own].unique())}
            lines.append(
                {"strategy": strategy, "rows": int(own.sum()), **episodes}
                | {"target": float(self.target[own].mean())}
                | {"example": int(self.examples(strategy)[0])}
            )
        return pd.DataFrame(lines)

    def plot(self) -> "alt.TopLevelMixin":
        """For each strategy, its shares by channel, its mean map and its most typical maps."""
        from mechrl.saliency.relevance.strategy_charts import strategies_chart

        return strategies_chart(self)


class _Split(NamedTuple):
    silhouette: float
    control: float
    by: By
    labels: Int[Tensor, " row"]


def _is_clear(split: _Split | Strategies) -> bool:
    return split.silhouette > max(split.control + MARGIN, FAINTEST)


def spray(
    saliency: Saliency,
    *,
    by: By | None = None,
    clusters: int | None = None,
    part: str | None = None,
    points: int = 1000,
    seed: int = 0,
) -> Strategies:
    """Cluster the maps of many decisions spectrally, to find the different ways of deciding.

    A strategy that rests on something irrelevant to the task is a shortcut to test.

    `saliency` is the result of `lrp`, or of any other method, on many rows. `by="position"` compares
    where the relevance is, and `"channel"` what it is on, wherever that stands. The default tries
    both, and any number of `clusters` up to 8. At most `points` distinct maps are clustered, and the
    others join their nearest. A cluster may only reflect what was in view, or a stretch of play.
    """
    if not isinstance(saliency, Saliency):
        raise TypeError("spray clusters maps: spray(mechrl.saliency.lrp(agent, rollout)).")
    require_positive(clusters=clusters, points=points)
    if by is not None and by not in get_args(By):
        raise UnknownNameError("way to compare maps", by, get_args(By))
    if clusters == 1 or points < FEWEST_MAPS:
        raise ValueError(f"spray needs at least 2 clusters and {FEWEST_MAPS} points.")
    maps, channels = _pooled(saliency, part)
    has_map = channels.flatten(1).any(1)
    views: dict[By, Tensor] = {"position": maps[has_map], "channel": channels[has_map]}
    if by or channels.shape[2] == 1:
        views = {by or "position": views[by or "position"]}
    splits = [x for name in views for x in _splits(views[name], name, clusters, points, seed)]
    if not splits:
        least = max(FEWEST_MAPS, 2 * (clusters or 0))
        raise NotApplicableError(
            f"spray needs at least {least} maps that differ. Explain more rows."
        )
    best = max(splits, key=lambda x: (_is_clear(x), x.silhouette))
    labels = best.labels * bool(clusters or _is_clear(best))
    labels = labels.bincount().argsort(descending=True, stable=True).argsort()[labels]
    features = _features(views[best.by])
    means = torch.stack([features[labels == x].mean(0) for x in range(labels.max() + 1)])
    values, centrality = torch.full((len(maps),), -1), torch.zeros(len(maps))
    values[has_map], centrality[has_map] = labels, -(features - means[labels]).norm(dim=1)
    settings = {**saliency.settings, "by": best.by, "part": saliency.part(part), "seed": seed}
    found = (best.silhouette, best.control, saliency.target, saliency.episode)
    return Strategies(
        values, _shares(maps), _shares(channels), centrality, *found, settings=settings
    )


def _pooled(saliency: Saliency, part: str | None) -> tuple[Tensor, Tensor]:
    """Each map by position and by channel."""
    planes = as_planes(saliency.parts[saliency.part(part)], saliency.axes(part))
    maps = saliency.maps(part).float()
    if saliency.axes(part) is not None:
        maps = functional.adaptive_avg_pool2d(maps, tuple(min(x, GRID) for x in maps.shape[1:]))  # type: ignore[arg-type]
    sums, sizes = planes.sum((2, 3)), torch.linalg.vector_norm(planes, 1, (2, 3))
    channels = torch.stack([(sums + sizes).clamp(min=0), (sums - sizes).clamp(max=0)], 1).float()
    return maps, channels


def _shares(maps: Float[Tensor, "row a b"]) -> Float[Tensor, "row a b"]:
    return maps / maps.abs().sum((1, 2), keepdim=True).clamp(min=1e-30)


def _features(maps: Float[Tensor, "row a b"]) -> Float[Tensor, "row feature"]:
    """Square roots give the Hellinger distance, under which a small share differs from none."""
    roots = _shares(maps).abs().sqrt()
    # In a vector, even one linear rule gives a clump for each pattern of signs.
    return (roots if maps.shape[1] == 1 else maps.sign() * roots).flatten(1)


def _gaussian_maps(maps: Float[Tensor, "row a b"], random: np.random.Generator) -> Tensor:
    """Maps with the same mean and covariance. An entry that keeps one sign keeps it here too."""
    mixing, mean = torch.from_numpy(random.normal(size=(len(maps),) * 2)).float(), maps.mean(0)
    drawn = mean + torch.tensordot(mixing, maps - mean, 1) / len(maps) ** 0.5
    return drawn.where((maps > 0).any(0) & (maps < 0).any(0), drawn.abs() * mean.sign())


def _splits(
    maps: Float[Tensor, "row a b"], by: By, clusters: int | None, points: int, seed: int
) -> Iterator[_Split]:
    from sklearn.decomposition import PCA
    from sklearn.neighbors import KNeighborsClassifier

    # An agent that is stuck repeats one map, which would be its own only neighbour.
    features, random = _features(maps).numpy(), np.random.default_rng(seed)
    rows = random.permutation(np.unique(features.round(5), axis=0, return_index=True)[1])[:points]
    chosen = features[rows]
    if len(chosen) < max(FEWEST_MAPS, 2 * (clusters or 0)):
        return
    pca = PCA(min(COMPONENTS, *chosen.shape), random_state=seed).fit(chosen)
    x, every = pca.transform(chosen), pca.transform(features)
    counts = [clusters] if clusters else range(2, min(MOST_CLUSTERS, len(x) // NEIGHBOURS) + 1)
    clouds = [random.normal(size=x.shape) * x.std(0) for _ in range(CONTROLS)]
    if by == "position":
        # Shares and their roots make clumps by themselves, so these controls go through them too.
        drawn = (_features(_gaussian_maps(maps[rows], random)) for _ in range(CONTROLS))
        clouds += [pca.fit_transform(each.numpy()) for each in drawn]
    found = zip(*(_clusterings(each, list(counts), seed) for each in (x, *clouds)), strict=True)
    for (silhouette, labels), *controls in found:
        nearest = KNeighborsClassifier(1).fit(x, labels).predict(every)
        yield _Split(
            silhouette, max(score for score, _ in controls), by, torch.tensor(nearest).long()
        )


def _clusterings(x: np.ndarray, counts: list[int], seed: int) -> Iterator[tuple[float, np.ndarray]]:
    from sklearn.cluster import KMeans
    from sklearn.manifold import spectral_embedding
    from sklearn.metrics import pairwise_distances, silhouette_score
    from sklearn.neighbors import kneighbors_graph
    from sklearn.preprocessing import normalize

    links, distances = kneighbors_graph(x, NEIGHBOURS).toarray(), pairwise_distances(x)
    links = (links + links.T) / 2 + FAINT_LINKS * NEIGHBOURS / len(x)
    embedded = spectral_embedding(
        links, n_components=counts[-1], drop_first=False, random_state=seed
    )
    for count in counts:
        labels = KMeans(count, n_init=3, random_state=seed).fit_predict(
            normalize(embedded[:, :count])
        )
        yield float(silhouette_score(distances, labels, metric="precomputed")), labels
