"""A report, and the page that shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2
from markupsafe import Markup

from mechrl.core.charts import to_svg
from mechrl.core.files import PathLike, replacing
from mechrl.core.result import Result
from mechrl.report.timeline import Timeline


@dataclass(frozen=True)
class Panel:
    """A result with the finding that it supports, how to read it, and the code that makes it.

    `video` is a data URI. `extra` follows the chart, and in it a click on an element with
    `data-row` moves the timeline to that step.
    """

    title: str
    findings: Sequence[str]
    result: Result
    caption: str
    code: str
    video: str = ""
    extra: Markup = field(default_factory=Markup)


@dataclass(frozen=True)
class Report:
    """`skipped` gives the reason for each analysis that does not apply."""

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
    def findings(self) -> list[str]:
        return [finding for panel in self.panels for finding in panel.findings]

    def to_html(self) -> str:
        return render("template.html", report=self, chart=_chart, table=_table)

    def save(self, path: PathLike) -> None:
        """Write the page. An earlier file at `path` stays until the new one is complete."""
        page = self.to_html()
        with replacing(path) as temporary:
            temporary.write_text(page, encoding="utf-8")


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


def keywords(options: Mapping[str, object]) -> str:
    """Options as they are written in a panel's code."""
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _chart(result: Result) -> Markup:
    return Markup(to_svg(result.plot()))


def _table(result: Result) -> Markup:
    table = result.to_frame().to_html(
        index=False, border=0, na_rep="", max_rows=400, float_format="{:.3g}".format, escape=True
    )
    return Markup(table)
