"""The outcome of a hypothesis test, and the rules that give its verdict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.saliency.faithfulness.maps import by_episode

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Verdict: TypeAlias = Literal["supported", "refuted", "inconclusive"]
SIGNS = {"rises": 1, "falls": -1}
# With fewer, an interval can have no width only because nothing has happened yet.
FEWEST_EPISODES = 8
# An effect in one state of twenty shows in none of this many less than 5% of the time.
FEWEST_UNMOVED_STATES = 59


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Result):
    """Behaviour, and saliency on the concept, in each branch from each saved state.

    `behaviour` goes by branch: "untouched", "changed", "sham" and "unnoticed". So does `saliency`,
    the map's mean size in the concept's box over its mean size everywhere: 1 is no more than an
    average location, and NaN is out of sight. `margin` is the largest effect on behaviour that counts
    as none. `.verdict` is "supported", "refuted" or "inconclusive", and `.reason` says why.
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
        if flaw := self._flaw():
            return "inconclusive", f"{moves}, but {flaw}"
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
        if not (self.behaviour["sham"] - self.behaviour["untouched"]).nan_to_num().any():
            return "supported", f"{moves}, beyond both controls, of which the sham moved nothing."
        return "supported", f"{moves}, beyond both controls."

    def _flaw(self) -> str | None:
        """Why these branches can say nothing of the claim, either way."""
        shows, concept = self.settings["shows"], self.settings["concept"]
        # A claim that saliency rises or falls may be about a change to something else.
        if shows == "elsewhere" and self.settings["expect_saliency"] not in SIGNS:
            return f"the change shows only outside the box of {concept}, so it is no test of that."
        if shows == "nowhere" and self.settings["behaviour"] in ("policy", "value"):
            return (
                "the agent has not seen the change at its first decision. Raise settle=, or "
                "measure something later."
            )
        moved = self.values[~self.values.isnan()]
        if not moved.any() and len(moved) < FEWEST_UNMOVED_STATES:
            return (
                f"it takes {FEWEST_UNMOVED_STATES} states to rule out an effect in a few of them."
            )
        return None

    def _judge_saliency(self) -> tuple[Verdict, str]:
        before, after = (
            by_episode(self.saliency[x], self.episode) for x in ("untouched", "changed")
        )
        expected, present = (
            self.settings["expect_saliency"],
            after if self.settings["added"] else before,
        )
        said = (
            f"Saliency on the concept is {before.mean:.3g} times the average, then {after.mean:.3g}"
        )
        if expected is None:
            return "supported", said + (
                "." if present.low > 1 else ": the map does not single it out."
            )
        if expected in SIGNS:
            effect, sham, sign = (
                self.effect("saliency"),
                self.effect("saliency", "sham"),
                SIGNS[expected],
            )
            fails = _is_beyond(effect, -sign) or effect.low == effect.high == 0
            holds = _is_beyond(effect, sign) and _is_beyond(sham, sign)
        else:
            levels = [present] if expected == "high" else [before, after]
            fails, holds = any(x.high < 1 for x in levels), all(x.low > 1 for x in levels)
        if fails:
            return "refuted", f"{said}, against the prediction."
        return (
            ("supported", f"{said}.") if holds else ("inconclusive", f"{said}, which is not sure.")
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

        from mechrl.saliency.faithfulness.charts import intervals_chart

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


def _is_beyond(estimate: Estimate, sign: int) -> bool:
    return estimate.low > 0 if sign > 0 else estimate.high < 0
