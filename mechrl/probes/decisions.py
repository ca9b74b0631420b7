"""What an agent decided at each step, and how far a lens's guess is from it."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.core.output import Output

KL, SQUARED_ERROR = "KL (nats)", "squared error"


@dataclass(frozen=True, eq=False)
class Decisions:
    """Logits, Q-values, or a continuous action (its Gaussian's mean, where it has one).

    A guess has the same layout, with an axis of alternatives after the rows.
    """

    values: Float[Tensor, "step part choice"]
    metric: str
    discrete: bool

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
        metric = SQUARED_ERROR if output.logits is None else KL
        return cls(values.reshape(len(values), -1, values.shape[-1]), metric, discrete)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.values[rows], self.metric, self.discrete)

    @property
    def legal(self) -> Bool[Tensor, "step part choice"]:
        return self.values > ILLEGAL

    def error(self, guess: Float[Tensor, "step lens part choice"]) -> Float[Tensor, "step lens"]:
        """KL(real || guess), or the mean squared error over the legal entries."""
        real, legal = self.values[:, None], self.legal[:, None]
        if self.metric == SQUARED_ERROR:
            return (guess - real).where(legal, 0.0).square().sum((2, 3)) / legal.sum((2, 3))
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
