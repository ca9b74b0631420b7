"""Running an analysis and writing down its code at once, so that the two cannot differ."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import mechrl
from mechrl.core.intervals import Estimate
from mechrl.report.page import Finding, Panel


class Traced:
    """An `actual` value, the `expression` for it, and the `lines` that must run before that.

    An attribute, an item or a call of it is traced in turn. No code is ever run from text.
    """

    __iter__ = None

    def __init__(self, actual: Any, expression: str, lines: Iterable[str] = ()) -> None:
        self.actual, self.expression, self.lines = actual, expression, tuple(dict.fromkeys(lines))

    def __getattr__(self, name: str) -> "Traced":
        if name.startswith("_"):
            raise AttributeError(f"A report's code uses only public names, and {name} is not one.")
        return Traced(getattr(self.actual, name), f"{self.expression}.{name}", self.lines)

    def __getitem__(self, key: Any) -> "Traced":
        keys = key if isinstance(key, tuple) else (key,)
        expression = f"{self.expression}[{', '.join(map(_written, keys))}]"
        return Traced(self.actual[key], expression, self.lines)

    def __call__(self, *arguments: Any, **options: Any) -> "Traced":
        made = self.actual(*map(_actual, arguments), **{k: _actual(x) for k, x in options.items()})
        written = [*map(_written, arguments), *(f"{k}={_written(x)}" for k, x in options.items())]
        lines = _lines_of([self, *arguments, *options.values()])
        return Traced(made, f"{self.expression}({', '.join(written)})", lines)

    def named(self, name: str) -> "Traced":
        """Assigned to a variable, so that code which uses it twice computes it once."""
        return Traced(self.actual, name, [*self.lines, f"{name} = {self.expression}"])

    def unpacked(self, *names: str) -> list["Traced"]:
        lines = self.named(", ".join(names)).lines
        return [Traced(x, name, lines) for x, name in zip(self.actual, names, strict=True)]


MECHRL = Traced(mechrl, "mechrl", ["import mechrl"])
# A number, an estimate, or a number and the two ends of its interval.
Figure: TypeAlias = Traced | tuple[Traced, Traced, Traced]


def given(agent: Any, env: Any, setup: str | None) -> tuple[Traced, Traced]:
    """Where all code starts. `setup` is the lines that make both."""
    lines = [*MECHRL.lines, setup or "# agent and env are those that the report was made with."]
    return Traced(agent, "agent", lines), Traced(env, "env", lines)


def finding(
    claim: str,
    effects: Mapping[str, Figure],
    controls: Mapping[str, Figure],
    holds: object = None,
    spec: str = ".3g",
) -> Finding:
    """A finding whose code prints each of its figures."""
    figures = [(label, _parts(x)) for label, x in [*effects.items(), *controls.items()]]
    lines = _lines_of(part for _, parts in figures for part in parts)
    lines += [f"print({label!r}, {', '.join(map(_written, parts))})" for label, parts in figures]
    own, others = (
        {label: estimate(x) for label, x in each.items()} for each in (effects, controls)
    )
    return Finding(
        claim, own, others, "\n".join(lines), None if holds is None else bool(holds), spec
    )


def panel(title: str, findings: Iterable[Finding | str], result: Traced, caption: str) -> Panel:
    code = "\n".join([*result.lines, f"{result.expression}.plot()"])
    return Panel(title, list(findings), result.actual, caption, code)


def interval(row: Traced, column: str, prefix: str = "") -> Figure:
    """A figure from a row of a result's table."""
    return row[column], row[f"{prefix}low"], row[f"{prefix}high"]


def estimate(figure: Figure) -> Estimate:
    numbers = [part.actual for part in _parts(figure)]
    numbers = list(numbers[0]) if isinstance(numbers[0], tuple) else numbers
    return Estimate(*map(float, [*numbers, np.nan, np.nan][:3]))


def _parts(figure: Figure) -> tuple[Traced, ...]:
    return figure if isinstance(figure, tuple) else (figure,)


def _actual(value: Any) -> Any:
    return value.actual if isinstance(value, Traced) else value


def _lines_of(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(x for each in values if isinstance(each, Traced) for x in each.lines))


def _written(value: Any) -> str:
    if isinstance(value, Traced):
        return value.expression
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)[: 2 + (value.step is not None)]
        return ":".join("" if end is None else str(end) for end in ends)
    return repr(value.item() if isinstance(value, np.generic) else value)
