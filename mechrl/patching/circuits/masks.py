"""Gradient descent on which nodes to keep, and on the constants that the others are held at."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.step import tracking_gradients
from mechrl.engine.blocks import row_blocks
from mechrl.patching.circuits.circuit import holding
from mechrl.patching.circuits.runs import divergence
from mechrl.patching.parts import along, part_count
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout

BATCH = 64
# The steps through which a recurrent agent's ablations are followed.
UNROLLED = 8
GATE_RATE, CONSTANT_RATE = 0.2, 0.02
# The gates are hard-concrete (Louizos et al. 2018).
TEMPERATURE, STRETCH = 0.5, 0.1


def has_memory(agent: Agent) -> bool:
    """Whether an ablation can outlast its step. A window is recomputed from the observations."""
    return agent.recurrent and not agent.window


def outputs_on(agent: Agent, rollout: Rollout) -> Output:
    """What `agent` does at each step, with the memory that it would itself have built."""
    own = replay(agent, rollout, sites=[], progress=False) if has_memory(agent) else rollout
    blocks = row_blocks(agent, len(own))
    return Output.concatenate([replace(agent(own[rows]), state=None) for rows in blocks])


@dataclass(frozen=True, eq=False)
class Lesson:
    """Steps in time order, with what the whole network does at each."""

    rollout: Rollout
    wanted: Output
    follows: Bool[Tensor, " step"]

    @classmethod
    def of(cls, agent: Agent, rollout: Rollout) -> "Lesson":
        rollout = rollout[time_order(rollout.episode, rollout.step)]
        episode, step = rollout.episode, rollout.step
        follows = (episode == episode.roll(1)) & (step == step.roll(1) + 1)
        return cls(rollout, outputs_on(agent, rollout), follows)

    def unroll(
        self, agent: Agent, starts: Int[Tensor, " batch"], steps: int
    ) -> Iterator[tuple[Output, Context]]:
        """From the recorded memory at `starts`, and again wherever the recording jumps."""
        state = None
        for rows in (starts + torch.arange(steps)[:, None]) % len(self.rollout):
            now = self.rollout[rows]
            inputs = agent.inputs(now)
            if state is not None:
                pick = partial(_where_rows, self.follows[rows].to(agent.device))
                inputs = replace(inputs, state=tree.map_leaves(pick, state, inputs.state))
            output = agent.run(inputs)
            if steps > 1:
                state = output.state
                state = (
                    agent.after_step(state, now.actions, now.rewards) if agent.feedback else state
                )
            yield output, against(self.wanted[rows], inputs)


def against(wanted: Output, inputs: Inputs) -> Context:
    """A context in which targets take `wanted` for the unedited output."""
    return Context(inputs, torch.arange(len(inputs)), lambda _: wanted)


class Learner:
    """A gate for each node, and for each arm a shift of the constants. Weights stay as they are.

    `spread` is the unit of the shifts, and zero leaves the constants at `held`. A `greedy` agent
    acts alike however sharp its scores are, so their scale is fitted too, and then thrown away.
    """

    def __init__(
        self,
        agent: Agent,
        held: Mapping[str, Tensor],
        spread: Float[Tensor, " entry"],
        arms: int,
        greedy: bool,
        generator: torch.Generator,
    ) -> None:
        self.agent, self.held, self.spread, self.generator = agent, held, spread, generator
        self.greedy, self.steps = greedy, UNROLLED if has_memory(agent) else 1
        self.counts = [part_count(agent.sites.info(site)) for site in held]
        self.logits = torch.zeros(sum(self.counts), requires_grad=True)
        self._shifts = [torch.zeros(len(spread), requires_grad=True) for _ in range(arms)]
        self._sharpness = [torch.zeros((), requires_grad=True) for _ in range(arms)]
        # Consecutive steps are alike, so a batch of sequences gives a noisier gradient.
        self._caution = self.steps**-0.5
        groups = [
            {"params": [self.logits], "lr": GATE_RATE * self._caution},
            {"params": [*self._shifts, *self._sharpness], "lr": CONSTANT_RATE},
        ]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))

    @property
    def shifts(self) -> Float[Tensor, "arm entry"]:
        return torch.stack(self._shifts).detach() * self.spread

    def strongest(self, count: int) -> Bool[Tensor, " node"]:
        return self.logits.detach().argsort(descending=True, stable=True).argsort() < count

    def by_site(self, values: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.held, values.split(self.counts, dim=-1), strict=True))

    def held_by_site(self, shifts: Float[Tensor, "*each entry"]) -> dict[str, Tensor]:
        """The constants, with a row of each site for each set of shifts."""
        pieces = shifts.to(self.agent.device).split([x.numel() for x in self.held.values()], dim=-1)
        return {
            site: row + piece.reshape((*shifts.shape[:-1], *row.shape))
            for (site, row), piece in zip(self.held.items(), pieces, strict=True)
        }

    def player(self, nodes: Bool[Tensor, " node"], shifts: Float[Tensor, " entry"]) -> Agent:
        held = self.held_by_site(shifts[None])
        return self.agent.edited(*holding(self.agent, self.by_site(nodes[None]), held))

    def select(self, lesson: Lesson, count: float) -> None:
        """One update of the gates, of which `count` are open on average, and of arm 0's constants."""
        with tracking_gradients():
            noise = torch.rand(BATCH // self.steps, len(self.logits), generator=self.generator)
            opened = ((self._centred(count) + noise.logit(1e-6)) / TEMPERATURE).sigmoid()
            gates = (opened * (1 + 2 * STRETCH) - STRETCH).clamp(0, 1)
            self._update(lesson, gates, 0, 1.0)

    def settle(self, lesson: Lesson, kept: Bool[Tensor, " node"], arm: int, pace: float) -> None:
        """One update of an arm's constants, for fixed nodes."""
        with tracking_gradients():
            self._update(lesson, kept.float().expand(BATCH // self.steps, -1), arm, pace)

    def _centred(self, count: float) -> Float[Tensor, " node"]:
        """The logits less the level at which `count` gates are open, with that level's gradient."""
        fixed = self.logits.detach()
        low, high = float(fixed.min()) - 20, float(fixed.max()) + 20
        for _ in range(24):
            level = (low + high) / 2
            low, high = (level, high) if (fixed - level).sigmoid().sum() > count else (low, level)
        slope = (fixed - level).sigmoid() * (level - fixed).sigmoid() + 1e-12
        drift = (slope * (self.logits - fixed)).sum() / slope.sum()
        return self.logits - level - drift

    def _update(
        self, lesson: Lesson, gates: Float[Tensor, "batch node"], arm: int, pace: float
    ) -> None:
        agent, edits = self.agent, []
        held = self.held_by_site(self._shifts[arm] * self.spread)
        for site, gate in self.by_site(gates.to(agent.device)).items():
            info = agent.sites.info(site)
            blend = partial(_blend, held[site], along(gate, info))
            edits.append(Edit(site, blend, carry=not agent.window))
        starts = torch.randint(len(lesson.rollout), (len(gates),), generator=self.generator)
        scale = self._sharpness[arm].exp().to(agent.device)
        unrolled = lesson.unroll(agent.edited(*edits), starts, self.steps)
        loss = torch.stack(
            [divergence(self._scaled(x, scale), context) for x, context in unrolled]
        ).mean()
        if not loss.isfinite():
            raise DivergedError("The ablated agent's output is NaN or infinite.")
        self._optimiser.zero_grad()
        self._optimiser.param_groups[1]["lr"] = CONSTANT_RATE * pace * self._caution**2
        loss.backward(inputs=[self.logits, self._shifts[arm], self._sharpness[arm]])
        self._optimiser.step()

    def _scaled(self, output: Output, scale: Tensor) -> Output:
        if not self.greedy or output.scores is None:
            return output
        if output.logits is None:
            return replace(output, q=output.scores * scale)
        return replace(output, logits=output.scores * scale)


def _blend(held: Tensor, gates: Tensor, rows: Tensor, context: Context) -> Tensor:
    return torch.addcmul(held, gates[context.rows], rows - held)


def _where_rows(chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, *[1] * (first.ndim - 1)), first, second)
