"""Copying a module together with the function that calls it."""

import copy
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a tensor that training left behind with its graph, as SB3's policies do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(module: nn.Module, call: Any = None) -> tuple[nn.Module, Any]:
    """A copy of `module`, less any optimiser that it holds, and a `call` that calls the copy."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    copies = {id(value): None for value in held if isinstance(value, torch.optim.Optimizer)}
    with _Detaching():
        return copy.deepcopy(module, copies), _rebound(copy.deepcopy(call, copies), copies)


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """deepcopy leaves a function as it is, so `lambda obs: net(obs)` would call the original."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, partial):
        return copy.deepcopy(value, copies)
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # It may refer to itself.
    cells = tuple(
        CellType(_rebound(cell.cell_contents, copies)) for cell in value.__closure__ or ()
    )
    names = {name: copies.get(id(each), each) for name, each in value.__globals__.items()}
    rebound = FunctionType(value.__code__, names, value.__name__, value.__defaults__, cells)
    rebound.__kwdefaults__ = value.__kwdefaults__
    return rebound
