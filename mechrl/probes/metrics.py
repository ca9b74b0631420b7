"""Probe scores, kept as sums by episode so that intervals and paired gaps can be had later.

Both scores are 0 for a probe that ignores the activations and 1 for a perfect one.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

R2, BALANCED_ACCURACY = "R²", "adjusted balanced accuracy"


class Tallies:
    """For a quantity: the count, sum, sum of squares and squared error. For classes: each one's
    count, and then each one's hits."""

    def __init__(self, episodes: int, labels: int, classes: int) -> None:
        self.classes = classes
        self.sums = torch.zeros(episodes, labels, 2 * classes or 4, dtype=torch.float64)

    def add(
        self,
        episode: Int[Tensor, " row"],
        truth: Float[Tensor, "row label"],
        guess: Float[Tensor, "row label"],
    ) -> None:
        if not self.classes:
            terms = [torch.ones_like(truth), truth, truth.square(), (truth - guess).square()]
            self.sums.index_add_(0, episode, torch.stack(terms, dim=-1))
            return
        _, labels, statistics = self.sums.shape
        cells = (episode[:, None] * labels + torch.arange(labels)) * statistics + truth
        cells = torch.cat([cells.flatten(), cells[truth == guess] + self.classes])
        self.sums += torch.bincount(cells, minlength=self.sums.numel()).view(self.sums.shape)


def score(sums: Float[Tensor, "*batch statistic"], metric: str) -> Float[Tensor, "*batch"]:
    if metric == R2:
        count, total, squares, error = sums.unbind(-1)
        return 1 - error / (squares - total.square() / count)
    counts, hits = sums.chunk(2, dim=-1)
    chance = 1 / (counts > 0).sum(-1)
    return ((hits / counts).nanmean(-1) - chance) / (1 - chance)
