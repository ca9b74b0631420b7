"""The result of probing sites for concepts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.direction import Direction
from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.probes.metrics import score
from mechrl.probes.probe import Probe

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# A gap smaller than this is not called a finding, however sure it is.
SMALLEST_GAP = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class ProbeScores(Result):
    """Held-out scores beside three controls: the labels of other episodes, untrained copies of the
    network, and the raw observation.

    `tallies` holds each concept's sums by episode. Its arms are the site, shuffled labels, the
    observation and each untrained copy, with NaN for a control that could not be run.
    `read` says how each site was read, and `skipped` why a concept was left out. `best_tallies` are the
    site's where a bolder choice of penalties scores higher, and set the interval's upper end.
    """

    tallies: Mapping[str, Float[Tensor, "episode site arm statistic"]]
    metrics: Mapping[str, str]
    probes: Mapping[str, Mapping[str, Probe]]
    read: Mapping[str, str]
    skipped: Mapping[str, str]
    best_tallies: Mapping[str, Float[Tensor, "episode site statistic"]] = field(
        default_factory=dict
    )

    @property
    def sites(self) -> list[str]:
        return list(self.probes)

    @property
    def concepts(self) -> list[str]:
        return list(self.tallies)

    @property
    def values(self) -> Float[Tensor, "site concept"]:
        scores = [
            score(sums.sum(0)[:, 0], self.metrics[name]) for name, sums in self.tallies.items()
        ]
        return torch.stack(scores, dim=1)

    def probe(self, site: str, concept: str) -> Probe:
        """The probe refitted to all episodes."""
        if site not in self.probes:
            raise UnknownNameError("probed site", site, self.probes)
        if concept not in self.probes[site]:
            raise UnknownNameError("probed concept", concept, self.probes[site])
        return self.probes[site][concept]

    def direction(self, site: str, concept: str) -> Direction:
        """The way in which that probe's reading grows. To steer the concept, prefer `cav`."""
        return self.probe(site, concept).direction()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each site and concept.

        `gain` is the score minus the untrained copies' mean. `decodable` says that the score beats
        chance and the shuffled labels, allowing for having looked at several sites. `learned` says
        that the gain is as sure, and more than the `luck` that one more untrained copy could have. It
        is NA with fewer than two copies.
        """
        import pandas as pd

        frames = [pd.DataFrame(self._columns(concept)) for concept in self.tallies]
        frame = pd.concat(frames, ignore_index=True)
        frame["learned"] = frame["learned"].astype("boolean").mask(frame["luck"].isna())
        return frame

    def _columns(self, concept: str) -> dict[str, Any]:
        sums, metric = self.tallies[concept], self.metrics[concept]

        def with_gaps(totals: Tensor) -> Tensor:
            own, shuffled, observation, *copies = score(totals, metric).unbind(-1)
            untrained = torch.stack(copies).mean(0)
            return torch.stack(
                [own, own - shuffled, own - untrained, shuffled, untrained, observation], -1
            )

        value, low, high = (x.T.numpy() for x in jackknife(sums, with_gaps))
        surely = jackknife(sums, with_gaps, tests=len(self.sites))[1].T.numpy()
        over_chance, over_shuffled, over_untrained = ((surely > 0) & (value > SMALLEST_GAP))[:3]
        best = self.best_tallies.get(concept, sums[:, :, 0])
        highest = jackknife(best, lambda totals: score(totals, metric))[2].numpy()
        by_copy = score(sums.sum(0)[:, 3:], metric)
        return {
            "site": self.sites,
            "concept": concept,
            "score": value[0],
            "low": low[0],
            "high": high[0].clip(highest).clip(max=1),
            **dict(zip(("shuffled", "untrained", "observation"), value[3:], strict=True)),
            "gain": value[2],
            "gain_low": low[2],
            "gain_high": high[2],
            "luck": _luck(by_copy),
            "decodable": over_chance & over_shuffled,
            "learned": over_chance & over_shuffled & over_untrained & (value[2] > _luck(by_copy)),
            "metric": metric,
            "episodes": len(sums),
            "read": [self.read[site] for site in self.sites],
        }

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.charts import scores_chart

        return scores_chart(self.to_frame())


def _luck(scores: Float[Tensor, "site copy"]) -> Any:
    """How far above these copies' mean another would score one time in twenty."""
    from scipy.special import stdtrit

    copies = scores.shape[1]
    if copies < 2:
        return math.nan
    return stdtrit(copies - 1, 0.95) * (1 + 1 / copies) ** 0.5 * scores.std(1).numpy()
