"""The five ways to train a message, behind one interface, so that one loop serves them all."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.selftalk.channel import SelfTalk
from mechrl.selftalk.losses import (
    HORIZON,
    Loss,
    distillation_loss,
    grounding_loss,
    reconstruction_loss,
)
from mechrl.selftalk.trajectory import Trajectory

VARIANTS = {
    "decoder": "plain decoder",
    "rerouted": "re-routed decoder",
    "rl": "CST-RL",
    "mr": "CST-MR",
    "pd": "CST-PD",
}
# The chance of a rollback at each step. Only those of "rl" cost the agent reward.
RATES = {"rl": 0.03, "mr": 0.25, "pd": 0.125}


class Variant:
    """What one variant adds to a training loop: rollbacks while acting, and a loss.

    `name` is "decoder" or "rerouted", the baselines, or "rl", "mr" or "pd". `rate` is the chance of
    a rollback at each step. `grounding` weighs the grounding loss, and `weight` that of "mr" or "pd".
    The random numbers come from `seed`.
    """

    def __init__(
        self,
        name: str,
        *,
        rate: float | None = None,
        grounding: float = 1.0,
        weight: float = 1.0,
        horizon: int = HORIZON,
        seed: int = 0,
    ) -> None:
        if name not in VARIANTS:
            raise UnknownNameError("variant", name, VARIANTS)
        require_positive(horizon=horizon)
        if rate is not None and not (name in RATES and 0 < rate <= 1):
            raise ValueError(
                f"rate is a probability above 0, for {list(RATES)}, but {name!r} got {rate!r}."
            )
        if not (grounding >= 0 and weight >= 0):
            raise ValueError(f"Weights cannot be negative, but got {grounding!r} and {weight!r}.")
        self.name, self.rate = name, rate or RATES.get(name, 0.0)
        self.grounding, self.weight, self.horizon = grounding, weight, horizon
        self._generator = torch.Generator().manual_seed(seed)

    def __repr__(self) -> str:
        return f"Variant({self.name!r})"

    def rollbacks(self, *shape: int) -> Bool[Tensor, "*shape"]:
        """Where to call `talk.roll_back` while acting. All false, except for "rl"."""
        return self._draw(shape) if self.name == "rl" else torch.zeros(shape, dtype=torch.bool)

    def loss(self, talk: SelfTalk, run: Trajectory, labels: Mapping[str, Any]) -> Loss:
        """The term to add to the reinforcement-learning loss. `labels` are `grounding_loss`'s."""
        if (talk.hear is None) != (self.name == "decoder"):
            raise ValueError(
                f"The variant is {self.name!r} and the module has hear={talk.hear!r}. The plain "
                "'decoder' needs SelfTalk(..., hear=None), and every other must hear its message."
            )
        total = self.grounding * grounding_loss(talk, run, labels)
        if self.name == "mr":
            return total + self.weight * reconstruction_loss(talk, run, self._draw(run.shape))
        if self.name == "pd":
            at = self._draw(run.shape)
            return total + self.weight * distillation_loss(talk, run, at, horizon=self.horizon)
        return total

    def _draw(self, shape: tuple[int, ...]) -> Bool[Tensor, "*shape"]:
        return torch.rand(shape, generator=self._generator) < self.rate
