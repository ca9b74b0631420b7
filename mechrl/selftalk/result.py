"""The faithfulness of an agent's messages, beside its controls."""

from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import Estimate, jackknife, share_estimate
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# Each measure, and what its control scores.
MEASURES = {
    "correctness": "other episodes' messages",
    "correlational": "other episodes' messages",
    "causal": "rolled back, not told",
    "causal, memory kept": "intact, not told",
}
NO_CHOICE = "(no choice)"


@dataclass(frozen=True, eq=False, repr=False)
class MessageFaithfulness(Result):
    """Shares of trials: the message is true, it names the choice, and an injected one is obeyed.

    `tallies` holds each episode's hits and trials, for the agent and then for the control.
    `responses` counts the choices that followed each injected word, with no choice last. `returns`
    are the intact agent's.
    """

    tallies: Float[Tensor, "measure 2 episode 2"]
    responses: Int[Tensor, "word choice"]
    words: list[str]
    returns: Float[Tensor, " episode"]

    @property
    def values(self) -> Float[Tensor, "measure episode"]:
        """Each episode's share, or NaN if it had no trial."""
        return _share(self.tallies[:, 0])

    @property
    def correctness(self) -> float:
        """How often the whole message is true."""
        return self.estimate("correctness").mean

    @property
    def correlational(self) -> float:
        """How often the agent then chooses what it said."""
        return self.estimate("correlational").mean

    @property
    def causal(self) -> float:
        """How often it chooses a random word that it is told, once its memory is rolled back."""
        return self.estimate("causal").mean

    def estimate(self, measure: str = "causal") -> Estimate:
        """A measure with its interval over episodes."""
        return _bounded(self._tallies(measure)[0])

    def control(self, measure: str = "causal") -> Estimate:
        return _bounded(self._tallies(measure)[1])

    def gain(self, measure: str = "causal") -> Estimate:
        """A measure minus its control, paired by seed."""
        paired = self._tallies(measure).transpose(0, 1)
        return Estimate(*map(float, jackknife(paired, _lead)))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"measure": measure}
            | dict(zip(("score", "low", "high"), self.estimate(measure), strict=True))
            | {"control": self.control(measure).mean}
            | dict(zip(("gain", "gain_low", "gain_high"), self.gain(measure), strict=True))
            | {"trials": int(self._tallies(measure)[0, :, 1].sum())}
            for measure in MEASURES
        )

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        return alt.hconcat(self._scores_chart(), self._responses_chart()).resolve_scale(
            color="independent"
        )

    def _tallies(self, measure: str) -> Float[Tensor, "2 episode 2"]:
        if measure not in MEASURES:
            raise UnknownNameError("measure", measure, MEASURES)
        return self.tallies[list(MEASURES).index(measure)]

    def _scores_chart(self) -> "alt.LayerChart":
        import altair as alt
        import pandas as pd

        from mechrl.core.charts import CONTROL, FINDING

        frame = pd.DataFrame(
            {"measure": measure, "of": side, **read(measure)._asdict()}
            for measure in MEASURES
            for side, read in (("agent", self.estimate), ("control", self.control))
        )
        base = alt.Chart(frame).encode(
            alt.Y("measure:N", title=None, sort=None),
            alt.YOffset("of:N"),
            alt.Color("of:N", title=None, scale=alt.Scale(range=[FINDING, CONTROL])),
        )
        axis = alt.X("mean:Q", title="Share of trials").axis(format="%").scale(domain=[0, 1])
        layers = base.mark_point(filled=True, size=60, opacity=1).encode(axis)
        layers += base.mark_rule(size=2).encode(x="low:Q", x2="high:Q")
        return layers.properties(width=260, height=160)

    def _responses_chart(self) -> "alt.Chart":
        import altair as alt
        import pandas as pd

        shares = self.responses / self.responses.sum(1, keepdim=True)
        frame = pd.DataFrame(
            {"told": told, "chose": chose, "share": share}
            for told, row in zip(self.words, shares.tolist(), strict=True)
            for chose, share in zip([*self.words, NO_CHOICE], row, strict=True)
        )
        colour = alt.Color("share:Q", title=None).scale(scheme="blues", domain=[0, 1])
        return (
            alt.Chart(frame, width=200, height=160)
            .mark_rect()
            .encode(
                alt.X("chose:N", title="Choice", sort=None),
                alt.Y("told:N", title="Injected after a rollback", sort=None),
                colour.legend(format="%", gradientLength=140),
            )
        )


def _share(tallies: Float[Tensor, "*any 2"]) -> Float[Tensor, "*any"]:
    return tallies[..., 0] / tallies[..., 1]


def _lead(paired: Float[Tensor, "*any 2 2"]) -> Float[Tensor, "*any"]:
    return _share(paired[..., 0, :]) - _share(paired[..., 1, :])


def _bounded(tallies: Float[Tensor, "episode 2"]) -> Estimate:
    """The pooled share. Where every episode is all hits or all misses, each is one coin toss."""
    tallies = tallies[tallies[:, 1] > 0]
    if len(tallies) == 0:
        return Estimate(nan, nan, nan)
    shares = _share(tallies)
    if bool((shares == 0).all() | (shares == 1).all()) or (
        bool((tallies[:, 1] == 1).all()) and torch.equal(shares, shares.round())
    ):
        return share_estimate(shares == 1)
    return Estimate(*(float(x.clamp(0, 1)) for x in jackknife(tallies, _share)))
