"""What keeps a dictionary sparse: the one part of training in which the kinds differ."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.sae import sparse
from mechrl.sae.dictionary import Activation
from mechrl.sae.sparse import Entries, Scores

SMALLEST_PENALTY = 1e-9


@dataclass(eq=False)
class TopK:
    """Each sample keeps its k strongest features (Gao et al., 2024). The others change parts of this.

    `state` is all that a rule has learned, as tensors that a checkpoint can hold.
    """

    k: int
    penalty: float | None
    state: dict[str, Tensor]

    activation: ClassVar[Activation] = "topk"
    encoder_pace: ClassVar[float] = 1.0

    def start(self, cut: float, bias: Float[Tensor, " feature"]) -> None:
        """Set up, given the score that k features in a sample exceed at first."""

    @property
    def floor(self) -> Tensor | float:
        """What is taken off the scores before `select` sees them."""
        return 0.0

    @property
    def threshold(self) -> Tensor | None:
        return None

    def revived_bias(self, bias: Float[Tensor, " feature"]) -> Tensor | float:
        return 0.0

    def select(self, scores: Scores) -> Entries:
        """The features of each sample that matter to this step, with their activations."""
        return sparse.largest_in_rows(scores, self.k)

    def activations(self, selected: Entries) -> Entries:
        return selected

    def learn(self, by_feature: Entries, gradient: Tensor, samples: int, pace: float) -> Tensor:
        """From the error's gradient at each selected entry, the loss's gradient at its score."""
        return gradient


class BatchTopK(TopK):
    """A batch keeps k features a sample on average (Bussmann et al., 2024). Later, a threshold does."""

    activation = "jumprelu"

    def start(self, cut: float, bias: Tensor) -> None:
        self.state["threshold"] = torch.full_like(bias, cut)

    @property
    def threshold(self) -> Tensor:
        return self.state["threshold"]

    def select(self, scores: Scores) -> Entries:
        return sparse.largest_overall(scores, self.k * len(scores))

    def learn(self, by_feature: Entries, gradient: Tensor, samples: int, pace: float) -> Tensor:
        is_full = len(gradient) == self.k * samples
        self.threshold.lerp_(by_feature.value.min() if is_full else gradient.new_zeros(()), 0.2)
        return gradient


class _Penalised(TopK):
    """Unless a penalty is given, it is steered all along toward the one that gives an L0 of k."""

    # How the log of the penalty follows that of L0 / k: for good at each step, and for that step only.
    GAINS: ClassVar[tuple[float, float]]
    LARGEST: ClassVar[float]

    def _penalty(self, active: Tensor, samples: int) -> float:
        if self.penalty is not None:
            return self.penalty
        excess = min(max(math.log((int(active.sum()) + 1) / (self.k * samples)), -1), 1)
        lasting = self.state["log_penalty"].add_(self.GAINS[0] * excess)
        lasting.clamp_(math.log(SMALLEST_PENALTY), math.log(self.LARGEST))
        return min(math.exp(float(lasting) + self.GAINS[1] * excess), self.LARGEST)


class Relu(_Penalised):
    """A ReLU, with a penalty on the sum of the activations."""

    activation = "relu"
    # L1 shrinks what it keeps, so beyond this a lower L0 would cost most of the variance.
    GAINS, LARGEST = (0.03, 1.0), 0.15
    # Sparsity has to come from large weights against large biases, which are far from the start.
    encoder_pace = 4.0

    def start(self, cut: float, bias: Tensor) -> None:
        bias -= cut
        self.state["log_penalty"] = torch.tensor(math.log(cut / 2))

    def revived_bias(self, bias: Tensor) -> Tensor:
        return bias.median()

    def select(self, scores: Scores) -> Entries:
        return sparse.positive(scores)

    def learn(self, by_feature: Entries, gradient: Tensor, samples: int, pace: float) -> Tensor:
        return gradient + self._penalty(by_feature.value > 0, samples)


class JumpRelu(_Penalised):
    """A threshold for each feature, and a penalty on how many fire (Rajamanoharan et al., 2024).

    The thresholds' gradient is estimated from the scores within `BAND` of them, on either side.
    """

    activation = "jumprelu"
    GAINS, LARGEST = (0.1, 4.0), 1.0
    BAND, RATE = 0.15, 0.03

    def start(self, cut: float, bias: Tensor) -> None:
        self.state["threshold"] = torch.full_like(bias, cut)
        self.state["log_penalty"] = torch.tensor(2 * math.log(cut))

    @property
    def threshold(self) -> Tensor:
        return self.state["threshold"]

    @property
    def floor(self) -> Tensor:
        return self.threshold * (1 - self.BAND)

    def select(self, scores: Scores) -> Entries:
        found = sparse.positive(scores)
        return found._replace(value=found.value + self.floor[found.column])

    def activations(self, selected: Entries) -> Entries:
        return selected.where(selected.value > self.threshold[selected.column])

    def learn(self, by_feature: Entries, gradient: Tensor, samples: int, pace: float) -> Tensor:
        threshold, features = self.threshold[by_feature.row], len(self.threshold)
        active, near = by_feature.value > threshold, by_feature.value < threshold * (1 + self.BAND)
        cost = (threshold * gradient + self._penalty(active, samples)) * near
        size = by_feature.row_sums(cost.abs(), features).clamp_min(1e-30)
        self.threshold.mul_((self.RATE * pace * by_feature.row_sums(cost, features) / size).exp())
        return gradient * active


RULES = {"topk": TopK, "batchtopk": BatchTopK, "jumprelu": JumpRelu, "relu": Relu}
