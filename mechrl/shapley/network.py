"""The small networks that amortise Shapley values: their inputs, their layers and their optimiser."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import DivergedError
from mechrl.core.files import Stored
from mechrl.engine.adam import adam_step
from mechrl.engine.kernels import linear

# An entry with more distinct values than this is taken for continuous.
MOST_LEVELS, KNOTS = 16, 9
# Beyond this many entries, each gets only its standardised value.
MOST_SPLIT_ENTRIES = 256
BETAS = (0.9, 0.99)


@dataclass(frozen=True, eq=False)
class Encoding(Stored):
    """Each entry as its standardised value and as tent functions, which for few values are one-hot.

    A column is the lower of two `lines`, and at least its `floor`.
    """

    entry: Int[Tensor, " column"]
    lines: Float[Tensor, "slope_intercept_slope_intercept column"]
    floor: Float[Tensor, " column"]

    @classmethod
    def fit(cls, x: Float[Tensor, "state entry"], entries: Int[Tensor, " used"]) -> "Encoding":
        columns = []
        for entry in entries.tolist():
            values = x[:, entry].double()
            slope = 1 / (float(values.std(correction=0)) or 1.0)
            line = (slope, -slope * float(values.mean()))
            columns.append((entry, *line, *line, -math.inf))
            knots = _knots(values) if len(entries) <= MOST_SPLIT_ENTRIES else []
            rises = [(1 / (b - a), -a / (b - a)) for a, b in pairwise(knots)]
            falls = [(-slope, 1 - intercept) for slope, intercept in rises]
            tents = zip([(0, 1), *rises], [*falls, (0, 1)], strict=True) if rises else ()
            columns += [(entry, *rise, *fall, 0) for rise, fall in tents]
        table = torch.tensor(columns).T.contiguous()
        return cls(table[0].long(), table[1:5], table[5])

    def __len__(self) -> int:
        return len(self.entry)

    def __call__(self, x: Float[Tensor, "row entry"]) -> Float[Tensor, "row column"]:
        x, (up, start, down, end) = x.index_select(1, self.entry), self.lines
        return torch.minimum(start.addcmul(x, up), end.addcmul(x, down)).clamp_min_(self.floor)


def _knots(values: Float[Tensor, " state"]) -> list[float]:
    levels = values.unique()
    if len(levels) > MOST_LEVELS:
        levels = values.sort().values[torch.linspace(0, len(values) - 1, KNOTS).long()].unique()
    return levels.tolist()


@dataclass(frozen=True, eq=False)
class Perceptron(Stored):
    """Weights and biases in turn. Rows come from the CPU, and go back there."""

    parameters: tuple[Tensor, ...]

    @classmethod
    def new(
        cls, sizes: list[int], generator: torch.Generator, device: torch.device
    ) -> "Perceptron":
        """The last layer starts at zero, and so at the answer that knows nothing."""
        parameters = []
        for inputs, outputs in pairwise(sizes):
            weight = torch.randn(outputs, inputs, generator=generator) * inputs**-0.5
            parameters += [weight, torch.zeros(outputs)]
        parameters[-2].zero_()
        return cls(tuple(each.to(device) for each in parameters))

    def __call__(self, x: Float[Tensor, "*row inputs"]) -> Float[Tensor, "*row outputs"]:
        x = linear(x.to(self.parameters[0].device), *self.parameters[:2])
        for weight, bias in zip(self.parameters[2::2], self.parameters[3::2], strict=True):
            x = linear(x.relu(), weight, bias)
        return x.cpu()

    def copy(self, device: torch.device | str | None = None) -> "Perceptron":
        return Perceptron(tuple(each.detach().to(device, copy=True) for each in self.parameters))


class Adam:
    def __init__(self, network: Perceptron) -> None:
        self.parameters = [each.requires_grad_() for each in network.parameters]
        self._means = list(map(torch.zeros_like, self.parameters))
        self._squares = list(map(torch.zeros_like, self.parameters))
        self._steps = 0

    def step(self, loss: Float[Tensor, ""], rate: float) -> None:
        if not math.isfinite(loss.item()):
            raise DivergedError("The explainer's loss is NaN or infinite. Lower learning_rate=.")
        self._steps += 1
        gradients = torch.autograd.grad(loss, self.parameters)
        adam_step(self.parameters, gradients, self._means, self._squares, self._steps, rate, BETAS)
