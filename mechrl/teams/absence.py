"""Playing with some teammates idle or acting at random."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from mechrl.core.actions import ILLEGAL, Generators
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.rollouts.joint import Space, choices
from mechrl.teams.members import where_active
from mechrl.teams.team import Team

WAYS = {"idle": "idle teammates", "random": "teammates that act at random"}


def no_op(space: Space) -> Tensor:
    """The first choice of a discrete space, or the point of a box that is nearest to zero."""
    if isinstance(space, spaces.Box):
        return torch.from_numpy(np.clip(np.zeros_like(space.low), space.low, space.high))
    return torch.zeros(space.shape or (), dtype=torch.long)


class StandIn:
    """What an absent teammate does. `noop` is one action for all, or a dict by teammate."""

    def __init__(self, team: Team, absent: str, noop: Any = None) -> None:
        if absent not in WAYS:
            raise UnknownNameError("way to be absent", absent, WAYS)
        if absent != "idle" and noop is not None:
            raise ValueError("noop= is what an idle teammate does, so it goes with absent='idle'.")
        self.team, self.is_idle, self.name = team, absent == "idle", WAYS[absent]
        given = noop if isinstance(noop, Mapping) else dict.fromkeys(team.scored, noop)
        for name in given.keys() - set(team.names):
            raise UnknownNameError("teammate", name, team.names)
        self.no_ops = {n: _checked(n, space, given.get(n)) for n, space in team.spaces.items()}

    def overrule(
        self,
        chosen: Shaped[Tensor, "batch *joint"],
        output: Output,
        absent: Bool[Tensor, "batch teammate"],
        generators: Generators,
    ) -> Shaped[Tensor, "batch *joint"]:
        """Every teammate takes its random numbers, absent or not, so that coalitions share luck."""
        team, actions = self.team, self.team.split(chosen)
        for (name, space), is_absent in zip(team.spaces.items(), absent.T, strict=True):
            own, instead = actions[name], self.no_ops[name].expand_as(actions[name])
            scores = team.output_of(name, output).scores
            legal = None if scores is None else scores.cpu() > ILLEGAL
            if not self.is_idle:
                uniform = np.stack([each.random(own.shape[1:]) for each in generators])
                instead = _random(name, space, torch.from_numpy(uniform), legal, is_absent)
            elif legal is not None:
                instead = _legal_no_op(name, instead, own, legal, is_absent)
            actions[name] = where_active(is_absent, instead.to(own), own)
        return team.join(actions)


def without(
    team: Team, names: str | Collection[str], *, absent: str = "idle", noop: Any = None
) -> Callable[[Output, Generators], Tensor]:
    """An `act=` with which these teammates stay idle or act at random, and the rest play on.

    `absent` is "idle" or "random". `noop` is the idle action, or a dict of them: by default action
    0, or zeros. Action 0 need not be nothing: a speaker's is a message.
    """
    names = [names] if isinstance(names, str) else list(names)
    for name in set(names) - set(team.names):
        raise UnknownNameError("teammate", name, team.names)
    stand_in, is_absent = StandIn(team, absent, noop), flags(team, names)

    def act(output: Output, generators: Generators) -> Tensor:
        rows = is_absent.expand(len(generators), -1)
        return stand_in.overrule(team.choose(output, generators), output, rows, generators)

    act.__qualname__ = f"{', '.join(names)} {absent}"
    return act


def flags(team: Team, names: Sequence[str]) -> Bool[Tensor, " teammate"]:
    return torch.tensor([name in names for name in team.names])


def _checked(name: str, space: Space, given: Any) -> Tensor:
    if given is None:
        return no_op(space)
    action = np.asarray(given)
    sent = (action + getattr(space, "start", 0)).astype(space.dtype)
    if not space.contains(sent) or (not isinstance(space, spaces.Box) and (action % 1).any()):
        raise ValueError(f"noop={given!r} is not one of {name}'s actions, which are {space}.")
    return as_tensor(action).to(no_op(space)).reshape(space.shape or ())


def _legal_no_op(name: str, idle: Tensor, own: Tensor, legal: Tensor, is_absent: Tensor) -> Tensor:
    """One who has a single legal action, as the dead do, takes that."""
    allowed, is_forced = legal.gather(-1, idle[..., None])[..., 0], legal.sum(-1) == 1
    if not (allowed | is_forced)[is_absent].all():
        raise NotApplicableError(
            f"The action mask forbids {name}'s no-op, {idle[0].tolist()}. Name another with noop=, "
            "or use absent='random'."
        )
    return idle.where(allowed, own)


def _random(
    name: str,
    space: Space,
    uniform: Float[Tensor, "batch *parts"],
    legal: Bool[Tensor, "batch *parts choice"] | None,
    is_absent: Tensor,
) -> Tensor:
    if isinstance(space, spaces.Box):
        if not space.is_bounded() and is_absent.any():
            raise NotApplicableError(f"{name}'s actions have no bounds to draw between. Idle it.")
        return (
            torch.from_numpy(space.low)
            .double()
            .lerp(torch.from_numpy(space.high).double(), uniform)
        )
    if legal is None:
        return (uniform * torch.tensor(choices(space)).view(uniform.shape[1:])).long()
    return (legal.cumsum(-1) <= (uniform * legal.sum(-1))[..., None]).sum(-1)
