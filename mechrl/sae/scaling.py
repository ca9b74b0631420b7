"""The coordinates that training works in, which are folded into the weights afterwards."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.errors import NotApplicableError
from mechrl.engine.kernels import linear
from mechrl.sae.samples import Batch

WHITENED = 128
# As a share of the mean variance. It keeps directions that hardly vary from being blown up.
RIDGE = 0.1


class Scaling(NamedTuple):
    """Inputs and targets are centred, and scaled to a mean squared length of 1.

    The inputs' leading principal `axes` are shrunk as well. That changes no loss and nothing that
    the encoder can express, but keeps a few strong directions from slowing all the others.
    """

    mean: Float[Tensor, " entry"]
    gain: Float[Tensor, ""]
    axes: Float[Tensor, "axis entry"]
    shrunk: Float[Tensor, "entry axis"]
    target_mean: Float[Tensor, " target_entry"]
    spread: Float[Tensor, ""]

    @classmethod
    def of(cls, sample: Batch) -> "Scaling":
        (x, mean), (y, target_mean) = _centred(sample.x), _centred(sample.y)
        variances, axes = _leading_axes(x)
        floor = RIDGE * x.square().mean()
        shrink = ((variances[0] + floor) / (variances + floor)).sqrt()
        total = x.square().sum(1).mean() - (variances * (1 - shrink.square())).sum()
        shrunk = (axes.T * (1 - shrink)).contiguous()
        spread = y.square().sum(1).mean().sqrt()
        return cls(mean, total.rsqrt(), axes, shrunk, target_mean, spread)

    def __call__(self, batch: Batch) -> Batch:
        x, y = (part.to(self.mean.device) for part in batch)
        return Batch(self.whitened(x - self.mean), (y - self.target_mean).div_(self.spread))

    def whitened(self, x: Float[Tensor, "row entry"]) -> Float[Tensor, "row entry"]:
        """A symmetric map, so it also turns the encoder's rows into ones for raw inputs."""
        return (x - linear(linear(x, self.axes), self.shrunk)).mul_(self.gain)


def _centred(x: Float[Tensor, "sample entry"]) -> tuple[Tensor, Float[Tensor, " entry"]]:
    if (x == x[0]).all():
        raise NotApplicableError("These activations never vary, so they have no features to learn.")
    mean = x.mean(0)
    return x - mean, mean


def _leading_axes(x: Float[Tensor, "sample entry"]) -> tuple[Tensor, Float[Tensor, "axis entry"]]:
    """Variances in rising order, and their axes. One power iteration finds them well enough."""
    columns = x.T.contiguous()
    basis = torch.linalg.qr(x[:WHITENED].T).Q.T.contiguous()
    basis = torch.linalg.qr(linear(columns, linear(basis, x))).Q.T.contiguous()
    coordinates = linear(basis, x).double()
    variances, rotation = torch.linalg.eigh(coordinates @ coordinates.T / len(x))
    return variances.clamp_min(0).float(), rotation.T.float() @ basis
