"""A fitted linear probe."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.core.files import Stored
from mechrl.probes.features import Read, as_features


@dataclass(frozen=True, eq=False)
class Probe(Stored):
    """Reads a concept from a site's activations. `classes` is None for a quantity.

    A binary probe has one output, which is positive for the second class. `penalty` is on the scale
    of scikit-learn's `alpha`, or one over its `C`. `spread` is that of the features as `read`.
    """

    site: str
    shape: tuple[int, ...]
    weights: Float[Tensor, "output feature"]
    bias: Float[Tensor, " output"]
    penalty: float
    spread: float
    classes: list[Any] | None = None
    read: Read = "flat"
    channel_axis: int = 0

    def scores(self, rows: Float[Tensor, "batch *site"]) -> Float[Tensor, "batch *position output"]:
        """The estimate of a quantity, or the classes' logits."""
        if rows.shape[1:] != self.shape:
            raise ValueError(
                f"This probe reads rows of shape {self.shape} from {self.site!r}, but got "
                f"{tuple(rows.shape[1:])}."
            )
        x = as_features(rows, self.read, self.channel_axis)
        scores = x @ self.weights.to(x).T + self.bias.to(x)
        positions = [size for axis, size in enumerate(self.shape) if axis != self.channel_axis]
        return scores.view(len(rows), *positions, -1) if self.read == "position" else scores

    def __call__(self, rows: Float[Tensor, "batch *site"]) -> Tensor:
        """The estimate of a quantity, or the index of a class in `classes`."""
        scores = self.scores(rows)
        return scores[..., 0] if self.classes is None else likeliest(scores)

    def direction(self) -> Direction:
        """The way in which the probe's reading grows; for many classes, the subspace that it reads.

        The weights of a pooled or per-position probe are repeated at every position.
        """
        vectors = self.weights if len(self.weights) == 1 else self.weights[1:] - self.weights[0]
        vectors, positions = vectors[: vectors.shape[1]], 1
        if vectors.shape[1] != torch.Size(self.shape).numel():
            along = [
                size if axis == self.channel_axis else 1 for axis, size in enumerate(self.shape)
            ]
            positions = torch.Size(self.shape).numel() // vectors.shape[1]
            vectors = vectors.view(-1, *along).expand(-1, *self.shape)
        basis = vectors.reshape(-1, *self.shape).float()
        return Direction(self.site, basis, self.spread * positions**0.5)


def likeliest(logits: Float[Tensor, "*batch output"]) -> Tensor:
    return (logits[..., 0] > 0).long() if logits.shape[-1] == 1 else logits.argmax(-1)
