"""What a sparse dictionary has to beat: as many dense components as it has features active."""

import warnings

import torch
from torch.nn.functional import normalize

from mechrl.core.errors import NotApplicableError, require_memory
from mechrl.engine.kernels import gram
from mechrl.engine.moments import mean_and_spread
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.samples import Samples

NMF_SAMPLES = 16_384


def pca(data: Samples, count: int, seed: int) -> Dictionary:
    """The leading principal components of all samples. Its features have signs."""
    width = _checked_width(data, count)
    require_memory(32 * width**2, f"PCA of {width:,} entries", "Use read='position'.")
    mean, spread = mean_and_spread(batch.x for _, batch in data.in_order())
    products = torch.zeros(width, width, dtype=torch.float64)
    for _, batch in data.in_order():
        products += gram(batch.x - mean)
    axes = torch.linalg.eigh(products).eigenvectors.flip(1)[:, :count].float()
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    weights = (axes, torch.zeros(count), axes.T.contiguous(), mean)
    return Dictionary("linear", *weights, data.source, data.target, centred=True, spread=spread)


def nmf(data: Samples, count: int, seed: int) -> Dictionary:
    """Non-negative parts, fitted on a sample. A row is encoded by non-negative least squares."""
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning

    width, x = _checked_width(data, count), data.draw(NMF_SAMPLES, seed).x
    if x.min() < 0:
        raise NotApplicableError(
            f"NMF needs activations that are never negative, and {data.source.site!r} reaches "
            f"{x.min():.3g}. Use a site after a ReLU, or kind='pca'."
        )
    with warnings.catch_warnings():  # The last digits of the fit make no difference to a baseline.
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = NMF(count, tol=1e-3, random_state=seed).fit(x.numpy())
    parts = normalize(torch.from_numpy(model.components_))
    weights = (parts.T.contiguous(), torch.zeros(count), parts, torch.zeros(width))
    spread = mean_and_spread([x])[1]
    return Dictionary("nonnegative", *weights, data.source, data.target, spread=spread)


def _checked_width(data: Samples, count: int) -> int:
    if count > data.source.width:
        raise ValueError(
            f"A baseline has at most as many features as a vector has entries, {data.source.width}, "
            f"but got {count}."
        )
    return data.source.width


BASELINES = {"pca": pca, "nmf": nmf}
