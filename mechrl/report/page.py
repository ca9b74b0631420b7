"""A report, and the page that shows it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from markupsafe import Markup

from mechrl.core.files import PathLike, replacing
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.report.timeline import Timeline

MOST_TABLE_ROWS = 400


@dataclass(frozen=True)
class Finding:
    """A claim, the `effects` that it rests on beside their `controls`, and code that prints them.

    `holds` says whether the effect surely beats its controls, and is None for a plain measurement.
    `spec` is the numbers' format: a sign, if wanted, and a precision, as in "+.3g" or ".0%".
    `may_be_innate` says that the agent is not shown to have learned anything that would explain it.
    """

    claim: str
    effects: Mapping[str, Estimate]
    controls: Mapping[str, Estimate | float] = field(default_factory=dict)
    code: str = ""
    holds: bool | None = None
    spec: str = ".3g"
    may_be_innate: bool = False

    @property
    def figures(self) -> list[tuple[str, Estimate]]:
        """The effects and then the controls. A bare number has NaN for its interval."""
        return [
            (label, x if isinstance(x, Estimate) else Estimate(x, math.nan, math.nan))
            for label, x in [*self.effects.items(), *self.controls.items()]
        ]

    @property
    def mark(self) -> str:
        if not self.holds:
            return "" if self.holds is None else "Inconclusive"
        return "May need no training" if self.may_be_innate else "Beats its control"

    def __str__(self) -> str:
        figures = [f"    {label}: {self.written(x)}" for label, x in self.figures]
        return "\n".join([f"[{self.mark}] " * bool(self.mark) + self.claim, *figures])

    def written(self, figure: Estimate) -> str:
        """Figures that are compared get the same decimals: for "g", those of the largest."""
        largest = max(
            (abs(x) for _, each in self.figures for x in each if math.isfinite(x)), default=0
        )
        sign, _, digits = self.spec.partition(".")
        if digits.endswith("g") and 1e-3 < largest < 1e6:
            digits = f"{max(int(digits[:-1]) - 1 - math.floor(math.log10(largest)), 0)}f"
        if math.isclose(figure.low, figure.high, rel_tol=1e-12):  # They differ by rounding alone.
            figure = Estimate(figure.mean, figure.mean, figure.mean)
        return "no value" if math.isnan(figure.mean) else format(figure, f"{sign}z.{digits}")


@dataclass(frozen=True)
class Panel:
    """A result with the findings that it supports, how to read it, and the code that makes it.

    A finding may be a plain sentence. `video` is a data URI, and `extra` follows the chart.
    """

    title: str
    findings: Sequence[Finding | str]
    result: Result
    caption: str
    code: str
    video: str = ""
    extra: Markup = field(default_factory=Markup)

    def _repr_html_(self) -> str:
        return Report(self.title, [self])._repr_html_()


@dataclass(frozen=True)
class Report:
    """Findings, a timeline and the evidence. `skipped` gives the reason for each missing analysis.

    `save` writes one HTML file that needs no network. A notebook shows it, or any of its `panels`.
    """

    title: str
    panels: Sequence[Panel]
    timeline: Timeline | None = None
    notes: Sequence[str] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)

    @property
    def results(self) -> list[Result]:
        return [panel.result for panel in self.panels]

    @property
    def findings(self) -> list[Finding | str]:
        return [finding for panel in self.panels for finding in panel.findings]

    def to_html(self) -> str:
        return self._page(framed=False)

    def save(self, path: PathLike) -> None:
        """Write the page. An earlier file at `path` stays until the new one is complete."""
        page = self.to_html()
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def _repr_html_(self) -> str:
        frame = '<iframe srcdoc="{}" style="width: 100%; height: 45rem; border: 0"></iframe>'
        return str(Markup(frame).format(self._page(framed=True)))

    def _page(self, framed: bool) -> str:
        from mechrl.report.charts import for_any_screen

        helpers = {"chart": for_any_screen, "table": _table, "rows": _rows}
        return render("template.html", report=self, framed=framed, **helpers)


def render(template: str, **values: object) -> str:
    """One of the report's templates, with every value escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mechrl.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(**values)


def _rows(finding: Finding) -> list[dict[str, Any]]:
    """Each figure's text, and its places in percent on a scale that holds them all and zero."""
    known = [0.0, *(x for _, figure in finding.figures for x in figure if math.isfinite(x))]
    least, span = min(known), (max(known) - min(known)) or 1.0
    rows = []
    for at, (label, figure) in enumerate(finding.figures):
        value, _, ends = finding.written(figure).partition(" (95% interval ")
        value, every, rest = value.partition(" in every")
        places = zip(("zero", *figure._fields), (0.0, *figure), strict=True)
        rows.append(
            {"label": label, "value": value, "interval": ends.removesuffix(")") or every + rest}
            | {"is_control": at >= len(finding.effects)}
            | {name: round(100 * (x - least) / span, 1) for name, x in places if math.isfinite(x)}
        )
    return rows


def _table(result: Result) -> Markup:
    options = {"index": False, "border": 0, "na_rep": "", "float_format": "{:.3g}".format}
    return Markup(result.to_frame().to_html(max_rows=MOST_TABLE_ROWS, escape=True, **options))
