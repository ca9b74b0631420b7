"""How much each earlier frame matters: by replacing it, or by the gradient through memory."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.core.inputs import Inputs
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import with_leaves
from mechrl.engine.gradients import value_and_gradient
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.continuous import continuous_parts
from mechrl.saliency.memory.horizon import Horizon
from mechrl.saliency.memory.past import Inquiry, Past
from mechrl.saliency.question import as_float
from mechrl.saliency.relevance.layerwise import chosen_lead


def drop_frames(
    agent: Agent,
    rollout: Rollout,
    *,
    target: Target = chosen_lead,
    lags: int | None = None,
    fill: float | None = None,
    with_older: bool = False,
    draws: int = 4,
    seed: int = 0,
) -> Horizon:
    """Replace each earlier observation in turn, rerun the steps since, and see the target move.

    Past actions and rewards stay as they were. The cost grows with the square of `lags`.

    `lags` is how far back to look: by default the whole window or stack, or else 16 steps, which
    double up to 64 while the target rests mostly on older ones.

    The frame of the same step in another episode stands in, averaged over `draws` of them, so only
    what differs between episodes counts. `fill` blanks the frame with a number instead. A cue that
    is shown for several steps is missed at each, unless `with_older` replaces all older frames too
    and counts what each adds.
    """
    inquiry = Inquiry(agent, rollout, target, seed, lags, fill, draws)

    @torch.no_grad()
    def sizes(past: Past) -> Float[Tensor, "row lag"]:
        real = past.memories(past.frames)
        changes = [_changes(past, real, frames, with_older) for frames in inquiry.stand_ins(past)]
        return torch.stack(changes).mean(0)

    return inquiry.horizon("drop_frames", sizes, fill=fill, draws=draws, with_older=with_older)


def _changes(
    past: Past, real: list[Tree], stand_ins: list[Tree], with_older: bool
) -> Float[Tensor, "row lag"]:
    """One variant branches off at each lag, and all that have done so go on in one batch."""
    before = past.memories(stand_ins) if with_older else real
    among = lags = past.every[:0]
    memory = tree.take(past.start, among)
    for lag in range(past.lags, -1, -1):
        # A stand-in that equals the frame changes nothing, and would only add rounding.
        pairs = zip(tree.leaves(past.frames[lag]), tree.leaves(stand_ins[lag]), strict=True)
        differs = torch.stack([(a != b).reshape(len(a), -1).any(1) for a, b in pairs]).any(0)
        new = past.every[past.seen[:, lag] & differs]
        frame = tree.concatenate(
            [tree.take(past.frames[lag], among), tree.take(stand_ins[lag], new)]
        )
        memory = tree.concatenate([memory, tree.take(before[lag], new)])
        among, lags = torch.cat([among, new]), torch.cat([lags, torch.full_like(new, lag)])
        if lag and len(among):
            memory = past.advance(memory, frame, lag, among)
    unchanged = past.target(real[0], past.frames[0], past.every)
    values = unchanged.new_full(past.seen.shape, torch.nan)
    if len(among):
        values[among, lags] = past.target(memory, frame, among)
    changes, reference = torch.zeros_like(values), unchanged
    for lag in range(past.lags, -1, -1):
        was_run = torch.isin(past.every, among[lags == lag])
        changes[:, lag] = (values[:, lag] - reference).abs().where(was_run, 0.0)
        reference = values[:, lag].where(was_run, reference) if with_older else reference
    return changes


def state_gradients(
    agent: Agent,
    rollout: Rollout,
    *,
    target: Target = chosen_lead,
    lags: int | None = None,
    fill: float | None = None,
    steps: int | None = 8,
    draws: int = 4,
    seed: int = 0,
) -> Horizon:
    """The target's gradient at each earlier observation, taken through the agent's memory.

    A memory that holds a cue firmly is saturated, and has little gradient. So the gradient is
    integrated on the way from stand-in frames to the real ones, at a cost that is linear in `lags`.
    Parts of the observation that are codes stay as they are. The other options are `drop_frames`'s.

    `steps` counts the points on that way. With None, the result is the length of the plain gradient.
    """
    require_positive(steps=steps)
    inquiry = Inquiry(agent, rollout, target, seed, lags, fill, draws)
    names = continuous_parts(inquiry.question, "Use drop_frames.")

    def parts(frames: list[Tree]) -> list[dict[str, Tensor]]:
        leaves = (tree.named_leaves("obs", frame) for frame in frames)
        return [{name: as_float(x[name]) for name in x if name in names} for x in leaves]

    def integrated(past: Past, start: Tree, end: Tree, steps: int) -> Float[Tensor, "row lag"]:
        shares = (torch.arange(steps, device=past.every.device) + 0.5) / steps
        moves, total = tree.map_leaves(torch.sub, end, start), torch.zeros(())
        for some in shares.split(max(inquiry.rows_at_once // len(past.every), 1)):
            points = tree.map_leaves(partial(_along, some), start, moves)
            slopes = _slopes(past, points, len(some)).unflatten(0, (len(some), -1))
            total = total + (slopes.sum(0) * _flat(moves)).sum(-1)
        return total.abs() / steps

    def sizes(past: Past) -> Float[Tensor, "row lag"]:
        real = parts(past.frames)
        if steps is None:
            return _slopes(past, real).norm(dim=-1)
        starts = map(parts, inquiry.stand_ins(past))
        return torch.stack([integrated(past, start, real, steps) for start in starts]).mean(0)

    return inquiry.horizon("state_gradients", sizes, fill=fill, draws=draws, steps=steps)


def _along(shares: Float[Tensor, " point"], start: Tensor, move: Tensor) -> Tensor:
    """All rows at the first share of the way, then all at the second, and so on."""
    return torch.addcmul(start, shares.to(move).view(-1, *[1] * move.ndim), move).flatten(0, 1)


def _slopes(
    past: Past, point: list[dict[str, Tensor]], copies: int = 1
) -> Float[Tensor, "row lag entry"]:
    """The gradient where each lag's frame has these parts, for some copies of the rows."""
    among = past.every.repeat(copies)

    def measure(point: list[dict[str, Tensor]]) -> Float[Tensor, " row"]:
        pairs = zip(point, past.frames, strict=True)
        frames = [with_leaves(Inputs(frame), parts, among).obs for parts, frame in pairs]
        return past.target(past.memories(frames, copies=copies)[0], frames[0], among)

    found = value_and_gradient(measure, point)[1]
    return _flat(
        tree.map_leaves(lambda x, g: torch.zeros_like(x) if g is None else g, point, found)
    )


def _flat(frames: list[Tree]) -> Float[Tensor, "row lag entry"]:
    flat = [torch.cat([x.reshape(len(x), -1) for x in tree.leaves(each)], 1) for each in frames]
    return torch.stack(flat, 1)
