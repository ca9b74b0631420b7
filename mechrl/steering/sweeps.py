"""Playing a steered agent at several strengths, beside random directions of the same size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.edits import Edit, Steer, When
from mechrl.core.errors import require_positive
from mechrl.core.inputs import Context
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.steering.curve import SteeringCurve


def sweep(
    agent: Agent,
    direction: Direction,
    env: EnvSource = None,
    strengths: Sequence[float] = (-1.0, -0.5, 0.0, 0.5, 1.0),
    *,
    measure: str | Callable[..., Any] | None = None,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    carry: bool = False,
    when: When = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> SteeringCurve:
    """The return, and a behaviour of your choice, at each strength and on the same seeds.

    The control steers each episode along a random direction of its own, so its interval covers the
    choice of direction as well as the luck of the episode.

    Args:
        strengths: In units of the site's spread. Strength 0 is always played.
        measure: A concept to average over each episode: the name of a ready-made one or of an entry
            of the observation, or a function of `(env)` or `(env, info)`.
    """
    require_positive(episodes=episodes)
    agent.edited(
        Steer(direction, carry=carry, when=when)
    )  # Says why, if the direction does not fit.
    levels = torch.tensor(sorted({0.0, *map(float, strengths)}), dtype=torch.float64)
    moving = levels[levels != 0]
    if not len(moving) or not levels.isfinite().all():
        raise ValueError(f"strengths must be finite, with one that is not 0, but got {strengths}.")
    seeds = np.random.SeedSequence(seed).generate_state(episodes).tolist()
    vectors = [direction.vector, *(direction.random(each).vector for each in seeds)]
    # The arms are the direction at every level, then the controls at every level but 0.
    arm_strength = torch.cat([levels, moving]).float().to(agent.device) * direction.spread
    choices = torch.stack(vectors).to(agent.device)

    def steer(rows: Tensor, context: Context) -> Tensor:
        arm, episode = context.episode // episodes, context.episode % episodes
        vector = choices[torch.where(arm < len(levels), 0, episode + 1)]
        along = _laid_over(vector, rows, agent.sites.info(direction.site).channel_axis)
        return rows + arm_strength[arm].view(-1, *[1] * (rows.ndim - 1)) * along

    steered = agent.edited(Edit(direction.site, steer, carry=carry, when=when))
    played, settings = play_arms(
        steered, env, len(arm_strength), episodes, measure, seed, max_steps, act, envs, progress
    )
    control_arm = torch.where(
        levels == 0, torch.arange(len(levels)), len(levels) + (levels != 0).cumsum(0) - 1
    )
    arms = torch.stack([torch.arange(len(levels)), control_arm])
    settings |= {"site": direction.site, "carry": carry, "edits": [repr(e) for e in agent.edits]}
    measured = None if measure is None else played.measured[arms]
    return SteeringCurve(
        levels, played.returns[arms], played.cut[arms], measured, settings=settings
    )


def _laid_over(vectors: Tensor, rows: Tensor, channel_axis: int) -> Tensor:
    """A direction from a pooled site has one value per channel, for every position."""
    if vectors.ndim == rows.ndim:
        return vectors
    return vectors.view(*vectors.shape, *[1] * (rows.ndim - 2)).movedim(1, channel_axis + 1)
