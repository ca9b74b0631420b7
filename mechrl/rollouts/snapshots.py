"""Saving an environment in mid-episode, and bringing it or a copy of it back there exactly."""

import copy
import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import torch

from mechrl.core import tree
from mechrl.core.tree import Tree
from mechrl.rollouts.emulator import EmulatorState
from mechrl.rollouts.replayable import (
    COPYABLE_GAMES,
    History,
    InexactError,
    Replayable,
    checksum,
)

STEPS_REHEARSED = 16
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
UNCOPYABLE = (TypeError, ValueError, AttributeError, pickle.PicklingError)
NEVER_COPIED = (FunctionType, ModuleType, type, gym.Space, torch.nn.Module)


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


def snapshot(env: Any, obs: Any = None, state: Tree = None, *, verify: bool = True) -> Snapshot:
    """Save a Gymnasium or PettingZoo environment with its wrappers and random generators.

    Args:
        obs: The latest observation, for `restore` to hand back.
        state: The agent's memory, likewise.
        verify: If any of the environment's code is not known to copy exactly, play a few steps
            before and after a restore, and raise `InexactError` if they differ.
    """
    layers = _saved_layers(env)
    bottom, file = layers[-1], io.BytesIO()
    replays = isinstance(bottom, Replayable)
    writer = _Writer(file, layers)
    try:
        writer.dump([_attributes(layer) for layer in layers[: len(layers) - replays]])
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
    if verify and not all(map(_is_trusted, layers_of(env))):
        _rehearse(env, saved)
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
    layers = _saved_layers(env)
    if saved.history is not None:
        layers[-1].replay(saved.history)
    loaded = _Reader(saved, layers).load()
    for layer, (attributes, generators) in zip(layers, loaded, strict=False):
        own = vars(layer)
        kept = {name: value for name, value in own.items() if _stays(name, value)}
        own.clear()
        own.update(attributes | kept)
        for name, generator in generators.items():
            own[name]._np_random = generator
    if saved.emulator is not None:
        saved.emulator.load(layers[-1])
    return _copied((saved.obs, saved.state))


def layers_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the game."""
    if isinstance(env, gym.vector.VectorEnv) or not _is_environment(env):
        raise TypeError(
            f"Expected one Gymnasium or PettingZoo environment, but got {type(env).__name__}. "
            "Make one with mechrl.make_env(id)."
        )
    layers = [env]
    while inner := list(filter(_is_environment, map(vars(layers[-1]).get, HOLD_THE_NEXT_LAYER))):
        layers.append(inner[0])
    return layers


def game_state(env: Any) -> bytes | None:
    """The game's own attributes, to tell whether two moments differ. None if they do not tell."""
    layers, file = layers_of(env), io.BytesIO()
    if hasattr(layers[-1], "ale"):
        return layers[-1].ale.cloneState().serialize()
    writer = _Writer(file, layers)
    writer.fast = True  # Equal values then give equal bytes, whichever of them are one object.
    try:
        writer.dump(_attributes(layers[-1])[0])
    except (*UNCOPYABLE, RecursionError):
        return None
    return file.getvalue()


_REMEDY = (
    "Keep its state in plain attributes and draw from self.np_random, or have it replayed from its "
    "seed: make it with mechrl.make_env(id), or wrap all of it in mechrl.Replayable."
)


def _is_environment(candidate: Any) -> bool:
    families = ("gymnasium.core", "pettingzoo.utils.env")
    return any(kind.__module__ in families for kind in type(candidate).__mro__)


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
    return name in SETUP or isinstance(value, FunctionType | gym.Space) or _is_handle(value)


def _is_handle(value: Any) -> bool:
    kind = type(value)
    return kind.__module__.startswith("pygame") or kind.__name__ == "ALEInterface"


def _attributes(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A layer's state, and the generators of its spaces."""
    own = vars(layer).items()
    return (
        {name: value for name, value in own if not _stays(name, value)},
        {name: space._np_random for name, space in own if isinstance(space, gym.Space)},
    )


class _Writer(pickle.Pickler):
    """Refers to the layers by their place, and shares code and spaces instead of copying them."""

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self._places = {id(layer): -1 - place for place, layer in enumerate(layers)}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, NEVER_COPIED) and id(value) not in self._places:
            self._places[id(value)] = len(self.shared)
            self.shared.append(value)
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, gym.utils.EzPickle):
            raise TypeError(f"a copy of its {type(value).__name__} would start afresh")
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


def _rehearse(env: Any, saved: Snapshot) -> None:
    plays = []
    for _ in range(2):
        plays.append([checksum(answer) for answer in _random_steps(env)])
        restore(env, saved)
    if plays[0] != plays[1]:
        raise InexactError(
            f"{_name(env)} plays out differently after a restore, so some of its state is out of "
            "reach: in a global, a closure or compiled code. It has been stepped, and needs a reset. "
            + _REMEDY
        )


def _random_steps(env: Any) -> Iterator[Any]:
    """What comes of the same random actions each time. A refusal is an outcome like any other."""
    spaces: dict[Any, Any] = {}

    def action(teammate: Any = None) -> Any:
        if teammate not in spaces:
            own = env.action_space if teammate is None else env.action_space(teammate)
            spaces[teammate] = copy.deepcopy(own)
            spaces[teammate].seed(len(spaces))
        return spaces[teammate].sample()

    for _ in range(STEPS_REHEARSED):
        try:
            if isinstance(env, gym.Env):
                answer = env.step(action())
            elif hasattr(env, "last"):
                env.step(action(env.agent_selection))
                answer = env.last()
            else:
                answer = env.step({teammate: action(teammate) for teammate in env.agents})
        except Exception as refusal:
            yield type(refusal).__name__
            continue
        yield answer[:4]
        if any(any(x.values()) if isinstance(x, Mapping) else x for x in answer[2:4]):
            return
