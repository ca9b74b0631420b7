"""One edit that plays every strength and control of a sweep, told apart by their episodes."""

from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.coordinates import require_fit
from mechrl.core.direction import Direction
from mechrl.core.edits import Edit, Rows, When
from mechrl.core.inputs import Context


class Plan(NamedTuple):
    """For each episode of each arm, its strength and its control: 0 for none, or n for the nth seed."""

    strength: Float[Tensor, " play"]
    control: Int[Tensor, " play"]
    seeds: list[int]

    @classmethod
    def of(
        cls,
        strength: Float[Tensor, " arm"],
        steered_arms: int,
        episodes: int,
        seed: int,
        device: torch.device,
    ) -> Self:
        is_control = torch.arange(len(strength)) >= steered_arms
        control = is_control[:, None] * (torch.arange(episodes) + 1)
        seeds = np.random.SeedSequence(seed).generate_state(int(control.max())).tolist()
        strengths = strength.float().repeat_interleave(episodes)
        return cls(strengths.to(device), control.flatten().to(device), seeds)

    def vectors(self, direction: Direction) -> Float[Tensor, "control *site"]:
        randoms = (direction.random(seed).vector for seed in self.seeds)
        return torch.stack([direction.vector, *randoms]).to(self.strength.device)


def along(agent: Agent, direction: Direction, plan: Plan, carry: bool, when: When) -> Edit:
    """Add the direction, or a random one."""
    if not isinstance(direction, Direction):
        raise TypeError(
            f"A sweep takes a Direction or an edit, but got {type(direction).__name__}. For a bare "
            "vector, pass mechrl.Steer(site, vector)."
        )
    info = agent.sites.info(direction.site)
    require_fit(direction, info)
    vectors, lengths = plan.vectors(direction), plan.strength * direction.spread
    if vectors.shape[1:] != info.shape:  # One value per channel, for every position.
        vectors = _widened(vectors, len(info.shape) + 1).movedim(1, info.channel_axis + 1)

    def steer(rows: Rows, context: Context) -> Rows:
        play = context.episode
        return rows + _widened(lengths[play], rows.ndim) * vectors[plan.control[play]]

    return Edit(direction.site, steer, carry=carry, when=when)


def dosed(agent: Agent, edit: Edit, plan: Plan) -> Edit:
    """Make a share of the edit's change, or as long a change in a random direction."""
    agent.edited(edit)  # Says why, if it does not fit.
    info = agent.sites.info(edit.site.name)
    vectors = plan.vectors(Direction.along(info.name, torch.ones(info.shape)))

    def dose(rows: Rows, context: Context) -> Rows:
        control, strength = plan.control[context.episode], plan.strength[context.episode]
        start = rows if rows.is_floating_point() else rows.float()
        change = edit.apply(rows, info, context) - start
        random = _widened(change.reshape(len(rows), -1).norm(dim=1), rows.ndim) * vectors[control]
        change = torch.where(_widened(control > 0, rows.ndim), random, change)
        strength = _widened(strength, rows.ndim)
        return torch.where(strength == 0, start, start + strength * change)  # Even if that is NaN.

    return Edit(edit.site.name, dose, carry=edit.carry, when=edit.when)


def _widened(values: Tensor, axes: int) -> Tensor:
    return values.view(*values.shape, *[1] * (axes - values.ndim))
