"""Running a function under the rules, and collecting relevance at its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.step import tracking_gradients
from mechrl.core.tree import Tree
from mechrl.engine import kernels
from mechrl.engine.backward import VIEWS
from mechrl.engine.capture import METADATA, on_a_copy, tensors_in
from mechrl.engine.relevance.layers import Rules
from mechrl.engine.relevance.lineage import Kind
from mechrl.engine.relevance.operations import RULES, Call, Operations
from mechrl.engine.relevance.rewrites import REWRITES

_AUGMENTED = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow")}
# A convolution's result is channels-last, which `view` would refuse.
_FASTER = {view: kernels.FASTER[view] for view in VIEWS}


class NoRuleError(NotApplicableError):
    """Relevance would have to pass through an operation that has no rule."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self.operation = operation

    def __str__(self) -> str:
        return (
            f"LRP has no rule for the operation {self.operation!r}, which lies between the input "
            "and the target. Explain a target that comes before it or a site that comes after it, "
            "or use integrated_gradients, which needs no rules."
        )


@dataclass(frozen=True)
class Propagated:
    """Each row's `value` is its `relevance` in all, plus `leaked`, plus what constants absorbed.

    `relevance` is like the inputs, and `multipliers` like the offsets: relevance per unit of
    activation where they were added. `leaked` is what softmaxes did not pass on. `weights_met` has
    the `identity` of each weight tensor that a rule was applied to.
    """

    value: Float[Tensor, " batch"]
    relevance: Tree
    multipliers: Tree
    leaked: Float[Tensor, " batch"]
    weights_met: set[int]


def propagate(
    fn: Callable[..., Float[Tensor, " batch"]],
    inputs: Tree,
    rules: Rules | None = None,
    *,
    offsets: Tree = None,
    box: tuple[Tree, Tree] | None = None,
) -> Propagated:
    """Share each row of `fn(inputs)` out among `inputs`, a tree of floating-point tensors.

    Whatever else `fn` reads is a constant, like a weight or a bias.

    `offsets` are zeros that `fn(inputs, offsets)` adds to hidden tensors, to read relevance there.
    `box` is the lowest and highest inputs, for the box rule in the layers that read them first.
    """
    operations = Operations(rules or Rules())
    with torch.inference_mode(False), tracking_gradients():
        if box is not None:
            operations.bounds = iter(_first_layers_bounds(fn, box, offsets))
        value, sources = _run(fn, inputs, offsets, operations)
        label = operations.lineage[value]
        if label.unruled:
            raise NoRuleError(label.unruled)
        leaves = tree.leaves(sources)
        found, leaked = [None] * len(leaves), torch.zeros_like(value)
        if label.kind is not Kind.CONSTANT:
            found, leaked = _backward(value, leaves, operations.expansions * label.leaks)
    in_order = iter(found)
    relevance, multipliers = tree.map_leaves(lambda x: _or_zeros(next(in_order), x), sources)
    return Propagated(value.detach(), relevance, multipliers, leaked, operations.weights_met)


def _run(fn: Any, inputs: Tree, offsets: Tree, operations: Operations) -> tuple[Tensor, Tree]:
    sources = [
        tree.map_leaves(partial(operations.lineage.source, kind=kind), given)
        for given, kind in ((inputs, Kind.INPUT), (offsets, Kind.OFFSET))
    ]
    with _UnderRules(operations):
        value = fn(sources[0]) if offsets is None else fn(*sources)
    return operations.mixed(value), sources


def _first_layers_bounds(fn: Any, box: tuple[Tree, Tree], offsets: Tree) -> list[Any]:
    """The bounds as each first layer sees them, after the network's own preprocessing."""
    passes = [Operations(Rules()) for _ in box]
    for bound, operations in zip(box, passes, strict=True):
        _run(fn, bound, offsets, operations)
    bounds = list(zip(*(each.first_inputs for each in passes), strict=True))
    if all(torch.equal(*pair) for pair in bounds):
        raise NotApplicableError(
            "The box rule is for a linear or convolutional layer that reads the observation after "
            "at most shifting, scaling and clipping, and this network has none. Leave out box=."
        )
    return bounds


def _backward(
    value: Tensor, leaves: Sequence[Tensor], expansions: Sequence[tuple[Tensor, Tensor]]
) -> tuple[Any, Tensor]:
    ends = [x for pair in expansions for x in pair]
    seed = torch.ones_like(value, requires_grad=bool(ends))
    # Passed as grad_outputs, the seed would make torch import sympy, which takes over a second.
    total = (value * seed).sum()
    found = torch.autograd.grad(total, [*leaves, *ends], create_graph=bool(ends), allow_unused=True)
    # Masked scores are vast or infinite, and have no relevance.
    terms = [
        (-1) ** (at + 1) * (g * x.detach().where(g != 0, 0.0)).sum()
        for at, (x, g) in enumerate(zip(ends, found[len(leaves) :], strict=True))
        if g is not None
    ]
    # The leak is linear in the seed, so its gradient splits it by row, wherever the batch axis is.
    leaked = torch.autograd.grad(terms, seed)[0] if terms else torch.zeros_like(value)
    return found[: len(leaves)], leaked


def _or_zeros(found: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if found is None else found.detach()


class _UnderRules(TorchFunctionMode):
    """A network's .detach() and no_grad shape its training and not its output, and are ignored."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        if full_name == "__get__":
            full_name = func.__self__.__name__
            if full_name not in ("T", "mT"):
                return func(*args)
        name = _AUGMENTED.get(full_name) or full_name.strip("_")
        if name in METADATA and name not in RULES:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if torch._C._are_functorch_transforms_active():
            self.operations.lineage.out_of_sight = "vmap"
            return func(*args, **kwargs)
        # Each operand is labelled now, so that what made it is not taken for a part of this call.
        if set(map(self.operations.kind, tensors)) <= {Kind.CONSTANT}:
            return func(*args, **kwargs)
        if name == "detach":
            return args[0]
        writes = full_name in (f"{name}_", "__setitem__", *_AUGMENTED) or kwargs.get("inplace")
        call = Call(name, _FASTER.get(func, func), args, kwargs, tensors)
        with torch.enable_grad():
            if name in REWRITES and not writes:
                with self:
                    result = REWRITES[name](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return self._write(call) if writes else self._apply(call)

    def _apply(self, call: Call) -> Any:
        return RULES.get(call.name, Operations.unruled)(self.operations, call)

    def _write(self, call: Call) -> Tensor:
        """An in-place operation, made on a copy that is then written back."""
        operations, written = self.operations, call.tensors[0]
        note, base = operations.lineage.note, written if written._base is None else written._base
        tensors = [note(x.clone()) for x in call.tensors]
        result = self._apply(replace(call, func=partial(on_a_copy, call.func), tensors=tensors))
        # One tensor's gradient cannot be relevance in some entries and multipliers in others.
        if operations.kind(base) is not Kind.INPUT and base.numel() > written.numel():
            result = operations.mixed(result)
        elif operations.kind(base) is Kind.INPUT and operations.kind(result) is not Kind.INPUT:
            note(base.copy_(operations.mixed(note(base.clone()))), kind=Kind.SIGNAL)
        label = operations.lineage[result]
        written.copy_(result)
        note(base, unruled=label.unruled or operations.lineage[note(base)].unruled)
        is_whole = base.numel() == written.numel() and label.kind is not Kind.CONSTANT
        if is_whole:
            note(base, kind=label.kind)
        return note(written, kind=label.kind) if label.kind is not Kind.CONSTANT else note(written)
