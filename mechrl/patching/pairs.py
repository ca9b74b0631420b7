"""Clean and corrupt pairs without handwork: mined from a rollout, or made by an edit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.tree import Tree
from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS
from mechrl.rollouts.rollout import Rollout

CANDIDATES = 1024


def pairs_by_action(rollout: Rollout, pairs: int = 64, *, seed: int = 0) -> tuple[Rollout, Rollout]:
    """Random steps, each with the most alike step at which the agent acts otherwise.

    Returns `(clean, corrupt)`. Continuous actions differ if they are further apart than is typical.
    Each side has its own recurrent state, and differs in more than what decides the action.
    """
    _require_rollout(rollout)
    sample = rollout[_candidates(torch.arange(len(rollout)), pairs, seed)]
    actions = _preferred_actions(sample).reshape(len(sample), -1)
    apart = torch.cdist(actions.double(), actions.double(), p=1)
    differs = apart > (apart.mean() if actions.is_floating_point() else 0)
    if not differs.any():
        raise NotApplicableError("The agent takes the same action throughout, so nothing pairs up.")
    return _nearest(sample, differs, tree.leaves(sample.obs), pairs)


def pairs_by_concept(
    rollout: Rollout,
    concept: Any,
    pairs: int = 64,
    *,
    apart: float | None = None,
    match: str | Sequence[str] | None = None,
    seed: int = 0,
) -> tuple[Rollout, Rollout]:
    """Random steps, each with the step that is most alike except that a concept is higher there.

    Returns `(clean, corrupt)`, with the concept higher in `clean`.

    `concept` is a name in `rollout.concepts`, or one number for each step. It is higher by at least
    `apart`; by default, one standard deviation. `match` names the concepts to be alike in: by default
    all others, or else the observation. Mined pairs differ in more than was asked for.
    """
    values = concept_values(rollout, concept)
    labelled = (~values.isnan()).nonzero()[:, 0]
    rows = _candidates(labelled, pairs, seed)
    higher = values[rows] - values[rows, None]
    differs = (higher > 0) & (higher >= (values[labelled].std() if apart is None else apart))
    if not differs.any():
        raise NotApplicableError("No two steps are that far apart in the concept.")
    if match is None:
        match = [name for name in rollout.concepts if name not in KNOWN_ONLY_AFTERWARDS]
    others = [
        rollout.concepts[name][rows] for name in ([match] if isinstance(match, str) else match)
    ]
    others = [x for x in others if not torch.equal(x.double(), values[rows])]
    return _nearest(rollout[rows], differs, others or tree.leaves(rollout[rows].obs), pairs)


def pairs_by_edit(obs: Any, edit: Callable[[Tree], Tree]) -> tuple[Any, Any]:
    """Observations, or `rollout[rows]`, beside `edit(obs)`, which may change its copy in place.

    Both keep the recurrent state, so they differ in this step's observation alone. A rollout gives
    two rollouts, whose episodes serve for intervals and held-out tests; anything else, two `Inputs`.
    """
    clean = getattr(obs, "inputs", obs)
    clean = clean if isinstance(clean, Inputs) else Inputs(tree.map_leaves(as_tensor, obs))
    copy = tree.map_leaves(lambda leaf: as_tensor(leaf).clone(), clean.obs)
    edited = edit(copy)
    edited = copy if edited is None else edited
    if not isinstance(obs, Rollout):
        return clean, replace(clean, obs=edited)
    extras: dict[str, Any] = {
        name: obs.read(name) for name in obs.columns.keys() & {"step", "mask"}
    }
    return obs, Rollout.from_tensors({}, obs.episode, obs=edited, state=clean.state, **extras)


def concept_values(rollout: Rollout, concept: Any) -> Float[Tensor, " step"]:
    """A concept given by its name in the rollout, or by its numbers."""
    _require_rollout(rollout)
    values = as_tensor(rollout.concepts[concept] if isinstance(concept, str) else concept)
    if values.shape != (len(rollout),):
        raise ValueError(
            f"A concept needs {len(rollout)} numbers, one for each step, but has shape "
            f"{tuple(values.shape)}."
        )
    return values.cpu().double()


def _require_rollout(rollout: Any) -> None:
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"Pairs are mined from a rollout, as mechrl.record gives, but got {type(rollout).__name__}."
        )


def _preferred_actions(sample: Rollout) -> Tensor:
    """Executed actions may differ by exploration noise alone, or be another agent's."""
    outputs, settings = sample.outputs, sample.settings
    if outputs.scores is not None:
        return outputs.scores.argmax(-1)
    was_greedy = settings.get("act") == "greedy" and "replayed_by" not in settings
    return sample.actions if was_greedy or outputs.mean is None else outputs.mean


def _candidates(rows: Tensor, pairs: int, seed: int) -> Tensor:
    require_positive(pairs=pairs)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return rows[order[: max(CANDIDATES, 2 * pairs)]]


def _nearest(
    sample: Rollout, allowed: Bool[Tensor, "corrupt clean"], features: Sequence[Tensor], pairs: int
) -> tuple[Rollout, Rollout]:
    corrupt = allowed.any(1).nonzero()[:pairs, 0]
    distances = torch.zeros(len(corrupt), len(sample))
    for points in map(_on_one_scale, features):
        distances += torch.cdist(points[corrupt], points).square()
    distances = distances.masked_fill(~allowed[corrupt], torch.inf)
    # Where states recur, pairs take turns among the equally near, or all would share a few episodes.
    nearest = distances == distances.amin(1, keepdim=True)
    turn = torch.arange(len(corrupt)) % nearest.sum(1)
    return sample[(nearest.cumsum(1) <= turn[:, None]).sum(1)], sample[corrupt]


def _on_one_scale(values: Tensor) -> Float[Tensor, "step feature"]:
    """A vector's entries count alike, and a missing one is far from all that are present."""
    flat = values.reshape(len(values), -1).float()
    flat = flat - flat.nanmean(0)
    variance = flat.square().nanmean(0) if values.ndim <= 2 else flat.square().nanmean()
    return (flat / variance.sqrt().clamp_min(1e-12)).nan_to_num(nan=10.0) / flat.shape[1] ** 0.5
