"""Nested dicts, tuples and lists of tensors: the form of observations and recurrent state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Tree: TypeAlias = Any


def map_named(fn: Callable[..., Any], name: str, tree: Tree, *others: Tree) -> Tree:
    """Apply `fn(leaf_name, leaf, *other_leaves)`. Leaves are named like `obs.image`, `state[0]`."""
    if isinstance(tree, Tensor):  # First, since asking whether it is a Mapping is slow.
        return fn(name, tree, *others)
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        return {
            key: map_named(fn, f"{name}.{key}", branch, *(other[key] for other in others))
            for key, branch in tree.items()
        }
    if isinstance(tree, tuple | list):
        branches = [
            map_named(fn, f"{name}[{position}]", *branch)
            for position, branch in enumerate(zip(tree, *others, strict=True))
        ]
        return getattr(tree, "_make", type(tree))(branches)
    return fn(name, tree, *others)


def map_leaves(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, Tensor):
        return fn(tree, *others)
    return map_named(lambda _, *leaves: fn(*leaves), "", tree, *others)


def named_leaves(name: str, tree: Tree) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_named(found.__setitem__, name, tree)
    return found


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    if tree is None:
        return []
    return leaves(list(tree.values())) if isinstance(tree, Mapping) else [tree]


def take(tree: Tree, rows: Any) -> Tree:
    return map_leaves(lambda leaf: leaf[rows], tree)


def to(tree: Tree, device: torch.device | str) -> Tree:
    return map_leaves(lambda leaf: leaf.to(device), tree)


def concatenate(trees: Sequence[Tree]) -> Tree:
    return map_leaves(lambda *parts: torch.cat(parts), *trees)


def repeat(row: Tree, count: int) -> Tree:
    """A batch of `count` views of one row."""
    return map_leaves(lambda leaf: leaf.expand(count, *leaf.shape), row)


def row_count(tree: Tree) -> int:
    first = leaves(tree)[0]
    return first.shape[0] if isinstance(first, Tensor) else len(first)  # len() is slow on a tensor.
