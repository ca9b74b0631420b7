"""What all charts share: colour-blind-safe colours, and rendering without a network."""

from collections.abc import Iterable, Mapping
from typing import Any

import altair as alt
import pandas as pd
import vl_convert
from torch import Tensor

from mechrl.core.intervals import mean_estimate

# From the Okabe-Ito palette.
FINDING, CONTROL, SECOND, THIRD = "#0072B2", "#8A8F98", "#E69F00", "#009E73"


def signed_scale(limit: float) -> alt.Scale:
    """A diverging scale that is centred on zero."""
    limit = limit or 1.0
    return alt.Scale(scheme="blueorange", domain=[-limit, limit], domainMid=0)


def samples_chart(
    samples: Mapping[str, Tensor], title: str, cut: Iterable[Tensor] | None = None
) -> alt.TopLevelMixin:
    """For each name, every sample under their mean and its interval. `cut` marks episodes."""
    points = pd.concat(pd.DataFrame({"name": n, "value": x.numpy()}) for n, x in samples.items())
    means = pd.DataFrame({"name": n, **mean_estimate(x)._asdict()} for n, x in samples.items())
    row = alt.Y("name:N", title=None, sort=None)
    channels: list[Any] = [
        row,
        alt.X("value:Q", title=title, scale=alt.Scale(zero=False, padding=12)),
    ]
    if cut is not None:
        points["ending"] = ["cut short" if each else "finished" for flags in cut for each in flags]
        channels.append(alt.Shape("ending:N", title="Episode"))
    summary = alt.Chart(means).encode(row)
    layers = (
        alt.Chart(points).mark_point(color=CONTROL).encode(*channels)
        + summary.mark_rule(color=FINDING, size=3).encode(x="low:Q", x2="high:Q")
        + summary.mark_tick(color=FINDING, thickness=3).encode(x="mean:Q")
    )
    return layers.properties(width=420, height=alt.Step(36))


def to_spec(chart: alt.TopLevelMixin) -> dict[str, Any]:
    with alt.data_transformers.disable_max_rows():
        return chart.to_dict()


def to_svg(chart: alt.TopLevelMixin | dict[str, Any]) -> str:
    """Static SVG of a chart or its specification, in which all text is escaped."""
    spec = chart if isinstance(chart, dict) else to_spec(chart)
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


def standalone_page(chart: alt.TopLevelMixin) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>mechrl</title>\n{to_svg(chart)}\n'
