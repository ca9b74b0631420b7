"""TorchRL actors and critics, whose modules pass a TensorDict from one to the next."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type

from mechrl.adapters.torchrl_heads import (
    Key,
    Stage,
    action_options,
    as_keys,
    find_head,
    mask_key,
    read_head,
    reads_scores,
    score_key,
    unrecognised,
)
from mechrl.adapters.torchrl_multiagent import is_multiagent
from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module

IS_INIT: Key = ("is_init",)
EXPLORERS = (rl.EGreedyModule, rl.AdditiveGaussianModule, rl.OrnsteinUhlenbeckProcessModule)
IN_ORDER = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)
# What a module without a distribution is taken to output, by the end of its key.
OUTPUT_KEYS = {"action": "action", "logits": "logits", "action_value": "q"}
VALUE_KEYS = ("state_value", "state_action_value")


def wrap(actor: Any, example: Any = None, *, critic: Any = None, **options: Any) -> Agent:
    """Make an Agent of an actor, a critic or both. Other options are `wrap_module`'s.

    `example` is a tensor where one key is read, and otherwise a dict or TensorDict of those keys.
    Each network's sites are named after the keys that it writes.
    """
    if critic is not None and not isinstance(critic, TensorDictModuleBase):
        raise TypeError(
            f"critic= takes a TorchRL module, but got {type(critic).__name__}. Put it in a "
            "torchrl.modules.ValueOperator."
        )
    if any(is_multiagent(module) for module in (actor, critic) if module is not None):
        raise TypeError("This is a team's module. Use mechrl.teams.from_torchrl(policy, env=...).")
    step = Stages.of(actor, critic)
    if example is not None:
        example = step.bind(example)
    defaults: dict[str, Any] = {"name": type(actor).__name__, "state": step.initial_state() or None}
    defaults |= action_options(step.head) | {"masked": step.outside_mask is not None}
    return wrap_module(networks_of(actor, critic), example, step=step, **defaults | options)


@dataclass(eq=False)
class Stages:
    """The actor's stages, then the critic's. The first `shared` of the actor's serve both."""

    actor: list[Stage]
    critic: list[Stage]
    shared: int
    head: Stage | None
    value_key: Key | None
    obs_key: Key | None = None  # Where an observation that is one tensor goes.
    outside_mask: Key | None = None  # A mask outside the observation, which the agent applies.
    memories: dict[Stage, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, actor: Any, critic: Any) -> "Stages":
        own, other = list(stages_of(actor)), [] if critic is None else list(stages_of(critic))
        shared = len(
            list(takewhile(lambda pair: pair[0] is pair[1], zip(own, other, strict=False)))
        )
        written = [key for stage in own for key in as_keys(stage.out_keys)]
        values = (
            as_keys(other[-1].out_keys) if other else [k for k in written if k[-1] in VALUE_KEYS]
        )
        step = cls(own, other[shared:], shared, find_head(own), values[-1] if values else None)
        for stage in (*step.actor, *step.critic):
            if isinstance(stage, rl.LSTMModule | rl.GRUModule):
                taken = tree.leaves(list(step.memories.values()))
                step.memories[stage] = [_unused("_".join(k), taken) for k in _state_keys(stage)]
        return step

    def initial_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for stage, names in self.memories.items():
            rnn = stage.lstm if isinstance(stage, rl.LSTMModule) else stage.gru
            widths = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)
            state |= {
                n: torch.zeros(rnn.num_layers, w) for n, w in zip(names, widths, strict=False)
            }
        return state

    def bind(self, example: Any) -> Tree:
        """Settle where each key comes from, and return the part of `example` that is read."""
        needed, mask = self._keys_read(), mask_key(self.head)
        if mask in needed and _find(example, mask) is None:
            self.outside_mask = mask
            needed.remove(mask)
        if len(needed) == 1 and not isinstance(example, Mapping):
            self.obs_key = needed[0]
            return example
        kept: dict[str, Any] = {}
        for key in needed:
            if _find(example, key) is None:
                raise ValueError(
                    f"The module reads {', '.join('.'.join(key) for key in needed)}, so example= "
                    f"must be a dict or a TensorDict with those keys, but it lacks {'.'.join(key)}."
                )
            branch = kept
            for part in key[:-1]:
                branch = branch.setdefault(part, {})
            branch[key[-1]] = _find(example, key)
        return kept

    def without_mask(self) -> list[Key]:
        """Leave any action mask to the caller, and list the other keys that are read."""
        needed, mask = self._keys_read(), mask_key(self.head)
        self.outside_mask = mask if mask in needed else None
        return [key for key in needed if key != mask]

    def _keys_read(self) -> list[Key]:
        needed: list[Key] = []
        known = {IS_INIT}
        for stage in (*self.actor, *self.critic):
            known |= set(_state_keys(stage) if stage in self.memories else ())
            needed += [key for key in as_keys(stage.in_keys) if key not in known]
            known |= {*as_keys(stage.in_keys), *as_keys(stage.out_keys)}
        return needed

    def __call__(self, obs: Tree, state: Tree = None) -> Output:
        first = tree.leaves(obs)[0]
        data = TensorDict(obs if self.obs_key is None else {self.obs_key: obs}, first.shape[:1])
        if self.memories:  # A new episode arrives with its initial state, so nothing needs a reset.
            data[IS_INIT] = first.new_zeros(first.shape[0], 1, dtype=torch.bool)
        state = None if state is None else dict(state)
        with set_exploration_type(ExplorationType.DETERMINISTIC), rl.set_recurrent_mode(False):
            data = self._run(self.actor[: self.shared], data, state)
            common = data.copy()
            data = self._run(self.actor[self.shared :], data, state)
            output = self._policy(data)
            if self.critic:  # It must not see what the actor's own stages wrote over.
                data = self._run(self.critic, data.update(common), state)
        value = None if self.value_key is None else data[self.value_key]
        return replace(output, value=value, state=state)

    @cached_property
    def _needs_own_action(self) -> bool:
        """Scores give their action by an argmax, so the head runs only if a later stage reads it."""
        head: Stage = self.head
        read = {key for stage in (*self.actor, *self.critic) for key in as_keys(stage.in_keys)}
        return not reads_scores(head) or as_keys(head.out_keys)[0] in read

    def _run(self, stages: Sequence[Stage], data: Any, state: Tree) -> Any:
        for stage in stages:
            names = self.memories.get(stage, [])
            for name, key in zip(names, stage.in_keys[1:], strict=False):
                data[key] = state[name]
            if stage is self.head and self.outside_mask is not None:
                data[self.outside_mask] = torch.ones_like(data[score_key(stage)], dtype=torch.bool)
            if stage is not self.head or self._needs_own_action:
                data = data.update(stage(data))
            for name, key in zip(names, stage.out_keys[1:], strict=False):
                state[name] = data[key]
        return data

    def _policy(self, data: Any) -> Output:
        if self.head is not None:
            return read_head(self.head, data)
        written = [key for stage in self.actor for key in as_keys(stage.out_keys)]
        parts = {OUTPUT_KEYS[key[-1]]: data[key] for key in written if key[-1] in OUTPUT_KEYS}
        if not parts and self.value_key is None:
            raise unrecognised(f"writes {written}, and none of {[*OUTPUT_KEYS, *VALUE_KEYS]}")
        return Output(action=parts["action"]) if "action" in parts else Output(**parts)


def stages_of(module: Any) -> Iterator[Stage]:
    if type(module).forward in IN_ORDER:
        for child in module.module._modules.values():  # children() would drop a repeat.
            yield from stages_of(child)
    elif isinstance(module, ProbabilisticTensorDictModule):
        quiet = copy.copy(module)
        quiet.return_log_prob = False  # It would add sites that lead nowhere.
        yield quiet
    elif not isinstance(module, EXPLORERS):
        yield module


def _state_keys(stage: Stage) -> list[Key]:
    return [key for key in as_keys(stage.in_keys[1:]) if key != IS_INIT]


def _find(example: Any, key: Key) -> Any:
    for part in key:
        example = example.get(part, None) if isinstance(example, Mapping) else None
    return example


def networks_of(*modules: Any) -> nn.Module:
    """The plain networks inside TorchRL's wrappers, shared and under short names.

    The wrappers stay out, since each returns the whole TensorDict and would offer it all as sites.
    """
    view = nn.Module()
    for module in modules:
        for name, network in () if module is None else _networks(module):
            if network not in view.children():
                view._modules[_unused(name, list(view._modules))] = network
    return view


def _networks(wrapper: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if wrapper._parameters:  # The same dicts, so that an untrained copy replaces these weights too.
        holder = nn.Module()
        holder._parameters, holder._buffers = wrapper._parameters, wrapper._buffers
        yield type(wrapper).__name__.lower(), holder
    for name, child in wrapper.named_children():
        if any(isinstance(inner, TensorDictModuleBase) for inner in child.modules()):
            yield from _networks(child)
        elif isinstance(wrapper, TensorDictModule) and name == "module":
            yield "_".join(key[-1] for key in as_keys(wrapper.out_keys)), child
        elif name != "distribution_kwargs":
            yield name, child


def _unused(name: str, taken: Sequence[str]) -> str:
    return next(each for n in count(1) if (each := f"{name}_{n}" if n > 1 else name) not in taken)
