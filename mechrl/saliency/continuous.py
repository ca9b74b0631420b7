"""Telling quantities, such as pixels, from codes, which have no gradient and no values in between."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import Inputs
from mechrl.engine.gradients import value_and_gradient
from mechrl.saliency.question import Question, as_float

ROWS_TRIED = 4

# By a network's example, which its copies with other weights share.
_CONTINUOUS: WeakKeyDictionary[Inputs, list[str]] = WeakKeyDictionary()
_TAKES_FRACTIONS: WeakKeyDictionary[Inputs, dict[str, bool]] = WeakKeyDictionary()


def continuous_parts(question: Question, remedy: str) -> list[str]:
    """The names of the leaves of the observation and the state that the agent reads as quantities."""
    example = question.agent.network._example
    if example not in _CONTINUOUS:
        plain = _some_rows(question)
        _CONTINUOUS[example] = [name for name in plain.leaves if _is_continuous(plain, name)]
    if not any(name.startswith("obs") for name in _CONTINUOUS[example]):
        raise NotApplicableError(
            "No gradient reaches this agent's observation: it is read as codes, as by an embedding, "
            f"or under no_grad. {remedy}"
        )
    return _CONTINUOUS[example]


def takes_fractions(question: Question, name: str) -> bool:
    """Whether values in between mean something to the agent, with or without a gradient."""
    known = _TAKES_FRACTIONS.setdefault(question.agent.network._example, {})
    if name not in known:
        verdict = _takes_fractions(_some_rows(question), name)
        if verdict is None:
            return True
        known[name] = verdict
    return known[name]


def _some_rows(question: Question) -> Question:
    rows = question.rows[:: -(-len(question) // ROWS_TRIED)]
    return Question(question.agent.unedited(), question.inputs[rows], None, targets.chosen_action)


def _outputs(question: Question, name: str, values: Tensor) -> Tensor:
    """All that the agent returns, but for a window's memory, which is a copy of what it saw."""
    output = question.run({name: values}, question.rows)
    output = replace(output, cache=None, state=None if question.agent.window else output.state)
    return torch.cat([part.flatten().float() for part in tree.leaves(output.parts())])


@torch.no_grad()
def _takes_fractions(question: Question, name: str) -> bool | None:
    """False if the outputs jump from one whole number to the next; None if these rows cannot tell."""
    leaf, outputs = question.leaves[name], partial(_outputs, question, name)
    floor = as_float(leaf).floor()
    if (floor < leaf).any():
        return True
    whole = floor - (floor > 0).to(floor)  # A code that is too high would end a GPU's session.
    try:
        if not (usual := outputs(leaf)).isfinite().all():
            return None
        # A network may scale its input only if that has an integer type.
        if not torch.allclose(outputs(as_float(leaf)), usual, rtol=1e-3, atol=1e-4):
            return False
        low, *between, high = (outputs(whole + share) for share in (0, 0.25, 0.75, 1))
    except (RuntimeError, IndexError, TypeError):  # It is an index.
        return False
    if any(not torch.equal(x, low) and not torch.equal(x, high) for x in between):
        return True
    return None if torch.equal(low, high) else False


def _is_continuous(question: Question, name: str) -> bool:
    leaf, outputs = question.leaves[name], partial(_outputs, question, name)
    # Whole numbers in a state are counters, masks and past actions, or a window's past frames.
    if name.startswith("state") and not leaf.is_floating_point():
        own = name.removeprefix("state.")
        return (
            bool(question.agent.window) and own in question.leaves and _is_continuous(question, own)
        )
    if not leaf.is_floating_point() and not takes_fractions(question, name):
        return False
    try:
        # A part that is never read has a true gradient, of zero.
        gradient = value_and_gradient(outputs, as_float(leaf))[1]
        return gradient is not None or _is_never_read(outputs, leaf)
    except (RuntimeError, IndexError, TypeError):  # It leaves torch.
        return False


def _is_never_read(outputs: Callable[[Tensor], Tensor], leaf: Tensor) -> bool:
    return torch.equal(outputs(torch.zeros_like(leaf)), outputs(torch.ones_like(leaf)))
