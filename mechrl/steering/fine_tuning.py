"""Training the weights that follow a site, while the agent keeps its behaviour on some states."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict

import torch
from torch import Tensor
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.core.step import tracking_gradients
from mechrl.steering.tuning import States, departure, trainable_action

# Given the tuned agent's output, and which rows of the states it is for.
Loss: TypeAlias = Callable[[Output, Tensor], Tensor]
# Given the tuned agent, a batch, the task's loss on that batch, and a source of randomness.
Objective: TypeAlias = Callable[
    [Agent, Inputs, Callable[[Output], Tensor], torch.Generator], Tensor
]


class Tuning(TypedDict, total=False):
    labels: Any
    loss: Loss | None
    steps: int
    learning_rate: float
    seed: int


def fine_tune(
    agent: Agent,
    site: str,
    states: States,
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
    weights = agent.network.step.copy_of_weights()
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
    weights = agent.network.step.copy_of_weights()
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
