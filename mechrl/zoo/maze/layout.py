"""A maze and what stands in it: how one is generated, solved and turned into an observation."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

Tile: TypeAlias = tuple[int, int]
Goal: TypeAlias = Literal["cheese", "gem"]

SIZE = 9
PLANES = ("wall", "mouse", "cheese", "gem", "trail")
OBS_SHAPE = (len(PLANES), SIZE, SIZE)
ACTIONS = ("up", "right", "down", "left")
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))

# Tiles with two odd coordinates are always open. A maze is a tree of doors between them.
ROOMS = list(product(range(1, SIZE, 2), range(1, SIZE, 2)))
DOORS = [tile for tile in product(range(1, SIZE - 1), range(1, SIZE - 1)) if sum(tile) % 2]


@dataclass(frozen=True)
class Layout:
    """One state. Tiles are (row, column); `dataclasses.replace` moves or removes an object."""

    floor: frozenset[Tile]
    mouse: Tile
    cheese: Tile | None
    gem: Tile | None
    trail_to: Goal | None = None

    @property
    def preferred(self) -> Goal:
        return "gem" if self.cheese is None else "cheese"

    def path(self, goal: Goal | None) -> list[Tile]:
        """The tiles from the mouse's next one to the goal; none if there is no such goal."""
        end = None if goal is None else getattr(self, goal)
        if end is None:
            return []
        following, tiles = _next_tiles(self.floor, end), [self.mouse]
        while tiles[-1] != end:
            tiles.append(following[tiles[-1]])
        return tiles[1:]

    def action_towards(self, goal: Goal) -> int | None:
        path = self.path(goal)
        return neighbours(self.mouse).index(path[0]) if path else None

    def observe(self) -> Float[np.ndarray, "plane row column"]:
        planes = np.zeros(OBS_SHAPE, dtype=np.float32)
        planes[0] = walls(self.floor)
        for plane, tile in zip(planes[1:4], (self.mouse, self.cheese, self.gem), strict=True):
            if tile is not None:
                plane[tile] = 1
        planes[4] = tile_map(self.path(self.trail_to))
        return planes


def generate(rng: np.random.Generator, *, unseen: bool) -> Layout:
    """A maze with each goal in a dead end, so that neither blocks the way to the other.

    A quarter of all floor plans, told by a checksum, are kept out of training: the `unseen` ones.
    """
    floor = _random_tree(rng)
    while (zlib.crc32(walls(floor).tobytes()) % 4 == 0) != unseen:
        floor = _random_tree(rng)
    dead_ends = [room for room in ROOMS if len(floor.intersection(neighbours(room))) == 1]
    cheese, gem = (dead_ends[at] for at in rng.permutation(len(dead_ends))[:2])
    free = [room for room in ROOMS if room not in (cheese, gem)]
    return Layout(floor, free[rng.integers(len(free))], cheese, gem)


def neighbours(tile: Tile) -> list[Tile]:
    """The tile that each action leads to."""
    return [(tile[0] + down, tile[1] + right) for down, right in MOVES]


def tile_map(tiles: list[Tile]) -> Bool[np.ndarray, "row column"]:
    marked = np.zeros((SIZE, SIZE), dtype=bool)
    for tile in tiles:
        marked[tile] = True
    return marked


@lru_cache(maxsize=1024)
def walls(floor: frozenset[Tile]) -> Bool[np.ndarray, "row column"]:
    blocked = ~tile_map(list(floor))
    blocked.flags.writeable = False
    return blocked


def _random_tree(rng: np.random.Generator) -> frozenset[Tile]:
    """Kruskal's algorithm: open the doors in a random order, except those that would close a loop."""
    region, floor = {room: {room} for room in ROOMS}, list(ROOMS)
    for at in rng.permutation(len(DOORS)).tolist():
        one, other = (region[tile] for tile in neighbours(DOORS[at]) if tile in region)
        if one is not other:
            floor.append(DOORS[at])
            one |= other
            region.update(dict.fromkeys(other, one))
    return frozenset(floor)


@lru_cache(maxsize=1024)
def _next_tiles(floor: frozenset[Tile], end: Tile) -> dict[Tile, Tile]:
    """For each tile, the next one on the way to `end`."""
    following, frontier = {end: end}, [end]
    for tile in frontier:
        for neighbour in neighbours(tile):
            if neighbour in floor and neighbour not in following:
                following[neighbour] = tile
                frontier.append(neighbour)
    return following
