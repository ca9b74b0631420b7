"""Splitting a centralized critic's value among teammates."""

from typing import Any

import torch

from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.teams.credit import methods
from mechrl.teams.credit.baselines import Reference, reference_for
from mechrl.teams.credit.masks import PARTS, Masks, masks_for
from mechrl.teams.credit.methods import Split
from mechrl.teams.credit.result import Credit, InteractionMap, played_as
from mechrl.teams.credit.subject import Shows, Subject, subject_of

SHAPLEY = {"shapley": "auto", "exact": "exact", "sampled": "sampled"}
WITHOUT_BASELINE = ("gradient", "lrp")
BY_ENTRY = ("integrated_gradients", *WITHOUT_BASELINE)
METHODS = (*SHAPLEY, "leave_one_out", *BY_ENTRY)
WAYS_WITH_PARTS = ("together", "apart", *PARTS)


def attribute(
    critic: Any,
    obs: Any,
    actions: Any = None,
    *,
    state: Any = None,
    baseline: Any = None,
    background: Any = None,
    method: str = "shapley",
    parts: str = "together",
    mask: str = "slice",
    shows: Shows | None = None,
    interactions: bool = False,
    critic_of: str | None = None,
    episode: Any = None,
    draws: int | None = None,
    samples: int | None = None,
    steps: int = 32,
    seed: int = 0,
) -> Credit:
    """Each teammate's share of the critic's value in each state.

    This explains the critic, which may be wrong about the team: `teams.return_shares` asks the
    environment. Against the team's own rollouts a teammate's credit averages zero, so there read
    single steps. For who contributes, pass baseline="noop".

    `critic` is a Team, with `rollout[rows]` as `obs`, or a function `critic(obs, actions) ->
    [batch]` of dicts by teammate. `actions` is None for a state-value critic. Bare observations
    need `episode`, each row's, for intervals, and `state` if a Team's critic has memory. Where each
    teammate has a critic, `critic_of` picks one; the default is their mean.

    `baseline` replaces a teammate that is left out. It is `(obs, actions)` with one row or one for
    each state, where None holds that part; or "mean", "zeros", "noop" or "policy". `background` is
    `(obs, actions)` or a rollout to average over instead, in all of its rows or in `draws` of them.
    The default is 64 rows of the team's own rollout.

    `method` is "shapley" (exact up to 10 players, then sampled), "exact", "sampled" (`samples`
    random orders, each with its reverse; 32 by default), "leave_one_out", "integrated_gradients"
    (at `steps` points), "gradient" (its length) or "lrp". `interactions` adds each pair's Shapley
    interaction index.

    `parts` is "together"; "apart", where a teammate's observation and action are two players; or
    "obs" or "actions", which hold the other as it is. `mask="slice"` replaces a teammate's own
    inputs, and "entity" also the entries that describe it in the others' observations. `shows`
    lists those, as `{teammate: {observer or "state": indices}}`; a Team has its own.
    """
    if method not in METHODS:
        raise UnknownNameError("method", method, METHODS)
    if parts not in WAYS_WITH_PARTS:
        raise UnknownNameError("choice of parts", parts, WAYS_WITH_PARTS)
    require_positive(steps=steps)
    if method in WITHOUT_BASELINE and (baseline is not None or background is not None):
        raise ValueError(f"method={method!r} has no baseline. 'integrated_gradients' takes one.")
    if interactions and method not in SHAPLEY:
        raise ValueError(f"interactions=True goes with Shapley values, not with method={method!r}.")
    subject = subject_of(critic, obs, actions, state, critic_of, shows, episode)
    reference = None
    if method not in WITHOUT_BASELINE:
        reference = reference_for(subject, baseline, background, draws, seed)
    chosen = _chosen_parts(subject, reference, parts)
    groups = [[part] for part in chosen] if parts == "apart" or method in BY_ENTRY else [chosen]
    masks = masks_for(subject, groups, mask)
    with subject.borrowed():
        split = _split(method, subject, reference, masks, samples, steps, seed)
        subject.require_repeatable(split.value)
    settings = {
        "method": ("sampled" if split.samples else "exact") if method in SHAPLEY else method,
        "baseline": reference and reference.name,
        "averages_zero": bool(reference and reference.is_own),
        "of": " and ".join(chosen).replace("obs", "observations"),
        "mask": mask,
        "critic_of": critic_of,
        "seed": seed,
        "played": None if subject.rollout is None else played_as(subject.rollout.settings),
    }
    pairs = None
    if interactions and reference:
        masks, how = masks_for(subject, [chosen], mask), SHAPLEY[method]
        with subject.borrowed():
            found = methods.shapley(subject, reference, masks, how, samples, seed, pairs=True)
        named = settings | {"method": "Shapley interaction"}
        pairs = InteractionMap(subject.names, found.values.float(), subject.episode, settings=named)
    return _credit(subject, split, groups, pairs, settings)


def _chosen_parts(subject: Subject, reference: Reference | None, parts: str) -> list[str]:
    read = [part for part in PARTS if part in subject.layout]
    if parts in PARTS and parts not in read:
        raise ValueError(
            "parts='actions' needs a critic that reads actions, and this one has none."
        )
    if parts in PARTS:
        return [parts]
    return [part for part in read if reference is None or part in reference.parts]


def _split(
    method: str,
    subject: Subject,
    reference: Reference | None,
    masks: Masks,
    samples: int | None,
    steps: int,
    seed: int,
) -> Split:
    if reference is None:
        explain = methods.relevance if method == "lrp" else methods.squared_gradients
        return explain(subject, masks)
    if method == "leave_one_out":
        return methods.leave_one_out(subject, reference, masks)
    if method == "integrated_gradients":
        return methods.integrated_gradients(subject, reference, masks, steps)
    return methods.shapley(subject, reference, masks, SHAPLEY[method], samples, seed)


def _credit(
    subject: Subject,
    split: Split,
    groups: list[list[str]],
    pairs: InteractionMap | None,
    settings: dict[str, Any],
) -> Credit:
    is_double = any(leaf.dtype == torch.double for leaf in subject.point.values())
    dtype = torch.double if is_double else torch.float

    def by_group(players: torch.Tensor) -> torch.Tensor:
        return players.unflatten(-1, (len(groups), -1)).movedim(-2, 0).to(dtype)

    each = by_group(split.values)
    each = each if subject.dead is None else each.masked_fill(subject.dead.cpu(), 0)
    values = each.sum(0)
    if settings["method"] == "gradient":
        values, each = values.sqrt(), each.sqrt()
    return Credit(
        subject.names,
        values,
        split.value.to(dtype),
        None if split.baseline_value is None else split.baseline_value.to(dtype),
        # Standard errors add up to a bound, whatever the two parts' correlation.
        errors=torch.zeros_like(values) if split.errors is None else by_group(split.errors).sum(0),
        samples=split.samples,
        parts={group[0]: x for group, x in zip(groups, each, strict=True) if len(group) == 1},
        luck=None if split.luck is None else by_group(split.luck).sum(0),
        episode=subject.episode,
        step=subject.step,
        interactions=pairs,
        settings=settings,
    )
