"""What an agent is called with, and the context that edits and targets may ask for."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.output import Output
from mechrl.core.tree import Tree


@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch of situations: observations with their recurrent state, legal actions and time.

    `episode` is set only while an agent plays, when the batch holds whichever episodes are running.
    """

    obs: Tree
    state: Tree = None
    mask: Bool[Tensor, "batch choice"] | None = None
    step: Int[Tensor, " batch"] | None = None
    episode: Int[Tensor, " batch"] | None = None

    def __len__(self) -> int:
        return tree.row_count(self.obs)

    def __getitem__(self, rows: Any) -> "Inputs":
        return Inputs(*(tree.take(getattr(self, field.name), rows) for field in fields(self)))


@dataclass(frozen=True, eq=False)
class Context:
    """Where the rows of a tensor come from, for an edit or a target that takes a second argument.

    Engines repeat, reorder and skip rows. `rows` gives each one's index in the caller's batch, and
    the properties below are already aligned with it.
    """

    source: Inputs
    rows: Int[Tensor, " batch"]
    read_unedited: Callable[[tuple[str, ...]], Output]
    name: str = ""

    @property
    def obs(self) -> Tree:
        return tree.take(self.source.obs, self.rows)

    @property
    def step(self) -> Int[Tensor, " batch"]:
        """Each row's step in its episode, counted from 0."""
        if self.source.step is None:
            raise ValueError(
                "This edit or target depends on the step, which bare observations do not have. "
                "Pass rollout[rows], or mechrl.Inputs(obs, state, step=...)."
            )
        return self.source.step[self.rows]

    @property
    def episode(self) -> Int[Tensor, " batch"]:
        """Each row's episode, while the agent plays."""
        if self.source.episode is None:
            raise ValueError("context.episode is set only while the agent plays.")
        return self.source.episode[self.rows]

    @property
    def baseline(self) -> Output:
        """Each row's output without the intervention."""
        return self.read_unedited(())[self.rows]


def wants_second_argument(fn: Callable[..., Any]) -> bool:
    """Whether `fn` needs two arguments. One with a default, as in `lambda x, i=i`, is its own."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except ValueError:  # Built-in functions such as torch.relu have no signature.
        return False
    required = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
    return len(required) > 1


def as_tensor(values: Any) -> Tensor:
    # torch refuses negative strides and warns on read-only arrays; np.require copies only those.
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def conform(name: str, given: Tree, example: Tree, device: torch.device) -> Tree:
    """`given` as tensors on `device`, in the structure of `example`, or an error that says why not.

    Dictionary entries that the example lacks are dropped.
    """
    if isinstance(given, Tensor) and isinstance(example, Tensor):
        return _conform_leaf(name, given, example, device)
    if isinstance(example, Mapping):
        missing = [key for key in example if not isinstance(given, Mapping) or key not in given]
        if missing:
            raise ValueError(f"The agent expects {name} to be a dict with the keys {missing}.")
        return {key: conform(f"{name}.{key}", given[key], example[key], device) for key in example}
    if isinstance(example, tuple | list):
        if not isinstance(given, tuple | list) or len(given) != len(example):
            raise ValueError(f"The agent expects {name} to be a tuple of {len(example)} items.")
        pairs = enumerate(zip(given, example, strict=True))
        parts = [conform(f"{name}[{position}]", *pair, device) for position, pair in pairs]
        return getattr(example, "_make", type(example))(parts)
    if isinstance(given, Mapping):
        raise ValueError(
            f"The agent expects {name} to be one array, but got a dict: {list(given)}."
        )
    return _conform_leaf(name, as_tensor(given), example, device)


def _conform_leaf(name: str, given: Tensor, example: Tensor, device: torch.device) -> Tensor:
    row_shape = example.shape[1:]
    if given.ndim == 0 or given.shape[1:] != row_shape:
        hint = " Add a batch axis, as in x[None]." if given.shape == row_shape else ""
        expected = ", ".join(["batch", *map(str, row_shape)])
        what = "observation" if name.startswith("obs") else "recurrent state"
        raise ValueError(
            f"Wrong {what} shape: the agent expects {name} of shape ({expected}), but got "
            f"{tuple(given.shape)}.{hint}"
        )
    if example.is_floating_point() or not given.is_floating_point():
        return given.to(device, example.dtype)
    # Fractional pixels, as a perturbation makes, must not be rounded back to integers.
    return given.to(device, torch.get_default_dtype())
