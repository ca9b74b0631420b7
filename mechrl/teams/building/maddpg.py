"""Plain modules in the MADDPG manner: an actor and a critic for each teammate."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from mechrl.core.inputs import wants_second_argument
from mechrl.core.tree import Tree
from mechrl.teams.building.wrap import TeamOptions, by_teammate, opened, wrap
from mechrl.teams.critics import Q, side_by_side
from mechrl.teams.team import Team


def from_maddpg(
    actors: Any,
    critics: Any,
    *,
    env: Any,
    outputs: str | Sequence[str | None] | None = None,
    **options: Unpack[TeamOptions],
) -> Team:
    """A team whose critics read all observations and then all actions, in the game's order.

    `actors` and `critics` are lists or dicts by teammate, or one module for all. A critic is called
    as `critic(obs, actions)` if it takes two arguments, and otherwise with both in one tensor.
    Discrete actions are one-hot. The other options are `teams.wrap`'s.
    """
    if isinstance(critics, nn.Module) and not isinstance(critics, nn.ModuleList | nn.ModuleDict):
        return wrap(actors, _as_q(critics), env=env, outputs=outputs, **options)
    with opened(env) as game:
        own = by_teammate("critic", critics, game.names)
    return wrap(
        actors,
        {name: _as_q(critic) for name, critic in own.items()},
        env=env,
        outputs=outputs,
        **options,
    )


def _as_q(critic: nn.Module) -> Q:
    takes_two = not isinstance(critic, nn.Module) or wants_second_argument(critic)
    return Q(critic, None if takes_two else partial(_in_one_tensor, critic))


def _in_one_tensor(critic: nn.Module, obs: Tree, actions: Tree) -> Tensor:
    return critic(torch.cat([side_by_side(obs), side_by_side(actions)], dim=1))
