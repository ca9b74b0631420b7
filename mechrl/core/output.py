"""What an agent returns at each step, and how to read that off a network's return value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, distributions

from mechrl.core import tree
from mechrl.core.errors import UnknownNameError
from mechrl.core.tree import Tree

OUTPUT_NAMES = ("logits", "probs", "q", "action", "mean", "std", "log_std", "value", "state")


@dataclass(frozen=True, eq=False)
class Output:
    """One step of an agent, for a batch. What the agent does not compute is None.

    `action` is the greedy action. `mean` and `std` describe a continuous policy's Gaussian before
    it is clipped or squashed. `cache` holds the sites that the run was asked to read.
    """

    logits: Float[Tensor, "batch *parts action"] | None = None
    q: Float[Tensor, "batch action"] | None = None
    action: Shaped[Tensor, "batch *parts"] | None = None
    value: Float[Tensor, " batch"] | None = None
    state: Tree = None
    mean: Float[Tensor, "batch *parts"] | None = None
    std: Float[Tensor, "batch *parts"] | None = None
    cache: Mapping[str, Tensor] | None = None

    @property
    def scores(self) -> Float[Tensor, "batch *parts action"] | None:
        """What a discrete agent ranks its actions by: logits, or else Q-values."""
        return self.q if self.logits is None else self.logits

    def parts(self) -> dict[str, Tree]:
        return {name: part for name, part in vars(self).items() if part is not None}

    def with_parts(self, **parts: Tree) -> "Output":
        """As `dataclasses.replace`, but quick enough to call several times in every pass."""
        other = object.__new__(Output)
        vars(other).update(vars(self), **parts)
        return other

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Output":
        return Output(**tree.map_leaves(fn, self.parts()))

    def __getitem__(self, rows: Any) -> "Output":
        return self.map(lambda part: part[rows])

    @staticmethod
    def concatenate(outputs: Sequence["Output"]) -> "Output":
        return Output(**tree.concatenate([output.parts() for output in outputs]))


_NOTHING = Output()


def read_output(returned: Any, names: Sequence[str | None] | None) -> Output:
    """Name the things that a network returned. A name of None skips its item."""
    if isinstance(returned, Output):
        return returned
    parts: dict[str, Any] = {}
    for name, item in _name_items(returned, names).items():
        if isinstance(item, distributions.Distribution):
            parts |= _read_distribution(item)
        elif name == "probs":
            parts["logits"] = item.clamp_min(torch.finfo(item.dtype).tiny).log()
        elif name == "log_std":
            parts["std"] = item.exp()
        else:
            parts[name] = item
    return _NOTHING.with_parts(**parts)


def _name_items(returned: Any, names: Sequence[str | None] | None) -> dict[str, Any]:
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if isinstance(returned, Mapping):
        if names is None and any(name in returned for name in OUTPUT_NAMES):
            return {name: returned[name] for name in OUTPUT_NAMES if name in returned}
        if names is not None and all(name in returned for name in filter(None, names)):
            return {name: returned[name] for name in filter(None, names)}
        for key, name in zip(returned, names or (), strict=False):
            if key in OUTPUT_NAMES and name in returned and name != key:
                raise ValueError(f"outputs= goes by position, and would take {key!r} for {name!r}.")
        returned = tuple(returned.values())
    items = returned if isinstance(returned, tuple | list) else (returned,)
    names = ("logits",) if names is None and len(items) == 1 else names
    if names is None or len(names) != len(items):
        raise ValueError(
            f"The network returns {len(items)} item(s), but outputs= names {len(names or ())}. "
            "Name each in order, as in outputs=('logits', 'value'), with None for one to skip."
        )
    for name in names:
        if name is not None and name not in OUTPUT_NAMES:
            raise UnknownNameError("output", name, OUTPUT_NAMES)
    return {name: item for name, item in zip(names, items, strict=True) if name is not None}


def _read_distribution(policy: distributions.Distribution) -> dict[str, Tensor]:
    if isinstance(policy, distributions.Independent):
        return _read_distribution(policy.base_dist)
    if isinstance(policy, distributions.Categorical | distributions.Bernoulli):
        return {"logits": policy.logits}
    if isinstance(policy, distributions.Normal):
        return {"mean": policy.loc, "std": policy.scale}
    raise TypeError(
        f"The network returns a {type(policy).__name__}; Categorical, Bernoulli and Normal can be "
        "read. Pass a step= that returns its logits, or its greedy action."
    )
