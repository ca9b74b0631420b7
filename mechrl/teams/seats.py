"""A place of its own for each user of a module, so that shared weights do not mean shared sites."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn


class Seat(nn.Module):
    """Calls `call`, during which `module` takes its hooks and weights from this seat's twin of it.

    The twin's tensors are views of the module's own. Lending them to the module itself, and not
    calling the twin, also covers a `call` that holds on to the module or to its layers.
    """

    def __init__(
        self,
        module: nn.Module,
        call: Callable[..., Any],
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        twins = _twins(module, weights or {})
        root = twins[module]
        vars(self).update(
            _modules=dict(root._modules),
            _parameters=root._parameters,
            _buffers=root._buffers,
            _twins=twins,
            _call=call,
        )

    def forward(self, *arguments: Any) -> Any:
        with _lent(vars(self)["_twins"]):
            return vars(self)["_call"](*arguments)


def _twins(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[nn.Module, nn.Module]:
    views: dict[Tensor | None, Tensor | None] = {None: None}
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        view = weights.get(name, tensor).detach()
        is_parameter = isinstance(tensor, nn.Parameter)
        views[tensor] = nn.Parameter(view, tensor.requires_grad) if is_parameter else view
    twins = {layer: object.__new__(type(layer)) for layer in module.modules()}
    for layer, twin in twins.items():
        own: dict[str, Any] = {
            key: copy.copy(value) if isinstance(value, dict | list | set) else value
            for key, value in vars(layer).items()
        }
        own["_modules"] = {name: twins.get(child) for name, child in own["_modules"].items()}
        for kind in ("_parameters", "_buffers"):
            own[kind] = {name: views[tensor] for name, tensor in own[kind].items()}
        vars(twin).update(own, training=False)
    return twins


@contextmanager
def _lent(twins: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Safe because steps take turns, under one lock."""
    own = {layer: vars(layer) for layer in twins}
    try:
        for layer, twin in twins.items():
            object.__setattr__(layer, "__dict__", vars(twin))
        yield
    finally:
        for layer, attributes in own.items():
            object.__setattr__(layer, "__dict__", attributes)
