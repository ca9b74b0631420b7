"""Telling quantities, such as pixels, from codes, which have no gradient and no values in between."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.network import Network
from mechrl.engine.gradients import value_and_gradient
from mechrl.saliency.question import Question, as_float

_CONTINUOUS: WeakKeyDictionary[Network, list[str]] = WeakKeyDictionary()


def continuous_parts(question: Question, remedy: str) -> list[str]:
    """The names of the leaves of the observation and the state that the agent reads as quantities."""
    network = question.agent.network
    if network not in _CONTINUOUS:
        plain = Question(question.agent.unedited(), question.inputs[:1], None, question.target)
        _CONTINUOUS[network] = [name for name in plain.leaves if _is_continuous(plain, name)]
    if not any(name.startswith("obs") for name in _CONTINUOUS[network]):
        raise NotApplicableError(
            "No gradient reaches this agent's observation: it is read as codes, as by an embedding, "
            f"or under no_grad. {remedy}"
        )
    return _CONTINUOUS[network]


def _is_continuous(question: Question, name: str) -> bool:
    leaf = question.leaves[name]

    def outputs(values: Tensor) -> Tensor:
        parts = tree.leaves(question.run({name: values}, question.rows).parts())
        return torch.cat([part.flatten() for part in parts if part.is_floating_point()])

    # Whole numbers in a state are counters, masks and past actions, or a window's past frames.
    if name.startswith("state") and not leaf.is_floating_point():
        own = name.removeprefix("state.")
        return (
            bool(question.agent.window) and own in question.leaves and _is_continuous(question, own)
        )
    try:
        if value_and_gradient(outputs, as_float(leaf))[1] is not None:
            return True
        # A part that is never read has a true gradient, of zero.
        return torch.equal(outputs(torch.zeros_like(leaf)), outputs(torch.ones_like(leaf)))
    except (RuntimeError, IndexError, TypeError):  # It is an index, or leaves torch.
        return False
