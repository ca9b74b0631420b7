"""The result of tracing through time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.intervals import grouped_mean
from mechrl.core.result import Result
from mechrl.patching.effects import Effects

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

COLUMNS = ("effect", "low", "high", "share", "share_low", "share_high")
MOST_LABELLED_STEPS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Result):
    """For each site, the later target with that site patched at one step, minus the target without.

    Steps count from the start of each pair, and are NaN beyond its end. `gap` is the clean episode's
    target minus the corrupt one's, at the step where each patch is read.
    """

    values: Mapping[str, Float[Tensor, "pair step"]]
    gap: Float[Tensor, "pair step"]
    episode: Int[Tensor, " pair"]

    def share(self, site: str) -> Float[Tensor, " step"]:
        """The share of the gap that a patch at each step closes, over all pairs."""
        return self._summary(site)[COLUMNS.index("share")]

    def steps(self, site: str, above: float = 0.1) -> list[int]:
        """The steps at which a patch surely closes more than this share of the gap."""
        if len(self.episode.unique()) < 2:
            raise NotApplicableError(
                "Pairs from one episode give no interval, so no step is sure. Trace more pairs, or "
                "read share(site)."
            )
        return (self._summary(site)[COLUMNS.index("share_low")] > above).nonzero()[:, 0].tolist()

    def to_frame(self) -> "pd.DataFrame":
        """Each site's mean effect and share of the gap at each step, with their intervals."""
        import pandas as pd

        pairs = (~self.gap.isnan()).sum(0).numpy()
        frames = [
            pd.DataFrame(self._summary(site).T.numpy(), columns=COLUMNS)
            .reset_index(names="step")
            .assign(site=site, pairs=pairs)
            for site in self.values
        ]
        return pd.concat(frames, ignore_index=True)[["site", "step", *COLUMNS, "pairs"]]

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        from mechrl.core.charts import signed_scale

        frame, steps, lag = self.to_frame().dropna(subset="share"), self.gap.shape[1], self._lag()
        limit = max(1.0, *frame["share"].abs(), 0.0)
        axis = alt.Axis(labelAngle=0, labelOverlap=True)
        cells = alt.Chart(frame, title=self.settings.get("agent", "")).encode(
            alt.X("step:O", title=f"Step patched (read {lag})", axis=axis),
            alt.Y("site:N", title=None, sort=list(self.values)),
        )
        colour = alt.Color("share:Q", title="Share of the gap", scale=signed_scale(limit))
        layers = [cells.mark_rect(stroke="white").encode(colour)]
        if steps <= MOST_LABELLED_STEPS:
            ink = alt.condition(
                abs(alt.datum.share) > 0.6 * limit, alt.value("white"), alt.value("black")
            )
            layers.append(cells.mark_text().encode(alt.Text("share:Q", format=".2f"), color=ink))
        return alt.layer(*layers).properties(width=min(48 * steps, 720), height=alt.Step(28))

    def _lag(self) -> str:
        lag = self.settings.get("lag")
        return "at the last step" if lag is None else f"{lag} later"

    def _summary(self, site: str) -> Float[Tensor, "column step"]:
        if site not in self.values:
            raise UnknownNameError("traced site", site, self.values)
        columns = []
        for effects, gap in zip(self.values[site].T, self.gap.T, strict=True):
            effects, gap, episode = (x[~gap.isnan()] for x in (effects, gap, self.episode))
            share = Effects({site: effects}, gap, episode).share(effects)
            columns.append(torch.stack([*grouped_mean(effects, episode), *share]))
        return torch.stack(columns, dim=1)
