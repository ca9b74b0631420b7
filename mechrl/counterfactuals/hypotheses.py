"""Testing a claim that was read off a saliency map, after Atrey, Clary and Jensen (2020)."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.core.layout import as_planes
from mechrl.counterfactuals.branches import Behaviour, Branch, Branches, policy_distance
from mechrl.counterfactuals.branching import BranchOptions, branch
from mechrl.counterfactuals.changes import Change
from mechrl.counterfactuals.verdicts import SIGNS, HypothesisTest
from mechrl.rollouts.environments import Env, EnvSource
from mechrl.saliency.faithfulness.maps import Method, explain, method_name, resolved
from mechrl.saliency.faithfulness.pointing import covered
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question

SaliencyPrediction: TypeAlias = Literal["high", "follows", "rises", "falls"]
# An effect is negligible below this share of the behaviour's spread, or this much moved probability.
SMALL_SHARE, SMALL_POLICY_DISTANCE = 0.2, 0.05


def hypothesis(
    agent: Agent,
    env: EnvSource = None,
    *,
    concept: str | Callable[[Env], Any],
    change: Change | Callable[..., Any],
    behaviour: Behaviour,
    method: Method = "gradient",
    expect: Literal["rises", "falls"] | None = None,
    expect_saliency: SaliencyPrediction | None = None,
    margin: float | None = None,
    **options: Unpack[BranchOptions],
) -> HypothesisTest:
    """Test the claim that the agent behaves as it does because of a concept that its map shows.

    It branches from many saved states, with `branch`'s options, and calls `judge`. `concept` is an
    object's name, or a function of the environment that gives a box.
    """
    resolved(method)
    _require_predictions(behaviour, expect, expect_saliency, margin)
    if not isinstance(concept, str):
        if not callable(concept):
            raise TypeError(f"concept= is an object's name or a function, but got {concept!r}.")
        options["objects"] = {**(options.get("objects") or {}), "the concept": concept}
        concept = "the concept"
    if isinstance(behaviour, str) and behaviour in ("policy", "value"):
        options.setdefault("steps", 1)
    branches = branch(agent, change, env, **options)
    return judge(
        branches,
        concept=concept,
        behaviour=behaviour,
        method=method,
        expect=expect,
        expect_saliency=expect_saliency,
        margin=margin,
    )


def judge(
    branches: Branches,
    *,
    concept: str,
    behaviour: Behaviour,
    method: Method = "gradient",
    expect: Literal["rises", "falls"] | None = None,
    expect_saliency: SaliencyPrediction | None = None,
    margin: float | None = None,
) -> HypothesisTest:
    """Test a claim on branches that have been played.

    `behaviour` is "policy", "value", "return", a concept's name for its mean over a branch, or a
    function from a `Branch` to one number for each state. `expect` says which way it should move; by
    default, either. `margin` is the largest effect that counts as none: by default a fifth of the
    behaviour's standard deviation over the untouched states, and 0.05 for "policy".

    If the claim is also about the map of `method`, `expect_saliency` says what that should do on the
    concept: be above average ("high"), stay so where the concept goes ("follows"), rise or fall.
    A verdict holds for this change and this measure only.
    """
    _require_predictions(behaviour, expect, expect_saliency, margin)
    names = ("untouched", "changed", "sham", "unnoticed")
    arms: dict[str, Branch] = {name: getattr(branches, name) for name in names}
    measured = {name: _measure(behaviour, arm, branches.untouched) for name, arm in arms.items()}
    usual = measured["untouched"][~measured["untouched"].isnan()]
    if margin is None:
        spread = float(usual.std(correction=0)) if len(usual) else 0.0
        margin = SMALL_POLICY_DISTANCE if behaviour == "policy" else SMALL_SHARE * spread
    boxes = _boxes_of(concept, branches)
    saliency = {
        name: _saliency_on(box, method, branches.agent, arms[name]) for name, box in boxes.items()
    }
    settings = {
        **branches.settings,
        "concept": concept,
        "added": bool(branches.untouched.boxes.get(concept, torch.tensor(torch.nan)).isnan().all()),
        "shows": _where_it_shows(branches, boxes),
        "behaviour": method_name(behaviour).replace("lambda", "custom"),
        "method": method_name(method),
        "expect": expect,
        "expect_saliency": expect_saliency,
        "left_out": dict(branches.left_out),
    }
    return HypothesisTest(measured, saliency, branches.episode, margin, settings=settings)


def _require_predictions(behaviour: Any, expect: Any, saliency: Any, margin: float | None) -> None:
    if not isinstance(behaviour, str) and not callable(behaviour):
        raise TypeError(f"behaviour= is a name or a function of a Branch, but got {behaviour!r}.")
    for given, known in ((expect, [*SIGNS]), (saliency, [*SIGNS, "high", "follows"])):
        if given is not None and given not in known:
            raise UnknownNameError("prediction", given, known)
    if behaviour == "policy" and expect == "falls":
        raise ValueError("'policy' is a distance from the untouched policy, so it cannot fall.")
    if margin is not None and not margin >= 0:
        raise ValueError(f"margin= is at least 0, but got {margin!r}.")


def _measure(behaviour: Behaviour, arm: Branch, untouched: Branch) -> Float[Tensor, " state"]:
    named: dict[str, Callable[[], Tensor]] = {
        "policy": lambda: policy_distance(arm, untouched),
        "value": lambda: targets.value(arm.outputs),
        "return": lambda: arm.returns,
    }
    if not isinstance(behaviour, str):
        values = as_tensor(behaviour(arm))
    elif behaviour in named:
        values = named[behaviour]()
    elif behaviour in arm.concepts:
        values = arm.concepts[behaviour].nanmean(1)
    else:
        remedy = "Add a label of your own with concepts=, or pass a function of a Branch."
        raise UnknownNameError("behaviour", behaviour, [*named, *arm.concepts], remedy)
    if values.shape != (len(arm.first),) or values.isinf().any():
        raise ValueError(
            f"A behaviour is one finite number or NaN for each of the {len(arm.first)} states, but got "
            f"shape {tuple(values.shape)} with {int(values.isinf().sum())} infinite."
        )
    return values.detach().cpu().float()


def _boxes_of(concept: str, branches: Branches) -> dict[str, Float[Tensor, "state 4"]]:
    """The concept's box in each branch. Where one has none, it is the place in another."""
    arms = {name: getattr(branches, name).boxes for name in ("untouched", "changed", "sham")}
    known = dict.fromkeys(name for boxes in arms.values() for name in boxes)
    if concept not in known:
        remedy = "A function of the environment that gives a box works too."
        if not known:
            raise NotApplicableError(f"No object can be placed in these observations. {remedy}")
        raise UnknownNameError("object", concept, known, remedy)
    absent = torch.full((len(branches), 4), torch.nan)
    found = {name: boxes.get(concept, absent) for name, boxes in arms.items()}
    either = found["untouched"].where(~found["untouched"].isnan(), found["changed"])
    if either.isnan().all():
        raise NotApplicableError(f"The agent sees {concept} in none of these states.")
    return {name: box.where(~box.isnan(), either) for name, box in found.items()}


def _where_it_shows(branches: Branches, boxes: dict[str, Tensor]) -> str:
    """Where the first decision's input differs: on the "concept", "elsewhere" or "nowhere"."""
    clean, corrupt = branches.pairs
    masker = Masker(Question(branches.agent, clean, None, targets.chosen_action))
    differs = as_planes(clean.read(masker.name) != corrupt.read(masker.name), masker.axes).any(1)
    if (differs & covered(boxes, differs)).any():
        return "concept"
    seen = (tree.leaves((rows.obs, rows.state)) for rows in (clean, corrupt))
    return "nowhere" if all(map(torch.equal, *seen)) else "elsewhere"


def _saliency_on(box: Tensor, method: Method, agent: Agent, arm: Branch) -> Float[Tensor, " state"]:
    sizes = explain(method, agent, arm.first, arm.boxes).abs()
    inside = covered(box, sizes)
    mean = sizes.mean((1, 2)).clamp_min(torch.finfo(sizes.dtype).tiny)
    return ((sizes * inside).sum((1, 2)) / inside.sum((1, 2)) / mean).float()
