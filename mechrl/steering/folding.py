"""Turning an agent's edits into changes of its weights, where that is exact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError
from mechrl.core.tree import Tree
from mechrl.steering.tuning import BATCH, States
from mechrl.steering.weights import LayerCall, Weights, readers_of, writer_of

Change: TypeAlias = Callable[[Tensor], Tensor]

# As a share of the largest value compared. Single-precision rounding stays well below it.
TOLERANCE = 1e-4
# An edit that clips only large values, or only small ones, looks affine at the other scale.
SCALES = (1e-2, 1.0, 1e3)


class _Inexact(Exception):
    """Why one way of folding fails."""


def fold(agent: Agent, obs: Any, *, state: Tree = None) -> Agent:
    """An agent with no edits, whose weights give the outputs that this one gives with its edits.

    An affine edit goes into the linear or convolutional layer that writes its site, or else into
    those that read it. In the second case the site itself shows its unedited values again.

    The two agents must agree on all of `obs`, which are observations or a rollout. If some edit has
    no exact equivalent in the weights, a `NotApplicableError` gives the reason.
    """
    checked = States(agent, "obs", obs, state)
    for site in dict.fromkeys(_site_of(agent, edit) for edit in agent.edits):
        try:
            agent = _fold_site(agent, site, checked)
        except _Inexact as reason:
            raise NotApplicableError(
                f"The edit at {site!r} cannot be folded into the weights: {reason}. Keep it as an "
                "edit, or move it next to a linear or convolutional layer."
            ) from None
    return agent


def _site_of(agent: Agent, edit: Edit) -> str:
    return agent.sites.info(edit.site.name).name


def _fold_site(agent: Agent, site: str, states: States) -> Agent:
    edits = [edit for edit in agent.edits if _site_of(agent, edit) == site]
    if any(edit.when is not None or edit._wants_context for edit in edits):
        raise _Inexact("it depends on when= or on its context, and weights act alike at every step")
    weights, change = agent.network.step.copy_of_weights(), _as_function(agent, site, edits)
    _require_affine(change, torch.empty(4, *agent.sites[site], device=agent.device))
    rest = replace(agent, edits=tuple(edit for edit in agent.edits if edit not in edits))
    reasons = []
    for find, absorb in ((writer_of, _into_writer), (readers_of, _into_reader)):
        if calls := find(agent, weights, site):
            try:
                folded = rest.with_weights(_absorbed(calls, absorb, weights, change))
                _require_agreement(agent, folded, states)
                return folded
            except _Inexact as reason:
                reasons.append(f"in {' and '.join(sorted({c.name for c in calls}))}, {reason}")
    raise _Inexact("; ".join(reasons) or "no such layer writes this site or reads it directly")


def _as_function(agent: Agent, site: str, edits: list[Edit]) -> Change:
    """The edits in order, on rows in any shape that holds the site's entries."""
    info = agent.sites.info(site)

    def change(given: Tensor) -> Tensor:
        rows = given.reshape(-1, *info.shape)
        context = agent.context(agent.network.example[[0] * len(rows)])
        for edit in edits:
            rows = edit.apply(rows, info, context)
        return rows.reshape(given.shape)

    return change


def _require_affine(change: Change, like: Tensor) -> None:
    for scale in SCALES:
        one, other = (_noise(like, seed) * scale for seed in (0, 1))
        # The blend has the rows in another order, which catches an edit that mixes them.
        blend = change((2 * one - other).roll(1, 0)).roll(-1, 0)
        if not _close(blend, 2 * change(one) - change(other)):
            raise _Inexact("it is not an affine function of each row")


def _absorbed(
    calls: list[LayerCall], absorb: Callable[..., Weights], weights: Weights, change: Change
) -> Weights:
    if len({call.weight for call in calls}) < len(calls):
        raise _Inexact("the same weights are used more than once in a step")
    for call in calls:
        weights = absorb(call, weights, change)
    return weights


def _into_writer(call: LayerCall, weights: Weights, change: Change) -> Weights:
    """For the edit `Ax + c`: W becomes AW, and b becomes Ab + c."""
    weight = weights[call.weight]

    def edited(vectors: Tensor) -> Tensor:
        parts = (change(_everywhere(part, call.y, call)) for part in vectors.split(BATCH))
        return torch.cat([_first_position(part, call) for part in parts])

    zero = weight.new_zeros(1, len(weight))
    new_weight = (edited(weight.flatten(1).T) - edited(zero)).T.reshape(weight.shape)
    bias = edited(weights[call.bias][None] if call.bias else zero)[0]
    new, x = _updated(call, weights, new_weight, bias), _noise(call.x)
    if not _close(call.run(x, new), change(call.run(x, weights))):
        raise _Inexact(
            "the edit differs between positions or mixes them, which shared weights cannot"
        )
    return new


def _into_reader(call: LayerCall, weights: Weights, change: Change) -> Weights:
    """For the edit `Ax + c`: W becomes WA, and b becomes Wc + b."""
    weight = weights[call.weight]
    offset = _first_position(change(torch.zeros_like(call.x))[None], call)[0]
    if len(offset) != weight.shape[1]:
        raise _Inexact("the convolution is grouped")

    def pulled_back(vectors: Tensor) -> Tensor:
        laid = _everywhere(vectors, call.x, call)
        return _first_position(torch.autograd.functional.vjp(change, 0 * laid, laid)[1], call)

    by_input = weight.movedim(1, -1)
    rows = torch.cat([pulled_back(part) for part in by_input.flatten(0, -2).split(BATCH)])
    shift = (by_input @ offset).reshape(len(weight), -1).sum(1)
    bias = weights[call.bias] + shift if call.bias else shift
    new = _updated(call, weights, rows.view(by_input.shape).movedim(-1, 1), bias)
    x = _noise(call.x)
    if not _close(call.run(x, new), call.run(change(x), weights)):
        raise _Inexact("the edit differs between positions, or its shift would reach the padding")
    return new


def _updated(call: LayerCall, weights: Weights, weight: Tensor, bias: Tensor) -> Weights:
    if call.bias is None and bias.any():
        raise _Inexact("there is no bias to hold the edit's shift")
    changed = {call.weight: weight} | ({call.bias: bias} if call.bias else {})
    return weights | {name: tensor.detach().contiguous() for name, tensor in changed.items()}


def _everywhere(vectors: Float[Tensor, "vector channel"], like: Tensor, call: LayerCall) -> Tensor:
    """For each vector, a copy of the layer's tensor that holds it at every position."""
    axis = -1 if call.is_linear else 2
    shape = like[None].movedim(axis, -1).shape[1:]
    laid = vectors.view(len(vectors), *[1] * (len(shape) - 1), -1).expand(-1, *shape)
    return laid.movedim(-1, axis).contiguous()


def _first_position(tensors: Tensor, call: LayerCall) -> Float[Tensor, "vector channel"]:
    last = tensors if call.is_linear else tensors.movedim(2, -1)
    return last.reshape(len(last), -1, last.shape[-1])[:, 0]


def _require_agreement(agent: Agent, folded: Agent, states: States) -> None:
    for inputs in states:
        wanted, got = (tree.named_leaves("", each.run(inputs).parts()) for each in (agent, folded))
        for name, part in wanted.items():
            if part.is_floating_point() and not _close(got[name], part):
                raise _Inexact(
                    f"the agent's {name.strip('.')} would be off by up to "
                    f"{(got[name] - part).abs().max():.2g}{_likely_cause(name)}"
                )


def _likely_cause(output: str) -> str:
    if output == ".std":
        return (
            ". Its exploration noise also reads the site, as gSDE's reads the last hidden layer, and "
            "that is no linear layer. An edit before this layer's activation can be folded"
        )
    return ", as when a skip connection or the memory also reads the site"


def _noise(like: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _close(got: Tensor, wanted: Tensor) -> bool:
    size = float(wanted.detach().where(wanted > ILLEGAL, 0).abs().max())
    return torch.allclose(got, wanted, rtol=0, atol=TOLERANCE * max(size, 0.1))
