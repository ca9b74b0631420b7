"""The quantity's mean over the visited states that look like a given one on some features.

Each function here makes a game for the coalitions engine. Its worths have an axis of replicates: the
estimate, then any that were made on resampled episodes, whose spread is its standard error.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import require_memory
from mechrl.engine.coalitions import ROWS, Game, Present, Worths, blocks
from mechrl.engine.kernels import linear
from mechrl.shapley.index import Index
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Rows

REPLICATES = 16
# With d entries in view, the best number of neighbours grows as states^(4 / (4 + d)).
NEIGHBOUR_SHARE, FEWEST_NEIGHBOURS = 0.2, 8
FEWEST_EPISODES, STRETCHES = 4, 20
WORTHS_AT_ONCE, IN_CACHE, FEWEST_AT_ONCE = 4_000_000, 500_000, 32
PER_TABLE_ENTRY, PER_GROUPING, PER_SORTED = 1.5e-9, 4e-5, 3e-8


class Table(NamedTuple):
    """A game of exact matches, and how many coalitions to ask it for at once."""

    game: Game
    rows: int


def every_coalition(population: Population, states: Int[Tensor, " game"]) -> Table:
    """Exact matches for all coalitions, state by state or coalition by coalition."""
    by_state, by_coalition = table_costs(population, len(states))
    if by_state <= by_coalition:
        return Table(tabulated(population, states), ROWS)
    return Table(grouped(population, states), WORTHS_AT_ONCE // population.subject.width)


def table_costs(population: Population, games: int) -> tuple[float, float]:
    """Rough seconds on one core, of `tabulated` and of `grouped`."""
    players, width, count = len(population.live), population.subject.width, len(population)
    by_state = games * players * (2**players * (width + 1) + count) * PER_TABLE_ENTRY
    games_at_once = WORTHS_AT_ONCE // width // 2**players
    if not games_at_once or math.prod(_sizes(population)) >= 2**63:
        return by_state, math.inf
    passes = math.ceil(games / games_at_once) * 2**players
    return by_state, passes * (PER_GROUPING + count * (PER_SORTED + width * PER_TABLE_ENTRY))


def grouped(population: Population, states: Int[Tensor, " game"]) -> Game:
    """One sort of the visited states for each coalition, which serves all the explained ones."""
    strides = torch.tensor([1, *_sizes(population)[:-1]]).cumprod(0)
    digits, weighted = (population.codes * strides).T.numpy(), _weighted(population)

    def game(block: slice, present: Present) -> Worths:
        found = weighted.new_empty(present.shape[1], len(states[block]), weighted.shape[1])
        for sums, coalition in zip(found, present[0].numpy(), strict=True):
            keys, inverse = np.unique(digits[coalition].sum(0), return_inverse=True)
            group = torch.from_numpy(inverse)
            totals = weighted.new_zeros(len(keys), weighted.shape[1]).index_add_(0, group, weighted)
            torch.index_select(totals, 0, group[states[block]], out=sums)
        return (found[..., 1:] / found[..., :1]).transpose(0, 1)[:, :, None]

    return game


def _sizes(population: Population) -> list[int]:
    """How many values each feature takes."""
    return (population.codes.amax(0) + 1).tolist()


def _weighted(population: Population) -> Float[Tensor, "state 1+value"]:
    weights = population.weights[:, None] + 1e-300
    return torch.cat([weights, weights * population.quantity], dim=1)


def tabulated(population: Population, states: Int[Tensor, " game"]) -> Game:
    """Exact matches for all coalitions at once, in players x 2^players steps for each state."""
    codes, players, weighted = population.codes, len(population.live), _weighted(population)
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
    A `decoy` is one more player, the last, whose entry is pure noise. It has no replicates.
    """
    subject, live = population.subject, population.live
    spread = population.x.std(0).nan_to_num()
    in_view = (subject.features.owner == live[:, None]) & (spread > 0)
    scale = 1 / spread.where(spread > 0, 1)
    x, asked = (population.x * scale).T.contiguous(), subject.entries(explained.keys) * scale
    episode, own = _episodes(population, explained)
    groups = episode.unique(return_inverse=True)[1]
    replicates = resampled(int(groups.max()) + 1, seed)[: 1 if decoy else None]
    weights = population.weights[:, None] * replicates.T[groups]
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

    players, by_column = in_view.float(), weighted.T.contiguous()

    def sums_near(numbers: slice, present: Tensor) -> Float[Tensor, "game coalition column"]:
        gaps = players @ (x - asked[numbers, :, None]).square_()
        is_own = episode == own[numbers, None]
        left_out, most = torch.where(is_own, torch.inf, 0)[:, None], (~is_own).sum(1, True)
        sums = []
        for some in present.float().split(max(IN_CACHE // len(population), FEWEST_AT_ONCE), dim=1):
            counts = NEIGHBOUR_SHARE * len(population) ** (4 / (4 + some @ dimensions))
            counts = counts.clamp_min(FEWEST_NEIGHBOURS).long().minimum(most)
            sums.append(linear(_within(torch.baddbmm(left_out, some, gaps), counts), by_column))
        return torch.cat(sums, dim=1)

    @torch.no_grad()
    def game(block: slice, present: Present) -> Worths:
        present = present.expand(block.stop - block.start, -1, -1)
        is_empty, is_full = ~present.any(2), present.all(2) & subject.complete
        is_needed = ~(is_empty | is_full).all(0)
        found = population.mean.repeat(*is_empty.shape, len(replicates), 1)
        size = IN_CACHE // (len(population) * max(present.shape[1], len(x)))
        for some in blocks(len(present) if is_needed.any() else 0, size):
            numbers = slice(block.start + some.start, block.start + some.stop)
            sums = sums_near(numbers, present[some, is_needed]).double()
            sums = sums.unflatten(2, (len(replicates), -1))
            found[some, is_needed] += sums[..., 1:] / sums[..., :1]
        found[is_empty] = population.mean
        return torch.where(is_full[..., None, None], actual[block, None, None], found)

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


def _within(
    distances: Float[Tensor, "game coalition state"], counts: Int[Tensor, "game coalition"]
) -> Float[Tensor, "game coalition state"]:
    """In place: 1 for the `counts` nearest states, and for any that tie with the last of them."""
    places, radii = counts.numpy() - 1, np.empty(counts.shape, np.float32)
    for place in np.unique(places):
        rows = distances.numpy()[places == place]
        rows.partition(place)
        radii[places == place] = rows[:, place]
    return distances.le_(torch.from_numpy(radii)[..., None])
