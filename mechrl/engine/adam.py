"""Adam for small, fast training loops."""

from collections.abc import Sequence

import torch
from torch import Tensor


def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    step: int,
    rate: float,
    betas: tuple[float, float],
) -> None:
    """Update the weights and both moments in place, for the `step`th time, counting from 1.

    This is the kernel of `torch.optim.Adam(fused=True)`. That class imports the compiler, which takes
    longer than a small run, and each of its steps costs more than a small network's.
    """
    counts = [weights[0].new_full((), step, dtype=torch.float)] * len(weights)
    tensors = (list(each) for each in (weights, gradients, means, squares, (), counts))
    with torch.no_grad():
        torch._fused_adam_(
            *tensors,
            lr=rate,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
