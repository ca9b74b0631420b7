"""Removing an agent's reliance on a concept: ClArC (Anders et al., 2022; Dreyer et al., 2024)."""

from functools import partial
from typing import Any, Literal, TypeAlias, Unpack, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.edits import Edit, Rows
from mechrl.core.errors import (
    DivergedError,
    NotApplicableError,
    UnknownNameError,
)
from mechrl.core.inputs import Context, Inputs
from mechrl.core.tree import Tree
from mechrl.engine.backward import FastKernels
from mechrl.steering.fine_tuning import Tuning, fine_tune
from mechrl.steering.tuning import States

Over: TypeAlias = Literal["positions", "max", "site"]
Levels: TypeAlias = Float[Tensor, "batch position rank"]


class _Concept:
    """A direction laid on its site: how much of it rows hold, and rows that hold another amount."""

    def __init__(self, agent: Agent, direction: Direction, over: Over) -> None:
        if not isinstance(direction, Direction):
            raise TypeError(f"ClArC takes a Direction, as from probes.cav, but got {direction!r}.")
        if over not in get_args(Over):
            raise UnknownNameError("over=", over, get_args(Over))
        self.agent, self.over, self.info = agent, over, agent.sites.info(direction.site)
        self.site, shape, basis = self.info.name, self.info.shape, direction.basis
        if basis.shape[1:] == shape:
            basis = self.by_position(basis).sum(1)
        elif over == "site" or basis.shape[1:] != (shape[self.info.channel_axis],):
            raise ValueError(
                f"The direction has shape {tuple(basis.shape[1:])}, but {self.site!r} has "
                f"{tuple(shape)}. It must match, or have one entry per channel if over= is not 'site'."
            )
        self.basis = Direction(self.site, basis).basis.to(agent.device)

    def by_position(self, rows: Rows) -> Float[Tensor, "batch position channel"]:
        if self.over == "site":
            return rows.reshape(len(rows), 1, -1)
        last = rows.movedim(self.info.channel_axis + 1, -1)
        return last.reshape(len(rows), -1, last.shape[-1])

    def levels(self, rows: Rows) -> Levels:
        vectors = self.by_position(rows.to(self.basis.dtype))
        return (vectors.amax(1, keepdim=True) if self.over == "max" else vectors) @ self.basis.T

    def levels_in(self, inputs: Inputs) -> Levels:
        return self.levels(self.agent.run_with_cache(inputs, sites=self.site)[1][self.site])

    def mean_level(self, states: States) -> Float[Tensor, " rank"]:
        with FastKernels():
            total = torch.stack([self.levels_in(batch).mean(1).sum(0) for batch in states]).sum(0)
        if not total.isfinite().all():
            raise DivergedError(f"{self.site!r} holds a NaN or an infinity in these states.")
        return total / len(states)

    def held_at(self, levels: Tensor, rows: Rows) -> Rows:
        moved = self.by_position(rows) + (levels - self.levels(rows)) @ self.basis
        if self.over == "site":
            return moved.view(rows.shape)
        axis = self.info.channel_axis + 1
        return moved.reshape(rows.movedim(axis, -1).shape).movedim(-1, axis).contiguous()

    def slopes(self, gradient: Rows) -> Levels:
        vectors = self.by_position(gradient)
        return (vectors.sum(1, keepdim=True) if self.over == "max" else vectors) @ self.basis.T


def p_clarc(
    agent: Agent, direction: Direction, clean: Any, *, over: Over = "positions", state: Tree = None
) -> Agent:
    """Hold the concept at its mean level in the `clean` states, which lack it. Nothing is trained.

    The new agent carries an edit, which `fold` can move into the weights unless `over` is "max".
    Whatever else is written along the direction is lost too.

    `direction` is the concept's pattern, as `probes.cav` gives it. `over` says how that is laid on a
    site with positions, such as a feature map. With "positions" it is summed over them, and each is
    treated on its own. With "max", as in the papers, each channel's maximum is read and all positions
    are shifted alike. With "site" it is one vector in the whole flattened site.
    """
    concept = _Concept(agent, direction, over)
    level = concept.mean_level(States(agent, "clean", clean, state))
    return agent.edited(Edit(concept.site, partial(concept.held_at, level)))


def a_clarc(
    agent: Agent,
    direction: Direction,
    clean: Any,
    cued: Any,
    *,
    over: Over = "positions",
    level: Literal["drawn", "mean"] = "drawn",
    state: Tree = None,
    **tuning: Unpack[Tuning],
) -> Agent:
    """Fine-tune the agent to act alike on `clean` states with and without the concept added.

    The concept is added as it is in the `cued` states, which have it: at the `level` of one "drawn"
    at random, or at their "mean" as the papers do. The mean spreads a local cue thinly over a feature
    map, so it teaches little there. `over` and `state` are as for `p_clarc`.

    Only the weights that the direction's site does not depend on are trained, for `steps` (300) at
    `learning_rate` (0.001), with batches drawn by `seed`. The task is to keep the agent's own outputs
    on `clean`, unless there are `labels`, an action for each state, or a `loss(output, rows)`, where
    `rows` indexes the states.
    """
    if level not in ("drawn", "mean"):
        raise UnknownNameError("level", level, ("drawn", "mean"))
    concept, source = _Concept(agent, direction, over), States(agent, "cued", cued, state)
    mean = concept.mean_level(source) if level == "mean" else None

    def objective(tuned: Agent, batch: Inputs, task: Any, generator: torch.Generator) -> Tensor:
        levels = concept.levels_in(source[source.draw(generator)]) if mean is None else mean

        def add(rows: Rows, context: Context) -> Rows:
            return concept.held_at(levels[context.rows] if mean is None else levels, rows)

        return task(tuned.run(batch)) + task(tuned.edited(Edit(concept.site, add)).run(batch))

    return fine_tune(agent, concept.site, States(agent, "clean", clean, state), objective, **tuning)


def rr_clarc(
    agent: Agent,
    direction: Direction,
    clean: Any,
    *,
    over: Over = "positions",
    penalty: float = 1.0,
    state: Tree = None,
    **tuning: Unpack[Tuning],
) -> Agent:
    """Fine-tune the agent until its policy's gradient along the concept vanishes on `clean` states.

    The gradient is local, so a ReLU that only the concept switches on escapes the penalty.

    `penalty` is the weight of the squared gradient, which is scaled to start at 1. The other options
    are `a_clarc`'s.
    """
    if not penalty >= 0:
        raise ValueError(f"penalty must be at least 0, but got {penalty}.")
    concept, first = _Concept(agent, direction, over), list[Tensor]()

    def objective(tuned: Agent, batch: Inputs, task: Any, generator: torch.Generator) -> Tensor:
        nudge = torch.zeros(len(batch), *concept.info.shape, device=agent.device).requires_grad_()
        nudged = Edit(concept.site, lambda rows, context: rows + nudge[context.rows])
        output = tuned.edited(nudged).run(batch)
        policy = next(x for x in (output.scores, output.mean, output.action) if x is not None)
        signs = torch.randn(policy.shape, generator=generator).sign().to(policy)
        (gradient,) = torch.autograd.grad(
            policy, nudge, signs, create_graph=True, allow_unused=True
        )
        if gradient is None:
            raise NotApplicableError(f"The agent's action does not depend on {concept.site!r}.")
        reliance = concept.slopes(gradient).square().sum((1, 2)).mean()
        first[:] = first or [reliance.detach().clamp_min(1e-12)]
        return task(output) + penalty * reliance / first[0]

    return fine_tune(agent, concept.site, States(agent, "clean", clean, state), objective, **tuning)
