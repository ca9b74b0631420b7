"""Labels for the steps of a rollout. A label that does not exist at some step is NaN."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import wants_second_argument
from mechrl.core.tree import Tree
from mechrl.rollouts.environments import Env, plain_name
from mechrl.rollouts.games import OBSERVATION_NAMES, ready_made_labels
from mechrl.rollouts.particles import particle_labels

# Given the environment, its latest info and its latest observation.
Labeller: TypeAlias = Callable[[Env, Mapping[str, Any], Any], Mapping[str, Any]]
ConceptSource: TypeAlias = (
    Callable[..., Mapping[str, Any]] | Mapping[str, Callable[..., Any]] | None
)

# Beyond this a vector is a flattened picture or memory dump, not a list of concepts.
MAX_OBSERVATION_ENTRIES = 64
KNOWN_ONLY_AFTERWARDS = ("return_to_go", "time_to_end")


def make_labeller(env: Env, concepts: ConceptSource) -> Labeller | None:
    """The game's ready-made labels and the user's, whose functions take `(env)` or `(env, info)`."""
    readers = [] if (ready_made := _ready_made(env)) is None else [with_info(ready_made)]
    if isinstance(concepts, Mapping):
        named = {name: with_info(read) for name, read in concepts.items()}
        readers.append(lambda env, info: {name: read(env, info) for name, read in named.items()})
    elif concepts is not None:
        readers.append(with_info(concepts))

    def label(env: Env, info: Mapping[str, Any], _: Any) -> Mapping[str, Any]:
        labels: dict[str, Any] = {}
        for read in readers:
            labels.update(read(env, info))
        return labels

    return label if readers else None


def measurer(env: Env, measure: str | Callable[..., Any]) -> Labeller:
    """One label: a function's, or a concept that is ready-made or an entry of the observation."""
    if callable(measure):
        read = with_info(measure)
        return lambda env, info, _: {"measure": read(env, info)}
    ready_made = _ready_made(env) or (lambda _: {})

    @cache
    def entries() -> dict[str, tuple[str, int]]:
        samples = tree.map_leaves(np.asarray, create_empty_array(env.observation_space))
        return entry_names(samples, plain_name(env))

    def label(env: Env, _: Any, obs: Any) -> Mapping[str, Any]:
        labels = ready_made(env)
        if measure in labels:
            return {measure: labels[measure]}
        if measure not in entries():
            remedy = "A function of (env) or (env, info) works too."
            raise UnknownNameError("concept", measure, [*labels, *entries()], remedy)
        leaf, entry = entries()[measure]
        return {measure: tree.named_leaves("obs", obs)[leaf][entry]}

    return label


def _ready_made(env: Env) -> Callable[[Env], dict[str, Any]] | None:
    return ready_made_labels(env) or particle_labels(env)


def with_info(read: Callable[..., Any]) -> Callable[[Env, Mapping[str, Any]], Any]:
    if not callable(read):
        raise TypeError(f"A concept is a function of (env) or (env, info), but got {read!r}.")
    return read if wants_second_argument(read) else lambda env, _: read(env)


def entry_names(obs: Tree, env_id: str) -> dict[str, tuple[str, int]]:
    """A concept for each entry of the vectors in an observation: its leaf and its position there."""
    names = {}
    for leaf, values in tree.named_leaves("obs", obs).items():
        if len(values.shape) == 2 and values.shape[1] <= MAX_OBSERVATION_ENTRIES:
            known = OBSERVATION_NAMES.get(env_id.partition("-v")[0], ())
            is_known = leaf == "obs" and len(known) == values.shape[1]
            for entry in range(values.shape[1]):
                names[known[entry] if is_known else f"{leaf}[{entry}]"] = (leaf, entry)
    return names


def sum_to_end(
    values: Shaped[Tensor, " step"],
    episode: Int[Tensor, " step"],
    step: Int[Tensor, " step"],
    ended: Bool[Tensor, " step"],
) -> Float[Tensor, " step"]:
    """The sum of `values` from each step to its episode's end; NaN unless all of that is here."""
    order = time_order(episode, step)
    lengths = episode[order].unique_consecutive(return_counts=True)[1]
    last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
    ordered = values[order].double()
    running = ordered.cumsum(0)
    is_whole = step[order][last] - step[order] == last - torch.arange(len(last))
    sums = (running[last] - running + ordered).where(ended[order][last] & is_whole, torch.nan)
    return torch.empty_like(sums).index_copy_(0, order, sums).float()


def future(
    values: Shaped[Tensor, "step *label"],
    episode: Int[Tensor, " step"],
    step: Int[Tensor, " step"],
    ahead: int,
) -> Float[Tensor, "step *label"]:
    """Each row's value `ahead` steps later in its own episode; NaN where no row has that step."""
    span = int(step.max()) + abs(ahead) + 1
    keys = episode.unique(return_inverse=True)[1] * span + step
    ordered, order = keys.sort()
    found = torch.searchsorted(ordered, keys + ahead).clamp_max(len(keys) - 1)
    later = values[order[found]].to(torch.promote_types(values.dtype, torch.float32))
    later[ordered[found] != keys + ahead] = torch.nan
    return later


def time_order(episode: Int[Tensor, " step"], step: Int[Tensor, " step"]) -> Int[Tensor, " step"]:
    """The rows sorted by episode, then by step."""
    by_step = step.argsort(stable=True)
    return by_step[episode[by_step].argsort(stable=True)]
