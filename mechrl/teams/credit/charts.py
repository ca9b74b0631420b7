"""Charts of credit and of interactions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import altair as alt
import numpy as np
import pandas as pd

from mechrl.core.charts import CONTROL, signed_scale
from mechrl.teams.charts import colours, titled

if TYPE_CHECKING:
    from mechrl.teams.credit.agreement import Agreement
    from mechrl.teams.credit.result import Credit, InteractionMap

MOST_EDGES, MOST_POINTS, SIDE = 40, 1500, 240


def bars(frame: pd.DataFrame, columns: Sequence[str], title: str) -> Any:
    """A bar for each teammate. `columns` names the value and the ends of its interval."""
    value, low, high = columns
    rows = alt.Chart(frame).encode(alt.Y("teammate:N", title=None, sort=None))
    colour = colours(frame["teammate"].tolist(), legend=False)
    chart = rows.mark_bar().encode(alt.X(f"{value}:Q", title=title), colour)
    interval = rows.mark_rule(size=2).encode(x=f"{low}:Q", x2=f"{high}:Q")
    return alt.layer(chart, interval).properties(width=SIDE, height=alt.Step(26))


def credit_chart(credit: "Credit") -> alt.TopLevelMixin:
    frame = credit.to_frame()
    charts = [bars(frame, ("size", "size_low", "size_high"), "Mean size of credit")]
    if credit.settings["method"] != "gradient":
        charts.insert(0, bars(frame, ("credit", "low", "high"), "Mean credit"))
    return alt.hconcat(*charts, title=titled(credit.describe(), credit.caveat))


def time_chart(frame: pd.DataFrame, title: str) -> alt.TopLevelMixin:
    time = "step" if "step" in frame else "row"
    lines = alt.Chart(frame[[time, "teammate", "credit"]], title=titled(title)).mark_line()
    return lines.encode(
        alt.X(f"{time}:Q", title=time.capitalize()),
        alt.Y("credit:Q", title="Credit"),
        colours(frame["teammate"].unique().tolist()),
    ).properties(width=520, height=200)


def interaction_chart(found: "InteractionMap") -> alt.TopLevelMixin:
    """A graph of the strongest links, beside the whole matrix."""
    frame, names = found.to_frame(), list(found.names)
    # Blue must not mean "stand in for each other" in one chart and its opposite in the next.
    is_signed = found.settings["method"].startswith("Shapley") or bool((found.values < 0).any())
    scale = (
        signed_scale(frame["mean"].abs().max())
        if is_signed
        else alt.Scale(scheme="blues", zero=True)
    )
    side = alt.Step(min(40, 2 * SIDE // len(names)))
    matrix = alt.Chart(frame).mark_rect(stroke="white")
    matrix = matrix.encode(
        alt.X("other:N", title=None if is_signed else "Draws on", scale=alt.Scale(domain=names)),
        alt.Y("teammate:N", title=None, scale=alt.Scale(domain=names)),
        alt.Color("mean:Q", title="Mean", scale=scale),
    ).properties(width=side, height=side)
    both = alt.hconcat(_graph(found), matrix, title=titled(found.describe()), spacing=30)
    return both.resolve_scale(color="independent").configure_view(stroke=None)


def _graph(found: "InteractionMap") -> Any:
    names, strength = list(found.names), found.strength.numpy()
    angles = (np.arange(len(names)) - 0.5 * (len(names) % 2 == 0)) * 2 * np.pi / len(names)
    x, y = np.sin(angles), np.cos(angles)
    i, j = np.triu_indices(len(names), 1)
    edges = pd.DataFrame({"x": x[i], "y": y[i], "x2": x[j], "y2": y[j]})
    edges = edges.assign(strength=(strength[i, j] + strength[j, i]) / 2)
    edges = edges[edges["strength"] > 0].nlargest(MOST_EDGES, "strength")
    nodes = pd.DataFrame({"teammate": names, "x": x, "y": y})
    place = [
        alt.X("x:Q", axis=None, scale=alt.Scale(domain=[-1.4, 1.4], nice=False)),
        alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[-1.4, 1.4], nice=False)),
    ]
    width = alt.StrokeWidth(
        "strength:Q", title="Mean size", scale=alt.Scale(range=[0, 12], zero=True)
    )
    labels = nodes.assign(y=y + np.where(y < -0.1, -0.22, 0.22))
    return alt.layer(
        alt.Chart(edges).mark_rule(color=CONTROL).encode(*place, width, x2="x2:Q", y2="y2:Q"),
        alt.Chart(nodes)
        .mark_circle(size=420, opacity=1)
        .encode(*place, colours(names, legend=False)),
        alt.Chart(labels).mark_text().encode(*place, text="teammate:N"),
    ).properties(width=SIDE, height=SIDE)


def agreement_chart(found: "Agreement") -> alt.TopLevelMixin:
    every = -(-found.values.numel() // MOST_POINTS)
    values, truth = found.values[::every], found.truth[::every]
    points = pd.DataFrame({"credit": values.flatten().numpy(), "truth": truth.flatten().numpy()})
    points["teammate"] = list(found.names) * len(values)
    title = f"{found.settings['credit']}. Beside it: {found.settings['truth']}."
    return (
        alt.Chart(points, title=titled(title))
        .mark_circle(opacity=0.55, size=30)
        .encode(
            alt.X("truth:Q", title="Credit from the environment", scale=alt.Scale(padding=10)),
            alt.Y("credit:Q", title="Credit from the critic"),
            colours(found.names),
        )
        .properties(width=420, height=260)
    )
