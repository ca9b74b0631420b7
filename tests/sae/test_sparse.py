"""The sparse kernels against dense arithmetic, and the written-out gradients against autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mechrl.sae import sparse
from mechrl.sae.samples import Batch
from mechrl.sae.trainer import Recipe, Trainer
from tests.sae.support import planted
from tests.support.data import noise

SHAPES = st.tuples(st.integers(1, 9), st.sampled_from([5, 64, 97, 120, 512]), st.integers(1, 5))
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def dense(entries, shape):
    return torch.zeros(shape).index_put_((entries.row, entries.column), entries.value, True)


@given(SHAPES, DTYPES, st.floats(-3, 1))
def test_selection_equals_a_search_of_everything(shape, dtype, shift):
    *shape, k = shape
    scores = (noise(*shape) + shift).to(dtype)
    every = scores.float().relu()
    by_row = dense(sparse.largest_in_rows(scores, k), shape)
    overall = dense(sparse.largest_overall(scores, k * shape[0]), shape)
    for found, flat, count in ((by_row, shape, k), (overall, (1, -1), k * shape[0])):
        assert ((found == every) | (found == 0)).all()
        assert ((found.view(flat) > 0).sum(1) <= count).all()
        assert torch.equal(found.view(flat).topk(count).values, every.view(flat).topk(count).values)
    assert torch.equal(dense(sparse.positive(scores), shape), every)


@given(SHAPES)
def test_sparse_products_equal_dense_ones(shape):
    rows, columns, _ = shape
    matrix = (noise(rows, columns) - 1).relu()
    entries, left, right = (
        sparse.positive(matrix),
        noise(rows, 7, seed=1),
        noise(columns, 7, seed=2),
    )
    assert_close(entries.times(right, rows), matrix @ right)
    assert_close(entries.transposed().times(left, columns), matrix.T @ left)
    assert_close(entries.dots(left, right), (left @ right.T)[entries.row, entries.column])
    assert_close(entries.row_sums(entries.value, rows), matrix.sum(1))


ACTIVATIONS = {
    "topk": lambda s, _: s.relu() * (s >= s.topk(3).values[:, -1:]),
    "batchtopk": lambda s, _: s.relu() * (s >= s.flatten().topk(3 * len(s)).values[-1]),
    "jumprelu": lambda s, threshold: s * (s > threshold),
    "relu": lambda s, _: s.relu(),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_the_gradients_are_autograds(kind, monkeypatch):
    x, _ = planted(12, 24, 3, 300)
    batch = Batch(x, x @ noise(12, 5))
    with torch.no_grad():
        trainer = Trainer.start(Recipe(kind, 32, 3, 10, 300, 1.0, 0.07, "float32", 0), batch)
    weights = [each.clone().requires_grad_() for each in trainer.weights]
    encoder, encoder_bias, decoder, decoder_bias = weights
    x, y = trainer.scaling(batch)
    features = ACTIVATIONS[kind](x @ encoder.T + encoder_bias, trainer.rule.threshold)
    error = features @ torch.nn.functional.normalize(decoder) + decoder_bias - y
    (error.square().sum() / 2 + 0.07 * features.sum() * (kind == "relu")).backward()
    found = []
    monkeypatch.setattr(trainer, "_descend", found.extend)
    with torch.no_grad():
        trainer.step(batch)
    assert_close(found, [each.grad for each in weights], rtol=1e-4, atol=1e-4)
