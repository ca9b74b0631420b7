"""The direction that raises a target most for a given KL from the original policy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.edits import Steer
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.inputs import Inputs
from mechrl.core.intervals import Estimate, grouped_mean
from mechrl.core.result import Result
from mechrl.core.step import tracking_gradients
from mechrl.core.targets import Target, checked, sites_read_by
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks, run_in_blocks
from mechrl.rollouts.rollout import Rollout
from mechrl.steering.directions import site_spread
from mechrl.steering.divergence import Divergence
from mechrl.steering.tuning import as_source

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("optimised", "random")
CONTROLS, BISECTIONS, FEWEST_EPISODES_TO_SPLIT = 8, 16, 4
# In radians. The turn falls to zero over the steps.
FIRST_TURN, MOMENTUM = 0.3, 0.7


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Result):
    """A `direction`, the `strength` at which it meets the KL limit, and each row's gain and KL.

    The control is the best of several random directions, each at the strength that meets the limit.
    `settings["held_out"]` says whether the rows are from episodes that were not optimised on.
    """

    direction: Direction
    strength: float
    gains: Float[Tensor, "arm row"]
    kl: Float[Tensor, "arm row"]
    episode: Int[Tensor, " row"]

    @property
    def values(self) -> Float[Tensor, "arm row"]:
        return self.gains

    def edit(self) -> Steer:
        """The edit that was found."""
        return Steer(self.direction, strength=self.strength)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        gains = (Estimate(*map(float, grouped_mean(arm, self.episode))) for arm in self.gains)
        return pd.DataFrame(
            {"direction": arm, "gain": gain.mean, "low": gain.low, "high": gain.high}
            | {"kl": float(kl.mean()), "held_out": self.settings["held_out"]}
            for arm, gain, kl in zip(ARMS, gains, self.kl, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.steering.charts import gain_chart

        return gain_chart(self.to_frame())


def optimise(
    agent: Agent,
    obs: Any,
    site: str,
    target: Target,
    *,
    kl: float = 0.05,
    max_strength: float = 4.0,
    state: Tree = None,
    steps: int = 100,
    rows: int = 256,
    seed: int = 0,
) -> Optimum:
    """Find one vector to add at `site` that raises the mean of `target`, within a mean KL of `kl`.

    The KL is that of one step on these observations. In play the states shift and memory builds up,
    so check the direction with `sweep`. Every other episode of a rollout is held out for scoring.

    Where the policy hardly notices the direction, its strength stops at `max_strength` site spreads.
    At most `rows` rows are optimised on, for `steps` steps, and as many are scored.
    """
    require_positive(steps=steps, rows=rows)
    if not (0 < kl < math.inf and 0 < max_strength < math.inf):
        raise ValueError(f"kl and max_strength must be above 0, but got {kl} and {max_strength}.")
    fitted, scored, episode = _split(agent, obs, state, rows, seed)
    spread = site_spread(agent, site, fitted, None)[1]
    if not spread:
        raise NotApplicableError(f"{site!r} does not vary in these rows, so it has no spread.")
    divergence = Divergence.of(run_in_blocks(agent, fitted))
    problem, test = (_Problem(agent, x, site, target, divergence) for x in (fitted, scored))
    longest = max_strength * spread
    best = Direction.along(site, _ascend(problem, kl, longest, steps).cpu(), spread)
    found = problem.at_limit(best.vector, kl, longest)
    randoms = [
        problem.at_limit(best.random(seed * CONTROLS + each).vector, kl, longest)
        for each in range(CONTROLS)
    ]
    control = max(randoms, key=lambda offset: float(problem.score(offset)[0].mean()))
    values, costs = torch.stack([test.score(x) for x in (found, control)], dim=1).cpu()
    settings = {"agent": agent.name, "site": site, "limit": kl, "kl": divergence.description}
    settings |= {"steps": steps, "seed": seed, "held_out": scored is not fitted}
    gains = values - test.score(found * 0)[0].cpu()
    return Optimum(best, float(found.norm()) / spread, gains, costs, episode, settings=settings)


class _Problem:
    """The target and the KL of some rows, as functions of the vector that is added to a site."""

    def __init__(
        self, agent: Agent, inputs: Inputs, site: str, target: Target, divergence: Divergence
    ) -> None:
        self.agent, self.inputs, self.site, self.divergence = agent, inputs, site, divergence
        self.target, self.read = checked(target), sites_read_by(target)
        self.baseline = cache(torch.no_grad()(partial(run_in_blocks, agent, inputs)))

    def blocks(self, offset: Tensor) -> Iterator[Float[Tensor, "2 row"]]:
        context = self.agent.context(self.inputs)
        for rows in row_blocks(self.agent, len(self.inputs)):
            block = replace(context, rows=context.rows[rows])
            steered = self.agent.edited(Steer(self.site, offset))
            output = steered.run(self.inputs[rows], self.read, block)
            block = replace(block, read_unedited=self.baseline)
            cost = self.divergence(block.baseline, output)
            yield torch.stack([self.target(output, block).double(), cost])

    def score(self, offset: Tensor) -> Float[Tensor, "2 row"]:
        return torch.cat(list(self.blocks(offset)), dim=1)

    def slopes(self, offset: Tensor) -> tuple[Tensor, Tensor, float]:
        """The gradients of the mean target and of the mean KL, and the mean KL."""
        offset = offset.clone().requires_grad_()
        slopes, cost = offset.new_zeros(2, *offset.shape), 0.0
        with tracking_gradients():
            for block in self.blocks(offset):
                totals = block.sum(1) / len(self.inputs)
                cost += float(totals[1].detach())
                for slope, total in (
                    zip(slopes, totals, strict=True) if totals.requires_grad else ()
                ):
                    slope += torch.autograd.grad(
                        total, offset, retain_graph=True, materialize_grads=True
                    )[0]
        if not slopes.isfinite().all():
            raise DivergedError(f"The gradient at {self.site!r} is NaN or infinite.")
        return slopes[0], slopes[1], cost

    def at_limit(self, unit: Tensor, limit: float, longest: float) -> Tensor:
        """`unit` stretched until the KL meets the limit, by bisecting the length's logarithm."""
        if self.score(unit * longest)[1].mean() <= limit:
            return unit * longest
        low, high = longest * 1e-6, longest
        for _ in range(BISECTIONS):
            middle = math.sqrt(low * high)
            is_within = self.score(unit * middle)[1].mean() <= limit
            low, high = (middle, high) if is_within else (low, middle)
        return unit * low


def _ascend(problem: _Problem, limit: float, longest: float, steps: int) -> Float[Tensor, "*site"]:
    """Turn the direction uphill, while its length follows the surface on which the KL is `limit`."""
    zero = torch.zeros(problem.agent.sites[problem.site], device=problem.agent.device)
    uphill = problem.slopes(zero)[0]
    if not uphill.any():
        raise NotApplicableError(
            f"The target has no gradient at {problem.site!r}. It must depend on that site, and not "
            "through an argmax."
        )
    unit, heading = uphill / uphill.norm(), zero
    length = float(problem.at_limit(unit, limit, longest).norm())
    for step in range(steps):
        uphill, costlier, cost = problem.slopes(unit * length)
        gain, price = float((uphill * unit).sum()), float((costlier * unit).sum())
        if price > 0 and (length < longest or cost > limit):
            # Turning toward a higher KL forces a shorter vector: this is its Lagrange multiplier.
            uphill = uphill - max(gain, 0.0) / price * costlier
        heading = MOMENTUM * heading + _unit(uphill - (uphill * unit).sum() * unit)
        unit = _unit(unit + FIRST_TURN * (1 - step / steps) ** 2 * (1 - MOMENTUM) * heading)
        # The KL grows about as the square of the length.
        length = min(length * min(max(limit / max(cost, 1e-12), 0.25), 4.0) ** 0.5, longest)
    return unit


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.norm().clamp_min(torch.finfo(vector.dtype).tiny)


def _split(
    agent: Agent, obs: Any, state: Tree, most: int, seed: int
) -> tuple[Inputs, Inputs, Int[Tensor, " row"]]:
    """Rows to optimise on, rows to score on, and the episodes of the latter."""
    source, is_rollout = as_source(agent, obs, state), isinstance(obs, Rollout)
    # Bare rows may all be of one episode, so they get no interval.
    episode = obs.episode if is_rollout else torch.zeros(len(source), dtype=torch.long)
    order = torch.randperm(len(episode), generator=torch.Generator().manual_seed(seed))
    ids, rank = episode.unique(return_inverse=True)
    is_split = len(ids) >= FEWEST_EPISODES_TO_SPLIT
    parts = [order[rank[order] % 2 == half] for half in (0, 1)] if is_split else [order]
    picks = [part[:most].sort().values for part in parts]
    inputs = [agent.inputs(source[rows]) for rows in picks]
    return inputs[0], inputs[-1], episode[picks[-1]]
