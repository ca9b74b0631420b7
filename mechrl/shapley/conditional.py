"""The quantity's mean over the visited states that look like a given one on some features.

Each function here makes a game for the coalitions engine. Its worths have an axis of replicates: the
estimate, then any that were made on resampled episodes, whose spread is its standard error.
"""

from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import require_memory
from mechrl.engine.coalitions import Game, Present, Worths
from mechrl.shapley.index import BLOCK, Index
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Rows

REPLICATES = 16
# With d entries in view, the best number of neighbours grows as states^(4 / (4 + d)).
NEIGHBOUR_SHARE, FEWEST_NEIGHBOURS = 0.2, 8
FEWEST_EPISODES, STRETCHES = 4, 20


def tabulated(population: Population, states: Int[Tensor, " game"]) -> Game:
    """Exact matches for all coalitions at once, in players x 2^players steps for each state."""
    codes, players = population.codes, len(population.live)
    weights = population.weights[:, None] + 1e-300
    weighted = torch.cat([weights, weights * population.quantity], dim=1)
    size = 2**players * weighted[0].nbytes
    require_memory(2 * size, f"A table of 2^{players} coalitions", "Use method='sampled'.")
    bits = 2 ** torch.arange(players)

    @lru_cache(maxsize=1)
    def tables(start: int, stop: int) -> Float[Tensor, "game coalition 1+value"]:
        sums = weighted.new_zeros(stop - start, 2**players, weighted.shape[1])
        for table, state in zip(sums, states[start:stop], strict=True):
            table.index_add_(0, ((codes == codes[state]) * bits).sum(1), weighted)
        # Each state sits at the features on which it agrees, and counts for every subset of them.
        for bit in bits.tolist():
            halves = sums.view(len(sums), -1, 2, bit * weighted.shape[1])
            halves[:, :, 0] += halves[:, :, 1]
        return sums

    def game(block: slice, present: Present) -> Worths:
        sums = tables(block.start, block.stop)
        sums = sums[torch.arange(len(sums))[:, None], (present * bits).sum(2)]
        return (sums[..., 1:] / sums[..., :1])[:, :, None]

    return game


def matched(population: Population, states: Int[Tensor, " game"]) -> Game:
    """Exact matches for the coalitions that are asked for."""
    index = Index(population)
    return lambda block, present: index.mean(states[block], present).double()[:, :, None]


def nearest(
    population: Population, explained: Rows, actual: Tensor, seed: int, decoy: bool = False
) -> Game:
    """The nearest states on the features in view, each entry in units of its spread.

    Steps of the explained state's own episode are left out: they are alike in the hidden features too.
    A `decoy` is one more player, the last, whose entry is pure noise.
    """
    subject, live = population.subject, population.live
    spread = population.x.std(0).nan_to_num()
    in_view = (subject.features.owner == live[:, None]) & (spread > 0)
    scale = 1 / spread.where(spread > 0, 1)
    x, asked = (population.x * scale).T.contiguous(), subject.entries(explained.keys) * scale
    episode, own = _episodes(population, explained)
    groups = episode.unique(return_inverse=True)[1]
    weights = population.weights[:, None] * resampled(int(groups.max()) + 1, seed).T[groups]
    # Centred, so that single precision is enough.
    centred = population.quantity - population.mean
    columns = torch.cat([torch.ones(len(centred), 1), centred], dim=1)
    weighted = (weights[:, :, None] * columns[:, None]).flatten(1).float() * len(population)
    dimensions = (in_view & ~_is_flag(population)).sum(1).float()
    if decoy:
        # Not torch's stream, from which the states themselves may have been drawn with this seed.
        drawn = np.random.default_rng([seed, 1]).standard_normal(len(population) + len(asked))
        noise = torch.from_numpy(drawn).float()
        x = torch.cat([x, noise[None, : len(population)]])
        asked = torch.cat([asked, noise[len(population) :, None]], dim=1)
        in_view = torch.block_diag(in_view, in_view.new_ones(1, 1))
        dimensions = torch.cat([dimensions, torch.ones(1)])

    def one_state(number: int, present: Tensor) -> Tensor:
        gaps = in_view.float() @ (x - asked[number, :, None]).square()
        sums = []
        for some in present.float().split(max(BLOCK // len(population), 1)):
            distances = (some @ gaps).masked_fill_(episode == own[number], torch.inf)
            counts = NEIGHBOUR_SHARE * len(population) ** (4 / (4 + some @ dimensions))
            sums.append(_within(distances, counts.clamp_min(FEWEST_NEIGHBOURS)) @ weighted)
        total = torch.cat(sums).double().unflatten(1, (1 + REPLICATES, -1))
        found = population.mean + total[..., 1:] / total[..., :1]
        found[~present.any(1)] = population.mean
        if subject.complete:
            found[present.all(1)] = actual[number]
        return found

    def game(block: slice, present: Present) -> Worths:
        numbers = range(block.start, block.stop)
        return torch.stack(list(map(one_state, numbers, present.expand(len(numbers), -1, -1))))

    return game


def resampled(count: int, seed: int) -> Float[Tensor, "replicate sample"]:
    """Equal weights, then those of a Bayesian bootstrap, which never drops a sample."""
    weights = torch.from_numpy(
        np.random.default_rng(seed).exponential(size=(1 + REPLICATES, count))
    )
    weights[0] = 1
    return weights


def episodes_or_stretches(rows: Rows) -> Int[Tensor, " row"]:
    """The independent parts of some rows. Where there are few episodes, stretches stand in."""
    if rows.episode is not None and len(rows.episode.unique()) >= FEWEST_EPISODES:
        return rows.episode
    return torch.arange(len(rows)) * STRETCHES // len(rows)


def _episodes(population: Population, explained: Rows) -> tuple[Tensor, Tensor]:
    """The episode of each visited state, and of each explained one that is among them, or else -1."""
    episode = episodes_or_stretches(population.rows)[population.first_row]
    found = population.locate(explained.keys)
    return episode, episode[found].where(found >= 0, -1)


def _is_flag(population: Population) -> Tensor:
    features = population.subject.features
    return (torch.arange(len(features.owner)) % 2 == 1) & bool(features.concepts)


def _within(distances: Float[Tensor, "coalition state"], counts: Tensor) -> Tensor:
    """1 for the `counts` nearest states, and for any that tie with the last of them."""
    places = counts.long().clamp_max(distances[0].isfinite().sum()) - 1
    pairs = zip(distances.numpy(), places.tolist(), strict=True)
    radii = torch.tensor([float(np.partition(row, place)[place]) for row, place in pairs])
    return (distances <= radii[:, None]).float()
