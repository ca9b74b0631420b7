"""A latent dynamics model as an agent, whose observation holds the action too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from jaxtyping import Shaped
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit, Rows
from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.joint import Space, encode
from mechrl.rollouts.rollout import Rollout, grouped, skeleton
from mechrl.teams.members import agent_fields
from mechrl.training.modes import at_the_mode, really_drawing

PREDICTIONS = ("next", "next_binary", "next_classes")
OUTPUTS = (*PREDICTIONS, "reward", "state")
SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)


@dataclass(frozen=True, eq=False, repr=False)
class WorldModel(Agent):
    """An agent that predicts and does not act. Make one with `training.wrap_world_model`.

    Its observation is a dict: the "observation", and the "action" that was taken on it. Its output's
    `logits` or `mean` is the prediction, `action` is the likeliest prediction, and `value` is the
    reward that it expects. `mechrl.record` records it on the play of `policy`.
    """

    policy: Agent = field(kw_only=True)
    action_space: Space = field(kw_only=True)

    def __repr__(self) -> str:
        return super().__repr__().replace("Agent", "WorldModel", 1)

    @property
    def watches(self) -> Agent:
        return self.policy

    def view(self, rollout: Rollout) -> Rollout:
        """Any policy's rollout with this model's observation. `mechrl.replay` adds its sites."""
        if "acted_by" in rollout.settings:
            return rollout
        whole = rollout.whole
        given = {
            "observation": tree.map_leaves(whole.columns.__getitem__, whole.trees["obs"]),
            "action": _encoded(self.action_space, whole.actions),
        }
        policys_own = ("obs", "state", "mask", "sites/", "outputs/")
        columns = {name: x for name, x in whole.columns.items() if not name.startswith(policys_own)}
        named = {name: x for name, x in whole.concepts.items() if not name.startswith("obs")}
        columns = grouped("concepts", named) | columns | tree.named_leaves("obs", given)
        settings = {**whole.settings, "agent": self.name, "acted_by": whole.settings.get("agent")}
        return Rollout(columns, {"obs": skeleton("obs", given)}, settings, self, rollout.rows)

    def apply_edit(self, edit: Edit, rows: Rows, context: Context) -> Rows:
        with really_drawing():
            return super().apply_edit(edit, rows, context)

    def env_for(self, game: Any) -> Any:
        raise TypeError(
            "A world model does not act, so it has no return. Score it, or an edit of it, with "
            "mechrl.training.prediction_errors."
        )


def wrap_world_model(
    module: nn.Module,
    example: Any,
    *,
    action_space: Space,
    outputs: str | Sequence[str | None] = "next",
    state: Tree = None,
    step: Callable[..., Any] | None = None,
    take_mode: bool = False,
    policy: Agent | None = None,
    env: EnvSource = None,
    name: str | None = None,
) -> WorldModel:
    """Make a WorldModel of `module`, which is neither copied nor changed.

    `example` is a batch of observations. The call is `module(obs, action)`, or with `state` (one
    episode's initial state) `module(obs, action, state)`; `step` takes its place if given. The action
    is flat, and one-hot if it is discrete.

    `outputs` names what is returned, in order, with None to skip an item. The prediction is "next"
    (numbers: an observation or a latent), "next_binary" (a logit for each entry) or "next_classes"
    (logits along the last axis). The others are "reward" and "state".

    A model that samples its latent needs `take_mode`, with which each draw gives its likeliest value.

    Recordings show `policy` playing in `env`; by default, they show uniformly random actions.
    """
    names = _checked((outputs,) if isinstance(outputs, str) else tuple(outputs))
    if not isinstance(action_space, SPACES):
        raise TypeError(f"action_space= is the environment's, but got {action_space!r}.")
    if policy is not None and not isinstance(policy, Agent):
        raise TypeError(f"policy= is an agent from mechrl.wrap or mechrl.load, not {policy!r}.")
    policy = policy or _random_policy(example, action_space)
    policy = policy if env is None else replace(policy, env=env)
    first = torch.zeros(1, *(action_space.shape or ()))
    call = partial(at_the_mode, step or module) if take_mode else step or module
    try:
        agent = wrap_module(
            module,
            {"observation": example, "action": encode(action_space, first)},
            step=partial(_predict, call, names),
            state=state,
            env=policy.env,
            name=name,
        )
    except ValueError as error:  # The usual remedies are a policy's.
        if "different outputs for the same input" not in str(error):
            raise
        sampling = "a step= that does not sample" if take_mode else "take_mode=True"
        raise ValueError(
            "The model gives different outputs for the same input, so no effect could be told from "
            f"noise. If it samples its latent, pass {sampling}. If it keeps memory, pass that "
            "through state=."
        ) from None
    return WorldModel(**agent_fields(agent), policy=policy, action_space=action_space)


def _checked(names: tuple[str | None, ...]) -> tuple[str | None, ...]:
    for name in set(names) - {*OUTPUTS, None}:
        raise UnknownNameError("output of a world model", name, OUTPUTS)
    if sum(name in PREDICTIONS for name in names) != 1:
        raise ValueError(f"outputs= needs exactly one of {', '.join(PREDICTIONS)}, but is {names}.")
    return names


def _predict(
    call: Callable[..., Any], names: Sequence[str | None], given: Tree, *state: Tree
) -> Output:
    returned = call(given["observation"], given["action"], *state)
    items = returned if isinstance(returned, tuple | list) else (returned,)
    if len(items) != len(names):
        raise ValueError(
            f"The model returns {len(items)} item(s), but outputs= names {len(names)}. Name each in "
            "order, as in outputs=('next', 'reward', 'state'), with None for one to skip."
        )
    parts = dict(zip(names, items, strict=True))
    for name in {*PREDICTIONS, "reward"} & parts.keys():
        if not isinstance(parts[name], Tensor):
            raise TypeError(
                f"The output {name!r} must be one tensor, but is a {type(parts[name]).__name__}. "
                "Pass a step= that returns a distribution's mean or logits, or joins the parts."
            )
    logits = parts.get("next_classes")
    if "next_binary" in parts:
        logits = torch.stack([torch.zeros_like(parts["next_binary"]), parts["next_binary"]], dim=-1)
    return Output(
        logits=logits, mean=parts.get("next"), value=parts.get("reward"), state=parts.get("state")
    )


def _encoded(space: Space, actions: Shaped[Tensor, "step *parts"]) -> Tensor:
    misfit = f"The rollout's actions are not from the world model's {space}."
    if actions[0].numel() != torch.Size(space.shape or ()).numel() or (
        actions.is_floating_point() and not isinstance(space, spaces.Box)
    ):
        raise ValueError(misfit)
    try:
        return encode(space, actions)
    except RuntimeError as error:
        raise ValueError(misfit) from error


def _random_policy(example: Any, space: Space) -> Agent:
    def indifferent(obs: Tree) -> Output:
        zeros = torch.zeros(tree.row_count(obs), spaces.flatdim(space))
        if isinstance(space, spaces.Box):
            return Output(mean=zeros, std=torch.ones_like(zeros))
        return Output(logits=zeros)

    is_bounded = isinstance(space, spaces.Box) and space.is_bounded()
    return wrap_module(
        nn.Module(),
        example,
        step=indifferent,
        act="sample",
        action_space=space,
        squash=partial(_uniform, space) if is_bounded else None,
        name="random actions",
    )


def _uniform(space: Any, normal: Tensor) -> Tensor:
    low, high = normal.new_tensor(space.low), normal.new_tensor(space.high)
    return torch.lerp(low, high, torch.special.ndtr(normal).reshape(-1, *space.shape))
