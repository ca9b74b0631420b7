"""What a monitor finds at one step of training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.files import Stored
from mechrl.core.intervals import jackknife, sum_by
from mechrl.probes.metrics import score
from mechrl.probes.scores import ProbeScores
from mechrl.probes.similarity import Similarity
from mechrl.teams import Credit

MEASURES = ("probe", "drift", "dead", "dormant", "credit", "credit_share")
CONTROLS = ("untrained", "shuffled", "observation")
# What an agent that is not in a team is called.
ALONE = "agent"


class Series(NamedTuple):
    """One curve of a run."""

    measure: str
    agent: str
    site: str = ""
    concept: str = ""


@dataclass(frozen=True, eq=False)
class Reading(Stored):
    """One agent's sites. `drift` has the CKA with the first weights, where a site has one."""

    probes: ProbeScores | None
    drift: Mapping[str, Similarity]
    dead: Mapping[str, float]
    dormant: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Measurement(Stored):
    """A reading for the agent, or for each teammate and the critic, beside `untrained` copies'."""

    readings: Mapping[str, Reading]
    credit: Credit | None
    untrained: Sequence["Measurement"] = ()

    def points(self) -> dict[Series, dict[str, float]]:
        """Each series' "value" and controls. These are quick to get, and the intervals are not."""
        found = {series: point for name in self.readings for series, point in self._probes(name)}
        copies = [dict(copy._values()) for copy in self.untrained]
        for series, value in self._values():
            controls = [copy[series] for copy in copies if series in copy]
            found[series] = {"value": value} | ({"untrained": fmean(controls)} if controls else {})
        return found

    def intervals(self) -> dict[Series, dict[str, Any]]:
        """Each series' "low" and "high", by episode, and a probe's verdicts."""
        found: dict[Series, dict[str, Any]] = {}
        for name, reading in self.readings.items():
            for row in reading.probes.to_frame().to_dict("records") if reading.probes else ():
                kept = {key: row[key] for key in ("low", "high", "decodable", "learned")}
                found[Series("probe", name, row["site"], row["concept"])] = kept
            for site, similarity in reading.drift.items():
                cka = similarity.to_frame().iloc[0]
                found[Series("drift", name, site)] = {
                    "low": _drift(cka["high"]),
                    "high": _drift(cka["low"]),
                }
        if (credit := self.credit) is not None:
            assert credit.episode is not None
            _, *ends = jackknife(sum_by(credit.values.abs(), credit.episode), _shares)
            for name, low, high in zip(credit.names, *torch.stack(ends).clamp(0, 1), strict=True):
                found[Series("credit_share", name)] = {"low": float(low), "high": float(high)}
                found[Series("credit", name)] = credit.estimate(name)._asdict()
        return found

    def _probes(self, agent: str) -> Iterator[tuple[Series, dict[str, float]]]:
        if (probes := self.readings[agent].probes) is None:
            return
        for concept, sums in probes.tallies.items():
            by_site = score(sums.sum(0), probes.metrics[concept]).tolist()
            for site, (own, shuffled, raw, *copies) in zip(probes.sites, by_site, strict=True):
                point = dict(zip(CONTROLS, (fmean(copies), shuffled, raw), strict=True))
                yield Series("probe", agent, site, concept), {"value": own, **point}

    def _values(self) -> Iterator[tuple[Series, float]]:
        for name, reading in self.readings.items():
            drift = {site: _drift(float(cka.values)) for site, cka in reading.drift.items()}
            measures = {"drift": drift, "dead": reading.dead, "dormant": reading.dormant}
            for measure, by_site in measures.items():
                yield from ((Series(measure, name, site), x) for site, x in by_site.items())
        if (credit := self.credit) is None:
            return
        by_teammate = {"credit_share": _shares(credit.values.abs().sum(0))}
        # Against the team's own states the mean is zero for everyone, which would say nothing.
        if not credit.settings["averages_zero"]:
            by_teammate["credit"] = credit.values.mean(0)
        for measure, values in by_teammate.items():
            for name, value in zip(credit.names, values.tolist(), strict=True):
                yield Series(measure, name), value


def _drift(cka: float) -> float:
    """Rounding can put the CKA of equal weights above 1."""
    return max(1 - cka, 0.0)


def _shares(sizes: Float[Tensor, "*batch teammate"]) -> Float[Tensor, "*batch teammate"]:
    return sizes / sizes.sum(-1, keepdim=True)
