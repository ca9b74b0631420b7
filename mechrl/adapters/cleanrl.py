"""Agents in CleanRL's style, which act through `get_action_and_value` or `get_action`.

Those methods hold the preprocessing, but return a sample and not the policy. So the method runs as
it is, while the distributions that it builds are noted and made to give their mode.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.convention import varied
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module

METHODS = ("get_action_and_value", "get_action")


def wrap(module: nn.Module, example: Any = None, **options: Any) -> Agent:
    """Make an Agent of a PPO, SAC or C51 network. The options are `wrap_module`'s."""
    module = getattr(module, "_orig_mod", module)
    method = next((getattr(module, name) for name in METHODS if hasattr(module, name)), None)
    if method is None:
        raise _unrecognised(module, f"has no forward, {' or '.join(METHODS)} method")
    if hasattr(module, "atoms") and hasattr(module, "n"):
        return wrap_module(module, example, step=partial(_expected_returns, module), **options)
    if _is_recurrent(module, method) and "state" not in options:
        options["state"] = _initial_state(module)
    if hasattr(module, "action_scale") and hasattr(module, "action_bias"):
        options.setdefault("squash", partial(_squash, module))
    step = _Step(module, method, squashed=options.get("squash") is not None)
    agent = wrap_module(module, example, step=step, **options)
    if len(step.choices) > 1 and agent.actions.space is None:
        space = spaces.MultiDiscrete(step.choices)
        agent = replace(agent, actions=replace(agent.actions, space=space))
    _require_understood(agent)
    return agent


@dataclass(eq=False)
class _Step:
    """The agent's own method as a step. `choices` is the size of each discrete part of an action."""

    module: nn.Module
    method: Callable[..., Any]
    squashed: bool
    choices: list[int] = field(default_factory=list)

    def __call__(self, obs: Tree, state: Tree = None) -> Output:
        # A new episode arrives with its initial state, so there is never a `done` to apply.
        first = tree.leaves(obs)[0]
        memory = () if state is None else (state, torch.zeros(first.shape[0], device=first.device))
        with _noting_distributions() as policies:
            returned = self.method(obs, *memory)
        action, *rest = returned if isinstance(returned, tuple) else (returned,)
        state = rest.pop() if memory else None
        if self.method.__name__ == "get_action":
            return replace(self._policy(policies, action), state=state)
        if len(rest) != 3 or not isinstance(rest[-1], Tensor):
            raise _unrecognised(self.module, "does not return four items, the fourth item a value")
        return replace(self._policy(policies, action), value=rest[-1], state=state)

    def _policy(self, policies: list[Output], action: Any) -> Output:
        logits = [policy.logits for policy in policies if policy.logits is not None]
        if not isinstance(action, Tensor):
            raise _unrecognised(self.module, "does not return its action as a tensor")
        if logits and len(logits) == len(policies):
            self.choices = [part.shape[-1] for part in logits]
            return Output(logits[0] if len(logits) == 1 else torch.cat(logits, -1), action=action)
        if len(policies) != 1:
            raise _unrecognised(self.module, "builds neither Categoricals nor one Normal")
        if action is policies[0].mean:
            return policies[0]
        # Without the function between a draw and an action, the Gaussian would give wrong samples.
        return replace(policies[0], action=action) if self.squashed else Output(action=action)


@contextmanager
def _noting_distributions() -> Iterator[list[Output]]:
    """Collect the policies that this thread builds. Steps take turns, so this never overlaps."""
    policies: list[Output] = []
    thread = threading.get_ident()

    def noting(initialise: Callable[..., None], read: Callable[..., Output]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if threading.get_ident() == thread:
                policies.append(read(self, *args, **kwargs))

        return __init__

    with ExitStack() as stack:
        for kind, read in ((Categorical, _read_categorical), (Normal, _read_normal)):
            stack.callback(setattr, kind, "__init__", kind.__init__)
            kind.__init__ = noting(kind.__init__, read)  # type: ignore[method-assign]
        yield policies


def _read_categorical(
    policy: Categorical, probs: Any = None, logits: Any = None, *_: Any, **__: Any
) -> Output:
    raw = policy.logits if logits is None else logits  # It keeps only normalised ones.
    _settle(policy, raw.argmax(-1))
    return Output(logits=raw)


def _read_normal(policy: Normal, *_: Any, **__: Any) -> Output:
    _settle(policy, policy.loc)
    return Output(mean=policy.loc, std=policy.scale)


def _settle(policy: Any, mode: Tensor) -> None:
    """Draw no random numbers, and skip what only training needs, which would show up as sites."""
    policy.sample = policy.rsample = lambda *_, **__: mode
    # NaN, so that a method that returns these in an unusual order cannot pass one off as its value.
    policy.log_prob = policy.entropy = lambda *_: torch.full_like(
        mode, torch.nan, dtype=torch.float
    )


def _expected_returns(module: Any, obs: Tensor) -> Output:
    """C51 returns the distribution of whichever actions it is asked about, so ask about all."""
    every_action = torch.arange(int(module.n), device=obs.device)[:, None]
    _, distributions = module.get_action(obs, every_action)
    return Output(q=(distributions * module.atoms).sum(-1).T)


def _squash(module: Any, draw: Float[Tensor, "batch action"]) -> Float[Tensor, "batch action"]:
    return draw.tanh() * module.action_scale + module.action_bias


def _is_recurrent(module: nn.Module, method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(required) != 1 and required[2:] not in (["done"], ["dones"]):
        takes = f"{method.__name__}({', '.join(required)})"
        raise _unrecognised(module, f"has {takes}, which is neither (x) nor (x, state, done)")
    return len(required) == 3


def _initial_state(module: nn.Module) -> Tree:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.LSTM | nn.GRU)]
    if len(layers) != 1:
        raise ValueError(
            f"{type(module).__name__} is recurrent, but has {len(layers)} nn.LSTM or nn.GRU layers. "
            "Pass state=, one environment's initial state."
        )
    zeros = torch.zeros(layers[0].num_layers, layers[0].hidden_size)
    return (zeros, zeros) if isinstance(layers[0], nn.LSTM) else zeros


def _require_understood(agent: Agent) -> None:
    """The method's own action must be the one that the policy we read leads to."""
    output = agent(varied(agent.network.example.obs, seed=0))
    if output.value is not None and output.value.isnan().any():
        raise _unrecognised(agent.module, "does not return a finite value as its fourth item")
    greedy = agent.actions.complete(replace(output, action=None), None).action
    if greedy is None or output.action is None:
        return
    if greedy.shape != output.action.shape or (greedy - output.action).abs().max() > 1e-5:
        raise _unrecognised(agent.module, "changes its action after drawing it")


def _unrecognised(module: nn.Module, fault: str) -> TypeError:
    return TypeError(
        f"{type(module).__name__} {fault}. Say how to call it with step=, as in wrap(net, example, "
        "step=lambda obs: (net.actor(obs), net.critic(obs)), outputs=('logits', 'value'))."
    )
