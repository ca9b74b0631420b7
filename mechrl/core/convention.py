"""Trying a network out, to learn how it must be called and to refuse what would mislead."""

from dataclasses import replace

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.core.step import Step, forked_random_state
from mechrl.core.tap import Tap
from mechrl.core.tree import Tree


def learn_convention(step: Step, example: Inputs) -> tuple[Step, bool]:
    """The step with its state axis settled, and whether it can take many rows at once.

    A network that fails on a batch, or lets rows affect each other, is right only one row at a
    time, which is how it played when it was trained.
    """
    state_axes = (0,) if example.state is None else (0, 1)
    candidates = [replace(step, state_axis=axis) for axis in state_axes]
    batched = next((each for each in candidates if _takes_batches(each, example)), None)
    step = batched or step
    first = _try_one_row(step, example)
    _require_repeatable(step, example, first)
    _require_policy(step, example, first)
    return replace(step, draws_random_numbers=_draws_random_numbers(step, example)), bool(batched)


def varied(example: Tree, seed: int) -> Tree:
    """Something else that the network will accept, even if it looks the values up in a table."""
    generator = torch.Generator().manual_seed(seed)

    def vary(leaf: Tensor) -> Tensor:
        if not leaf.is_floating_point():
            return (leaf == 0).to(leaf.dtype)
        return leaf + torch.rand(leaf.shape, generator=generator).to(leaf) / 2

    return tree.map_leaves(vary, example)


def _run(step: Step, obs: Tree, state: Tree) -> Output:
    return step.run(obs, state, Tap({}, lambda _place, tensor, *_: tensor))


def _takes_batches(step: Step, example: Inputs) -> bool:
    row = (example.obs, example.state)
    state = tree.take(example.state, [0] * 3)
    try:
        among_equals = _run(step, tree.take(example.obs, [0] * 3), state)
        among_others = _run(step, *tree.concatenate([varied(row, 0), row, varied(row, 1)]))
    except Exception:  # If one row fails too, that error is the one to show.
        return False
    rows = tree.leaves(replace(among_equals, std=None).parts())
    shapes = [[leaf.shape for leaf in tree.leaves(s)] for s in (state, among_equals.state)]
    if shapes[0] != shapes[1] or any(leaf.shape[:1] != (3,) for leaf in rows):
        return False
    return _agree(replace(among_equals, std=None)[1], replace(among_others, std=None)[1])


def _try_one_row(step: Step, example: Inputs) -> Output:
    try:
        return _run(step, example.obs, example.state)
    except (RuntimeError, IndexError) as error:
        given = tree.named_leaves("obs", example.obs) | tree.named_leaves("state", example.state)
        shapes = ", ".join(f"{name} of shape {tuple(leaf.shape)}" for name, leaf in given.items())
        raise ValueError(
            f"The network fails on one row of the example ({shapes}): {error}. example= needs a "
            "batch axis first; state= is one environment's state and has none: for nn.LSTM, two "
            "tensors of shape (layers, hidden)."
        ) from error


def _require_repeatable(step: Step, example: Inputs, first: Output) -> None:
    for seed in range(4):
        with forked_random_state(step.device, seed):
            if not _agree(first, _run(step, example.obs, example.state)):
                raise ValueError(
                    "The network gives different outputs for the same input, so no effect could be "
                    "told from noise. If it samples an action, return the logits and skip the "
                    "sample with None in outputs=. If it keeps memory, pass that through state=."
                )


def _require_policy(step: Step, example: Inputs, first: Output) -> None:
    if (first.state is None) != (example.state is None):
        raise ValueError(
            "A recurrent network needs both state= (one environment's initial state) and 'state' "
            "among its outputs, but only one of them was given."
        )
    policy = next((x for x in (first.scores, first.mean, first.action) if x is not None), None)
    if first.value is not None and policy is not None and policy.numel() == 1 < first.value.numel():
        raise ValueError(
            f"The 'value' has {first.value.numel()} entries and the policy has one. outputs= must "
            "name them in the order in which the network returns them."
        )
    if first.logits is not None and first.logits.numel() > 1:
        other = _run(step, varied(example.obs, 0), example.state).logits
        if all(_is_distribution(logits) for logits in (first.logits, other)):
            raise ValueError(
                "The network's 'logits' are positive and sum to 1, so they are probabilities. "
                "Name that output 'probs' in outputs=."
            )


def _is_distribution(values: Tensor | None) -> bool:
    return values is not None and bool(
        (values > 0).all() & ((values.sum(-1) - 1).abs() < 1e-5).all()
    )


def _draws_random_numbers(step: Step, example: Inputs) -> bool:
    if step.device.type != "cpu":
        return True
    with forked_random_state():
        before = torch.get_rng_state()
        _run(replace(step, draws_random_numbers=False), example.obs, example.state)
        return not torch.equal(before, torch.get_rng_state())


def _agree(first: Output, second: Output) -> bool:
    pairs = zip(tree.leaves(first.parts()), tree.leaves(second.parts()), strict=True)
    return all(
        torch.allclose(a.double(), b.double(), rtol=1e-5, atol=1e-6, equal_nan=True)
        for a, b in pairs
    )
