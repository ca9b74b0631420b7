"""Pairs of episodes that are alike except in one concept, for tracing through time."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.patching.pairs import concept_values
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.rollout import Rollout

CANDIDATES = 256


def stretches(rollout: Rollout) -> tuple[Int[Tensor, " stretch"], Int[Tensor, " stretch"]]:
    """The first row and the length of each run of consecutive steps of one episode."""
    goes_on = (rollout.episode.diff() == 0) & (rollout.step.diff() == 1)
    edges = torch.cat([torch.tensor([0]), (~goes_on).nonzero()[:, 0] + 1])
    return edges, edges.diff(append=torch.tensor([len(rollout)]))


def episodes_by_concept(
    rollout: Rollout, concept: Any, pairs: int = 32, *, steps: int | None = None, seed: int = 0
) -> tuple[Rollout, Rollout]:
    """Up to `pairs` random episodes, each with the most alike one in which a concept is higher.

    Returns `(clean, corrupt)`, with the concept higher in `clean` by a standard deviation or more.
    Each pair ends at the first step at which the agent prefers different actions in the two, and is
    matched on its observations until then. No episode is used twice.

    `concept` is a name in `rollout.concepts`, or one number for each step. It must not change within
    an episode, except to NaN. With `steps`, every pair ends after that many instead, whatever the
    agent does. Pairs may differ in more than the concept.
    """
    require_positive(pairs=pairs, steps=steps)
    values = concept_values(rollout, concept)
    order = time_order(rollout.episode, rollout.step)
    rollout = rollout[order]
    starts, lengths = stretches(rollout)
    levels = torch.stack([_level(each) for each in values[order].split(lengths.tolist())])
    drawn = torch.randperm(len(starts), generator=torch.Generator().manual_seed(seed))
    drawn = drawn[~levels[drawn].isnan()][: max(CANDIDATES, 4 * pairs)]
    starts, lengths, levels = starts[drawn], lengths[drawn], levels[drawn]
    higher = levels - levels[:, None]
    if not (higher > 0).any():
        raise NotApplicableError("No two episodes differ in the concept, so nothing pairs up.")
    distance, span = _compare(rollout, starts, lengths, higher >= levels.std(), steps)
    matched = _match(distance, pairs)
    if not matched:
        what = "lead to different actions" if steps is None else f"both last {steps} steps"
        raise NotApplicableError(f"No two episodes that differ in the concept {what}. See steps=.")
    rows = [starts[[high, low], None] + torch.arange(int(span[low, high])) for low, high in matched]
    clean, corrupt = torch.cat(rows, dim=1)
    return rollout[clean], rollout[corrupt]


def _level(values: Float[Tensor, " step"]) -> Float[Tensor, ""]:
    known = values[~values.isnan()].unique()
    if len(known) > 1:
        raise ValueError(
            f"The concept takes {len(known)} values within one episode, and pairing episodes needs "
            "one. Give its value at the step that matters, and NaN at the others."
        )
    return known[0] if len(known) else values[0]


def _compare(
    rollout: Rollout,
    starts: Int[Tensor, " episode"],
    lengths: Int[Tensor, " episode"],
    allowed: Bool[Tensor, "corrupt clean"],
    steps: int | None,
) -> tuple[Float[Tensor, "corrupt clean"], Int[Tensor, "corrupt clean"]]:
    """Each pair's mean distance and its length, reading one step of all episodes at a time."""
    total, span = torch.zeros(allowed.shape), torch.zeros(allowed.shape, dtype=torch.long)
    for step in range(int(lengths.max())):
        running = lengths > step
        undecided = allowed & (span == 0) & running & running[:, None]
        if not undecided.any():
            break
        now = rollout[starts + (lengths - 1).clamp_max(step)]
        seen = torch.cat([x.reshape(len(x), -1).float() for x in tree.leaves(now.obs)], dim=1)
        total += undecided * torch.cdist(seen, seen, p=1)
        span[undecided & (_disagree(now) if steps is None else step + 1 == steps)] = step + 1
    return (total / span).masked_fill(span == 0, torch.inf), span


def _disagree(now: Rollout) -> Bool[Tensor, "corrupt clean"]:
    scores = now.outputs.scores
    actions = (now.actions if scores is None else scores.argmax(-1)).reshape(len(now), -1)
    if actions.is_floating_point():
        raise ValueError(
            "Continuous actions differ at every step. Say where pairs end with steps=."
        )
    return (actions != actions[:, None]).any(-1)


def _match(distance: Float[Tensor, "corrupt clean"], pairs: int) -> list[tuple[int, int]]:
    """Episodes choose in their random order. Taking the closest pairs first would favour one kind."""
    matched: list[tuple[int, int]] = []
    for corrupt, row in enumerate(distance):
        if len(matched) < pairs and row.isfinite().any():
            both = [corrupt, int(row.argmin())]
            matched.append((both[0], both[1]))
            distance[both], distance[:, both] = torch.inf, torch.inf
    return matched
