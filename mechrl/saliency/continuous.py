"""Telling quantities, such as pixels, from codes, which have no gradient and no values in between."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.network import Network
from mechrl.engine.gradients import value_and_gradient
from mechrl.saliency.question import Question, as_float

_CONTINUOUS: WeakKeyDictionary[Network, list[str]] = WeakKeyDictionary()
_TAKES_FRACTIONS: WeakKeyDictionary[Network, dict[str, bool]] = WeakKeyDictionary()


def continuous_parts(question: Question, remedy: str) -> list[str]:
    """The names of the leaves of the observation and the state that the agent reads as quantities."""
    network = question.agent.network
    if network not in _CONTINUOUS:
        plain = _first_row(question)
        _CONTINUOUS[network] = [name for name in plain.leaves if _is_continuous(plain, name)]
    if not any(name.startswith("obs") for name in _CONTINUOUS[network]):
        raise NotApplicableError(
            "No gradient reaches this agent's observation: it is read as codes, as by an embedding, "
            f"or under no_grad. {remedy}"
        )
    return _CONTINUOUS[network]


def takes_fractions(question: Question, name: str) -> bool:
    """Whether values in between mean something to the agent, with or without a gradient."""
    known = _TAKES_FRACTIONS.setdefault(question.agent.network, {})
    if name not in known:
        known[name] = _takes_fractions(_first_row(question), name)
    return known[name]


def _first_row(question: Question) -> Question:
    return Question(question.agent.unedited(), question.inputs[:1], None, question.target)


def _outputs(question: Question, name: str, values: Tensor) -> Tensor:
    """All that the agent returns, but for a window's memory, which is a copy of what it saw."""
    output = question.run({name: values}, question.rows)
    output = replace(output, cache=None, state=None if question.agent.window else output.state)
    parts = tree.leaves(output.parts())
    return torch.cat([part.flatten().float() for part in parts])


@torch.no_grad()
def _takes_fractions(question: Question, name: str) -> bool:
    leaf, outputs = question.leaves[name], partial(_outputs, question, name)
    try:
        real, whole = outputs(leaf), as_float(leaf).floor()
        # A network may scale its input only if that has an integer type.
        if not torch.allclose(outputs(as_float(leaf)), real, rtol=1e-3, atol=1e-4):
            return False
        if not torch.equal(outputs(whole), outputs(whole + 0.25)):
            return True
        return not torch.equal(whole, as_float(leaf)) or _is_never_read(outputs, leaf)
    except (RuntimeError, IndexError, TypeError):  # It is an index.
        return False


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
