"""The result of scoring every edge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxtyping import Bool
from torch import Tensor

from mechrl.patching.effects import Effects

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class EdgeEffects(Effects):
    """`values["a -> b"]` is [batch, sender, receiver]: the target without an edge, minus with it.

    `links` marks the edges that the architecture has, and `gap` is the effect of removing them all.
    """

    links: Mapping[str, Bool[Tensor, "sender receiver"]] = field(default_factory=dict)

    def to_frame(self) -> "pd.DataFrame":
        """Each edge's mean effect with its interval, the mean size, and its `share` of the gap."""
        frame = super().to_frame().rename(columns={"site": "sites"})
        receivers = frame["sites"].map({name: x.shape[1] for name, x in self.links.items()})
        part = frame.pop("part")
        frame.insert(1, "sender", part // receivers)
        frame.insert(2, "receiver", part % receivers)
        exists = [flag for name in self.values for flag in self.links[name].flatten().tolist()]
        return frame[exists].reset_index(drop=True)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.patching.circuits.charts import strongest_edges_chart

        return strongest_edges_chart(self.to_frame())
