"""Picking a site and a strength on some episodes, and reporting on others."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from jaxtyping import Bool, Float
from torch import Tensor, stack

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.coordinates import require_fit
from mechrl.core.direction import Direction
from mechrl.core.edits import Steer, When
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.rollouts.arms import At, Measure
from mechrl.rollouts.environments import EnvSource
from mechrl.steering.curve import SteeringCurve
from mechrl.steering.sweeps import STRENGTHS, sweep

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Search(Result):
    """The best `direction` and `strength`, and `held_out`: how they did on fresh seeds.

    `tried` holds each candidate's sweep. The best of those was picked for its luck too, so quote
    `effect` and `held_out`.
    """

    direction: Direction
    strength: float
    held_out: SteeringCurve
    tried: list[SteeringCurve]
    allowed: Bool[Tensor, "candidate strength"]

    @property
    def values(self) -> Float[Tensor, "arm strength episode"]:
        return self.held_out.values

    @property
    def effect(self) -> Estimate:
        """The paired change in the measure, on the fresh seeds."""
        level = self.held_out.strengths.tolist().index(self.strength)
        return self.held_out.change(self.values, 0, level)

    def edit(self, when: When = None) -> Steer:
        """The edit that was found. If the search had a `when`, give it again."""
        if self.settings["when"] and when is None:
            raise ValueError("The search steered only at times. Pass the same when= to edit().")
        carry = self.settings["carry"]
        return Steer(self.direction, strength=self.strength, carry=carry, when=when)

    def to_frame(self) -> "pd.DataFrame":
        """The held-out table."""
        return self.held_out.to_frame().assign(site=self.direction.site)

    def candidates(self) -> "pd.DataFrame":
        """Every candidate's table, on the seeds that the choice was made on."""
        import pandas as pd

        frames = [
            curve.to_frame().assign(
                candidate=f"{number}: {curve.settings['site']}",
                change=_changes(curve, curve.values).numpy(),
                allowed=allowed.numpy(),
            )
            for number, (curve, allowed) in enumerate(zip(self.tried, self.allowed, strict=True))
        ]
        return pd.concat(frames, ignore_index=True)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.steering.charts import search_chart

        return search_chart(self.candidates(), self.settings["measure"] or "return", self.held_out)

    def __repr__(self) -> str:
        return (
            f"Chose {self.direction.site} at strength {self.strength:g}. On fresh seeds:\n"
            f"{self.held_out!r}"
        )


class SweepOptions(TypedDict, total=False):
    measure: Measure
    at: At
    episodes: int
    max_steps: int | None
    carry: bool
    when: When
    control: bool
    act: Act | None
    envs: int | None
    n_jobs: int
    progress: bool


def search(
    agent: Agent,
    directions: Direction | Iterable[Direction],
    env: EnvSource = None,
    strengths: Sequence[float] = STRENGTHS,
    *,
    goal: Literal["high", "low"] = "high",
    max_kl: float = math.inf,
    max_return_loss: float = math.inf,
    seed: int = 0,
    **options: Unpack[SweepOptions],
) -> Search:
    """Find the direction and strength that move a measure furthest at an acceptable cost.

    The choice is made on `seed`'s episodes. It is then played on those of `seed + 1`, beside random
    directions. The other options are `sweep`'s; without `measure=`, the return is what is moved.

    `directions` are the candidates, such as one for each site. `max_kl` limits the mean KL per step,
    and `max_return_loss` the mean loss of return. The best candidate won by its luck too, so quote
    only the result's `effect` and `held_out`.
    """
    if goal not in ("high", "low"):
        raise UnknownNameError("goal", goal, ("high", "low"))
    directions = [directions] if isinstance(directions, Direction) else list(directions)
    if not directions:
        raise ValueError("A search needs at least one direction, but got none.")
    for direction in directions:
        require_fit(direction, agent.sites.info(direction.site))
    trying: dict[str, Any] = {**options, "control": False}
    tried = [sweep(agent, each, env, strengths, seed=seed, **trying) for each in directions]
    gains = stack([_changes(curve, curve.values) for curve in tried]) * (-1 if goal == "low" else 1)
    allowed = stack([_affordable(curve, max_kl, max_return_loss) for curve in tried])
    usable = allowed & ~gains.isnan() & (tried[0].strengths != 0)
    if not usable.any():
        raise NotApplicableError(
            f"Every candidate diverged, had no measure, or cost more than max_kl={max_kl:g} or "
            f"max_return_loss={max_return_loss:g}. Try smaller strengths."
        )
    candidate, level = divmod(int(gains.where(usable, -math.inf).argmax()), gains.shape[1])
    if not gains[candidate, level] > 0:
        raise NotApplicableError(f"No affordable candidate moved the measure toward goal={goal!r}.")
    best, strength = directions[candidate], float(tried[0].strengths[level])
    held_out = sweep(agent, best, env, [strength], seed=seed + 1, **options)
    limits = {"goal": goal, "max_kl": max_kl, "max_return_loss": max_return_loss}
    chosen_on = {"search_seed": seed, "when": options.get("when") is not None}
    return Search(
        best,
        strength,
        held_out,
        tried,
        allowed,
        settings={**held_out.settings, **limits, **chosen_on},
    )


def _changes(curve: SteeringCurve, values: Tensor) -> Float[Tensor, " strength"]:
    levels = range(len(curve.strengths))
    return values.new_tensor([curve.change(values, 0, level).mean for level in levels])


def _affordable(curve: SteeringCurve, max_kl: float, max_loss: float) -> Bool[Tensor, " strength"]:
    keeps_return = _changes(curve, curve.returns) >= -max_loss
    return keeps_return if curve.kl is None else keeps_return & (curve.kl[0].mean(-1) <= max_kl)
