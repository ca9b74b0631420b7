"""A circuit: its nodes and edges, how faithful it is, and the edits that ablate all else."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.inputs import Context
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.patching.effects import by_either_side
from mechrl.patching.parts import along

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


class Edge(NamedTuple):
    sender: str
    sender_part: int
    receiver: str
    receiver_part: int
    score: float


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result):
    """One of a series of circuits of growing size: the `chosen` one. `at` gives the others.

    Arm 0 is the circuit. The other arms are random circuits with as many nodes at each site, or as
    many edges between each two. `values` is each arm's distance from the whole network on each
    held-out state, and `empty` is that of a circuit with nothing in it.

    In play, a node outside the circuit is held at its values in `held`.
    `kept_edges` and `edge_scores` have an entry for each two sites in `links`. `partner` is the
    episode of each held-out state's corrupt one.
    """

    sizes: list[int]
    chosen: int
    values: Float[Tensor, "size arm state"]
    empty: Float[Tensor, " state"]
    episode: Int[Tensor, " state"]
    kept_nodes: Mapping[str, Bool[Tensor, "size arm part"]]
    held: Mapping[str, Float[Tensor, "size arm *site"]]
    links: list[tuple[str, str]]
    kept_edges: list[Bool[Tensor, "size sender receiver"]]
    edge_scores: list[Float[Tensor, "sender receiver"]]
    partner: Int[Tensor, " state"] | None = None

    @property
    def size(self) -> int:
        """The number of edges or of nodes, whichever the search went by."""
        return self.sizes[self.chosen]

    @property
    def nodes(self) -> dict[str, list[int]]:
        """The parts of each hidden site that are in the circuit."""
        return {s: x[self.chosen, 0].nonzero()[:, 0].tolist() for s, x in self.kept_nodes.items()}

    @property
    def edges(self) -> list[Edge]:
        """The strongest first."""
        found = [
            Edge(sender, u, receiver, v, score)
            for (sender, receiver), kept, scores in zip(
                self.links, self.kept_edges, self.edge_scores, strict=True
            )
            for (u, v), score in zip(
                kept[self.chosen].nonzero().tolist(),
                scores[kept[self.chosen]].tolist(),
                strict=True,
            )
        ]
        return sorted(found, key=lambda edge: -edge.score)

    @property
    def faithfulness(self) -> Estimate:
        """How much of the empty circuit's distance it removes on held-out states; 1 is all."""
        return Estimate(*(float(x[self.chosen]) for x in self._faithfulness(self.values[:, 0])))

    @property
    def random_faithfulness(self) -> Estimate:
        """The same for the random circuits of its size, on average."""
        random = self.values[:, 1:].mean(1)
        return Estimate(*(float(x[self.chosen]) for x in self._faithfulness(random)))

    def summary(self) -> str:
        """The finding in a sentence, with its control."""
        by, measure = self.settings["by"], self.settings["target"]
        measure = measure if measure in ("divergence", "regret") else "change in the target"
        return (
            f"A circuit of {self.size:,} of the {self.sizes[-1]:,} {by}s removes "
            f"{self.faithfulness:.0%} of the {measure} that ablating them all causes on held-out "
            f"states. Random circuits of that size remove {self.random_faithfulness:.0%}."
        )

    def at(self, size: int) -> "Circuit":
        """The circuit of another of the `sizes`."""
        if size not in self.sizes:
            raise ValueError(f"The search has circuits of sizes {self.sizes}, and none of {size}.")
        return replace(self, chosen=self.sizes.index(size))

    def edits_for(self, agent: Agent, arms: Int[Tensor, " episode"] | None = None) -> list[Edit]:
        """Edits that hold every node outside the circuit. They remove no edge between its nodes.

        `arms` gives an arm for each episode of play, with -1 for the whole network.
        """
        kept = {site: x[self.chosen] for site, x in self.kept_nodes.items()}
        return holding(agent, kept, {site: x[self.chosen] for site, x in self.held.items()}, arms)

    def to_frame(self) -> "pd.DataFrame":
        """The curve: at each size, the faithfulness of the circuit and of random ones."""
        import pandas as pd

        curves = (
            *self._faithfulness(self.values[:, 0]),
            *self._faithfulness(self.values[:, 1:].mean(1)),
        )
        names = ("faithfulness", "low", "high", "random", "random_low", "random_high")
        nodes = torch.cat([kept[:, 0] for kept in self.kept_nodes.values()], dim=1).sum(1)
        edges = torch.cat([kept.flatten(1) for kept in self.kept_edges], dim=1).sum(1)
        columns = {"nodes": nodes, "edges": edges, **dict(zip(names, curves, strict=True))}
        frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
        return frame.assign(chosen=frame.index == self.chosen)

    def plot(self) -> "alt.TopLevelMixin":
        """The graph beside the curve."""
        from mechrl.patching.circuits.charts import circuit_chart

        return circuit_chart(self)

    def _faithfulness(
        self, distances: Float[Tensor, "size state"]
    ) -> tuple[Tensor, Tensor, Tensor]:
        both = torch.stack([distances.T, self.empty[:, None].expand_as(distances.T)], dim=-1)
        return by_either_side(
            lambda ids: jackknife(sum_by(both.double(), ids), lambda x: 1 - x[..., 0] / x[..., 1]),
            self.episode,
            self.partner,
        )


def holding(
    agent: Agent,
    kept: Mapping[str, Bool[Tensor, "arm part"]],
    held: Mapping[str, Float[Tensor, "arm *site"]],
    arms: Int[Tensor, " episode"] | None = None,
) -> list[Edit]:
    """Edits that hold the nodes that are not `kept`, in the first arm or in each episode's own."""
    edits = []
    for site, rows in held.items():
        info, mask = agent.sites.info(site), kept[site]
        if info.shape != rows.shape[1:]:
            raise ValueError(
                f"This circuit is of an agent whose {site!r} has shape {tuple(rows.shape[1:])}, but "
                f"here it has {tuple(info.shape)}."
            )
        mask = along(torch.cat([mask, torch.ones_like(mask[:1])]), info)
        hold = partial(_hold, mask.to(agent.device), rows.to(agent.device), arms)
        # An ablated unit of a recurrent layer must not go on remembering.
        edits.append(Edit(site, hold, carry=not agent.window))
    return edits


def _hold(
    kept: Tensor, held: Tensor, arms: Tensor | None, rows: Tensor, context: Context
) -> Tensor:
    arm = 0 if arms is None else arms.to(rows.device)[context.episode]
    return torch.where(kept[arm], rows, held[arm].to(rows))
