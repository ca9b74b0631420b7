"""Saving an environment in mid-episode, and bringing it or a copy of it back there exactly."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import zip_longest
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mechrl.core import tree
from mechrl.core.tree import Tree
from mechrl.rollouts.emulator import EmulatorState
from mechrl.rollouts.outside import NEVER_COPIED, Outside, outside_state
from mechrl.rollouts.rehearsal import rehearse
from mechrl.rollouts.replayable import COPYABLE_GAMES, History, InexactError, Replayable

# An emulator is slow and known to be exact, so only its wrappers are in doubt.
STEPS_REHEARSED, EMULATOR_STEPS_REHEARSED = 200, 16
HOLD_THE_NEXT_LAYER = ("env", "aec_env", "game")
TRUSTED_CODE = (
    *COPYABLE_GAMES,
    *("gymnasium.wrappers.", "pettingzoo.utils.", "stable_baselines3.common.", "mechrl."),
)
DRAWS_FROM_THE_GLOBAL_GENERATOR = "StochasticActionWrapper"
# These say how a copy was made or is shown, so each copy keeps its own.
SETUP = frozenset(
    {"render", "render_mode", "metadata", "spec", "_cached_spec", "_saved_kwargs"}
    | {"_ezpickle_args", "_ezpickle_kwargs"}
)
PLAIN = frozenset({str, int, float, bool, bytes, tuple, list, dict, type(None)})
UNCOPYABLE = (TypeError, ValueError, AttributeError, pickle.PicklingError)
# A restore asks the same about hundreds of attributes.
_by_type: Callable[[Any], Callable[[type], bool]] = lru_cache(maxsize=1024)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A moment of an environment. It lives in memory, and may be restored any number of times."""

    kind: tuple[str, ...]
    attributes: bytes = field(repr=False)
    shared: list[Any] = field(repr=False)
    emulator: EmulatorState | None = field(repr=False)
    history: History | None = field(repr=False)
    obs: Any = field(repr=False)
    state: Tree = field(repr=False)
    outside: Outside | None = field(default=None, repr=False)


def snapshot(env: Any, obs: Any = None, state: Tree = None, *, verify: bool = True) -> Snapshot:
    """Save a Gymnasium or PettingZoo environment with its wrappers and random generators.

    `obs`, the latest observation, and `state`, the agent's memory, are kept for `restore` to hand back.

    With `verify`, an environment whose code is not all known to copy exactly is played on before and
    after a restore, and `InexactError` is raised if the two differ. `restore` then raises it too, if a
    closure, global or class attribute that the code uses has changed.
    """
    layers = _saved_layers(env)
    bottom, file = layers[-1], io.BytesIO()
    replays = isinstance(bottom, Replayable)
    writer = _Writer(file, layers)
    try:
        copied = layers[: len(layers) - replays]
        writer.dump([(_state_of(x), [each.np_random for each in _spaces(x)]) for x in copied])
    except UNCOPYABLE as error:
        raise InexactError(f"{_name(env)} cannot be copied: {error}. {_REMEDY}") from error
    saved = Snapshot(
        _kind(env),
        file.getvalue(),
        writer.shared,
        EmulatorState.of(bottom) if hasattr(bottom, "ale") else None,
        bottom.history if replays else None,
        *_copied((obs, state)),
    )
    if verify:
        outside = outside_state(layers_of(env), saved.shared)
        if outside or not all(map(_is_trusted, layers_of(env))):
            saved = replace(saved, outside=outside)
            _require_same_play(env, saved)
    return saved


def restore(env: Any, saved: Snapshot) -> tuple[Any, Tree]:
    """Put `env`, or another made the same way, back. Returns the `(obs, state)` that were saved.

    The environment's attributes become fresh copies, so look them up again afterwards.
    """
    if not isinstance(saved, Snapshot):
        raise TypeError(f"restore() takes what mechrl.snapshot returned, but got {saved!r}.")
    if _kind(env) != saved.kind:
        raise ValueError(
            f"This snapshot is of {' > '.join(saved.kind)}, so it does not fit "
            f"{' > '.join(_kind(env))}. Make both environments in the same way."
        )
    _require_same_outside(env, saved)
    layers = _saved_layers(env)
    if saved.history is not None:
        layers[-1].replay(saved.history)
    loaded = _Reader(saved, layers).load()
    for layer, (attributes, generators) in zip(layers, loaded, strict=False):
        own = vars(layer)
        kept = {name: value for name, value in own.items() if _stays(name, value)}
        own.clear()
        own.update(attributes | kept)
        for space, generator in zip(_spaces(layer), generators, strict=False):
            space._np_random = generator
    if saved.emulator is not None:
        saved.emulator.load(layers[-1])
    return _copied((saved.obs, saved.state))


def layers_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the game."""
    if isinstance(env, gym.vector.VectorEnv) or not _is_environment(type(env)):
        raise TypeError(
            f"Expected one Gymnasium or PettingZoo environment, but got {type(env).__name__}. "
            "Make one with mechrl.make_env(id)."
        )
    layers = [env]
    for layer in layers:
        for inner in map(vars(layer).get, HOLD_THE_NEXT_LAYER):
            if inner is not None and _is_environment(type(inner)):
                layers.append(inner)
                break
    return layers


def game_state(env: Any) -> bytes | None:
    """The game's own attributes, to tell whether two moments differ. None if they do not tell."""
    layers = layers_of(env)
    if hasattr(layers[-1], "ale"):
        return layers[-1].ale.cloneState().serialize()
    return _as_bytes(_state_of(layers[-1]), layers)


def game_attributes(env: Any) -> dict[str, bytes | None]:
    """`game_state`, attribute by attribute."""
    layers = layers_of(env)
    return {name: _as_bytes(value, layers) for name, value in _state_of(layers[-1]).items()}


def _as_bytes(value: Any, layers: list[Any]) -> bytes | None:
    file = io.BytesIO()
    writer = _Writer(file, layers)
    writer.fast = True  # Equal values then give equal bytes, whichever of them are one object.
    try:
        writer.dump(value)
    except (*UNCOPYABLE, RecursionError):
        return None
    return file.getvalue()


_REMEDY = (
    "Keep its state in plain attributes and draw from self.np_random, or have it replayed from its "
    "seed: make it with mechrl.make_env(id), or wrap all of it in mechrl.Replayable."
)


@_by_type
def _is_environment(kind: type) -> bool:
    families = ("gymnasium.core", "pettingzoo.utils.env")
    return any(base.__module__ in families for base in kind.__mro__)


def _saved_layers(env: Any) -> list[Any]:
    """What lies beneath a `Replayable` is brought back by replaying."""
    layers = layers_of(env)
    replays = [isinstance(layer, Replayable) for layer in layers]
    return layers[: replays.index(True) + 1] if any(replays) else layers


def _name(env: Any) -> str:
    game = layers_of(env)[-1]
    return getattr(vars(game).get("spec"), "id", type(game).__name__)


def _kind(env: Any) -> tuple[str, ...]:
    *wrappers, game = layers_of(env)
    name = _name(env)
    if hasattr(game, "ale"):
        name += f" ({game._game}, sticky {game.ale.getFloat('repeat_action_probability'):g})"
    if hasattr(game, "possible_agents"):
        name += f" ({type(game).__module__}, {', '.join(map(str, game.possible_agents))})"
    else:
        name += f" {env.observation_space.shape or ''}"
    return (*(type(wrapper).__name__ for wrapper in wrappers), name.strip())


def _stays(name: str, value: Any) -> bool:
    """Code, spaces, windows and the emulator belong to one copy of the environment."""
    return name in SETUP or _is_per_copy(type(value))


@_by_type
def _is_per_copy(kind: type) -> bool:
    is_handle = kind.__module__.startswith("pygame") or kind.__name__ == "ALEInterface"
    return is_handle or issubclass(kind, FunctionType | gym.Space)


def _state_of(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if not _stays(name, value)}


def _spaces(layer: Any) -> list[gym.Space[Any]]:
    """The spaces that a layer may draw from, each with a generator of its own."""

    def parts(space: gym.Space[Any]) -> Iterator[gym.Space[Any]]:
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            for part in space.values() if isinstance(space, gym.spaces.Dict) else space:
                yield from parts(part)
        else:
            yield space

    held = {**vars(type(layer)), **vars(layer)}
    names = sorted(name for name, value in held.items() if isinstance(value, gym.Space))
    return [part for name in names for part in parts(held[name])]


class _Writer(pickle.Pickler):
    """Refers to the layers by their place, and shares code and spaces instead of copying them."""

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self._places = {id(layer): -1 - place for place, layer in enumerate(layers)}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in PLAIN:  # Most of the values, so they are let through first.
            return None
        if isinstance(value, NEVER_COPIED) and id(value) not in self._places:
            self._places[id(value)] = len(self.shared)
            self.shared.append(value)
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, gym.utils.EzPickle):
            raise TypeError(f"a copy of its {type(value).__name__} would start afresh")
        if type(value) is np.random.PCG64:  # Its own way first draws a seed from the system.
            return np.random.PCG64, (value.seed_seq,), value.state
        base = value.base if type(value) is np.ndarray and not self.fast else None
        if type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject:
            # A view stays one, so that a write to it still shows in its array.
            offset = value.ctypes.data - base.ctypes.data
            return np.ndarray, (value.shape, value.dtype, base, offset, value.strides)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, saved: Snapshot, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(saved.attributes))
        self._objects = [*saved.shared, *reversed(layers)]

    def persistent_load(self, place: int) -> Any:
        return self._objects[place]


def _copied(values: Tree) -> Tree:
    return tree.map_leaves(
        lambda leaf: leaf.detach().clone() if torch.is_tensor(leaf) else copy.deepcopy(leaf), values
    )


def _is_trusted(layer: Any) -> bool:
    """A user's function may keep state of its own, in a closure or a global."""
    code = [type(layer), *(x for x in vars(layer).values() if callable(x))]
    return type(layer).__name__ != DRAWS_FROM_THE_GLOBAL_GENERATOR and all(
        str(getattr(each, "__module__", "")).startswith(TRUSTED_CODE) for each in code
    )


def _require_same_outside(env: Any, saved: Snapshot) -> None:
    if saved.outside is None:
        return
    for then, now in zip_longest(saved.outside, outside_state(layers_of(env), saved.shared)):
        if then != now:
            raise InexactError(
                f"{_name(env)} uses {(then or now)[0]}, which a snapshot cannot hold, and which "
                "has changed or belongs to another copy. Keep state in plain attributes, or pass "
                "verify=False if it has no effect on play. The environment needs a reset."
            )


def _require_same_play(env: Any, saved: Snapshot) -> None:
    steps, plays = STEPS_REHEARSED if saved.emulator is None else EMULATOR_STEPS_REHEARSED, []
    for _ in range(2):
        plays.append(rehearse(env, steps))
        restore(env, saved)
    if plays[0] != plays[1]:
        raise InexactError(
            f"{_name(env)} plays out differently after a restore, so some of its state is out of "
            "reach: in a global random generator, say, or compiled code. It has been stepped, and "
            f"needs a reset. {_REMEDY}"
        )
