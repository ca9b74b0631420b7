"""What an agent decided at each step, and how far a lens's guess is from it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL, advantages
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.core.output import Output

KL, SQUARED_ERROR = "KL (nats)", "squared error"
# An extreme that an action takes at more than this share of the steps is where the head clips it.
CLIPPED_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Decisions:
    """Logits, advantages, or a continuous action (its Gaussian's mean, where it has one).

    A guess has the same layout, with an axis of alternatives after the rows. `clipped` is 1 or -1
    where a guess may go above or below the real action at no cost.
    """

    values: Float[Tensor, "step part choice"]
    metric: str
    discrete: bool
    clipped: Float[Tensor, "step part choice"]

    @classmethod
    def of(cls, output: Output) -> Self:
        parts = (output.logits, output.q, output.mean, output.action)
        found = next((part for part in parts if part is not None), None)
        if found is None or not found.is_floating_point():
            raise NotApplicableError(
                "A lens needs logits, Q-values or continuous actions, and there are none. For data "
                "gathered elsewhere, pass policy=mechrl.Output(logits=...)."
            )
        discrete = output.scores is not None
        values = found.detach().cpu().double()
        values = values.clamp_min(ILLEGAL) if discrete else values.reshape(len(values), -1)
        if not values.isfinite().all():
            raise DivergedError("The policy's outputs hold a NaN or an infinity.")
        if discrete and output.logits is None:
            values = advantages(values, values > ILLEGAL).where(values > ILLEGAL, ILLEGAL)
        metric = SQUARED_ERROR if output.logits is None else KL
        values = values.reshape(len(values), -1, values.shape[-1])
        return cls(values, metric, discrete, torch.zeros_like(values))

    def with_clipping(self) -> Self:
        """No affine map clips, so even the head's own input would otherwise be read badly."""
        if self.discrete:
            return self
        high, low = (self.values == end for end in (self.values.amax(0), self.values.amin(0)))
        often = max(CLIPPED_SHARE * len(self.values), 1)
        high, low = ((at_end & (at_end.sum(0) > often)).double() for at_end in (high, low))
        return replace(self, clipped=high - low)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows], clipped=self.clipped[rows])

    @property
    def legal(self) -> Bool[Tensor, "step part choice"]:
        return self.values > ILLEGAL

    def error(self, guess: Float[Tensor, "step lens part choice"]) -> Float[Tensor, "step lens"]:
        """KL(real || guess), or the mean squared error in the action or the legal advantages.

        The level of the Q-values dwarfs their differences, and decides nothing.
        """
        real, legal = self.values[:, None], self.legal[:, None]
        if self.metric == SQUARED_ERROR:
            miss = advantages(guess - real, legal) if self.discrete else guess - real
            counts = legal & (miss * self.clipped[:, None] <= 0)
            return miss.where(counts, 0.0).square().sum((2, 3)) / legal.sum((2, 3))
        real, guess = real.log_softmax(-1), guess.where(legal, ILLEGAL).log_softmax(-1)
        return (real.exp() * (real - guess)).sum((2, 3))

    def tally(
        self, guess: Float[Tensor, "step lens part choice"]
    ) -> Float[Tensor, "step lens statistic"]:
        """A count, the error, and whether the greedy action is the real one (NaN if continuous)."""
        error = self.error(guess.double()).clamp_min(0)
        chosen = guess.where(self.legal[:, None], -torch.inf).argmax(-1)
        agrees = (chosen == self.values[:, None].argmax(-1)).all(-1).double()
        agrees = agrees if self.discrete else agrees * torch.nan
        return torch.stack([torch.ones_like(error), error, agrees], dim=-1)
