"""Shapley values of many games at once: by enumeration while that is cheap, then by sampling."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.errors import DivergedError, UnknownNameError, require_positive

# Some of the games, and who is present in each coalition. Games that share their coalitions get one
# set between them. Coalitions are on the CPU, and the worths may be on any device.
Present: TypeAlias = Bool[Tensor, "#game coalition player"]
Worths: TypeAlias = Float[Tensor, "game coalition *value"]
Game: TypeAlias = Callable[[slice, Present], Worths]
Method: TypeAlias = Literal["auto", "exact", "sampled"]

CHEAP_PLAYERS, MOST_EXACT_PLAYERS = 10, 20
SAMPLES = 32
# With fewer, the samples' heavy tails go unseen: intervals from 2 covered 86%, and from 4, 92%.
FEWEST_FOR_INTERVALS = 8
# Coalitions in one call of a game, over all of its games.
ROWS = 8192


@dataclass(frozen=True, eq=False)
class Shares:
    """Each player's share of `full - empty` or, for interactions, each pair's; doubles on the CPU.

    `errors` are standard errors from `samples` independent samples. Exact shares have none of either.
    """

    values: Float[Tensor, "game *players_and_value"]
    errors: Float[Tensor, "game *players_and_value"]
    full: Float[Tensor, "game *value"]
    empty: Float[Tensor, "game *value"]
    samples: int = 0

    @property
    def margins(self) -> Float[Tensor, "game *players_and_value"]:
        return margins(self.errors, self.samples)


def margins(errors: Tensor, samples: int) -> Tensor:
    """Half the width of each 95% interval, which is NaN where the samples are too few to give one."""
    if not samples:
        return errors
    from scipy.special import stdtrit

    enough = samples >= FEWEST_FOR_INTERVALS
    return errors * (float(stdtrit(samples - 1, 0.975)) if enough else math.nan)


def shapley(
    game: Game,
    games: int,
    players: int,
    *,
    method: Method = "auto",
    samples: int | None = None,
    seed: int = 0,
    rows: int = ROWS,
) -> Shares:
    """Shapley values, [game, player, *value], in memory that does not grow with the coalitions.

    A sample is a random order of the players together with its reverse, which is exact where players
    interact only in pairs. Sampled values too add up exactly, and give an ignored player zero. Each
    game draws its own orders, so errors cancel in a mean over games.
    """
    require_positive(games=games)
    count = plan(players, method, samples)
    if not count:
        return _enumerated(game, games, players, 1, rows)
    return _sampled(game, games, players, _orders, 2 * players, count, seed, rows)


def interactions(
    game: Game,
    games: int,
    players: int,
    *,
    method: Method = "auto",
    samples: int | None = None,
    seed: int = 0,
    rows: int = ROWS,
) -> Shares:
    """Shapley interaction indices, [game, player, player, *value], with zeros on the diagonal.

    A pair's is what the two add together beyond what they add apart, averaged over coalitions of the
    others. A sample is a random coalition with its complement, which is exact up to triples.
    """
    require_positive(games=games)
    count = plan(players, method, samples, pairs=True)
    if not count:
        return _enumerated(game, games, players, 2, rows)
    return _sampled(game, games, players, _neighbourhoods, cost(players, True), count, seed, rows)


def worths(game: Game, games: int, present: Present, rows: int = ROWS) -> Worths:
    """Every game's worth for a few coalitions that they share."""
    each = blocks(games, rows // present.shape[1])
    return torch.cat([_play(game, block, present, rows) for block in each])


def cost(players: int, pairs: bool = False) -> int:
    """The coalitions in one sample, of Shapley values or of the pairs' interactions."""
    return 2 + players * (players + 1) if pairs else 2 * max(players - 1, 1)


def plan(players: int, method: Method, samples: int | None, pairs: bool = False) -> int:
    """How many samples to draw, or 0 to enumerate. Too much is refused."""
    if method not in get_args(Method):
        raise UnknownNameError("method", method, get_args(Method))
    require_positive(players=players, samples=samples)
    if samples == 1:
        raise ValueError("A standard error needs at least 2 samples, but got samples=1.")
    if method == "exact" and players > MOST_EXACT_PLAYERS:
        raise ValueError(
            f"Exact Shapley values of {players} players need 2^{players} coalitions for each state, "
            f"and the limit is {MOST_EXACT_PLAYERS} players. Use method='sampled', which gives "
            "standard errors."
        )
    each = cost(players, pairs)
    budget = samples * each if samples else max(SAMPLES * each, 2**CHEAP_PLAYERS)
    is_cheap = players <= MOST_EXACT_PLAYERS and 2**players <= budget
    return 0 if method == "exact" or (method == "auto" and is_cheap) else samples or SAMPLES


def blocks(count: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _play(game: Game, block: slice, present: Present, rows: int) -> Worths:
    size = max(rows // (block.stop - block.start), 1)
    found = torch.cat([game(block, some) for some in present.split(size, dim=1)], dim=1)
    found = found.detach().cpu().double()
    if not math.isfinite(found.sum()):
        raise DivergedError("The value is NaN or infinite for some coalition.")
    return found


def _joined(parts: list[Shares]) -> Shares:
    if len(parts) == 1:
        return parts[0]
    tensors = (torch.cat([getattr(x, field.name) for x in parts]) for field in fields(Shares)[:-1])
    return Shares(*tensors, parts[0].samples)  # type: ignore[call-arg,arg-type]


def _enumerated(game: Game, games: int, players: int, order: int, rows: int) -> Shares:
    parts = []
    for block in blocks(games, rows // 2**players):
        total = torch.zeros((), dtype=torch.double)
        for span in blocks(2**players, min(rows, ROWS)):
            present, weights = _coalitions(players, order, span.start, span.stop)
            found = _play(game, block, present[None], rows)
            if span.start == 0:
                empty = found[:, 0]
            # The weights sum to zero, and centring makes a constant game's shares exactly so.
            total = total + (found - empty[:, None]).movedim(1, -1) @ weights
        values = total.movedim(-1, 1).unflatten(1, [players] * order)
        parts.append(Shares(values, torch.zeros_like(values), found[:, -1].clone(), empty.clone()))
    return _joined(parts)


@lru_cache(maxsize=8)
def _coalitions(players: int, order: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Coalitions by their binary numbers, and each one's weight in each player's or pair's share."""
    present = (torch.arange(start, stop)[:, None] >> torch.arange(players)) & 1
    signs, others = 2 * present - 1, present.sum(1, keepdim=True) - present
    if order == 2:
        signs = (signs[:, :, None] * signs[:, None] * (1 - torch.eye(players))).flatten(1)
        others = (others[:, :, None] - present[:, None]).flatten(1)
    rest = max(players - order, 0)
    by_size = [1 / ((rest + 1) * math.comb(rest, size)) for size in range(rest + 1)]
    return present.bool(), signs * torch.tensor(by_size, dtype=torch.double)[others.clamp(0, rest)]


# Coalitions for some samples of some games, which start with the empty and the full one, and the way
# from their worths to each sample's estimate, [game, sample, *players, *value].
Design: TypeAlias = tuple[Present, Callable[[Worths], Tensor]]


def _sampled(
    game: Game,
    games: int,
    players: int,
    design: Callable[[Tensor], Design],
    each: int,
    samples: int,
    seed: int,
    rows: int,
) -> Shares:
    # Numbers are drawn in the order of game and sample, so the blocks do not affect them.
    generator, parts = torch.Generator().manual_seed(seed), []
    for block in blocks(games, rows // (each * samples)):
        total = squares = torch.zeros((), dtype=torch.double)
        for span in blocks(samples, rows // each):
            shape = (block.stop - block.start, span.stop - span.start, players + 1)
            present, estimate = design(torch.rand(shape, generator=generator, dtype=torch.double))
            found = _play(game, block, present, rows)
            estimates = estimate(found)
            if span.start == 0:
                first = estimates[:, 0]
            centred = estimates - first[:, None]
            total, squares = total + centred.sum(1), squares + centred.square().sum(1)
        variance = (squares - total.square() / samples).clamp_min(0) / (samples - 1)
        ends = found[:, 1].clone(), found[:, 0].clone()
        parts.append(Shares(first + total / samples, (variance / samples).sqrt(), *ends, samples))
    return _joined(parts)


def _with_ends(present: Bool[Tensor, "game *samples player"]) -> Present:
    ends = torch.tensor([[False], [True]]).expand(len(present), 2, present.shape[-1])
    return torch.cat([ends, present.flatten(1, -2)], dim=1)


def _orders(uniform: Float[Tensor, "game sample player+1"]) -> Design:
    """The players join one by one, in a random order and in its reverse."""
    games, samples, players = uniform[..., 1:].shape
    place = uniform[..., 1:].argsort(-1)
    # Narrow numbers in long rows compare twice as fast as broadcast ones.
    sizes = torch.arange(1, players, dtype=torch.int16).repeat_interleave(players)
    early = place.to(sizes).repeat(1, 1, players - 1) < sizes
    early = early.view(games, samples, players - 1, players)

    def estimate(found: Worths) -> Tensor:
        value = found.shape[2:]
        inner = found[:, 2:].reshape(games, samples, 2, players - 1, *value)
        gap = (found[:, 1] - found[:, 0])[:, None, None].expand(games, samples, 1, *value)
        # A coalition's lead over its complement runs from -gap to gap as the players join.
        gains = (inner[:, :, 0] - inner[:, :, 1]).diff(dim=2, prepend=-gap, append=gap) / 2
        return gains.take_along_dim(place.view(*place.shape, *[1] * len(value)), dim=2)

    return _with_ends(torch.stack([early, ~early], dim=2)), estimate


def _neighbourhoods(uniform: Float[Tensor, "game sample player+1"]) -> Design:
    """A coalition of uniformly random size and its complement, with each player and pair flipped."""
    drawn = uniform[..., 1:] < uniform[..., :1]
    games, samples, players = drawn.shape
    one, (i, j) = torch.eye(players, dtype=torch.bool), torch.triu_indices(players, players, 1)
    near = drawn[:, :, None] ^ torch.cat([one[:1] & False, one, one[i] | one[j]])

    def estimate(found: Worths) -> Tensor:
        value = found.shape[2:]
        both = found[:, 2:].reshape(games, samples, 2, -1, *value).mean(2)
        none, single, double = both.split([1, players, len(i)], dim=2)
        signs = torch.where(drawn[..., i] == drawn[..., j], 1, -1)
        pairs = (double - single[:, :, i]) - (single[:, :, j] - none)
        square = found.new_zeros(games, samples, players, players, *value)
        square[:, :, i, j] = square[:, :, j, i] = pairs * signs.view(
            *signs.shape, *[1] * len(value)
        )
        return square

    return _with_ends(torch.stack([near, ~near], dim=2)), estimate
