"""Making an Agent of a plain PyTorch module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.actions import Act, Actions
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.network import Network
from mechrl.core.step import Step
from mechrl.core.tree import Tree
from mechrl.core.window import Window


def wrap_module(
    module: nn.Module,
    example: Any = None,
    *,
    outputs: str | Sequence[str | None] | None = None,
    state: Tree = None,
    window: Window | None = None,
    step: Callable[..., Any] | None = None,
    act: Act = "greedy",
    action_space: spaces.Space[Any] | None = None,
    squash: Callable[[Tensor], Tensor] | None = None,
    masked: bool = False,
    feedback: Callable[[Tree, Tensor, Tensor], Tree] | None = None,
    env: Any = None,
    make_env: Callable[[str], Any] | None = None,
    name: str | None = None,
) -> Agent:
    """Make an Agent of `module`, which is neither copied nor changed.

    Args:
        example: A batch of observations, of any size. Its values do not matter.
        outputs: What the module returns, in order: "logits", "probs", "q", "action", "mean", "std",
            "log_std", "value", "state", or None to skip an item. A lone tensor defaults to logits.
        state: One environment's initial state. With it, the call is `module(obs, state)`.
        window: For a policy that reads its last steps at once. The call is `module(observations)`,
            of shape [batch, step, ...], or `step(history)`, and returns the present step's outputs.
        step: A function to call in the module's place, with the same arguments.
        act: How the agent plays: "greedy", "sample", or `fn(output)` or `fn(output, generators)`.
        action_space: Needed for multi-discrete and multi-binary logits; clips a Box's actions.
        squash: Turns a draw from the Gaussian `mean` and `std` into an action, as tanh does in SAC.
        masked: Whether to apply the environment's action mask.
        feedback: `fn(state, action, reward) -> state`, for a policy that remembers those.
        env: An id or a factory to play in when a call names none.
        make_env: Turns an environment id into the environment as this agent sees it.
    """
    module = _unwrapped(module)
    if example is None:
        raise TypeError("wrap() needs example=, a batch of observations, to find the sites.")
    names = (outputs,) if isinstance(outputs, str) else outputs
    call = Step(module, step or module, names)
    obs = tree.take(tensors_for(example, call), slice(1))
    if window is not None:
        if state is not None or feedback is not None:
            raise TypeError("window= keeps the state itself, so leave out state= and feedback=.")
        call = replace(call, call=window.stepper(step or (lambda past: module(past.obs)), names))
        state = window.initial_state(tree.take(obs, 0))
        feedback = window.feedback if window.needs_feedback else None
    initial = None if state is None else tree.take(tensors_for(state, call), None)
    network = Network(call, Inputs(*tree.map_leaves(torch.clone, (obs, initial))))
    actions = Actions(action_space, squash, masked)
    name = name or type(module).__name__
    agent = Agent(network, name, actions, act, env, make_env, feedback, window=window)
    # Anything that does not fit the action space is an error now, not in mid-play.
    first = agent(obs)
    if window and action_space is None and first.scores is not None and first.scores.ndim > 2:
        raise ValueError(
            f"The network returns scores of shape {tuple(first.scores.shape[1:])} for each row, "
            "and only the present step's are wanted: step=lambda history: net(history.obs)[:, -1]. "
            "If the action has several parts, pass action_space=."
        )
    return agent


def _unwrapped(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap() takes a torch.nn.Module, but got {type(module).__name__}.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                f"{name or 'The network'} is TorchScript, in which hooks never fire. Wrap the "
                "nn.Module that it was made from, with the same state dict."
            )
    return getattr(module, "_orig_mod", module)


def tensors_for(values: Any, step: Step) -> Tree:
    """Tensors on the module's device, with floats in its dtype. Text entries are left out."""
    if isinstance(values, Mapping):
        return {key: tensors_for(part, step) for key, part in values.items() if not _is_text(part)}
    if isinstance(values, tuple) or (isinstance(values, list) and hasattr(values[0], "shape")):
        return getattr(values, "_make", type(values))([tensors_for(part, step) for part in values])
    tensor = as_tensor(values).detach().to(step.device)
    floats = (weight.dtype for weight in step.module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.get_default_dtype())
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, tuple | list) and isinstance(part[0], str))
