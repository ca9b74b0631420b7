"""Playing a steered agent at several strengths, beside random directions of the same size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.edits import Edit, When
from mechrl.core.errors import DivergedError, require_positive
from mechrl.rollouts.arms import NEVER, At, Cost, Measure, play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play
from mechrl.steering.curve import SteeringCurve
from mechrl.steering.divergence import Divergence
from mechrl.steering.plans import Plan, along, dosed

STRENGTHS = (-1.0, -0.5, 0.0, 0.5, 1.0)
DOSES = (0.0, 0.25, 0.5, 0.75, 1.0)


def sweep(
    agent: Agent,
    direction: Direction | Edit,
    env: EnvSource = None,
    strengths: Sequence[float] | None = None,
    *,
    measure: Measure = None,
    at: At = "steps",
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    carry: bool = False,
    when: When = None,
    control: bool = True,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> SteeringCurve:
    """A behaviour of your choice and its cost, in return and in KL, at each strength on the same seeds.

    The control steers each episode along a random direction of its own, so its interval covers the
    choice of direction as well as the luck of the episode. An episode that reaches NaN is dropped
    with its step noted, and the others play on.

    `direction` may also be any edit, such as `Project`, whose change is then scaled. `strengths` are
    in site spreads, by default -1 to 1; for an edit they are shares of its change, by default 0 to 1.
    Strength 0 is always played. `control=False` leaves out the random directions, which are nearly
    half of the work.

    `measure` is the name of a ready-made concept or of an entry of the observation, or a function of
    `(env)` or `(env, info)`. `at="steps"` averages it over an episode, and `at="end"` reads it after
    the last step. The other options are `mechrl.evaluate`'s.
    """
    require_positive(episodes=episodes)
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    if isinstance(direction, Edit) and (carry or when is not None):
        raise ValueError("An edit has its own carry= and when=. Give them to it, not to sweep.")
    if strengths is None:
        strengths = DOSES if isinstance(direction, Edit) else STRENGTHS
    levels = torch.tensor(sorted({0.0, *map(float, strengths)}), dtype=torch.float64)
    moving = levels[levels != 0]
    if not len(moving) or not levels.isfinite().all():
        raise ValueError(f"strengths must be finite, with one that is not 0, but got {strengths}.")
    # The arms are the direction at every level, then the controls at every level but 0.
    strength = torch.cat([levels, moving]) if control else levels
    plan = Plan.of(strength, len(levels), episodes, seed, agent.device)
    edit = (
        dosed(agent, direction, plan)
        if isinstance(direction, Edit)
        else along(agent, direction, plan, carry, when)
    )
    steered = agent.edited(edit)
    divergence = Divergence.in_play(agent, env, seed, max_steps, act)
    played = play_arms(
        steered,
        play,
        len(strength),
        episodes,
        measure=measure,
        at=at,
        cost=Cost(agent, divergence),
        may_diverge=True,
    )
    _require_finite_baseline(played.diverged_at[levels.tolist().index(0)])
    own = torch.arange(len(levels))
    random = torch.where(levels == 0, own, len(levels) + (levels != 0).cumsum(0) - 1)
    arms = torch.stack([own, random]) if control else own[None]
    settings = played.settings | {
        "site": str(direction.site),
        "carry": edit.carry,
        "edits": [repr(e) for e in agent.edits],
    }
    settings |= {"scaled": repr(direction)} if isinstance(direction, Edit) else {}
    return SteeringCurve(
        levels,
        played.returns[arms],
        played.cut[arms],
        None if measure is None else played.measured[arms],
        played.cost[arms],
        played.diverged_at[arms],
        settings=settings | {"at": at, "kl": divergence.description},
    )


def _require_finite_baseline(diverged_at: Tensor) -> None:
    for episode, step in enumerate(diverged_at.tolist()):
        if step != NEVER:
            raise DivergedError(
                f"Even at strength 0, a NaN or an infinity turned up at step {step} of episode "
                f"{episode}, so there is nothing to compare with. mechrl.evaluate names the place."
            )
