"""Running a model that samples its latent as if each draw gave its likeliest value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SETTLING = ContextVar("settling draws", default=True)


def _normal(drawn: Tensor, mean: Any = 0.0, *_: Any, **__: Any) -> Tensor:
    return drawn.copy_(torch.as_tensor(mean))


def _multinomial(drawn: Tensor, input: Tensor, *_: Any, **__: Any) -> Tensor:
    return drawn.copy_(input.argmax(-1, keepdim=True))


def _bernoulli(drawn: Tensor, input: Tensor, p: float | None = None, **_: Any) -> Tensor:
    return drawn.copy_(torch.as_tensor(input if p is None else p) > 0.5)


def _gumbel_softmax(
    _: Tensor, logits: Tensor, tau: float = 1, hard: bool = False, dim: int = -1, **__: Any
) -> Tensor:
    soft = (logits / tau).softmax(dim)
    if not hard:
        return soft
    chosen = torch.zeros_like(soft).scatter(dim, logits.argmax(dim, keepdim=True), 1.0)
    return chosen + (soft - soft.detach())


# Each takes what was drawn, and then the arguments of the call. torch.distributions ends in these.
MODES: dict[Any, Callable[..., Tensor]] = {
    torch.randn: lambda drawn, *_, **__: drawn.zero_(),
    torch.randn_like: lambda drawn, *_, **__: drawn.zero_(),
    torch.rand: lambda drawn, *_, **__: drawn.fill_(0.5),
    torch.rand_like: lambda drawn, *_, **__: drawn.fill_(0.5),
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.normal: _normal,
    Tensor.normal_: lambda drawn, _, *args, **kwargs: _normal(drawn, *args, **kwargs),
    functional.gumbel_softmax: _gumbel_softmax,
}


class _TakingModes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in MODES and _SETTLING.get():
            return MODES[func](result, *args, **(kwargs or {}))
        return result


def at_the_mode(call: Callable[..., Any], *arguments: Any) -> Any:
    with _TakingModes():
        return call(*arguments)


@contextmanager
def really_drawing() -> Iterator[None]:
    """For code that runs inside the model and is not a part of it, such as an edit that adds noise."""
    token = _SETTLING.set(False)
    try:
        yield
    finally:
        _SETTLING.reset(token)
