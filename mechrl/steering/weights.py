"""Finding the linear and convolutional layers that write or read a site."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mechrl.core.agent import Agent
from mechrl.core.detour import Visitor
from mechrl.core.inputs import Inputs

Weights: TypeAlias = dict[str, Tensor]

LAYERS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)


class LayerCall(NamedTuple):
    """One use of a linear or convolutional layer, whose weight and bias are given by name."""

    weight: str
    bias: str | None
    x: Tensor
    y: Tensor
    apply: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    is_linear: bool

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    def run(self, x: Tensor, weights: Weights) -> Tensor:
        return self.apply(x, weights[self.weight], weights.get(self.bias or ""))


class _Watch(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.calls: list[LayerCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if func in LAYERS and len(args) > 2 and id(args[1]) in self.names:
            x, weight, bias, *geometry = args

            def apply(*operands: Any) -> Tensor:
                return func(*operands, *geometry, **(kwargs or {}))

            names = self.names[id(weight)], self.names.get(id(bias))
            self.calls.append(LayerCall(*names, x.clone(), y, apply, func is functional.linear))
        return y


def layer_calls(
    agent: Agent, weights: Weights, inputs: Inputs, visitors: Mapping[str, Visitor] | None = None
) -> list[LayerCall]:
    """The layers that run in one step. `visitors`, if given, take the place of the agent's edits."""
    agent = agent.with_weights(weights)
    with torch.no_grad(), _Watch(weights) as watch:
        if visitors is None:
            agent.run(inputs)
        else:
            agent.network.run(inputs.obs, inputs.state, visitors)
    return watch.calls


def writer_of(agent: Agent, weights: Weights, site: str) -> list[LayerCall]:
    """Every use of the layer whose output is this site, or none if the site is no such output."""
    seen: list[tuple[Tensor, int]] = []

    def note(rows: Tensor) -> Tensor:
        seen.append((rows, rows._version))
        return rows

    calls = layer_calls(agent, weights, agent.network.example, {site: note})
    ((rows, writes),) = seen
    # An in-place activation's output lies where the layer's did, but has been written over.
    names = [
        call.weight
        for call in calls
        if (call.y.data_ptr(), call.y.numel()) == (rows.data_ptr(), rows.numel()) and not writes
    ]
    return [call for call in calls if call.weight in names]


def readers_of(agent: Agent, weights: Weights, site: str) -> list[LayerCall]:
    """Every use of the layers that take this site as it is, or flattened."""
    marker = torch.randn(1, *agent.sites[site], generator=torch.Generator().manual_seed(0))

    def mark(rows: Tensor) -> Tensor:
        return marker.to(rows, copy=True) if rows.is_floating_point() else rows

    calls = layer_calls(agent, weights, agent.network.example, {site: mark})
    names = [c.weight for c in calls if torch.equal(c.x.flatten(), marker.to(c.x).flatten())]
    return [call for call in calls if call.weight in names]
