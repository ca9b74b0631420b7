"""A dictionary's features over a recording, found as in training: only the few that fire are kept."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import DivergedError
from mechrl.engine.kernels import linear
from mechrl.sae import sparse
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.samples import Batch, Samples
from mechrl.sae.sparse import Entries


def firings(sae: Dictionary, data: Samples) -> Iterator[tuple[slice, Batch, Entries]]:
    """Some steps at a time, with their samples and the entries of `sae.encode` that are not zero."""
    if not all(x.sum().isfinite() for x in sae.tensors().values()):  # A NaN would never fire.
        raise DivergedError("This dictionary's weights hold a NaN or an infinity.")
    for steps, batch in data.in_order(len(sae)):
        yield steps, batch, _firing(sae, batch.x.to(sae.W_enc.device))


def peaks(
    sae: Dictionary, data: Samples, chosen: Int[Tensor, " feature"]
) -> Iterator[tuple[slice, Batch, Float[Tensor, "step feature"], Int[Tensor, "step feature"]]]:
    """Each chosen feature's strongest activation at each step, and the position that has it."""
    distinct, repeated = chosen.unique(return_inverse=True)
    column = torch.full((len(sae),), -1).index_copy_(0, distinct, torch.arange(len(distinct)))
    for steps, batch, found in firings(sae, data):
        row, feature, value = (part.cpu() for part in found)
        dense = torch.zeros(len(batch.x), len(distinct) + 1)  # The last column takes the others.
        dense[row, column[feature]] = value
        by_step = dense[:, repeated].unflatten(0, (-1, data.source.positions.numel()))
        if by_step.shape[1] == 1:
            yield steps, batch, by_step[:, 0], torch.zeros((), dtype=torch.long)
        else:
            strongest = by_step.max(1)
            yield steps, batch, strongest.values, strongest.indices


def _firing(sae: Dictionary, x: Float[Tensor, "sample entry"]) -> Entries:
    if sae.activation in ("linear", "nonnegative"):
        features = sae.encode_vectors(x).float()
        row, column = features.nonzero(as_tuple=True)
        return Entries(row, column, features[row, column])
    scores = linear(
        x - sae.b_dec.float() if sae.centred else x, sae.W_enc.T.float(), sae.b_enc.float()
    )
    if sae.k is not None:
        return sparse.largest_in_rows(scores, sae.k)
    return sparse.positive(scores if sae.threshold is None else scores.mul_(scores > sae.threshold))
