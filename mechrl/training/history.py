"""The curves of a monitored training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.probes.learning import Dynamics
from mechrl.probes.metrics import score
from mechrl.probes.scores import SMALLEST_GAP, ProbeScores
from mechrl.training.measurement import ALONE, CONTROLS, Measurement, Series

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

COLUMNS = ["step", *Series._fields, "value", "low", "high", *CONTROLS, "decodable", "learned"]


@dataclass(frozen=True, eq=False, repr=False)
class History(Result):
    """A measurement at each of `steps`. `skipped` says why a concept or a step has none.

    `shown` holds what `select` has narrowed each column of the table to.
    """

    steps: Sequence[int]
    measurements: Sequence[Measurement]
    skipped: Mapping[str, str]
    shown: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def series(self) -> list[Series]:
        """The curves, in the order of `values`."""
        rows = self._frame[list(Series._fields)].drop_duplicates()
        return [Series(*row) for row in rows.itertuples(index=False)]

    @property
    def values(self) -> Float[Tensor, "step series"]:
        series, points = self.series, [each.points() for each in self.measurements]
        rows = [[x[key]["value"] if key in x else torch.nan for key in series] for x in points]
        return torch.tensor(rows, dtype=torch.double)

    def select(
        self,
        *,
        measure: str | Sequence[str] | None = None,
        agent: str | Sequence[str] | None = None,
        site: str | Sequence[str] | None = None,
        concept: str | Sequence[str] | None = None,
    ) -> "History":
        """The history with only these curves in its tables and its plot."""
        narrowed = self
        for column, given in zip(Series._fields, (measure, agent, site, concept), strict=True):
            if given is not None:
                names, frame = [given] if isinstance(given, str) else list(given), narrowed._frame
                for name in set(names) - set(frame[column]):
                    raise UnknownNameError(column, name, filter(None, frame[column].unique()))
                narrowed = replace(narrowed, shown={**narrowed.shown, column: names})
                vars(narrowed)["_frame"] = frame[frame[column].isin(names)].reset_index(drop=True)
        return narrowed

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step and curve, with its interval by episode and its controls."""
        return self._frame.copy()

    @cached_property
    def _frame(self) -> "pd.DataFrame":
        import pandas as pd

        rows: list[dict[str, Any]] = []
        for step, measurement in zip(self.steps, self.measurements, strict=True):
            intervals = measurement.intervals()
            for series, point in measurement.points().items():
                rows.append(
                    {"step": step, **series._asdict(), **intervals.get(series, {}), **point}
                )
        frame = pd.DataFrame(rows, columns=COLUMNS)
        for column, names in self.shown.items():
            frame = frame[frame[column].isin(names)]
        return frame.astype({"decodable": "boolean", "learned": "boolean"}).reset_index(drop=True)

    def emergence(self) -> "pd.DataFrame":
        """For each probe, its `change` from the first step to the last, greatest first.

        `emerged` is the step from which, to the end, the concept is `learned` and also surely above
        its first score, on paired episodes and allowing for all of the probes. Untrained copies alone
        would not do: the run may have been initialised in another way than they are.
        """
        import pandas as pd

        probes, rows = self._frame[self._frame["measure"] == "probe"], []
        if probes.empty:
            raise NotApplicableError("This history has no probes. Give the monitor concepts=.")
        tests = sum(series.measure == "probe" for series in self.measurements[0].points())
        for (agent, concept), curves in probes.groupby(["agent", "concept"], sort=False):
            stages = list(self.dynamics(agent).scores.values())
            change, low, high, surely = _changes(stages, concept, tests)
            for site, curve in curves.groupby("site", sort=False):
                at, last = stages[0].sites.index(site), curve.iloc[-1]
                has_risen = (surely[:, at] > 0) & (change[:, at] > SMALLEST_GAP)
                holds = curve["learned"].fillna(False).to_numpy(bool) & has_risen.numpy()
                since = int((~holds).nonzero()[0].max(initial=-1)) + 1
                rows.append(
                    {"agent": agent, "site": site, "concept": concept}
                    | {"start": curve["value"].iloc[0], "end": last["value"]}
                    | {"change": float(change[-1, at])}
                    | {"change_low": float(low[-1, at]), "change_high": float(high[-1, at])}
                    | {name: last[name] for name in CONTROLS}
                    | {"emerged": self.steps[since] if since < len(holds) else None}
                )
        frame = pd.DataFrame(rows).astype({"emerged": "Int64"})
        return frame.sort_values("change", ascending=False, kind="stable", ignore_index=True)

    def dynamics(self, agent: str = ALONE) -> Dynamics:
        """The probes as `probes.dynamics` gives them. In a team, name a teammate or "critic"."""
        probed = [name for name, x in self.measurements[0].readings.items() if x.probes]
        if agent not in probed:
            raise UnknownNameError("probed agent", agent, probed)
        stages = zip(self.steps, self.measurements, strict=True)
        scores = {str(step): found for step, x in stages if (found := x.readings[agent].probes)}
        return Dynamics(scores, {}, settings=self.settings)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.training.monitor_charts import history_chart

        return history_chart(self._frame)

    def __repr__(self) -> str:
        """The first and last value of each curve."""
        curves = self._frame.groupby(list(Series._fields), sort=False)
        ends = curves.agg(
            start=("value", "first"), end=("value", "last"), untrained=("untrained", "last")
        )
        table = ends.reset_index().to_string(index=False, max_rows=40, float_format="{:.3g}".format)
        span = f"{len(self.steps)} measurements from step {self.steps[0]:,} to {self.steps[-1]:,}"
        reasons = [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([f"History: {span}", table, *reasons])


def _changes(stages: Sequence[ProbeScores], concept: str, tests: int) -> tuple[Tensor, ...]:
    """Each stage's score minus the first, its interval, and its low end allowing for `tests`."""

    def from_first(sums: Float[Tensor, "*batch stage site statistic"]) -> Tensor:
        scores = score(sums, stages[0].metrics[concept])
        return scores - scores[..., :1, :]

    sums = torch.stack([stage.tallies[concept][:, :, 0] for stage in stages], dim=1)
    return *jackknife(sums, from_first), jackknife(sums, from_first, tests)[1]
