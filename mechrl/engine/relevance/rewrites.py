"""Operations written in terms of others that have rules. NotImplemented means that it cannot be."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechrl.core.unfused import UNFUSED, recurrent_stack


def _as_it_is(_: str, x: Tensor) -> Tensor:
    return x


def _sequence(x: Tensor, state: Any, *options: Any) -> Any:
    """nn.GRU or nn.LSTM, a step at a time."""
    time_axis, outputs = int(options[-1]), []
    for step in x.split(1, time_axis):
        result = recurrent_stack(_as_it_is, step, state, *options)
        if result is NotImplemented:
            return result
        output, *parts = result
        state = parts[0] if len(parts) == 1 else parts
        outputs.append(output)
    return torch.cat(outputs, time_axis), *parts


def _scaled(x: Tensor, axes: int, eps: float, centre: bool = True) -> Tensor:
    """x over its spread in the last `axes`. The spread is a gate, and gets no relevance."""
    last = tuple(range(-axes, 0))
    centred = x - x.mean(last, keepdim=True) if centre else x
    return centred * (centred.square().mean(last, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _affine(_scaled(input, len(normalized_shape), eps), weight, bias)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(_scaled(input, len(normalized_shape), eps, centre=False), weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    scaled = _scaled(input.reshape(len(input), num_groups, -1), 1, eps).reshape(input.shape)
    return _affine(scaled.movedim(1, -1), weight, bias).movedim(-1, 1)


def _instance_norm(input: Tensor, *, use_input_stats: bool, **options: Any) -> Any:
    if not use_input_stats:
        return NotImplemented
    return _group_norm(input, input.shape[1], options["weight"], options["bias"], options["eps"])


def _normalize(input: Tensor, p: float, dim: int, eps: float, out: None) -> Tensor:
    return input / torch.linalg.vector_norm(input, p, dim, keepdim=True).clamp_min(eps)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    signal, gate = input.chunk(2, dim)
    return signal * gate.sigmoid()


REWRITES: dict[str, Callable[..., Any]] = {
    **{name: partial(unfused, _as_it_is) for name, (unfused, _) in UNFUSED.items()},
    "gru": _sequence,
    "lstm": _sequence,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "normalize": _normalize,
    "glu": _glu,
    "lerp": lambda input, end, weight: input + weight * (end - input),
}
