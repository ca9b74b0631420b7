"""TorchRL's multi-agent networks as plain ones, in which hooks work.

They keep their weights apart from their layers, and run unshared ones under vmap, where a hook
sees no teammate axis and an edit would reach every teammate.
"""

import copy
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrl.modules.models.multiagent import MultiAgentNetBase

Module = TypeVar("Module", bound=nn.Module)


def is_multiagent(module: nn.Module) -> bool:
    return any(isinstance(layer, MultiAgentNetBase) for layer in module.modules())


def with_plain_networks(module: Module, only: int | None) -> Module:
    """A copy of `module` on the same weights. With `only`, all teammates get that one's output."""
    kept: dict[int, Any] = {id(x): x for x in chain(module.parameters(), module.buffers())}
    for layer in module.modules():
        if isinstance(layer, MultiAgentNetBase):
            kept[id(layer)] = PlainNetwork(layer, only)
    return copy.deepcopy(module, kept)


class PlainNetwork(nn.Module):
    """What a `MultiAgentMLP` or a `MultiAgentConvNet` computes, one teammate at a time."""

    def __init__(self, source: Any, only: int | None) -> None:
        super().__init__()
        if not source.initialized and any(map(nn.parameter.is_lazy, source.parameters())):
            raise ValueError("A lazy network has no weights yet. Load its checkpoint first.")
        self.count, self.axis, self.only = source.n_agents, source.agent_dim, only
        self.centralized = source.centralized
        is_one = only is not None or source.share_params
        networks = [
            _plain(source, index) for index in ([only or 0] if is_one else range(self.count))
        ]
        # One network's layers are registered directly, which keeps its sites' names short.
        self._modules.update(networks[0]._modules if is_one else nn.ModuleList(networks)._modules)
        self._networks = networks

    def forward(self, *parts: Tensor) -> Tensor:
        inputs, axis = torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0], self.axis
        teammates = inputs.ndim + axis
        if self.centralized:
            own = [inputs.flatten(axis, axis + 1)] * len(self._networks)
        elif self.only is not None:
            own = [inputs.select(axis, self.only)]
        elif len(self._networks) == 1:
            return self._networks[0](inputs)
        else:
            own = list(inputs.unbind(axis))
        outputs = [network(x) for network, x in zip(self._networks, own, strict=True)]
        return torch.stack(outputs * (self.count // len(outputs)), dim=teammates)


def _plain(source: Any, index: int) -> nn.Module:
    network = copy.deepcopy(source._empty_net)
    for path, weights in source.params.flatten_keys(".").items():
        parent, _, name = path.rpartition(".")
        layer = network.get_submodule(parent)
        view = (weights if source.share_params else weights[index]).detach()
        delattr(layer, name)
        if isinstance(weights, nn.Parameter):
            layer.register_parameter(name, nn.Parameter(view))
        else:
            layer.register_buffer(name, view)
    return network
