"""Testing a claim that was read off a saliency map, after Atrey, Clary and Jensen (2020)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.counterfactuals.branches import Behaviour, Branch, Branches, policy_distance
from mechrl.counterfactuals.branching import branch
from mechrl.counterfactuals.changes import Change
from mechrl.rollouts.environments import Env, EnvSource
from mechrl.saliency.faithfulness import Method, by_episode, explain, method_name, resolved
from mechrl.saliency.pointing import covered

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Verdict: TypeAlias = Literal["supported", "refuted", "inconclusive"]
SIGNS = {"rises": 1, "falls": -1}
# An effect is negligible below this share of the behaviour's spread, or this much moved probability.
SMALL_SHARE, SMALL_POLICY_DISTANCE = 0.2, 0.05
# With fewer, an interval can have no width only because nothing has happened yet.
FEWEST_EPISODES = 8


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Result):
    """Behaviour, and saliency on the concept, in each branch from each saved state.

    Attributes:
        behaviour: By branch: "untouched", "changed", "sham" and "unnoticed".
        saliency: By branch, the map's mean size in the concept's box over its mean size everywhere.
            So 1 is no more than an average location. It is NaN where the concept is out of sight.
        margin: The largest effect on behaviour that counts as none.
    """

    behaviour: Mapping[str, Float[Tensor, " state"]]
    saliency: Mapping[str, Float[Tensor, " state"]]
    episode: Int[Tensor, " state"]
    margin: float

    @property
    def values(self) -> Float[Tensor, " state"]:
        """The change's effect on behaviour in each state."""
        return self.behaviour["changed"] - self.behaviour["untouched"]

    def effect(
        self, on: str = "behaviour", against: str = "untouched", of: str = "changed"
    ) -> Estimate:
        """The paired difference in "behaviour" or "saliency" between two branches."""
        if on not in ("behaviour", "saliency"):
            raise UnknownNameError("quantity", on, ("behaviour", "saliency"))
        arms = getattr(self, on)
        for arm in {against, of} - set(arms):
            raise UnknownNameError("branch", arm, arms)
        return by_episode(arms[of] - arms[against], self.episode)

    @property
    def verdict(self) -> Verdict:
        return self._judge()[0]

    @property
    def reason(self) -> str:
        return self._judge()[1]

    def _judge(self) -> tuple[Verdict, str]:
        episodes = len(self.episode[~self.values.isnan()].unique())
        if episodes < FEWEST_EPISODES:
            return (
                "inconclusive",
                f"It takes {FEWEST_EPISODES} episodes, and {episodes} had a result.",
            )
        parts = self._judge_behaviour(), self._judge_saliency()
        verdicts = {verdict for verdict, _ in parts}
        order: tuple[Verdict, ...] = ("refuted", "inconclusive", "supported")
        return next(x for x in order if x in verdicts), " ".join(reason for _, reason in parts)

    def _judge_behaviour(self) -> tuple[Verdict, str]:
        effect, expected = self.effect(), self.settings["expect"]
        sign = SIGNS.get(expected, 1 if effect.mean >= 0 else -1)
        least, most = sorted([sign * effect.low, sign * effect.high])
        moves = f"The behaviour moves by {effect}"
        if expected and most < 0:
            return "refuted", f"{moves}, against the prediction."
        if most <= self.margin and (expected or least >= -self.margin):
            return "refuted", f"{moves}, which rules out an effect above {self.margin:.3g}."
        if least <= 0 or abs(effect.mean) < self.margin:
            return "inconclusive", f"{moves}, which may or may not be an effect. Add episodes."
        if not _is_beyond(self.effect(against="sham"), sign):
            return "inconclusive", f"{moves}, but not surely more than under the sham."
        if not _is_beyond(self.effect(against="unnoticed"), sign):
            return (
                "inconclusive",
                f"{moves}, but as much when the agent does not notice the change.",
            )
        return "supported", f"{moves}, beyond both controls."

    def _judge_saliency(self) -> tuple[Verdict, str]:
        before, after = (
            by_episode(self.saliency[x], self.episode) for x in ("untouched", "changed")
        )
        expected, effect = self.settings["expect_saliency"], self.effect("saliency")
        said = (
            f"Saliency on the concept is {before.mean:.3g} times the average, then {after.mean:.3g}"
        )
        if expected in SIGNS:
            if _is_beyond(effect, -SIGNS[expected]) or effect.low == effect.high == 0:
                return "refuted", f"{said}, against the prediction."
            sham = self.effect("saliency", "sham")
            holds = _is_beyond(effect, SIGNS[expected]) and _is_beyond(sham, SIGNS[expected])
        elif expected == "follows":
            if after.high < 1:
                return "refuted", f"{said}, so it does not follow."
            holds = before.low > 1 and after.low > 1
        else:
            holds = before.low > 1 or after.low > 1
        lacks = f"show that it {expected}" if expected else "single it out"
        return (
            ("supported", f"{said}.")
            if holds
            else ("inconclusive", f"{said}, which does not {lacks}.")
        )

    def to_frame(self) -> "pd.DataFrame":
        """Each branch's mean, and its paired change from the untouched one with an interval."""
        import pandas as pd

        return pd.DataFrame(
            {"quantity": on, "branch": arm, "mean": float(values.nanmean())}
            | dict(zip(("change", "low", "high"), self.effect(on, of=arm), strict=True))
            for on in ("behaviour", "saliency")
            for arm, values in getattr(self, on).items()
        )

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        from mechrl.saliency.score_charts import intervals_chart

        frame, settings = self.to_frame().query("branch != 'untouched'"), self.settings
        titles = {
            "behaviour": f"Change in behaviour ({settings['behaviour']})",
            "saliency": f"Change in saliency on {settings['concept']} ({settings['method']})",
        }
        panels = [
            intervals_chart(
                part.assign(mean=part["change"]), "branch", titles[on], ["sham", "unnoticed"]
            )
            for on, part in frame.groupby("quantity")
        ]
        return alt.hconcat(*panels, title=f"{settings['change']}: {self.verdict}")

    def __repr__(self) -> str:
        table = super().__repr__().partition("\n")[2]
        counts = f"{len(self.episode)} states in {len(self.episode.unique())} episodes"
        return f"{self.settings['change']}: {self.verdict}, on {counts}\n{self.reason}\n{table}"


def hypothesis(
    agent: Agent,
    env: EnvSource = None,
    *,
    concept: str | Callable[[Env], Any],
    change: Change | Callable[..., Any],
    behaviour: Behaviour,
    method: Method = "gradient",
    expect: Literal["rises", "falls"] | None = None,
    expect_saliency: Literal["rises", "falls", "follows"] | None = None,
    margin: float | None = None,
    **options: Any,
) -> HypothesisTest:
    """Test the claim that the agent behaves as it does because of a concept that its map shows.

    It branches from many saved states, with `options` as in `branch`, and calls `judge`.

    Args:
        concept: An object's name, or a function of the environment that gives a box.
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
    expect_saliency: Literal["rises", "falls", "follows"] | None = None,
    margin: float | None = None,
) -> HypothesisTest:
    """Test a claim on branches that have been played.

    Args:
        behaviour: "policy", "value", "return", a concept's name for its mean over a branch, or a
            function from a `Branch` to one number for each state.
        expect: Which way the behaviour should move. By default, either.
        expect_saliency: What saliency on the concept should do. By default it need only be high.
        margin: The largest effect that counts as none. The default is a fifth of the behaviour's
            standard deviation over the untouched states, and 0.05 for "policy".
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
    for given, known in ((expect, [*SIGNS]), (saliency, [*SIGNS, "follows"])):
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
        raise UnknownNameError(
            "behaviour", behaviour, [*named, *arm.concepts], "A function works too."
        )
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
        raise UnknownNameError("object", concept, known, remedy)
    absent = torch.full((len(branches), 4), torch.nan)
    found = {name: boxes.get(concept, absent) for name, boxes in arms.items()}
    either = found["untouched"].where(~found["untouched"].isnan(), found["changed"])
    if either.isnan().all():
        raise NotApplicableError(f"The agent sees {concept} in none of these states.")
    return {name: box.where(~box.isnan(), either) for name, box in found.items()}


def _saliency_on(box: Tensor, method: Method, agent: Agent, arm: Branch) -> Float[Tensor, " state"]:
    sizes = explain(method, agent, arm.first, arm.boxes).abs()
    inside = covered(box, sizes)
    mean = sizes.mean((1, 2)).clamp_min(torch.finfo(sizes.dtype).tiny)
    return ((sizes * inside).sum((1, 2)) / inside.sum((1, 2)) / mean).float()


def _is_beyond(estimate: Estimate, sign: int) -> bool:
    return estimate.low > 0 if sign > 0 else estimate.high < 0
