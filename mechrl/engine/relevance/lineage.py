"""What each tensor of a pass is to relevance, read off the autograd graph."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from mechrl.engine.gradients import as_variable

# Autograd makes these by itself, for a view whose base has been written to.
_VIEW_NODES = (
    *("AsStrided", "View", "Slice", "Select", "Expand", "Squeeze", "Unsqueeze"),
    *("Permute", "Transpose", "TBackward", "Alias", "ReshapeAlias"),
)


class Kind(Enum):
    CONSTANT = auto()  # It does not depend on the inputs.
    INPUT = auto()  # An input, at most rearranged, shifted, scaled and clipped.
    OFFSET = auto()  # Zeros, added to a site to read its multipliers.
    SIGNAL = auto()
    SQUASHED = auto()  # A tanh or an erf. One plus that is the gate of a written-out GELU.
    GATE = auto()  # A sigmoid, or the scale of a normalisation.
    PATTERN = auto()  # A softmax.


class Label(NamedTuple):
    """`unruled` names an operation on the way from the inputs that has no rule."""

    kind: Kind
    unruled: str | None = None
    leaks: bool = False


CONSTANT = Label(Kind.CONSTANT)


class Lineage:
    """`requires_grad` cannot tell what depends on the inputs, since weights have it too."""

    def __init__(self) -> None:
        self._sources: dict[int, Label] = {}
        self._labels: dict[Any, Label] = {}
        self.out_of_sight = ""  # What to blame for a node that no watched operation made.

    def source(self, values: Tensor, kind: Kind) -> Tensor:
        """A leaf to take gradients at. The caller keeps it alive."""
        leaf = as_variable(values)
        self._sources[id(leaf)] = Label(kind)
        return leaf

    def __getitem__(self, tensor: Tensor) -> Label:
        if tensor.grad_fn is None:
            return self._sources.get(id(tensor), CONSTANT)
        return self._label(tensor.grad_fn, seen=False)

    def note(self, tensor: Tensor, **changes: Any) -> Tensor:
        """Label what a watched operation has made: as its operands are, but for `changes`."""
        if tensor.grad_fn is not None:
            label = self._label(tensor.grad_fn, seen=True)
            if changes and label.kind is not Kind.CONSTANT:
                self._labels[tensor.grad_fn] = label._replace(**changes)
        return tensor

    def _label(self, node: Any, seen: bool) -> Label:
        if node in self._labels:
            return self._labels[node]
        if hasattr(node, "variable"):
            return self._sources.get(id(node.variable), CONSTANT)
        label = _joined(self._label(x, seen) for x, _ in node.next_functions if x is not None)
        # A custom autograd function, vmap and TorchScript all make nodes out of sight.
        if not (seen or label.kind is Kind.CONSTANT or node.name().startswith(_VIEW_NODES)):
            name = node.name().rpartition("::")[2].partition("Backward")[0]
            label = label._replace(unruled=label.unruled or self.out_of_sight or name)
        self._labels[node] = label
        return label


def _joined(labels: Iterable[Label]) -> Label:
    carrying = [label for label in labels if label.kind is not Kind.CONSTANT]
    if len(carrying) < 2:
        return carrying[0] if carrying else CONSTANT
    kinds = {label.kind for label in carrying} - {Kind.OFFSET}
    return Label(
        kinds.pop() if len(kinds) == 1 else Kind.SIGNAL,
        next((label.unruled for label in carrying if label.unruled), None),
        any(label.leaks for label in carrying),
    )
