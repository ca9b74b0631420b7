"""Where a site's channels come from and go to: what must shrink with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from mechrl.core.errors import NotApplicableError
from mechrl.core.tap import ACTIVATIONS
from mechrl.engine.graph import Graph, Node

LAYERS = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
# Each channel of their result depends on the same channel of their input alone.
PER_CHANNEL = ACTIVATIONS | {
    *("site", "clone", "contiguous", "to", "float", "batch_norm", "clamp", "abs", "neg"),
    *("add", "sub", "mul", "div", "truediv", "mean", "sum", "amax", "squeeze", "unsqueeze"),
    *(
        f"{kind}_pool{rank}d"
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for rank in (1, 2, 3)
    ),
}
FLATTENING = frozenset({"flatten", "view", "reshape"})
OWNERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.batchnorm._BatchNorm)


@dataclass(frozen=True, eq=False)
class Flow:
    """The layer that makes a site's channels, and the norms and the layers that read them.

    `readers` gives the graph's node for each reading layer's input.
    """

    maker: Any
    norms: list[Any] = field(default_factory=list)
    readers: dict[Any, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Follower:
    """Follows `site` through a graph of `module`'s step, whose nodes gave `values`."""

    graph: Graph
    values: Mapping[int, Any]
    module: nn.Module
    site: str

    def flow(self) -> Flow:
        """The site's flow, or an error that names what ties its channels in place."""
        nodes, at_site = self.graph.nodes, self.graph.sites[self.site]
        start = self._maker(at_site)
        flow, carrying, past_site = Flow(self._layer(start)), {start}, {at_site}
        for index in sorted(index for index in self.values if index > start):
            node = nodes[index]
            if carrying.isdisjoint(node.reads):
                continue
            if index in self.graph.output_nodes:
                self._refuse("it reaches the agent's output without another layer in between")
            if node.name in LAYERS:
                if node.reads[0] not in past_site:
                    self._refuse("another layer reads the same channels before the site")
                flow.readers[self._layer(index)] = node.reads[0]
                continue
            self._require_per_channel(index, carrying)
            flow.norms.extend([self._owner(node)] if node.name == "batch_norm" else [])
            carrying.add(index)
            past_site.update([index] if past_site.issuperset(node.reads) else [])
        if self.values[at_site].shape[1] != self.values[start].shape[1]:
            self._refuse("it is a flattened feature map. Name the site before the flattening")
        return flow

    def _maker(self, index: int) -> int:
        while self.graph.nodes[index].name not in LAYERS:
            if not self.graph.nodes[index].reads:
                self._refuse("no convolution or linear layer makes it")
            index = self.graph.nodes[index].reads[0]
        return index

    def _require_per_channel(self, index: int, carrying: set[int]) -> None:
        node = self.graph.nodes[index]
        if node.name not in PER_CHANNEL | FLATTENING:
            self._refuse(f"its channels pass through {node.name}, which may mix them")
        is_sized = node.name != "batch_norm" and any(x.numel() > 1 for x in _constants(node))
        if is_sized or not carrying.issuperset(node.reads):
            self._refuse(f"{node.name} ties its channels to another tensor's, as in a residual sum")
        before, after = self.values[node.reads[0]], self.values[index]
        is_flattened = node.name in FLATTENING and after.shape == before.flatten(1).shape
        if not is_flattened and getattr(after, "shape", ())[:2] != before.shape[:2]:
            self._refuse(f"{node.name} merges or moves its channels")

    def _layer(self, index: int) -> nn.Module:
        node = self.graph.nodes[index]
        layer, value = self._owner(node), self.values[index]
        if getattr(layer, "groups", 1) != 1:
            self._refuse("a grouped convolution makes or reads it")
        if value.ndim != layer.weight.ndim or not (node.layout and node.layout.batch_first):
            self._refuse("a layer that makes or reads it runs over tokens or steps")
        return layer

    def _owner(self, node: Node) -> Any:
        used = {id(x) for x in _constants(node)}
        for name, layer in self.module.named_modules():
            own = (getattr(layer, kind, None) for kind in ("weight", "running_mean"))
            marks = used & set(map(id, own))
            if marks and isinstance(layer, OWNERS):
                nodes = self.graph.nodes
                if sum(not marks.isdisjoint(map(id, _constants(each))) for each in nodes) > 1:
                    self._refuse(f"the weights of {name!r} are used more than once in a step")
                return layer
        return self._refuse(
            f"a call of {node.name} that it depends on is not a plain torch.nn layer's"
        )

    def _refuse(self, reason: str) -> NoReturn:
        raise NotApplicableError(
            f"{self.site!r} cannot be pruned: {reason}. Leave it out, hold its channels with "
            "mechrl.Ablate, or use patching.distil."
        )


def _constants(node: Node) -> list[Tensor]:
    return [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, Tensor)]
