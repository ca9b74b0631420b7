"""Hooks that last for one forward pass and offer the tensors in it to a visitor."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechrl.core import tree
from mechrl.core.sites import Place
from mechrl.core.unfused import UNFUSED

ACTIVATIONS = frozenset(
    {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"}
    | {"tanh", "hardtanh", "hardswish", "sigmoid", "softplus"}
)
OPERATIONS = ACTIVATIONS | {
    *("add", "softmax", "matmul", "bmm", "einsum", "layer_norm", "max_pool2d", "avg_pool2d")
}

# Called with the place, the tensor, the kind of thing that made it and the module it came out of.
Visit: TypeAlias = Callable[[Place, Tensor, str, str | None], Tensor]


class Tap(TorchFunctionMode):
    """Offers module outputs through forward hooks, and operations through torch's function mode."""

    def __init__(self, modules: Mapping[str, nn.Module], visit: Visit) -> None:
        super().__init__()
        self.modules, self.visit = modules, visit
        self.calls: dict[str, int] = defaultdict(int)
        self._scopes = [""]
        self._watched: Collection[str] = ()
        self._thread = threading.get_ident()
        self._visiting = False

    @contextmanager
    def attached(self, modules: Collection[str], operations: Collection[str]) -> Iterator[None]:
        """Hook `modules`, and watch the operations that run directly in the scopes `operations`."""
        self._watched, handles = operations, []
        try:
            # Knowing an operation's scope takes a hook on every module, so only then pay for it.
            for name in self.modules if operations else modules:
                module = self.modules[name]
                if operations:
                    handles.append(module.register_forward_pre_hook(partial(self._open, name)))
                    handles.append(module.register_forward_hook(self._close))
                if name in modules:
                    handles.append(module.register_forward_hook(partial(self._hook, name)))
            with self if operations else nullcontext():
                yield
        finally:
            for handle in handles:
                handle.remove()

    def offer(self, name: str, tensor: Any, kind: str, module: str | None = None) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        place = Place(name, self.calls[name])
        self.calls[name] += 1
        self._visiting = True
        try:
            return self.visit(place, tensor, kind, module)
        finally:
            self._visiting = False

    def _is_ours(self) -> bool:
        """Hooks also fire for other threads, and for a visitor that runs the network itself."""
        return not self._visiting and threading.get_ident() == self._thread

    def _open(self, name: str, *_: Any) -> None:
        if self._is_ours():
            self._scopes.append(name)

    def _close(self, *_: Any) -> None:
        if self._is_ours():
            self._scopes.pop()

    def _hook(self, name: str, module: nn.Module, _: Any, output: Any) -> Any:
        if not self._is_ours():
            return None
        offer = partial(self.offer, kind=type(module).__name__, module=name)
        if isinstance(module, nn.RNNBase):
            return _offer_recurrent(partial(offer, name), module, *output)
        if isinstance(module, nn.LSTMCell | nn.MultiheadAttention):
            return offer(name, output[0]), output[1]
        if getattr(module, "inplace", False) and isinstance(output, Tensor):
            return _write_back(output, offer(name, output))
        return _offer_leaves(offer, name, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, scope = kwargs or {}, self._scopes[-1]
        if self._visiting or scope not in self._watched:
            return func(*args, **kwargs)
        kernel = getattr(func, "__name__", "")
        if kernel in UNFUSED:
            unfused, kind = UNFUSED[kernel]
            result = unfused(partial(self._offer_inside, scope, kind), *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        operation = kernel.strip("_")
        if not _is_site(operation, args, result) or _is_one_operation(self.modules.get(scope)):
            return result
        offered = self._offer_inside(scope, operation, operation, result)
        return _write_back(result, offered) if args and result is args[0] else offered

    def _offer_inside(self, scope: str, kind: str, name: str, tensor: Tensor) -> Tensor:
        name = f"{scope}.{name}".lstrip(".")
        return self.offer(f"{name}_fn" if name in self.modules else name, tensor, kind)


def _is_site(operation: str, args: Any, result: Any) -> bool:
    if operation not in OPERATIONS or not isinstance(result, Tensor):
        return False
    if operation == "add":  # A sum of two streams, not a bias or a constant.
        terms = [x for x in args if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]
        return len(terms) == 2 and result.is_floating_point()
    return True


def _is_one_operation(module: nn.Module | None) -> bool:
    """Whether `module` is a stock layer such as nn.ReLU, whose output is a site already."""
    return type(module).__module__.startswith("torch.nn.") and not any(module.children())  # type: ignore[union-attr]


def _write_back(written: Tensor, offered: Tensor) -> Tensor:
    """The caller of an in-place operation may ignore what it returns, so edit its operand too."""
    if offered is written or written.requires_grad or offered.requires_grad:
        return offered
    return written.copy_(offered)


def _offer_leaves(offer: Callable[[str, Any], Any], name: str, output: Any) -> Any:
    if isinstance(output, Tensor):
        return offer(name, output)
    offered = tree.map_named(offer, name, output)
    if all(new is old for new, old in zip(tree.leaves(offered), tree.leaves(output), strict=True)):
        return output
    # Keep a dict subclass, since its caller may read it by attribute.
    is_special = isinstance(output, dict) and type(output) is not dict
    return type(output)(**offered) if is_special else offered


def _offer_recurrent(
    offer: Callable[[Any], Any], module: nn.RNNBase, sequence: Any, state: Any
) -> tuple[Any, Any]:
    """Offer the output. The final h is the same values, so an edit must reach both."""
    if not isinstance(sequence, Tensor):
        return sequence, state
    time_axis = int(module.batch_first and sequence.ndim == 3)
    shown = sequence.squeeze(time_axis) if sequence.ndim == 3 else sequence
    offered = offer(shown)
    if offered is shown:
        return sequence, state
    sequence = offered.reshape(sequence.shape)
    last = [sequence.select(time_axis, -1)]
    if module.bidirectional:
        last = [last[0].chunk(2, dim=-1)[0], sequence.select(time_axis, 0).chunk(2, dim=-1)[1]]
    h = state[0] if isinstance(state, tuple) else state
    h = h.slice_scatter(torch.stack(last), start=len(h) - len(last))
    return sequence, (h, state[1]) if isinstance(state, tuple) else h
