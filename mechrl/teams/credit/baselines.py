"""What stands in for a teammate that is left out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.inputs import as_tensor
from mechrl.rollouts.joint import choices
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.team_env import ACTIVE, MASK, STATE
from mechrl.teams.absence import no_op
from mechrl.teams.credit.subject import Leaves, Subject, flatten
from mechrl.teams.members import dead_in
from mechrl.teams.team import Team

NAMED = ("background", "mean", "zeros", "noop", "policy")
DRAWS, FEWEST_STATES, STEPS_RECORDED = 64, 16, 1000


@dataclass(frozen=True, eq=False)
class Reference:
    """`picks` gives the rows of `leaves` that each state is compared with, and credit is the mean.

    `is_sample` says that all states share one random draw, whose luck then never averages out.
    `is_own` says that the rows come from the same play as the states, so credit averages zero.
    """

    name: str
    leaves: Leaves
    picks: Int[Tensor, "#state draw"]
    is_sample: bool = False
    is_own: bool = False

    @property
    def draws(self) -> int:
        return self.picks.shape[1]

    @property
    def parts(self) -> set[str]:
        return {"actions" if name.startswith("actions.") else "obs" for name in self.leaves}

    def require(self, names: Collection[str]) -> None:
        if missing := [name for name in names if name not in self.leaves]:
            raise ValueError(
                f"The baseline ({self.name}) has nothing for {', '.join(missing)}. Give it for every "
                "teammate, or explain one part alone with parts='obs' or parts='actions'."
            )


def reference_for(
    subject: Subject, baseline: Any, background: Any, draws: int | None, seed: int
) -> Reference:
    require_positive(draws=draws)
    if baseline is not None and background is not None:
        raise ValueError(
            "Pass baseline= (one row, or one for each state) or background=, not both."
        )
    if background is not None:
        leaves = (
            _among_the_playing(subject, background, seed)
            if isinstance(background, Rollout) and subject.team is not None
            else _given(subject, background, "background")
        )
        return _drawn(leaves, draws or _rows(leaves), seed, "the background given")
    if baseline is not None and not isinstance(baseline, str):
        return _paired(subject, _given(subject, baseline, "baseline"))
    if baseline in (None, "background"):
        leaves, source = _own_states(subject, seed)
        return replace(_drawn(leaves, draws or DRAWS, seed, source), is_own=True)
    if baseline == "mean":
        leaves, source = _own_states(subject, seed)
        return _one_row(f"the mean of {source}", _means(leaves))
    if baseline == "zeros":
        return _one_row("zeros", {n: torch.zeros_like(x[:1]) for n, x in subject.point.items()})
    if baseline not in NAMED:
        raise UnknownNameError("baseline", baseline, NAMED, "(obs, actions) works too.")
    if "actions" not in subject.layout:
        raise NotApplicableError(
            f"baseline={baseline!r} replaces actions, and this critic reads none. Leave it out, or "
            "idle teammates in the environment with teams.return_shares."
        )
    if subject.team is None:
        raise ValueError(
            f"baseline={baseline!r} needs a Team. With a bare critic, pass those actions yourself: "
            "baseline=(None, actions)."
        )
    return _no_op(subject) if baseline == "noop" else _own_policy(subject, draws or DRAWS, seed)


def has_no_op(team: Team, rollout: Rollout) -> bool:
    """Whether baseline="noop" applies: the critic reads actions, and idling is always legal."""
    return team.critic().reads_actions and not _may_not_idle(team, rollout)


def _may_not_idle(team: Team, rollout: Rollout) -> list[str]:
    masks = rollout.obs.get(MASK, {})
    firsts = {name: np.cumsum([0, *choices(team.spaces[name])[:-1]]) for name in masks}
    return [name for name, mask in masks.items() if not mask[:, firsts[name]].all()]


def _no_op(subject: Subject) -> Reference:
    assert subject.team is not None
    if subject.rollout is not None and (barred := _may_not_idle(subject.team, subject.rollout)):
        raise NotApplicableError(
            f"The action mask forbids action 0 for {', '.join(barred)} in some of these states, so "
            "the critic has not learned its worth there. Name the idle action with "
            "baseline=(None, {teammate: action})."
        )
    actions = {name: no_op(space)[None] for name, space in subject.team.spaces.items()}
    return _one_row("no-op actions", _as_read(subject, actions))


def _own_policy(subject: Subject, draws: int, seed: int) -> Reference:
    team, states = subject.team, len(subject)
    assert team is not None
    if subject.rollout is None:
        raise ValueError(
            "baseline='policy' needs rollout[rows], to ask the teammates what they would do."
        )
    draws = 1 if team.act == "greedy" else draws
    output, generators = team(subject.rollout), [np.random.default_rng(seed)] * states
    actions = torch.cat([as_tensor(team.choose(output, generators)) for _ in range(draws)])
    name = "each teammate's own policy" + (f", {draws} draws" if draws > 1 else "")
    picks = torch.arange(states * draws).view(draws, states).T
    return Reference(name, _as_read(subject, team.split(actions)), picks)


def _as_read(subject: Subject, actions: Mapping[str, Any]) -> Leaves:
    """Actions in the form in which the team's critic reads them."""
    rows = [0] * tree.row_count(actions)
    first = subject.nested(tree.take(subject.point, rows))
    # Whose turn it is in the first state says nothing of the others.
    obs = {key: part for key, part in first["obs"].items() if key != ACTIVE}
    read = subject.critic.tree(obs, actions, first.get("memory"))
    return flatten({"actions": read["actions"]})


def _own_states(subject: Subject, seed: int) -> tuple[Leaves, str]:
    if subject.team is None:
        if len(subject) < FEWEST_STATES:
            raise ValueError(
                f"{len(subject)} states are too few to be their own background. Pass background=(obs, "
                "actions) from the team's rollouts, or a baseline=."
            )
        return subject.point, "the states explained"
    if subject.rollout is not None:
        rollout = subject.rollout.whole
    else:
        from mechrl.rollouts.recording import record

        rollout = record(subject.team, steps=STEPS_RECORDED, sites=[], seed=seed)
    return _among_the_playing(subject, rollout, seed), "the team's rollout"


def _among_the_playing(subject: Subject, rollout: Rollout, seed: int) -> Leaves:
    """The rollout's rows, with a dead teammate's inputs and a waiting one's action drawn again.

    Otherwise whoever dies or waits most would be credited just for being there, and nobody else.
    """
    inputs = subject.critic.inputs(rollout).obs
    leaves, acts = flatten(inputs), inputs["obs"][ACTIVE].bool().cpu()
    if acts.all():
        return leaves
    dead, generator = dead_in(inputs["obs"], subject.keys), torch.Generator().manual_seed(seed)
    assert dead is not None
    for place, key in enumerate(subject.keys):
        living = _redrawn(torch.arange(len(acts)), ~dead[:, place].cpu(), generator)
        acting = _redrawn(living, acts[:, place], generator)
        for branch, by_teammate in subject.layout.items():
            for name in tree.leaves(by_teammate.get(key)):
                leaves[name] = leaves[name][acting if branch == "actions" else living]
        name, entries = subject.layout["obs"].get(STATE), subject.shows.get(key, {}).get(STATE)
        if isinstance(name, str) and entries is not None:
            state = leaves[name].reshape(len(acts), -1).clone()
            state[:, entries] = state[living][:, entries]
            leaves[name] = state.view(leaves[name].shape)
    return leaves


def _redrawn(rows: Tensor, is_good: Tensor, generator: torch.Generator) -> Int[Tensor, " row"]:
    good = is_good.nonzero()[:, 0]
    if not len(good):
        return rows
    return rows.where(
        is_good[rows], good[torch.randint(len(good), rows.shape, generator=generator)]
    )


def _given(subject: Subject, given: Any, what: str) -> Leaves:
    if isinstance(given, Rollout):
        if subject.team is None:
            raise TypeError(f"With a bare critic, {what}= is (obs, actions) and not a rollout.")
        return flatten(subject.critic.inputs(given).obs)
    if isinstance(given, Mapping) and "actions" not in subject.layout:
        given = (given, None)
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or not all(isinstance(x, Mapping | None) for x in given) or not any(given):
        raise TypeError(f"{what}= is (obs, actions), each a dict by teammate or None to hold it.")
    obs, actions = given
    leaves = flatten({"obs": obs})
    if actions is not None and subject.team is not None and "actions" in subject.layout:
        space = subject.team.spaces
        batched = {n: as_tensor(x) for n, x in actions.items()}
        batched = {
            n: x[None] if x.ndim == len(space[n].shape or ()) else x for n, x in batched.items()
        }
        leaves |= _as_read(subject, batched)
    else:
        leaves |= flatten({"actions": actions})
    known = {name: x for name, x in leaves.items() if name in subject.point}
    leaves = {name: _like(name, x, subject.point[name], what) for name, x in known.items()}
    counts = {len(x) for x in leaves.values()}
    if len(counts - {1}) > 1 or 0 in counts or not counts:
        raise ValueError(
            f"{what}= needs the keys {subject.names}, all with the same rows, but has "
            f"{ {name: len(x) for name, x in leaves.items()} }."
        )
    return {name: x.expand(max(counts), *x.shape[1:]) for name, x in leaves.items()}


def _like(name: str, given: Any, leaf: Tensor, what: str) -> Tensor:
    rows = as_tensor(given).detach().to(leaf.device)
    rows = rows[None] if rows.shape == leaf.shape[1:] else rows
    if rows.shape[1:] != leaf.shape[1:] or not rows.ndim:
        raise ValueError(
            f"In {what}=, {name} has shape {tuple(rows.shape)}, but its rows need the shape "
            f"{tuple(leaf.shape[1:])}."
        )
    if not leaf.is_floating_point() and not torch.equal(rows.to(leaf.dtype).to(rows.dtype), rows):
        raise ValueError(f"{name} holds whole numbers, and {what}= has fractions there.")
    return rows.to(leaf.dtype)


def _paired(subject: Subject, leaves: Leaves) -> Reference:
    rows = _rows(leaves)
    if rows not in (1, len(subject)):
        raise ValueError(
            f"baseline= needs one row, or one for each of the {len(subject)} states, but has {rows}. "
            "To average over a set of rows, pass it as background=."
        )
    name = "the row given" if rows == 1 else "the rows given, one for each state"
    return Reference(name, leaves, torch.arange(rows)[:, None])


def _drawn(leaves: Leaves, draws: int, seed: int, source: str) -> Reference:
    rows = _rows(leaves)
    if draws >= rows:
        return Reference(f"all {rows:,} rows of {source}", leaves, torch.arange(rows)[None])
    picks = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:draws]
    name = f"{draws:,} rows drawn from {source}"
    return Reference(name, tree.take(leaves, picks), torch.arange(draws)[None], is_sample=True)


def _one_row(name: str, leaves: Leaves) -> Reference:
    return Reference(name, leaves, torch.zeros(1, 1, dtype=torch.long))


def _means(leaves: Leaves) -> Leaves:
    """Whole numbers may be codes, whose mean means nothing, so they take their commonest value."""
    return {
        name: x.mean(0, keepdim=True)
        if x.is_floating_point()
        else x.long().mode(0).values[None].to(x)
        for name, x in leaves.items()
    }


def _rows(leaves: Leaves) -> int:
    return len(next(iter(leaves.values())))
