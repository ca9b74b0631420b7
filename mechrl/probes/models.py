"""What the ridge and logistic solvers have in common: their result, and how a penalty is chosen."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

STANDARD_ERRORS = 2


class Models(NamedTuple):
    """For each label, a model that leaves out each fold in turn, then one fitted to everything.

    `bold` holds the folds' models at their best penalties, whether or not the folds agree on those.
    """

    weights: Float[Tensor, "fold_and_all label output feature"]
    bias: Float[Tensor, "fold_and_all label output"]
    penalty: Float[Tensor, "fold_and_all label"]
    bold: "Models | None" = None


def choose_penalties(
    held_out_loss: Float[Tensor, "fold penalty label"], bold: bool = False
) -> Int[Tensor, "fold_and_all label"]:
    """Each fold's penalty is the best on the other folds, so it is not tuned to its own score.

    It stays at the first and strongest unless those folds agree that the best is better. With few
    episodes, that makes an unrelated random walk about four times less likely to score above 0.05.
    It can also hide a real concept, so upper bounds and controls look at the `bold` choice too.
    """
    usable = held_out_loss.isfinite().all(0)
    loss, chosen = held_out_loss.where(usable, 0.0), []
    for fold in range(len(loss)):
        others = loss[torch.arange(len(loss)) != fold]
        best = others.sum(0).where(usable, torch.inf).argmin(0)
        if len(others) > 1 and not bold:
            gain = 1 - others[:, best, torch.arange(len(best))] / others[:, 0]
            best[gain.mean(0) < STANDARD_ERRORS * gain.std(0) / len(gain) ** 0.5] = 0
        chosen.append(best)
    return torch.stack([*chosen, loss.sum(0).where(usable, torch.inf).argmin(0)])
