"""What is to be explained: a critic as a function of named tensors, and the states in question."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import as_tensor, wants_second_argument
from mechrl.core.step import Step
from mechrl.core.tree import Tree
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.team_env import ACTIVE, STATE
from mechrl.teams.members import dead_in
from mechrl.teams.team import Team, require_team

# A critic's input by leaf, with names like "obs.agent_0" and "actions.agent_0".
Leaves: TypeAlias = dict[str, Shaped[Tensor, "batch *entries"]]
# For each teammate, the flat entries of another's observation, or of "state", that describe it.
Shows: TypeAlias = Mapping[Any, Mapping[Any, Any]]


@dataclass(frozen=True, eq=False)
class Subject:
    """`call` maps a tree like `layout`, whose leaves are the names of `point`'s, to values."""

    module: nn.Module
    call: Callable[[Tree], Tensor]
    layout: Tree
    point: Leaves
    keys: tuple[Any, ...]
    shows: Shows
    dead: Bool[Tensor, "batch teammate"] | None = None
    episode: Int[Tensor, " batch"] | None = None
    step: Int[Tensor, " batch"] | None = None
    team: Team | None = None
    critic: Any = None
    rollout: Rollout | None = None

    def __len__(self) -> int:
        return len(next(iter(self.point.values())))

    @property
    def names(self) -> list[str]:
        return [str(key) for key in self.keys]

    def nested(self, leaves: Leaves) -> Tree:
        return tree.map_leaves(leaves.__getitem__, self.layout)

    def run(self, leaves: Leaves) -> Float[Tensor, " batch"]:
        """The bare call, which may write to `leaves`."""
        rows, found = len(next(iter(leaves.values()))), self.call(self.nested(leaves))
        if not isinstance(found, Tensor) or found.numel() != rows:
            got = (
                f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            )
            raise ValueError(
                f"The critic must return one value for each of the {rows} rows, but returned {got}. "
                "If it gives one for each teammate, pick one or take their mean."
            )
        return found.reshape(rows) if found.is_floating_point() else found.reshape(rows).float()

    def value(self, leaves: Leaves) -> Float[Tensor, " batch"]:
        return self.run({name: leaf.clone() for name, leaf in leaves.items()})

    def borrowed(self) -> AbstractContextManager[None]:
        """A context for calls: eval mode, no gradients, and the random state put back."""
        return Step(self.module, self.run).borrowed(grad=False)

    def require_repeatable(self, values: Float[Tensor, " batch"]) -> None:
        """`values` came from large batches, and must come again from a small one."""
        again = self.run(
            {name: x.narrow_copy(0, 0, min(len(x), 2)) for name, x in self.point.items()}
        )
        tolerance = max(1e-3, 4 * torch.finfo(again.dtype).eps) * float(values.abs().max()) + 1e-6
        if math.dist(again.tolist(), values[:2].tolist()) > tolerance:
            raise ValueError(
                "The critic gives different values for the same state, so credit could not be told "
                "from noise. It may use dropout or batch statistics: call .eval() on its modules."
            )


def subject_of(
    critic: Any,
    obs: Any,
    actions: Any,
    state: Any,
    critic_of: str | None,
    shows: Shows | None,
    episode: Any,
) -> Subject:
    if isinstance(critic, Agent):
        return _of_team(require_team(critic), obs, actions, state, critic_of, shows, episode)
    if not callable(critic):
        raise TypeError(
            f"attribute() takes a Team or a critic(obs, actions), but got {type(critic).__name__}."
        )
    if critic_of is not None or state is not None:
        raise ValueError("critic_of= and state= go with a Team, but this is a bare critic.")
    module = _module_of(critic)
    given = {"obs": obs} if actions is None else {"obs": obs, "actions": actions}
    for name, part in given.items():
        if not isinstance(part, Mapping) or not part:
            raise TypeError(
                f"{name} must be a dict by teammate, but got {type(part).__name__}. A critic that "
                "takes one tensor needs a function around it that joins the teammates' parts."
            )
    keys = tuple(dict.fromkeys(key for x in given.values() for key in x if key != STATE))
    point = _tensors(flatten(given), module)

    takes_actions = actions is not None or wants_second_argument(critic)

    def call(x: Tree) -> Tensor:
        return critic(x["obs"], x.get("actions")) if takes_actions else critic(x["obs"])

    episodes = _episodes(episode, _row_count(point))
    return Subject(module, call, _layout(given), point, keys, shows or {}, episode=episodes)


def _of_team(
    team: Team,
    obs: Any,
    actions: Any,
    state: Any,
    of: str | None,
    shows: Shows | None,
    episode: Any,
) -> Subject:
    critic = team.critic(of)
    rollout = obs if isinstance(obs, Rollout) else None
    if rollout is not None and not len(rollout):
        raise ValueError("This part of the rollout has no rows to explain.")
    if rollout is not None and actions is not None:
        raise ValueError(
            "A rollout carries its own actions. Leave actions= out, or pass rollout.obs."
        )
    if rollout is None or state is not None:
        memory = None if state is None else team.inputs(obs, state).state
        if rollout is not None:
            obs, actions = rollout.obs, team.split(rollout.actions)
        obs = critic.tree(obs, actions, memory)
    given = critic.inputs(obs).obs
    point, call = flatten(given), critic.value
    if "actions" in given and not given["obs"][ACTIVE].all():
        first = tree.take(given, [0])
        nobody = first["obs"] | {ACTIVE: torch.zeros_like(first["obs"][ACTIVE])}
        zeros = team.split(
            torch.zeros(1, *team.roster.lineup.joint.shape, device=nobody[ACTIVE].device)
        )
        resting = critic.tree(nobody, zeros, first.get("memory"))["actions"]
        call = partial(_in_turn, critic.value, resting)
    return Subject(
        critic.module,
        call,
        _layout(given),
        point,
        tuple(team.names),
        team.shows if shows is None else shows,
        dead_in(given["obs"], team.names),
        _episodes(episode, _row_count(point)) if rollout is None else rollout.episode,
        None if rollout is None else rollout.step,
        team,
        critic,
        rollout,
    )


def _in_turn(value: Callable[[Tree], Tensor], resting: Leaves, inputs: Tree) -> Tensor:
    """Whoever is not acting takes action 0 in every baseline too: the game would ignore another."""
    pairs = zip(inputs["obs"][ACTIVE].T.bool(), resting.items(), strict=True)
    actions = {n: inputs["actions"][n].where(acts[:, None], rest) for acts, (n, rest) in pairs}
    return value(inputs | {"actions": actions})


def flatten(parts: Mapping[str, Tree]) -> Leaves:
    return {
        name: leaf
        for key, part in parts.items()
        for name, leaf in tree.named_leaves(key, part).items()
    }


def _layout(parts: Mapping[str, Tree]) -> Tree:
    return {key: tree.map_named(lambda name, _: name, key, part) for key, part in parts.items()}


def _module_of(critic: Any) -> nn.Module:
    """The module to hold in eval mode. A plain function shows none."""
    owner = getattr(critic, "__self__", critic)
    return owner if isinstance(owner, nn.Module) else nn.Module()


def _tensors(leaves: Mapping[str, Any], module: nn.Module) -> Leaves:
    """On the module's device and in its precision, where it has weights to tell them by."""
    weight = next((x for x in module.parameters() if x.is_floating_point()), None)

    def convert(leaf: Any) -> Tensor:
        tensor = as_tensor(leaf).detach()
        if weight is not None:
            return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)
        is_numpy_double = tensor.dtype == torch.double and not isinstance(leaf, Tensor)
        return tensor.to(torch.get_default_dtype()) if is_numpy_double else tensor

    return {name: convert(leaf) for name, leaf in leaves.items()}


def _row_count(point: Leaves) -> int:
    counts = {name: len(leaf) if leaf.ndim else 0 for name, leaf in point.items()}
    (first, rows), *_ = counts.items()
    for name, count in counts.items():
        if count != rows or not count:
            raise ValueError(
                f"Every teammate's observations and actions need the same rows, and at least one, "
                f"but {first} has {rows} and {name} has {count}."
            )
    return rows


def _episodes(episode: Any, rows: int) -> Int[Tensor, " batch"] | None:
    ids = None if episode is None else as_tensor(episode).cpu()
    if ids is not None and ids.shape != (rows,):
        raise ValueError(f"episode= needs one id for each of {rows} rows, not {tuple(ids.shape)}.")
    return ids
