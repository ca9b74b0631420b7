"""The rule for each torch operation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from mechrl.engine.backward import FastKernels
from mechrl.engine.graph import map_arguments
from mechrl.engine.relevance.layers import (
    Layer,
    Rules,
    box_rule,
    epsilon_rule,
    gamma_rule,
    identity,
    rerouted,
)
from mechrl.engine.relevance.lineage import Kind, Lineage

CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
# Among an operation's tensors, the one that is added and not multiplied.
BIAS_AT = {"addmm": 0, "baddbmm": 0, "addcmul": 0, "linear": 2, "bilinear": 3}
BIAS_AT |= dict.fromkeys(CONVOLUTIONS, 2)
ENTRYWISE_PRODUCTS = ("mul", "multiply", "addcmul")
MADE_BY = {"sigmoid": Kind.GATE, "hardsigmoid": Kind.GATE}
MADE_BY |= {"tanh": Kind.SQUASHED, "erf": Kind.SQUASHED}


@dataclass(frozen=True)
class Call:
    """An operation, as a function of the tensors among its arguments."""

    name: str
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = map_arguments(
            lambda x: next(given) if isinstance(x, Tensor) else x, (self.args, self.kwargs)
        )
        return self.func(*args, **kwargs)

    def value(self) -> Any:
        return self([x.detach() for x in self.tensors])


@dataclass
class Operations:
    """Makes each call so that its gradient follows a rule.

    `bounds` gives the box rule the lowest and highest input of each layer that reads an input, in
    turn; `first_inputs` collects those inputs. `expansions` has the input and the output of each
    operation that is replaced by its tangent, and so does not conserve relevance.
    """

    rules: Rules
    lineage: Lineage = field(default_factory=Lineage)
    bounds: Iterator[tuple[Tensor, Tensor]] | None = None
    first_inputs: list[Tensor] = field(default_factory=list)
    expansions: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    weights_met: set[int] = field(default_factory=set)

    def kind(self, x: Tensor) -> Kind:
        return self.lineage[x].kind

    def mixed(self, x: Tensor) -> Tensor:
        """x for an operation that mixes entries. Here an input's multipliers become relevance."""
        if self.kind(x) is not Kind.INPUT:
            return x
        # With x first, the product is laid out as x is.
        return self.lineage.note(rerouted(x, x, lambda g, x: x * g, keep=True), kind=Kind.SIGNAL)

    def _carriers(self, call: Call) -> list[Tensor]:
        return [x for x in call.tensors if self.kind(x) is not Kind.CONSTANT]

    def _noted(self, result: Any, **changes: Any) -> Any:
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor):
                self.lineage.note(part, **changes)
        return result

    def _run(self, call: Call, **changes: Any) -> Any:
        return self._noted(call([self.mixed(x) for x in call.tensors]), **changes)

    def _preprocessing(self, call: Call) -> Tensor | None:
        """An input that is only shifted, scaled or clipped keeps all of its relevance."""
        carriers = self._carriers(call)
        if [self.kind(x) for x in carriers] != [Kind.INPUT]:
            return None
        return self.lineage.note(rerouted(carriers[0], call.value(), lambda relevance: relevance))

    def move(self, call: Call) -> Any:
        is_all_input = all(self.kind(x) is Kind.INPUT for x in self._carriers(call))
        return self._noted(call(call.tensors)) if is_all_input else self._run(call)

    def homogeneous(self, call: Call) -> Any:
        """Where f(cx) = c f(x), gradient times input is already the proportional rule."""
        return self._run(call, kind=Kind.SIGNAL)

    def unruled(self, call: Call) -> Any:
        return self._run(call, kind=Kind.SIGNAL, unruled=call.name)

    def scale(self, call: Call) -> Any:
        """A reciprocal, which has a rule only as the factor that normalises something."""
        return self._run(call, kind=Kind.GATE, unruled=call.name)

    def constant(self, call: Call) -> Any:
        return call.value()

    def add(self, call: Call) -> Any:
        if (kept := self._preprocessing(call)) is not None:
            return kept
        kinds = [self.kind(x) for x in self._carriers(call)]
        if kinds == [Kind.SQUASHED] and call.name in ("add", "radd"):
            return self._run(call, kind=Kind.GATE)
        keeps_kind = kinds != [Kind.OFFSET] and len(kinds) - kinds.count(Kind.OFFSET) == 1
        return self._run(call) if keeps_kind else self.homogeneous(call)

    def batch_norm(self, call: Call) -> Any:
        if call.kwargs.get("training", True):
            return self.unruled(call)
        kept = self._preprocessing(call)
        return self.homogeneous(call) if kept is None else kept

    def activation(self, call: Call, **changes: Any) -> Any:
        """Each entry keeps its relevance. What the function gives at zero counts as a bias."""
        x, *others = call.tensors
        if any(self.kind(other) is not Kind.CONSTANT for other in others):
            return self.unruled(call)
        value = call.value()
        at_zero = call([x.new_zeros([1] * x.ndim), *map(Tensor.detach, others)])
        slope = ((value - at_zero) / x.detach()).nan_to_num_(0, 0, 0)
        changes = changes or {"kind": MADE_BY.get(call.name, Kind.SIGNAL)}
        return self._noted(rerouted(self.mixed(x), value, slope.mul), **changes)

    def clamp(self, call: Call) -> Any:
        if len(self._carriers(call)) > 1:
            return self.homogeneous(call)
        kept, kind = self._preprocessing(call), self.kind(call.tensors[0])
        return self.activation(call, kind=kind) if kept is None else kept

    def power(self, call: Call) -> Any:
        exponent = call.args[1] if len(call.args) > 1 else call.kwargs["exponent"]
        if isinstance(exponent, Tensor):
            return self.unruled(call)
        return self.activation(call) if exponent > 0 else self.scale(call)

    def divide(self, call: Call) -> Any:
        """A denominator normalises, and gets no relevance."""
        numerator = call.args[0] if call.args else call.kwargs["input"]
        if call.kwargs.get("rounding_mode"):
            return self.unruled(call)
        if not isinstance(numerator, Tensor) or self.kind(numerator) is Kind.CONSTANT:
            return self.scale(call)
        held = replace(call, tensors=[numerator, *map(Tensor.detach, call.tensors[1:])])
        kept = self._preprocessing(held)
        return self._run(held) if kept is None else kept

    def expansion(self, call: Call) -> Any:
        """AttnLRP's rule for a softmax: its tangent, whose constant term is the leak."""
        if call.name == "log" and self.kind(call.tensors[0]) is not Kind.PATTERN:
            return self.unruled(call)
        x = self.mixed(call.tensors[0]).clone()
        if call.name == "softmax":  # The NaNs of a query that sees nothing would spread backwards.
            blind = call.value().isnan() & x.isneginf()
            x = x.masked_fill(blind, 0.0)
        y = call([x])
        self.expansions.append((x, y))
        shown = y.masked_fill(blind, 0.0) if call.name == "softmax" else y.clone()
        kind = Kind.PATTERN if call.name == "softmax" else Kind.SIGNAL
        return self._noted(shown, kind=kind, leaks=True)

    def product(self, call: Call) -> Any:
        """A signal takes all from a gate, and signals share equally."""
        factors = [at for at in range(len(call.tensors)) if at != BIAS_AT.get(call.name)]
        kinds = {at: self.kind(call.tensors[at]) for at in factors}
        varying = [at for at in factors if kinds[at] is not Kind.CONSTANT]
        if len(self._carriers(call)) == len(varying) == 1:
            if call.name in ENTRYWISE_PRODUCTS:
                kept = self._preprocessing(call)
                return self._run(call) if kept is None else kept
            if len(factors) == 2:
                return self._weighted(call, varying[0], sum(factors) - varying[0])
        gates = {Kind.GATE, *[Kind.PATTERN] * (self.rules.attention == "cp-lrp")}
        signals = [at for at in varying if kinds[at] not in gates] or varying
        tensors = [self.mixed(x) for x in call.tensors]
        for at in varying:
            x = tensors[at]
            if at not in signals:
                tensors[at] = x.detach()
            elif len(signals) > 1:
                tensors[at] = rerouted(x, x, lambda g: g / len(signals))
        return self._noted(call(tensors), kind=Kind.SIGNAL)

    def _weighted(self, call: Call, input_at: int, weight_at: int) -> Tensor:
        x, weight = call.tensors[input_at], call.tensors[weight_at]
        bias_at = BIAS_AT.get(call.name, -1)

        def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            # The fast kernels are for parameters, which they know to need no gradient.
            fixed = {weight_at: weight} if bias is None else {weight_at: weight, bias_at: bias}
            given = {input_at: x} | {at: nn.Parameter(w, False) for at, w in fixed.items()}
            with FastKernels():
                return call([given[at] for at in range(len(call.tensors))])

        bias = call.tensors[bias_at].detach() if len(call.tensors) > 2 else None
        layer, epsilon = Layer(run, weight.detach(), bias), self.rules.epsilon
        self.weights_met.add(identity(weight))
        box = None
        if self.kind(x) is Kind.INPUT:
            self.first_inputs.append(x.detach())
            box = self.bounds and next(self.bounds)
        if box and not torch.equal(*box):
            z = box_rule(layer, x, *box, epsilon)
        elif gamma := self.rules.emphasis(weight, call.name in CONVOLUTIONS):
            z = gamma_rule(layer, self.mixed(x), gamma, epsilon)
        else:
            z = epsilon_rule(run(self.mixed(x), layer.weight, bias), epsilon)
        return self.lineage.note(z, kind=Kind.SIGNAL)


def _table(groups: dict[Any, str]) -> dict[str, Callable[[Operations, Call], Any]]:
    return {name: rule for rule, names in groups.items() for name in names.split()}


_POOLS = " ".join(
    f"{adaptive}{kind}_pool{rank}d{indices}"
    for adaptive in ("", "adaptive_")
    for kind, indices in (("max", ""), ("max", "_with_indices"), ("avg", ""))
    for rank in (1, 2, 3)
)
RULES = _table(
    {
        Operations.move: """
            T mT clone contiguous to type type_as float double half bfloat16 cpu cuda view view_as
            reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose t swapaxes
            swapdims movedim moveaxis expand expand_as broadcast_to broadcast_tensors repeat tile
            repeat_interleave getitem setitem copy select narrow index_select gather take
            take_along_dim masked_select diagonal chunk split split_with_sizes tensor_split unbind
            cat concat concatenate stack hstack vstack column_stack flip rot90 roll pad unfold
            pixel_shuffle pixel_unshuffle where masked_fill index_fill scatter index_put index_copy
            slice_scatter select_scatter tril triu nan_to_num as_tensor atleast_1d atleast_2d
            dropout dropout1d dropout2d dropout3d alpha_dropout zero fill requires_grad""",
        Operations.homogeneous: f"""
            sum mean cumsum diff scatter_add index_add interpolate fold relu leaky_relu prelu abs
            max min amax amin maximum minimum median sort topk norm linalg_norm linalg_vector_norm
            std {_POOLS}""",
        Operations.activation: """
            tanh elu selu celu gelu silu mish hardtanh relu6 hardswish softsign sigmoid hardsigmoid
            softplus log_sigmoid erf square sqrt log1p expm1 atan asinh""",
        Operations.product: f"""
            matmul mm bmm mv dot inner outer einsum tensordot
            {" ".join([*BIAS_AT, *ENTRYWISE_PRODUCTS])}""",
        Operations.add: "add radd sub subtract rsub neg negative",
        Operations.clamp: "clamp clip clamp_min clamp_max",
        Operations.divide: "div divide truediv true_divide",
        Operations.scale: "rsqrt reciprocal rdiv rtruediv",
        Operations.power: "pow",
        Operations.batch_norm: "batch_norm",
        Operations.expansion: "softmax log_softmax logsumexp log",
        Operations.constant: "sign sgn",
    }
)
