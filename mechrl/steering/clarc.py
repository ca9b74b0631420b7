"""Removing an agent's reliance on a concept: ClArC (Anders et al., 2022; Dreyer et al., 2024).

Each method takes the concept's pattern, as `probes.cav` gives it. `over` says how that is laid on
a site with positions, such as a feature map:

- "positions": the pattern is summed over positions, and each position is treated on its own.
- "max": as in the papers, each channel's maximum is read, and all positions are shifted alike.
- "site": the pattern is one vector in the whole flattened site.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.edits import Edit, Rows
from mechrl.core.errors import (
    DivergedError,
    NotApplicableError,
    UnknownNameError,
    require_positive,
)
from mechrl.core.inputs import Context, Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.core.step import tracking_gradients
from mechrl.steering.tuning import States, departure, trainable_action
from mechrl.steering.weights import weights_of

Over: TypeAlias = Literal["positions", "max", "site"]
Levels: TypeAlias = Float[Tensor, "batch position rank"]
# Given the tuned agent's output, and which rows of the states it is for.
Loss: TypeAlias = Callable[[Output, Tensor], Tensor]
# Given the tuned agent, a batch, the task's loss on that batch, and a source of randomness.
Objective: TypeAlias = Callable[
    [Agent, Inputs, Callable[[Output], Tensor], torch.Generator], Tensor
]

OVER = ("positions", "max", "site")


class _Concept:
    """A direction laid on its site: how much of it rows hold, and rows that hold another amount."""

    def __init__(self, agent: Agent, direction: Direction, over: Over) -> None:
        if not isinstance(direction, Direction):
            raise TypeError(f"ClArC takes a Direction, as from probes.cav, but got {direction!r}.")
        if over not in OVER:
            raise UnknownNameError("over=", over, OVER)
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


def p_clarc(agent: Agent, direction: Direction, clean: Any, *, over: Over = "positions") -> Agent:
    """Hold the concept at its mean level in the `clean` states, which lack it. Nothing is trained.

    The new agent carries an edit, which `fold` can move into the weights unless `over` is "max".
    Whatever else is written along the direction is lost too.
    """
    concept = _Concept(agent, direction, over)
    level = concept.mean_level(States(agent, "clean", clean))
    return agent.edited(Edit(concept.site, partial(concept.held_at, level)))


def a_clarc(
    agent: Agent,
    direction: Direction,
    clean: Any,
    cued: Any,
    *,
    over: Over = "positions",
    level: Literal["drawn", "mean"] = "drawn",
    **tuning: Any,
) -> Agent:
    """Fine-tune the agent to act alike on `clean` states with and without the concept added.

    Args:
        cued: States that have the concept.
        level: Add it as it is in a cued state "drawn" at random, or at its "mean" as the papers do.
            The mean spreads a local cue thinly over a feature map, so it teaches little there.
        tuning: The options of `fine_tune`.
    """
    if level not in ("drawn", "mean"):
        raise UnknownNameError("level", level, ("drawn", "mean"))
    concept, source = _Concept(agent, direction, over), States(agent, "cued", cued)
    mean = concept.mean_level(source) if level == "mean" else None

    def objective(tuned: Agent, batch: Inputs, task: Any, generator: torch.Generator) -> Tensor:
        levels = concept.levels_in(source[source.draw(generator)]) if mean is None else mean

        def add(rows: Rows, context: Context) -> Rows:
            return concept.held_at(levels[context.rows] if mean is None else levels, rows)

        return task(tuned.run(batch)) + task(tuned.edited(Edit(concept.site, add)).run(batch))

    return fine_tune(agent, concept.site, clean, objective, **tuning)


def rr_clarc(
    agent: Agent,
    direction: Direction,
    clean: Any,
    *,
    over: Over = "positions",
    penalty: float = 1.0,
    **tuning: Any,
) -> Agent:
    """Fine-tune the agent until its policy's gradient along the concept vanishes on `clean` states.

    The gradient is local, so a ReLU that only the concept switches on escapes the penalty.

    Args:
        penalty: The weight of the squared gradient, which is scaled to start at 1.
        tuning: The options of `fine_tune`.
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

    return fine_tune(agent, concept.site, clean, objective, **tuning)


def fine_tune(
    agent: Agent,
    site: str,
    clean: Any,
    objective: Objective,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    steps: int = 300,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> Agent:
    """Train the weights that `site` does not depend on, so that the direction keeps its meaning.

    The task is to keep the agent's own outputs on the clean states, unless there are `labels`, an
    action for each state, or a `loss(output, rows)`, where `rows` indexes the states.
    """
    require_positive(steps=steps)
    states, weights = States(agent, "clean", clean), weights_of(agent)
    task = _task(agent, states, labels, loss)
    trained = [weights[name].requires_grad_() for name in _not_upstream(agent, site)]
    tuned, generator = agent.with_weights(weights), torch.Generator().manual_seed(seed)
    optimiser = torch.optim.Adam(trained, learning_rate)
    for step in range(steps):
        rows = states.draw(generator)
        batch = states[rows]
        with tracking_gradients():
            total = objective(tuned, batch, task(rows, batch), generator)
            if not total.isfinite():
                raise DivergedError(f"The loss is {total} at step {step}. Lower learning_rate=.")
            optimiser.zero_grad()
            total.backward(inputs=trained)
        optimiser.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
        optimiser.step()
    finished = agent.with_weights({name: tensor.detach() for name, tensor in weights.items()})
    return replace(finished, name=f"tuned {agent.name}")


def _task(
    agent: Agent, states: States, labels: Any, loss: Loss | None
) -> Callable[[Tensor, Inputs], Callable[[Output], Tensor]]:
    if labels is not None and loss is not None:
        raise TypeError("Give labels= or loss=, but not both.")
    given = loss if labels is None else _imitation(as_tensor(labels).to(agent.device), len(states))

    def on(rows: Tensor, batch: Inputs) -> Callable[[Output], Tensor]:
        if given is not None:
            return lambda output: given(output, rows).mean()
        with torch.no_grad():
            teacher = agent.run(batch)
        return lambda output: departure(output, teacher)

    return on


def _imitation(labels: Tensor, states: int) -> Loss:
    if labels.shape[:1] != (states,):
        raise ValueError(
            f"labels= needs an action for each of {states} states, but has shape {tuple(labels.shape)}."
        )

    def loss(output: Output, rows: Tensor) -> Tensor:
        if output.scores is not None:
            return functional.cross_entropy(output.scores.movedim(-1, 1), labels[rows].long())
        action = trainable_action(output)
        return (action - labels[rows].view_as(action)).square()

    return loss


def _not_upstream(agent: Agent, site: str) -> list[str]:
    weights = weights_of(agent)
    names = [name for name, x in agent.module.named_parameters() if x.is_floating_point()]
    tracked = [weights[name].requires_grad_() for name in names]
    with tracking_gradients():
        rows = agent.with_weights(weights).run_with_cache(agent.network.example, sites=site)[1][
            site
        ]
        if rows.requires_grad:
            rows.sum().backward(inputs=tracked)
    later = [name for name in names if weights[name].grad is None]
    if not later:
        raise NotApplicableError(
            f"No weights come after {site!r}. Use an earlier site, or p_clarc."
        )
    return later
