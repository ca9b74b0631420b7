"""Charts of lenses, similarity, maps of states and learning dynamics."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING, SECOND, THIRD
from mechrl.probes.charts import score_map

# The Okabe-Ito palette.
CATEGORIES = [FINDING, SECOND, THIRD, "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


def lens_chart(frame: pd.DataFrame, lens: str, skipped: Mapping[str, str]) -> alt.TopLevelMixin:
    """The controls in grey, and then the sites in order."""
    frame = pd.concat([frame[frame["control"]][::-1], frame[~frame["control"]]])
    colour = alt.when(alt.datum.control).then(alt.value(CONTROL)).otherwise(alt.value(FINDING))
    titles = {"error": frame["metric"].iloc[0], "agreement": "same greedy action"}
    panels: list[alt.LayerChart] = []
    for name, title in titles.items():
        if frame[name].notna().any():
            axis = None if panels else alt.Axis(labelLimit=300)
            base = alt.Chart(frame).encode(alt.Y("site:N", sort=None, title=None, axis=axis))
            scale = alt.Scale(domain=[0, 1]) if name == "agreement" else alt.Scale(zero=True)
            bars = base.mark_bar().encode(
                alt.X(f"{name}:Q", title=title, scale=scale, axis=alt.Axis(tickCount=5)),
                color=colour,
            )
            whiskers = base.mark_rule().encode(x=f"{name}_low:Q", x2=f"{name}_high:Q")
            panels.append((bars + whiskers).properties(width=240, height=alt.Step(24)))
    notes = [f"Skipped {site}: {reason}" for site, reason in skipped.items()]
    if (repeated := frame["repeated"][~frame["control"]].max()) > 0.5:
        notes.append(
            f"Up to {repeated:.0%} of held-out states were also fitted, and may be memorised"
        )
    heading = alt.Title(f"The decision under the {lens} lens", subtitle=notes or "", anchor="start")
    return alt.hconcat(*panels, title=heading)


def similarity_chart(frame: pd.DataFrame, down: str, across: str) -> alt.TopLevelMixin:
    cells = frame[["site", "other"]].rename(columns={"site": "concept"})
    real = score_map(cells.assign(value=frame["cka"]), "other", "CKA", with_names=True)
    control = score_map(cells.assign(value=frame["shuffled"]), "other", "Shuffled episodes", False)
    heading = alt.Title(
        f"Rows: {down}. Columns: {across}." if down or across else "", anchor="start"
    )
    chart = alt.hconcat(real, control, spacing=14, title=heading)
    return chart.resolve_scale(y="shared").configure_view(stroke=None)


def map_chart(
    frame: pd.DataFrame, settings: Mapping[str, Any], shares: Sequence[float] | None, is_class: bool
) -> alt.TopLevelMixin:
    titles = ["t-SNE 1", "t-SNE 2"]
    if shares is not None:
        titles = [f"component {n} ({x:.0%} of variance)" for n, x in enumerate(shares, start=1)]
    scale = _categories(frame["colour"].nunique()) if is_class else alt.Scale(scheme="viridis")
    colour = alt.Color(f"colour:{'N' if is_class else 'Q'}", title=settings["colour"], scale=scale)
    # Shuffled, so that the last episode does not cover the others.
    frame = frame[["x", "y", "colour"]].sample(frac=1, random_state=0)
    layers = [
        alt.Chart(frame[frame["colour"].isna()]).mark_circle(size=8, color=CONTROL, opacity=0.3),
        alt.Chart(frame.dropna()).mark_circle(size=16, opacity=0.75).encode(colour),
    ]
    axes = alt.X("x:Q", title=titles[0]), alt.Y("y:Q", title=titles[1])
    chart = alt.layer(*(layer.encode(*axes) for layer in layers))
    return chart.properties(title=f"States at {settings['site']}", width=380, height=380)


def dynamics_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """A panel for each concept and a line for each site, with the controls dashed."""
    order, sites = frame["checkpoint"].unique().tolist(), frame["site"].unique().tolist()
    drawn = ["score", "low", "high", "untrained", "observation"]
    frame = frame[["checkpoint", "site", "concept"]].join(frame[drawn].clip(0, 1))
    x = alt.X(
        "checkpoint:N", sort=order, title=None, axis=alt.Axis(labelAngle=-40, labelOverlap=True)
    )
    legend = alt.Legend(labelLimit=300, symbolOpacity=1)
    colour = alt.Color("site:N", sort=sites, scale=_categories(len(sites)), legend=legend)
    base = alt.Chart(frame).encode(x)

    def y(field: str) -> alt.Y:
        return alt.Y(f"{field}:Q", title="held-out score", scale=alt.Scale(domain=[0, 1]))

    layers = alt.layer(
        base.mark_area(opacity=0.15).encode(y("low"), colour, y2="high:Q"),
        base.mark_line(strokeDash=[1, 3], color=CONTROL).encode(y("observation")),
        base.mark_line(strokeDash=[5, 4], strokeWidth=1).encode(y("untrained"), colour),
        base.mark_line(point=True).encode(y("score"), colour),
    ).properties(width=220, height=150)
    note = "Dashed: untrained copies. Dotted: the raw observation. Scores below 0 are drawn at 0."
    heading = alt.Title("Probe scores by checkpoint", subtitle=note)
    return layers.facet(alt.Facet("concept:N", sort=None, title=None), columns=3, title=heading)


def _categories(count: int) -> alt.Scale:
    return alt.Scale(range=CATEGORIES) if count <= len(CATEGORIES) else alt.Scale(scheme="viridis")
