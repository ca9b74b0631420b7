"""The steps that led to some rows of a rollout, and running an agent through them again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.memory.horizon import MOSTLY, Horizon
from mechrl.saliency.memory.timeline import Timeline
from mechrl.saliency.question import Question

# The default is the first of these that holds most of the effect.
USUAL_LAGS = (16, 32, 64)


class Past(ABC):
    """A block of a question's rows, with their past as frames that build up a memory, oldest first.

    `among` picks rows of the block, and may repeat them.
    """

    seen: Bool[Tensor, "row lag"]
    frames: list[Tree]
    start: Tree

    def __init__(
        self, question: Question, rows: Tensor, timeline: Timeline, earlier: Tensor
    ) -> None:
        self.question, self.agent, self.rows = question, question.agent, rows
        self.timeline, self.earlier = timeline, earlier
        self.every = torch.arange(len(rows), device=rows.device)

    @property
    def lags(self) -> int:
        return self.seen.shape[1] - 1

    @abstractmethod
    def frames_of(self, rows: Int[Tensor, "row lag"]) -> list[Tree]:
        """By lag, the frames of other rows of the recording."""

    @abstractmethod
    def advance(self, memory: Tree, frame: Tree, lag: int, among: Tensor) -> Tree:
        """The memory after a frame."""

    @abstractmethod
    def target(self, memory: Tree, frame: Tree, among: Tensor) -> Float[Tensor, " point"]:
        """The target, given the present frame."""

    def memories(self, frames: list[Tree], start: Tree = None, copies: int = 1) -> list[Tree]:
        """By lag, the memory with which these frames are met. They may hold several `copies`."""
        among, is_seen = self.every.repeat(copies), self.seen.all(0).tolist()
        found = [tree.take(self.start if start is None else start, among)]
        for lag in range(self.lags, 0, -1):
            after = self.advance(found[0], frames[lag], lag, among)
            found.insert(
                0, after if is_seen[lag] else _where(self.seen[among, lag], after, found[0])
            )
        return found


class Remembered(Past):
    """The past of an agent with a recurrent state or a window."""

    def __init__(
        self, question: Question, rows: Tensor, timeline: Timeline, earlier: Tensor
    ) -> None:
        super().__init__(question, rows, timeline, earlier)
        self.moments = [timeline[column] for column in earlier.T]
        step = self.moments[0].step[:, None]
        self.seen = (torch.arange(earlier.shape[1]) <= step).to(rows.device)
        self.frames = self.frames_of(earlier)
        self.start = self.agent.inputs(self.moments[-1].inputs).state

    def frames_of(self, rows: Int[Tensor, "row lag"]) -> list[Tree]:
        example = self.question.inputs.obs
        found = (self.timeline[column].obs for column in rows.T)
        return [tree.map_leaves(lambda like, x: x.to(like), example, obs) for obs in found]

    def inputs(self, memory: Tree, frame: Tree, lag: int, among: Tensor) -> Inputs:
        step = self.moments[lag].step.to(among.device)[among]
        return Inputs(frame, memory, None, step)

    def advance(self, memory: Tree, frame: Tree, lag: int, among: Tensor) -> Tree:
        agent, then = self.agent, self.moments[lag]
        if agent.window and not agent.edits:  # A window fills up whatever the policy does.
            state = agent.window.stepper(lambda _: Output(), None)(frame, memory).state
        else:
            state = agent.run(self.inputs(memory, frame, lag, among)).state
        if agent.feedback is None:
            return state
        return agent.after_step(state, *tree.take((then.actions, then.rewards), among.cpu()))

    def target(self, memory: Tree, frame: Tree, among: Tensor) -> Float[Tensor, " point"]:
        points = tree.named_leaves("obs", frame) | tree.named_leaves("state", memory)
        return self.question.at(points, self.rows[among])


class Stacked(Past):
    """The past of an agent without memory, whose observation is a stack of frames."""

    def __init__(
        self, question: Question, rows: Tensor, timeline: Timeline, earlier: Tensor
    ) -> None:
        super().__init__(question, rows, timeline, earlier)
        assert timeline.stack is not None
        self.stack, self.start = timeline.stack, question.inputs.obs[rows]
        self.frames = list(self.stack.frames(self.start))[: earlier.shape[1]]
        self.seen = torch.ones(earlier.shape, dtype=torch.bool, device=rows.device)

    def frames_of(self, rows: Int[Tensor, "row lag"]) -> list[Tree]:
        obs = self.timeline[rows[:, 0]].obs
        return list(self.stack.frames(obs.to(self.start)))[: rows.shape[1]]

    def advance(self, memory: Tree, frame: Tree, lag: int, among: Tensor) -> Tree:
        frames = list(self.stack.frames(memory))
        frames[lag] = frame
        return torch.cat(frames[::-1] if self.stack.newest_last else frames, self.stack.axis)

    def target(self, memory: Tree, frame: Tree, among: Tensor) -> Float[Tensor, " point"]:
        return self.question.at({"obs": self.advance(memory, frame, 0, among)}, self.rows[among])


class Inquiry:
    """A question about a rollout's rows, and how far back to look."""

    def __init__(
        self,
        agent: Agent,
        rollout: Any,
        target: Target,
        seed: int,
        lags: int | None = None,
        fill: float | None = None,
        draws: int = 1,
    ) -> None:
        require_positive(lags=lags, draws=draws)
        if not (fill is None or isinstance(fill, int | float)):
            raise TypeError(
                f"fill= is a number, or None for another episode's frame, not {fill!r}."
            )
        if not isinstance(rollout, Rollout):
            raise TypeError(
                "This method reruns earlier steps, so it needs a rollout or rollout[rows], but got "
                f"{type(rollout).__name__}. Make one with mechrl.record."
            )
        self.question, self.rollout = Question(agent, rollout, None, target), rollout
        self.timeline = Timeline(rollout.whole)
        most = self._most_lags()
        if most == 0:
            raise NotApplicableError("These rows are all first steps, which have no past.")
        self.seed, self.fill = seed, fill
        self._luck = torch.rand(draws, len(rollout), generator=torch.Generator().manual_seed(seed))
        is_unbounded = agent.recurrent and not agent.window
        for tried in (lags,) if lags else USUAL_LAGS if is_unbounded else (most,):
            self.lags, self.is_cut = min(tried, most), tried < most
            self.older = self._older() if self.is_cut else 0.0
            if self.older <= MOSTLY:
                break

    @property
    def rows_at_once(self) -> int:
        """So few that all of their lags fit in memory together."""
        return max(next(row_blocks(self.question.agent, 1)).stop // (self.lags + 1), 2)

    def stand_ins(self, past: Past) -> Iterator[list[Tree]]:
        """For each draw, a frame by lag to compare the real one with."""
        if self.fill is not None:
            yield tree.map_leaves(partial(torch.full_like, fill_value=self.fill), past.frames)
            return
        for luck in self._luck[:, past.rows.cpu()]:
            yield past.frames_of(self.timeline.elsewhere(past.earlier, luck))

    @torch.no_grad()
    def _older(self) -> float:
        """The effect of replacing all that is older than `lags`, over that of replacing everything."""
        moved = torch.zeros(2)
        for past in self._pasts(self.question):
            frames = next(self.stand_ins(past))
            start = self._other_start(past)
            cases = (past.frames, past.start), (past.frames, start), (frames, start)
            real, *others = (
                past.target(past.memories(*case)[0], case[0][0], past.every) for case in cases
            )
            moved += (torch.stack(others) - real).abs().sum(1).cpu()
        return float((moved[0] / moved[1]).nan_to_num().clamp(max=1))

    def _other_start(self, past: Past) -> Tree:
        """The memory before the first draw's stand-ins. With `fill`, it is a blank one."""
        rows = self.timeline.elsewhere(past.earlier, self._luck[0, past.rows.cpu()])
        if isinstance(past, Stacked):
            other = self.timeline[rows[:, 0]].obs.to(past.start)
            return other if self.fill is None else torch.full_like(other, self.fill)
        first = self.timeline.whole.step.argmin().expand(len(rows))
        other = self.timeline[rows[:, -1] if self.fill is None else first]
        return _where(past.seen[:, -1], past.agent.inputs(other.inputs).state, past.start)

    def _most_lags(self) -> int:
        agent, longest = self.question.agent, int(self.rollout.step.max())
        if agent.recurrent:
            return min(longest, agent.window.steps - 1) if agent.window else longest
        if self.timeline.stack is None:
            raise NotApplicableError(
                "This agent has no memory, and its observations are not stacks of frames."
            )
        return len(self.timeline.stack.frames(self.question.inputs.obs)) - 1

    def _pasts(self, question: Question) -> Iterator[Past]:
        own = self.rollout.rows
        own = torch.arange(len(self.rollout)) if own is None else own
        kind = Remembered if question.agent.recurrent else Stacked
        for rows in question.rows.split(self.rows_at_once):
            earlier = self.timeline.earlier(own[rows.cpu()], self.lags)
            yield kind(question, rows, self.timeline, earlier)

    def horizon(
        self, method: str, sizes: Callable[[Any], Float[Tensor, "row lag"]], **settings: Any
    ) -> Horizon:
        """`sizes(past)` for every block, in the agent and in an untrained copy."""
        agent, target = self.question.agent, self.question.target
        untrained = Question(agent.untrained(self.seed), self.question.inputs, None, target)
        found = []
        for question in (self.question, untrained):
            blocks = [(sizes(past), past.seen) for past in self._pasts(question)]
            values, seen = tree.concatenate(blocks)
            if not values[seen].isfinite().all():
                raise DivergedError(
                    f"{method} gives NaN or infinite values for {question.agent.name}."
                )
            found.append(values.detach().where(seen, torch.nan).cpu())
        about = {
            "agent": agent.name,
            "method": method,
            "target": self.question.target_name,
            "cut": self.is_cut,
            "older": self.older,
            "seed": self.seed,
        }
        episode, step = self.rollout.episode, self.rollout.step
        return Horizon(found[0], found[1], episode, step, settings=about | settings)


def _where(chosen: Bool[Tensor, " row"], first: Tree, second: Tree) -> Tree:
    return tree.map_leaves(
        lambda a, b: a.where(chosen.view(-1, *[1] * (a.ndim - 1)), b), first, second
    )
