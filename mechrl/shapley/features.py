"""The features that share the credit: entries of the observation, groups of them, or concepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.files import Stored
from mechrl.core.tree import Tree
from mechrl.rollouts.action_names import action_names
from mechrl.rollouts.environments import EnvPool, EnvSource, plain_name
from mechrl.rollouts.games import OBSERVATION_NAMES
from mechrl.rollouts.rollout import Rollout

FeatureSource: TypeAlias = Mapping[str, Any] | Sequence[str] | str | None

MOST_FEATURES, MOST_ENTRIES = 256, 4096
REST = "other"
MOTION = ("x", "y", "vx", "vy")


@dataclass(frozen=True, eq=False)
class FeatureGroups(Stored):
    """Named features, and the one that `owner` gives each entry of a state's description.

    The entries are those of the flattened observation, or else each of `concepts` followed by a flag
    for its being missing. `actions` and `board` are what the environment says about itself.
    """

    names: tuple[str, ...]
    owner: Int[Tensor, " entry"]
    concepts: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    board: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    def of_concepts(self, states: Any) -> Float[Tensor, "row entry"]:
        if not isinstance(states, Rollout):
            raise ValueError(
                "These features are recorded concepts, so pass a rollout or rollout[rows]."
            )
        labels = torch.stack([states.concepts[name].float() for name in self.concepts], dim=1)
        return torch.stack([labels.nan_to_num(), labels.isnan()], dim=2).flatten(1)

    def shown(self, x: Float[Tensor, "row entry"]) -> Float[Tensor, "row feature"]:
        """Each feature's value, or NaN where it is a group or is missing."""
        owner = self.owner[::2] if self.concepts else self.owner
        x = x[:, ::2].masked_fill(x[:, 1::2] > 0, torch.nan) if self.concepts else x
        alone = owner.bincount(minlength=len(self))[owner] == 1
        return x.new_full((len(x), len(self)), torch.nan).index_copy_(1, owner[alone], x[:, alone])


def is_picture(agent: Agent) -> bool:
    """Whether the observation is a picture with too many entries for each to be a feature."""
    leaves = tree.leaves(agent.network.example.obs)
    return sum(map(torch.numel, leaves)) > MOST_FEATURES and any(leaf.ndim > 2 for leaf in leaves)


def flatten(obs: Tree) -> Float[Tensor, "row entry"]:
    x = torch.cat(
        [leaf.detach().cpu().reshape(len(leaf), -1).float() for leaf in tree.leaves(obs)], 1
    )
    if not x.isfinite().all():
        row = int(x.isfinite().all(1).byte().argmin())
        raise DivergedError(f"The observation in row {row} holds a NaN or an infinity.")
    return x


def unflatten(x: Float[Tensor, "row entry"], example: Tree) -> Tree:
    parts = iter(x.split([leaf[0].numel() for leaf in tree.leaves(example)], dim=1))
    return tree.map_leaves(lambda leaf: next(parts).reshape(-1, *leaf.shape[1:]).to(leaf), example)


def find_features(
    agent: Agent, states: Any, env: EnvSource, features: FeatureSource
) -> FeatureGroups:
    """`features=` as the user gave it, with the names that the environment offers."""
    example = tree.named_leaves("obs", agent.network.example.obs)
    shapes = {name: leaf.shape[1:] for name, leaf in example.items()}
    count = sum(shape.numel() for shape in shapes.values())
    known, actions, board = _offered_names(agent, states, env)
    if isinstance(features, str):
        features = _objects(states, features)
    if isinstance(features, Mapping) and _are_concepts(features, states, shapes, known):
        return _concept_groups(features, states, actions)
    if count > (MOST_ENTRIES if isinstance(features, Mapping) else MOST_FEATURES):
        raise NotApplicableError(
            f"The observation has {count:,} entries. Up to {MOST_FEATURES} can be features, or "
            f"{MOST_ENTRIES:,} in groups given by features={{name: entries}}. Describe a picture by "
            "recorded concepts, as in features='objects', or use mechrl.shapley.removal."
        )
    names = list(known) if len(known) == count else _plain_names(shapes)
    if isinstance(features, Mapping):
        return FeatureGroups(*_entry_groups(features, names, shapes), actions=actions)
    names = names if features is None else list(map(str, features))
    if len(set(names)) != count or len(names) != count:
        raise ValueError(
            f"As a list, features= names each of the observation's {count} entries once, but got "
            f"{names}. To group entries, pass a dict: {{name: entries}}."
        )
    layouts = [board, *(tuple(shape) for shape in shapes.values())]
    board = next((each for each in layouts if len(each) == 2 and np.prod(each) == count), ())
    return FeatureGroups(tuple(names), torch.arange(count), (), actions, board)


def offered_actions(agent: Agent, states: Any, env: EnvSource) -> tuple[str, ...]:
    return _offered_names(agent, states, env)[1]


def _offered_names(agent: Agent, states: Any, env: EnvSource) -> tuple[tuple[Any, ...], ...]:
    """The names of the features and of the actions, and the board's shape; any may be empty."""
    recorded = getattr(states, "settings", {})
    name = recorded.get("obs_of") or (agent.env if isinstance(agent.env, str) else "")
    # An id from a checkpoint may not be registered here, unless it has just been played.
    can_open = not isinstance(agent.env, str) or agent.env == recorded.get("env")
    own = agent.env if can_open else None
    source = env if env is not None else own or (name if "mechrl/" in name else None)
    if source is None:
        return OBSERVATION_NAMES.get(name.partition("-v")[0], ()), (), ()
    with EnvPool(agent, source, 1) as pool:
        world, name = pool.first.unwrapped, plain_name(pool.first)
        usual = OBSERVATION_NAMES.get(name.partition("-v")[0], ())
        known = getattr(world, "feature_names", usual) if name else ()
        return tuple(known), action_names(pool.first), tuple(getattr(world, "board_shape", ()))


def _plain_names(shapes: Mapping[str, torch.Size]) -> list[str]:
    return [
        f"{leaf}[{', '.join(map(str, place))}]" if place else leaf
        for leaf, shape in shapes.items()
        for place in np.ndindex(*shape)
    ]


def _objects(states: Any, word: str) -> dict[str, list[str]]:
    """A group for each thing whose position is recorded, and one for the labels that are left."""
    if word != "objects":
        raise UnknownNameError("set of features", word, ["objects"], "A dict or a list works too.")
    columns = getattr(states, "columns", {})
    groups: dict[str, list[str]] = {}
    for column, values in columns.items():
        name = column.removeprefix("concepts/")
        if name != column and len(values.shape) == 1:
            thing, _, measure = name.rpartition("_")
            groups.setdefault(thing if thing and measure in MOTION else REST, []).append(name)
    if not groups.keys() - {REST}:
        raise NotApplicableError(
            "features='objects' needs a rollout with concepts such as ball_x and ball_y. Record "
            "them with mechrl.record(..., concepts=)."
        )
    return dict(sorted(groups.items(), key=lambda group: group[0] == REST))


def _members(members: Any) -> Any:
    return [members] if isinstance(members, str | int) else members


def _words(members: Any) -> list[str]:
    listed = _members(members)
    return [x for x in listed if isinstance(x, str)] if isinstance(listed, list | tuple) else []


def _are_concepts(
    groups: Mapping[str, Any], states: Any, shapes: Mapping[str, Any], known: Sequence[str]
) -> bool:
    words = {word for members in groups.values() for word in _words(members)} - {*known, *shapes}
    return any(f"concepts/{word}" in getattr(states, "columns", {}) for word in words)


def _concept_groups(
    groups: Mapping[str, Any], states: Rollout, actions: tuple[str, ...]
) -> FeatureGroups:
    concepts, owner = [], []
    for number, (name, members) in enumerate(groups.items()):
        if not _words(members) or len(_words(members)) != len(_members(members)):
            raise ValueError(
                f"The feature {name!r} lists entries, and another lists concepts. Name the entries "
                "as rollout.concepts does."
            )
        for concept in _words(members):
            if states.concepts[concept].ndim != 1:
                raise ValueError(f"The concept {concept!r} has several numbers for each step.")
            concepts.append(concept)
            owner += [number, number]
    return FeatureGroups(tuple(map(str, groups)), torch.tensor(owner), tuple(concepts), actions)


def _entry_groups(
    groups: Mapping[str, Any], entries: Sequence[str], shapes: Mapping[str, torch.Size]
) -> tuple[tuple[str, ...], Tensor]:
    """Entries that no group claims form one more, so that the features cover the observation."""
    owner = torch.full((len(entries),), -1)
    parts = torch.arange(len(entries)).split([shape.numel() for shape in shapes.values()])
    by_name = {name: [place] for place, name in enumerate(entries)}
    by_name |= {leaf: part.tolist() for leaf, part in zip(shapes, parts, strict=True)}
    names = list(map(str, groups))
    for number, (name, members) in enumerate(groups.items()):
        places = _places(name, _members(members), by_name, len(entries))
        if (owner[places] >= 0).any():
            other = names[int(owner[places].max())]
            raise ValueError(f"The features {other!r} and {name!r} share an entry.")
        owner[places] = number
    if (owner < 0).any():
        if REST not in names:
            names.append(REST)
        owner[owner < 0] = names.index(REST)
    return tuple(names), owner


def _places(name: str, members: Any, by_name: Mapping[str, list[int]], count: int) -> Tensor:
    """The entries that some names, numbers, a slice or a mask pick out."""
    for word in _words(members):
        if word not in by_name:
            raise UnknownNameError("entry or concept", word, by_name)
    if _words(members):
        members = [at for x in members for at in (by_name[x] if isinstance(x, str) else [x])]
    try:
        index = members if isinstance(members, slice) else torch.as_tensor(members).flatten()
        places = torch.arange(count)[index]
    except (IndexError, TypeError, RuntimeError):
        places = torch.arange(0)
    if not len(places):
        raise ValueError(
            f"The feature {name!r} must pick some of the observation's {count} entries: by name, "
            "by number, or with a slice or a boolean mask."
        )
    return places
