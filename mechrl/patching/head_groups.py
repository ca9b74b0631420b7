"""The result of splitting a trunk between the actor and the critic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

HEADS = ("actor", "critic")
# Whether each head needs a group's channels.
GROUPS = {
    "actor": (True, False),
    "critic": (False, True),
    "both": (True, True),
    "neither": (False, False),
}


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Result):
    """A site's channels by the head that needs them, and the check of that on held-out episodes.

    Harm is the policy's KL divergence or the value's squared change, and is reported as a share of
    `whole`, the harm of ablating all of the site. `values` is that share for each channel alone on
    the episodes that chose the groups. `joint` is the harm of each group on the held-out states,
    and `control` that of as many channels drawn at random for each episode.
    """

    values: Float[Tensor, "head channel"]
    groups: Mapping[str, list[int]]
    joint: Float[Tensor, "state group head"]
    control: Float[Tensor, "state group head"]
    whole: Float[Tensor, "state head"]
    episode: Int[Tensor, " state"]
    tolerance: float

    def harm(self, group: str, head: str, control: bool = False) -> Estimate:
        """What ablating a group costs a head on held-out episodes, as a share of losing the site."""
        for what, name, known in (("group", group, GROUPS), ("head", head, HEADS)):
            if name not in known:
                raise UnknownNameError(what, name, known)
        column = HEADS.index(head)
        harm = (self.control if control else self.joint)[:, list(GROUPS).index(group), column]
        sums = sum_by(torch.stack([harm, self.whole[:, column]], dim=1).double(), self.episode)
        return Estimate(*map(float, jackknife(sums, lambda total: total[..., 0] / total[..., 1])))

    @property
    def holds(self) -> bool:
        """Whether each group surely harms the heads that need it, and the others surely too little.

        Too little is `tolerance` or less.
        """
        return all(self._passes(group, head) for group in GROUPS for head in HEADS)

    def _passes(self, group: str, head: str) -> bool:
        harm, needed = self.harm(group, head), GROUPS[group][HEADS.index(head)]
        return not self.groups[group] or (harm.low > 0 if needed else harm.high <= self.tolerance)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"group": group, "channels": len(self.groups[group]), "head": head, "needed": needed}
            | dict(zip(("harm", "low", "high"), self.harm(group, head), strict=True))
            | {"random": self.harm(group, head, True).mean, "passes": self._passes(group, head)}
            for group, needs in GROUPS.items()
            for head, needed in zip(HEADS, needs, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        from mechrl.core.charts import CONTROL, FINDING, SECOND

        frame = self.to_frame()
        frame["label"] = frame["group"] + " (" + frame["channels"].astype(str) + ")"
        rows = alt.Chart(frame).encode(
            alt.Y("label:N", title="Group ablated (channels)", sort=None), alt.YOffset("head:N")
        )
        colour = alt.Color("head:N", title="Head", scale=alt.Scale(range=[FINDING, SECOND]))
        share = alt.X("harm:Q", title="Held-out harm, as a share of ablating the whole site")
        layers = (
            rows.mark_bar().encode(share, colour)
            + rows.mark_rule().encode(x="low:Q", x2="high:Q")
            + rows.mark_point(fill=CONTROL, stroke="black", shape="diamond", size=60).encode(
                x="random:Q"
            )
            + alt.Chart(frame[:1]).mark_rule(strokeDash=[4, 3]).encode(x=alt.datum(self.tolerance))
        )
        note = "Diamonds: as many random channels. Dashes: the tolerance."
        title = alt.Title(self.settings.get("site", ""), subtitle=note)
        return layers.properties(width=420, height=200, title=title)
