"""Nested dicts, tuples and lists of tensors: the form of observations and recurrent state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

Tree: TypeAlias = Any


def map_named(fn: Callable[..., Any], name: str, tree: Tree, *others: Tree) -> Tree:
    """Apply `fn(leaf_name, leaf, *other_leaves)`. Leaves are named like `obs.image`, `state[0]`."""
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
    return map_named(lambda _, *leaves: fn(*leaves), "", tree, *others)


def named_leaves(name: str, tree: Tree) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_named(found.__setitem__, name, tree)
    return found


def leaves(tree: Tree) -> list[Any]:
    return list(named_leaves("", tree).values())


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
    return len(leaves(tree)[0])
