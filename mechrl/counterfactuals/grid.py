"""Changes to MiniGrid tasks and the maze. A tile is (x, y), counted from the top left.

A game of your own takes these too if it has the methods of `Board`.
"""

from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.counterfactuals.changes import Change, named

Tile: TypeAlias = tuple[int, int]


@runtime_checkable
class Board(Protocol):
    def objects(self) -> dict[str, Tile | None]:
        """Where each object is, or None if it is not there now."""

    def free_tiles(self) -> list[Tile]:
        """Where an object may be put."""

    def place(self, name: str, at: Tile | None) -> None:
        """Put an object on a tile or take it away, or raise `NotApplicableError`."""


def move(name: Any, to: Tile | None = None, *, by: Tile | None = None) -> Change:
    """Move an object to a tile, or by (dx, dy). With neither, it goes to a random free tile."""
    if to is not None and by is not None:
        raise ValueError("Pass to= or by=, not both.")

    def write(game: Any, rng: np.random.Generator) -> None:
        board = _board(game, name)
        x, y = _where(board, name)
        board.place(str(name), _tile(board, to if by is None else (x + by[0], y + by[1]), rng))

    return Change(named("move", name, to=to, by=by), write)


def add(name: str, at: Tile | str | None = None) -> Change:
    """Add an object on a tile, by default a random free one. The maze's trail takes a goal's name."""

    def write(game: Any, rng: np.random.Generator) -> None:
        board = _board(game, name, adds=True)
        if not isinstance(board, _MiniGrid) and board.objects()[name] is not None:
            raise NotApplicableError(f"The {name} is there already.")
        board.place(name, _where(board, at) if isinstance(at, str) else _tile(board, at, rng))

    return Change(named("add", name, at=at), write)


def remove(name: Any) -> Change:
    """Remove an object. In MiniGrid, `name` may be a tile, to pick one of several."""

    def write(game: Any) -> None:
        board = _board(game, name)
        _where(board, str(name))
        board.place(str(name), None)

    return Change(named("remove", name), write)


def _board(game: Any, name: Any, adds: bool = False) -> Board:
    if hasattr(game, "gen_obs"):
        return _MiniGrid(game, name, adds)
    if not isinstance(game, Board):
        raise ValueError(
            f"{type(game).__name__} is not a grid of objects. Give it the methods objects, free_tiles "
            "and place, or write a Change of your own."
        )
    if name not in game.objects():
        raise UnknownNameError("object", name, game.objects())
    return game


def _where(board: Board, name: str) -> Tile:
    objects = board.objects()
    if str(name) not in objects:
        raise UnknownNameError("object", name, objects)
    if (tile := objects[str(name)]) is None:
        raise NotApplicableError(f"There is no {name} in this state.")
    return tile


def _tile(board: Board, given: Any, rng: np.random.Generator) -> Tile:
    if given is not None:
        if np.shape(given) != (2,):
            raise ValueError(f"A tile is (x, y), but got {given!r}.")
        return int(given[0]), int(given[1])
    if not (free := board.free_tiles()):
        raise NotApplicableError("No tile is free.")
    return free[rng.integers(len(free))]


class _MiniGrid:
    """The one object that a change names: "agent", a kind, a colour and a kind, or a tile."""

    def __init__(self, game: Any, name: Any, adds: bool) -> None:
        self._game, self._name, self._thing = game, str(name), None
        self._tiles = [(x, y) for y in range(game.height) for x in range(game.width)]
        self._agent = int(game.agent_pos[0]), int(game.agent_pos[1])
        self._at: Tile | None = None
        if name == "agent" and not adds:
            self._at = self._agent
        elif adds:
            self._thing = _new(name)
        elif found := self._find(name):
            self._at, self._thing = found, game.grid.get(*found)

    def _find(self, name: Any) -> Tile | None:
        if isinstance(name, str):
            _new(name)
        cells = zip(self._tiles, self._game.grid.grid, strict=True)
        found = [at for at, x in cells if x and name in (at, x.type, f"{x.color} {x.type}")]
        if len(found) > 1:
            raise NotApplicableError(f"{name!r} is at {found}. Add its colour, or give its tile.")
        return found[0] if found else None

    def objects(self) -> dict[str, Tile | None]:
        return {self._name: self._at}

    def free_tiles(self) -> list[Tile]:
        return [at for at in self._tiles if self._game.grid.get(*at) is None and at != self._agent]

    def place(self, name: str, at: Tile | None) -> None:
        game, thing = self._game, self._thing
        if at is not None and at not in self.free_tiles():
            raise NotApplicableError(f"The tile {at} is not free.")
        if thing is None:
            if at is None:
                raise ValueError("The agent can be moved, but not removed.")
            game.agent_pos = at
            return
        if self._at is not None:
            game.grid.set(*self._at, None)
        if at is not None:
            game.put_obj(thing, *at)
        elif thing in getattr(game, "obstacles", ()):  # Or its next move would bring it back.
            game.obstacles.remove(thing)


def _new(name: str) -> Any:
    from minigrid.core import world_object
    from minigrid.core.constants import COLOR_NAMES

    kinds = ("ball", "box", "door", "floor", "goal", "key", "lava", "wall")
    colour, _, kind = name.rpartition(" ")
    if kind not in kinds:
        raise UnknownNameError("kind of object", kind, kinds)
    if colour and colour not in COLOR_NAMES:
        raise UnknownNameError("colour", colour, COLOR_NAMES)
    make = getattr(world_object, kind.title())
    thing = make("blue") if kind in ("box", "door") else make()
    thing.color = colour or thing.color
    return thing
