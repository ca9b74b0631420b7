"""Changing the action in chosen states by a rank-one update of one layer (Meng et al., 2022)."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_memory, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.core.step import tracking_gradients
from mechrl.core.tree import Tree
from mechrl.steering.tuning import States, departure, trainable_action
from mechrl.steering.weights import LayerCall, Weights, layer_calls, writer_of

# The new action must lead by this share of the usual lead, or be this many spreads from the target.
MARGIN = 0.05
# The length of a step of the search, as a share of the size of the layer's output.
STEP_SIZE = 0.02


def rank_one(
    agent: Agent,
    layer: str,
    chosen: Any,
    action: Any,
    reference: Any,
    *,
    state: Tree = None,
    ridge: float = 1e-4,
    steps: int = 500,
    seed: int = 0,
) -> Agent:
    """A new agent that takes `action` in the `chosen` states. Count the others with `changes`.

    The weight gains `shift * (C^-1 k)^T / (k^T C^-1 k)`. `C` is the second moment of the layer's
    input in the `reference` states, and `k` its input in the chosen state, or a blend of several.
    The shift grows until every chosen state takes the action. States that look alike to this layer
    change too, so count them with `changes` on episodes that were not used here.

    `layer` is the site that is a linear layer's output, and `state` the recurrent state of `chosen`,
    if those are bare observations. `ridge` is a share of the mean second moment to add to each
    input's, for units that are dead. It warns if some states still keep another action after `steps`
    steps.
    """
    require_positive(steps=steps)
    if not ridge > 0:
        raise ValueError(f"ridge must be above 0, but got {ridge}.")
    targets, others = States(agent, "chosen", chosen, state), States(agent, "reference", reference)
    weights, generator = agent.network.step.copy_of_weights(), torch.Generator().manual_seed(seed)
    call = _linear_layer(agent, weights, layer)
    width = call.x.shape[-1]
    require_memory(
        24 * width * (width + len(targets)), f"Editing {layer}", "Edit a narrower layer."
    )
    keys = torch.cat([_keys(agent, weights, call, batch) for batch in targets])
    reader = _reader(keys, (_keys(agent, weights, call, batch) for batch in others), ridge).to(
        call.x
    )
    lead = _lead(agent.run(others[others.draw(generator)]), as_tensor(action))
    with torch.no_grad():
        size = float(call.run(keys.to(call.x), weights).square().mean().sqrt())
    shift = call.x.new_zeros(len(weights[call.weight])).requires_grad_()
    optimiser = torch.optim.Adam([shift], STEP_SIZE * (size or 1.0))

    def shifted(by: Tensor) -> Agent:
        return agent.with_weights(weights | {call.weight: weights[call.weight].addr(by, reader)})

    for _ in range(steps):
        optimiser.zero_grad()
        shortfall, usual = 0.0, others[others.draw(generator)]
        teacher = agent.run(usual)
        with tracking_gradients():
            for batch in targets:
                missing = (MARGIN - lead(shifted(shift).run(batch))).relu().sum() / len(targets)
                shortfall += _descend(missing, shift, layer)
            if shortfall == 0:
                break
            _descend(MARGIN * departure(shifted(shift).run(usual), teacher), shift, layer)
        optimiser.step()
    edited = replace(shifted(shift.detach()), name=f"edited {agent.name}")
    if missed := sum(int((lead(edited.run(batch)) <= 0).sum()) for batch in targets):
        warnings.warn(
            f"{missed} of the {len(targets)} chosen states still take another action. Raise steps=, "
            "edit another layer, or choose states that are more alike.",
            stacklevel=2,
        )
    return edited


def _descend(loss: Tensor, shift: Tensor, layer: str) -> float:
    if loss.requires_grad:
        loss.backward(inputs=[shift])
    if shift.grad is None:
        raise NotApplicableError(f"The agent's action does not depend on {layer!r}.")
    return float(loss.detach())


def _linear_layer(agent: Agent, weights: Weights, layer: str) -> LayerCall:
    calls = writer_of(agent, weights, agent.sites.info(layer).name)
    if not _is_one_linear(calls):
        linear = [name for name in agent.sites if _is_one_linear(writer_of(agent, weights, name))]
        raise ValueError(
            f"A rank-one edit needs the output of a linear layer that runs once in a step, and "
            f"{layer!r} is not one. The linear layers are: {', '.join(linear) or 'none'}."
        )
    return calls[0]


def _is_one_linear(calls: list[LayerCall]) -> bool:
    return len(calls) == 1 and calls[0].is_linear


def _keys(
    agent: Agent, weights: Weights, layer: LayerCall, inputs: Inputs
) -> Float[Tensor, "batch feature"]:
    """The layer's input. Of a sequence, it is the last token's, from which the action is read."""
    batches = [inputs] if agent.network.batched else [inputs[[at]] for at in range(len(inputs))]
    keys = []
    for batch in batches:
        x = next(c.x for c in layer_calls(agent, weights, batch) if c.weight == layer.weight)
        batch_first = x.transpose(0, 1) if x.ndim > 2 and layer.x.shape[0] > 1 else x
        keys.append(batch_first.reshape(len(batch), -1, x.shape[-1])[:, -1].double())
    return torch.cat(keys)


def _reader(
    keys: Float[Tensor, "chosen feature"],
    reference: Iterable[Float[Tensor, "batch feature"]],
    ridge: float,
) -> Float[Tensor, " feature"]:
    """Of the vectors that every key excites by 1 or more, the one that others excite least."""
    from scipy.optimize import nnls

    moment = keys.new_zeros(keys.shape[1], keys.shape[1])
    for others in reference:
        moment.addmm_(others.T, others)
    if not (moment.isfinite().all() and keys.isfinite().all()):
        raise DivergedError("The layer's input holds a NaN or an infinity in these states.")
    if not (keys.sum(0).any() and moment.any()):
        raise NotApplicableError(
            "The layer's input is zero on average, so no weight can act on it."
        )
    moment.diagonal().add_(ridge * moment.diagonal().mean())
    root = torch.linalg.cholesky(moment)
    whitened = torch.linalg.solve_triangular(root, keys.T, upper=False).cpu()
    # The blend of the keys that is shortest once whitened (least-distance programming).
    system = torch.cat([whitened / whitened.norm(dim=0).max(), whitened.new_ones(1, len(keys))])
    shares, distance = nnls(system.numpy(), [0] * len(whitened) + [1])
    # Keys that surround the origin cannot all be excited.
    key = keys.new_tensor(shares / shares.sum()) @ keys if distance > 1e-6 else keys.mean(0)
    reader = torch.cholesky_solve(key[:, None], root)[:, 0]
    return reader / (key @ reader)


def _lead(usual: Output, action: Tensor) -> Callable[[Output], Float[Tensor, " batch"]]:
    """How clearly each row takes `action`, in units that `usual` sets. It does if this is positive."""
    taken: Any = usual.action
    action = action.to(taken.device)
    if action.numel() != taken[0].numel():
        raise ValueError(f"action= is one action, of shape {tuple(taken.shape[1:])}: got {action}.")
    action = action.reshape(taken.shape[1:])
    if usual.scores is None:
        spread = taken.std(0).clamp_min(1e-3)
        return lambda output: (
            2 * MARGIN - _worst((trainable_action(output) - action).abs() / spread)
        )
    choices = usual.scores.shape[-1]
    if action.is_floating_point() or not ((action >= 0) & (action < choices)).all():
        raise ValueError(f"action= is a whole number from 0 to {choices - 1}, but got {action}.")
    wanted = torch.nn.functional.one_hot(action.long(), choices).bool()
    best, second = usual.scores.topk(2).values.unbind(-1)
    unit = (best - second)[second > ILLEGAL].median().clamp_min(1e-6)

    def lead(output: Output) -> Tensor:
        scores: Any = output.scores
        own, rival = (scores.where(mask, -torch.inf).amax(-1) for mask in (wanted, ~wanted))
        if (own <= ILLEGAL).any():
            raise ValueError(f"The action {action} is masked in some of the chosen states.")
        return -_worst((rival - own) / unit)

    return lead


def _worst(errors: Float[Tensor, "batch *parts"]) -> Float[Tensor, " batch"]:
    return errors.reshape(len(errors), -1).amax(1)
