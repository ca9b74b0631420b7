"""Translating one agent's messages into another's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core.edits import Edit, Rows
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.rollouts.rollout import Rollout
from mechrl.teams.communication.channels import MESSAGE, Channel
from mechrl.teams.team import Team

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

FOLDS, RIDGE = 5, 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Alignment(Result):
    """An affine map between two message spaces, scored on held-out episodes.

    The score is the share of symbols that match if the target's are one-hot, and otherwise R².
    `errors` holds each episode's error and the error that a score of 0 stands for.
    """

    weights: Float[Tensor, "source target"]
    bias: Float[Tensor, " target"]
    symbols: bool
    errors: dict[str, Float[Tensor, "episode 2"]]

    @property
    def values(self) -> Float[Tensor, "source target"]:
        return self.weights

    def score(self, arm: str = "aligned") -> Estimate:
        """Of "aligned", or of a control: "shuffled" pairs, or "as they are" without a map."""
        if arm not in self.errors:
            raise UnknownNameError("arm", arm, self.errors)
        found = jackknife(self.errors[arm], lambda sums: 1 - sums[..., 0] / sums[..., 1])
        return Estimate(*map(float, found))

    def translate(self, messages: Float[Tensor, "batch source"]) -> Float[Tensor, "batch target"]:
        """Silence, all zeros, stays silence."""
        mapped = messages @ self.weights.to(messages) + self.bias.to(messages)
        return _snapped(mapped, self.symbols) * messages.any(1, keepdim=True)

    def translator(self, team: Team, channel: Channel) -> Edit:
        """An edit that translates what arrives on a channel, to test the map in play."""
        site = channel.site_in(team)
        size = site.part_shape(team.sites[site.name]).numel()
        if self.weights.shape != (size, size):
            raise ValueError(f"The map is {tuple(self.weights.shape)}, and {channel} holds {size}.")

        def translate(rows: Rows) -> Rows:
            return self.translate(rows.reshape(len(rows), -1)).view_as(rows)

        return channel.edit(team, translate)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        metric = "matching symbols" if self.symbols else "R²"
        return pd.DataFrame(
            {"messages": arm, "metric": metric}
            | dict(zip(("score", "low", "high"), self.score(arm), strict=True))
            for arm in self.errors
        )

    def plot(self) -> "alt.TopLevelMixin":
        """What each of the source's entries, set to 1 on its own, becomes."""
        import altair as alt
        import pandas as pd

        from mechrl.core.charts import signed_scale

        mapped = self.weights + self.bias * self.symbols
        frame = pd.DataFrame(
            {"source": source, "target": target, "weight": weight}
            for source, row in enumerate(mapped.tolist())
            for target, weight in enumerate(row)
        )
        colour = alt.Color("weight:Q", scale=signed_scale(float(mapped.abs().max())))
        cells = alt.Chart(frame).mark_rect().encode(colour, x="target:O", y="source:O")
        return cells.properties(width=220, height=220)


def align_messages(
    source: Rollout, target: Rollout, *, by: str | tuple[str, str] | None = None, seed: int = 0
) -> Alignment:
    """Fit a map from one agent's messages to another's. Both come from `teams.messages`.

    `by` is a concept, or one for each side, whose equal values pair the messages. By default they
    pair by episode and step, which suits two teams recorded with one seed. A good score does not
    show that a listener would follow: test that with `Alignment.translator`.
    """
    generator = torch.Generator().manual_seed(seed)
    rows, partners = _pairs(source, target, by, generator)
    ours, theirs = source[MESSAGE][rows].double(), target[MESSAGE][partners].double()
    episode = source.episode[rows].unique(return_inverse=True)[1]
    if len(episode.unique()) < FOLDS or not theirs.std(0).any():
        raise NotApplicableError(
            f"Aligning needs pairs from {FOLDS} or more episodes, and target messages that vary."
        )
    symbols = bool(((theirs == 0) | (theirs == 1)).all() and (theirs.sum(1) == 1).all())
    fold = (torch.randperm(int(episode.max()) + 1, generator=generator) % FOLDS)[episode]
    shuffled = theirs.roll(len(rows) // 2, 0)  # Runs of like messages stay together.
    guesses = {
        "aligned": (_held_out(ours, theirs, fold), theirs),
        "shuffled": (_held_out(ours, shuffled, fold), shuffled),
    }
    guesses |= {"as they are": (ours, theirs)} if ours.shape == theirs.shape else {}
    errors = {arm: sum_by(_errors(*pair, symbols), episode) for arm, pair in guesses.items()}
    weights, bias = affine_fit(ours, theirs)
    names = {"source": source.settings.get("channel"), "target": target.settings.get("channel")}
    settings = names | {"by": by, "pairs": len(rows), "seed": seed}
    return Alignment(weights.float(), bias.float(), symbols, errors, settings=settings)


def _pairs(
    source: Rollout, target: Rollout, by: str | tuple[str, str] | None, generator: torch.Generator
) -> tuple[Int[Tensor, " pair"], Int[Tensor, " pair"]]:
    """The source's rows that have a like row in the target, each with a random one of those."""
    if by is None:
        if source.settings.get("seed") != target.settings.get("seed"):
            raise ValueError("Recordings pair by step only if they have one seed. Or pass by=.")
        span = int(max(source.step.max(), target.step.max())) + 1
        ours, theirs = (side.episode * span + side.step for side in (source, target))
    else:
        first, second = (by, by) if isinstance(by, str) else by
        ours, theirs = source.concepts[first].double(), target.concepts[second].double()
    ordered, order = theirs.nan_to_num(torch.inf).sort(stable=True)
    low, high = (torch.searchsorted(ordered, ours, right=right) for right in (False, True))
    rows = (high > low).nonzero()[:, 0]
    drawn = (torch.rand(len(rows), generator=generator).double() * (high - low)[rows]).long()
    return rows, order[low[rows] + drawn]


def affine_fit(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Least-squares weights and bias, with just enough ridge for entries that depend on others."""
    centred = ours - ours.mean(0)
    gram = centred.T @ centred
    ridge = (RIDGE * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram))
    weights = torch.linalg.solve(gram + ridge, centred.T @ theirs)
    return weights, theirs.mean(0) - ours.mean(0) @ weights


def _held_out(ours: Tensor, theirs: Tensor, fold: Int[Tensor, " pair"]) -> Tensor:
    guesses = torch.empty_like(theirs)
    for number in range(FOLDS):
        weights, bias = affine_fit(ours[fold != number], theirs[fold != number])
        guesses[fold == number] = ours[fold == number] @ weights + bias
    return guesses


def _snapped(mapped: Tensor, symbols: bool) -> Tensor:
    return functional.one_hot(mapped.argmax(1), mapped.shape[1]).to(mapped) if symbols else mapped


def _errors(guess: Tensor, truth: Tensor, symbols: bool) -> Float[Tensor, "pair 2"]:
    if symbols:
        wrong = (guess.argmax(1) != truth.argmax(1)).double()
        return torch.stack([wrong, torch.ones_like(wrong)], dim=1)
    return torch.stack([(truth - x).square().sum(1) for x in (guess, truth.mean(0))], dim=1)
