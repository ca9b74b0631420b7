"""FastSVERL's characteristic and Shapley models (Beechey and Şimşek, 2025), one update at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core.files import Stored
from mechrl.shapley.network import Adam, Encoding, Perceptron
from mechrl.shapley.subject import Subject

Coalitions = Bool[Tensor, "row coalition player"]
# Each state in a batch gets a coalition and its complement for each player, within these limits.
FEWEST_PAIRS, MOST_PAIRS = 2, 8
# The gates start slower than the values themselves.
GATE = 0.3
WIDEST_SHALLOW = 128


@dataclass(frozen=True, eq=False)
class Layout(Stored):
    """What the networks of one explainer share: their inputs, their players and their outputs' size."""

    encoding: Encoding
    live: Int[Tensor, " player"]
    player_of: Int[Tensor, " column"]
    width: int

    @classmethod
    def of(cls, subject: Subject, x: Tensor, live: Int[Tensor, " player"], width: int) -> "Layout":
        owner = subject.features.owner
        encoding = Encoding.fit(x, torch.isin(owner, live).nonzero()[:, 0])
        return cls(encoding, live, torch.searchsorted(live, owner[encoding.entry]), width)

    def network(
        self, inputs: int, outputs: int, subject: Subject, generator: torch.Generator
    ) -> Perceptron:
        sizes = [inputs, *[self.width] * (3 if self.width > WIDEST_SHALLOW else 2), outputs]
        return Perceptron.new(sizes, generator, subject.agent.device)


def any_coalitions(rows: int, players: int, generator: torch.Generator) -> Coalitions:
    """One for each row, with every size as likely as any other, as it is in a Shapley value."""
    uniform = torch.rand(rows, 1, players + 1, generator=generator)
    return uniform[..., 1:] < uniform[..., :1]


def kernel_coalitions(rows: int, players: int, generator: torch.Generator) -> Coalitions:
    """Sizes from the Shapley kernel, and then members at random."""
    sizes, pairs = torch.arange(1, players), min(max(players, FEWEST_PAIRS), MOST_PAIRS)
    kernel = (1 / (sizes * (players - sizes))).cumsum(0)
    uniform = torch.rand(rows, pairs, players + 1, generator=generator)
    last = torch.searchsorted(kernel, uniform[..., :1] * kernel[-1])
    keys = uniform[..., 1:]
    return keys <= torch.from_numpy(np.sort(keys.numpy())).gather(2, last)


def _resize(scale: Tensor, wanted: Tensor, share: float) -> None:
    """Once set, a unit only grows: what is learned in a tiny one would be blown up when it recovers."""
    scale.lerp_(wanted if share == 1 else wanted.maximum(scale), share)


class CharacteristicLearner:
    """Learns the quantity's mean given some features, by predicting it with the others hidden.

    A hidden feature's columns are zero and a mask says so, where the paper writes a sentinel value.
    Probabilities are fitted by cross-entropy.
    """

    def __init__(self, subject: Subject, layout: Layout, generator: torch.Generator) -> None:
        self.subject, self.layout, self.generator = subject, layout, generator
        inputs = len(layout.encoding) + len(layout.live)
        self.network = layout.network(inputs, subject.width, subject, generator)
        self.optimiser = Adam(self.network)
        self.centre, self.scale = torch.zeros(subject.width), torch.ones(subject.width)

    def rescale(self, quantity: Float[Tensor, "row value"], share: float = 1.0) -> None:
        """Move the outputs' units a `share` of the way to those of this sample."""
        self.centre.lerp_(quantity.mean(0), share)
        _resize(self.scale, quantity.std(0, correction=0) + 1e-8, share)

    def _raw(self, x: Tensor, present: Coalitions) -> Float[Tensor, "row coalition value"]:
        mask = present.float().expand(len(x), -1, -1)
        seen = self.layout.encoding(x)[:, None] * mask.index_select(2, self.layout.player_of)
        return self.network(torch.cat([seen, mask], dim=2))

    @torch.no_grad()
    def __call__(self, x: Tensor, present: Coalitions) -> Float[Tensor, "row coalition value"]:
        raw, choices = self._raw(x, present), self.subject.choices
        if choices:
            return raw.unflatten(2, (-1, choices)).softmax(3).flatten(2)
        return self.centre + self.scale * raw

    def update(
        self,
        x: Float[Tensor, "row entry"],
        quantity: Float[Tensor, "row value"],
        weights: Float[Tensor, " row"],
        rate: float,
    ) -> None:
        """One step on a batch, whose weights sum to about 1."""
        raw = self._raw(x, any_coalitions(len(x), len(self.layout.live), self.generator))[:, 0]
        if self.subject.choices:
            logs = raw.unflatten(1, (-1, self.subject.choices)).log_softmax(2).flatten(1)
            losses = -logs * quantity
        else:
            losses = (raw - (quantity - self.centre) / self.scale).square()
        self.optimiser.step((weights @ losses).sum(), rate)


@dataclass(frozen=True, eq=False)
class ShapleyModel(Stored):
    """A network that gives each player's value, and its own guess at the worths of everyone and nobody.

    A value is a learned share of the gap between those two, plus a learned remainder. The share spares
    the network from memorising the agent's output.
    """

    layout: Layout
    network: Perceptron
    centre: Float[Tensor, " value"]
    scale: Float[Tensor, "2"]

    def raw(
        self, x: Float[Tensor, "row entry"]
    ) -> tuple[Float[Tensor, "row player 1+value"], Float[Tensor, "row 2 value"]]:
        """The shares with the remainders, and the two worths in units of the second scale."""
        found, values = self.network(self.layout.encoding(x)), len(self.centre)
        parts, ends = found.split([found.shape[1] - 2 * values, 2 * values], dim=1)
        return parts.unflatten(1, (-1, 1 + values)), ends.unflatten(1, (2, values))

    def ends(self, raw: Float[Tensor, "row 2 value"]) -> Float[Tensor, "row 2 value"]:
        return self.centre + self.scale[1] * raw

    def values(
        self, raw: Float[Tensor, "row player 1+value"], ends: Float[Tensor, "row 2 value"]
    ) -> Float[Tensor, "row player value"]:
        """With the efficiency correction: the nearest values that add up to the gap."""
        gap, (shares, rest) = ends[:, :1] - ends[:, 1:], raw.split([1, len(self.centre)], dim=2)
        values = (self.scale[0] * rest).addcmul(shares, gap, value=GATE)
        return values + (gap - values.sum(1, keepdim=True)) / values.shape[1]


class ShapleyLearner:
    """Fits the Shapley model to the worths of coalitions, by weighted least squares.

    The efficiency correction is part of training, and each state has coalitions of its own. Under
    that constraint a coalition and its complement count only through the difference of their worths,
    in which everything that two features do together cancels.
    """

    def __init__(self, subject: Subject, layout: Layout, generator: torch.Generator) -> None:
        values = 1 if subject.kind == "outcome" else subject.width
        outputs = len(layout.live) * (1 + values) + 2 * values
        network = layout.network(len(layout.encoding), outputs, subject, generator)
        self.model = ShapleyModel(layout, network, torch.zeros(values), torch.ones(2))
        self.optimiser, self.generator = Adam(network), generator
        self.learns_ends = subject.kind == "outcome" or not subject.complete

    def rescale(self, ends: Float[Tensor, "row 2 value"], share: float = 1.0) -> None:
        """Move the outputs' units a `share` of the way to those of these worths."""
        centre = ends.mean((0, 1))
        sizes = [x.square().mean().sqrt() for x in (ends[:, 0] - ends[:, 1], ends - centre)]
        self.model.centre.lerp_(centre, share)
        _resize(self.model.scale, torch.stack(sizes).clamp_min(1e-3 * sizes[1] + 1e-8), share)

    def update(
        self,
        x: Float[Tensor, "row entry"],
        ends: Float[Tensor, "row 2 value"],
        worths: Callable[[Coalitions], Float[Tensor, "row coalition value"]],
        rate: float,
    ) -> None:
        model, (unit, end_unit) = self.model, self.model.scale.tolist()
        present = kernel_coalitions(len(x), len(model.layout.live), self.generator)
        inside, outside = worths(torch.cat([present, ~present], dim=1)).chunk(2, dim=1)
        raw, own = model.raw(x)
        leads = (2 * present - 1.0) @ model.values(raw, ends)
        loss = functional.mse_loss(leads, inside - outside) / unit**2
        if self.learns_ends:
            missed = model.ends(own) - ends
            loss = loss + (missed / end_unit).square().mean()
            loss = loss + (missed.diff(dim=1) / unit).square().mean()
        self.optimiser.step(loss, rate)
