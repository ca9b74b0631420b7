"""The rules for a layer with weights (Montavon et al. 2019), for inputs and outputs of either sign."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from mechrl.core.errors import UnknownNameError

RuleName: TypeAlias = Literal["epsilon", "gamma", "z+", "composite"]
Attention: TypeAlias = Literal["attnlrp", "cp-lrp"]


@dataclass(frozen=True)
class Rules:
    """How relevance passes through weights and attention.

    The fields are the options of `saliency.lrp`. `by_weight` has other rules for some weight
    tensors, by their `identity`.
    """

    rule: RuleName = "epsilon"
    epsilon: float = 0.0
    gamma: float = 0.25
    attention: Attention = "attnlrp"
    by_weight: Mapping[int, RuleName] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for rule in (self.rule, *self.by_weight.values()):
            if rule not in get_args(RuleName):
                remedy = "For the box rule, pass box=(low, high)."
                raise UnknownNameError("rule", rule, get_args(RuleName), remedy)
        if self.attention not in get_args(Attention):
            raise UnknownNameError("attention rule", self.attention, get_args(Attention))
        for name, size in (("epsilon", self.epsilon), ("gamma", self.gamma)):
            if not 0 <= size < math.inf:
                raise ValueError(f"{name}= is a finite number of at least 0, but got {size!r}.")

    def emphasis(self, weight: Tensor, is_convolution: bool) -> float:
        """A layer's gamma: 0 under the epsilon rule, and infinite under z+."""
        rule = self.by_weight.get(identity(weight), self.rule)
        if rule == "gamma" or (rule == "composite" and is_convolution):
            return self.gamma
        return math.inf if rule == "z+" else 0.0


def identity(weight: Tensor) -> int:
    """The same for a weight, its transpose and its chunks."""
    return id(weight if weight._base is None else weight._base)


class Layer(NamedTuple):
    """`run(x, weight, bias)` is linear in x and in the weight."""

    run: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None


class _Rerouted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, boxed: list[Tensor], back: Any, keep: bool) -> Tensor:
        ctx.back = back
        ctx.save_for_backward(*[x] * keep)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.back(*grads, *map(Tensor.detach, ctx.saved_tensors)), None, None, None


def rerouted(x: Tensor, value: Tensor, back: Callable[..., Tensor], keep: bool = False) -> Tensor:
    """`value`, whose gradient g reaches x as `back(g)`, or as `back(g, x)` with `keep`."""
    # In a list, or autograd would take it for a view of an argument and forbid writing to it.
    result: Tensor = _Rerouted.apply(x, [value.detach()], back, keep)
    return result


def epsilon_rule(z: Tensor, epsilon: float) -> Tensor:
    """A layer's output, which passes on less of its relevance the smaller it is."""
    if not epsilon:
        return z
    size = z.detach().abs()
    return rerouted(z, z, (size / (size + epsilon)).mul)


def gamma_rule(layer: Layer, x: Tensor, gamma: float, epsilon: float) -> Tensor:
    """Contributions with their sum's sign count 1 + gamma times. With infinity, only they count."""
    z = layer.run(x.detach(), layer.weight, layer.bias)
    plain, agreeing = (0.0, 1.0) if gamma == math.inf else (1.0, gamma)
    parameters = (layer.weight, layer.bias)

    def back(g: Tensor, x: Tensor) -> Tensor:
        # Among ReLUs, a contribution has its weight's sign and only positive sums have relevance.
        if x.min() >= 0 and not z.clamp(max=0).mul_(g.detach()).abs_().sum():
            raised = [p if p is None else _raised(p, plain, agreeing) for p in parameters]
            return _shares(lambda x: layer.run(x, *raised), [x], g * z, epsilon)[0]  # type: ignore[arg-type]
        sizes, sign = [p if p is None else p.abs() for p in parameters], z.sign()

        def total(x: Tensor) -> Tensor:
            # The agreeing contributions add up to half of their sum plus its signed size.
            size = sign * layer.run(x.abs(), *sizes)  # type: ignore[arg-type]
            return (plain + agreeing / 2) * layer.run(x, *parameters) + agreeing / 2 * size

        return _shares(total, [x], g * z, epsilon)[0]

    return rerouted(x, z.clone(), back, keep=True)


def box_rule(layer: Layer, x: Tensor, low: Tensor, high: Tensor, epsilon: float) -> Tensor:
    """Each entry counts by how far it is from the bound that would lessen the output's size.

    What reaches x is relevance itself. An entry whose bounds are equal is measured from zero.
    """
    z = layer.run(x.detach(), layer.weight, layer.bias)
    centre, radius = (low + high) / 2 * (low != high), (high - low).abs() / 2
    bias = None if layer.bias is None else torch.zeros_like(layer.bias)

    def total(centred: Tensor, radius: Tensor) -> Tensor:
        reach = layer.run(radius, layer.weight.abs(), bias)
        return layer.run(centred, layer.weight, bias) + z.sign() * reach

    def back(g: Tensor, x: Tensor) -> Tensor:
        of_centred, of_radius = _shares(total, [x - centre, radius], g * z, epsilon)
        return of_centred * (x - centre) + of_radius * radius

    return rerouted(x, z.clone(), back, keep=True)


def _raised(weight: Tensor, plain: float, positive: float) -> Tensor:
    raised = weight.clamp(min=0)
    return torch.add(weight, raised, alpha=positive, out=raised) if plain else raised


def _shares(
    total: Callable[..., Tensor], terms: Sequence[Tensor], relevance: Tensor, epsilon: float
) -> Sequence[Tensor]:
    """The multipliers that share `relevance` out in proportion to the terms of `total`."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        terms = [term.detach().requires_grad_() for term in terms]
        sums = total(*terms)
        divisor = sums.detach() + epsilon * sums.detach().sign() if epsilon else sums.detach()
        per_unit = divisor.reciprocal_().nan_to_num_(posinf=0, neginf=0).mul_(relevance)
        # In place of grad_outputs=, which makes torch import SymPy.
        seeded = rerouted(sums, sums.new_zeros(()), lambda _: per_unit)
        return torch.autograd.grad(seeded, terms, create_graph=differentiable)
