"""Finding the sites that an agent's action depends on."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core.actions import ILLEGAL, advantages
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output

STATES_TRIED = 32
# As a share of the scores' size. A dueling network's value stream moves its advantages by less.
ROUNDING = 1e-5


def spaced(states: int) -> Int[Tensor, " row"]:
    """A few rows from all over a batch."""
    return torch.linspace(0, states - 1, min(states, STATES_TRIED)).long()


@torch.no_grad()
def acting_sites(agent: Agent, inputs: Inputs, sites: Iterable[str], carry: bool) -> list[str]:
    """Those of `sites` that move the policy: at this step or, with `carry`, at the next.

    That leaves out a critic's own layers and memory, and whatever moves all Q-values alike.
    """
    rows, context = spaced(len(inputs)), agent.context(inputs)
    now, context = inputs[rows], replace(context, rows=context.rows[rows])
    carry = carry and agent.recurrent and not agent.window

    def outputs(*edits: Edit) -> list[Output]:
        first = agent.edited(*edits).run(now, (), context)
        if not carry:
            return [first]
        state = agent.after_step(first.state, torch.as_tensor(first.action), torch.zeros(len(now)))
        return [first, agent.run(replace(now, state=state), (), context)]

    usual = outputs()
    return [s for s in sites if any(map(_differ, usual, outputs(Edit(s, _scrambled, carry=carry))))]


def _scrambled(x: Tensor) -> Tensor:
    """Unlike a shift or a scaling, this gets through a normalisation."""
    return torch.linspace(-1, 2, x[0].numel()).view_as(x[0]).to(x) - x


def _differ(one: Output, other: Output) -> bool:
    if one.scores is None or other.scores is None:
        pairs = ((one.action, other.action), (one.mean, other.mean), (one.std, other.std))
        return any(a is not None and b is not None and not torch.equal(a, b) for a, b in pairs)
    legal = one.scores > ILLEGAL
    size = one.scores.abs().maximum(other.scores.abs()).where(legal, 0.0).amax(-1, keepdim=True)
    change = advantages(other.scores - one.scores, legal).where(legal, 0.0)
    return not (change.abs() <= ROUNDING * size).all()
