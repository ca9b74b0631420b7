"""Charts of a monitored run, and of a world model's errors."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING
from mechrl.probes.representation_charts import CATEGORIES
from mechrl.training.measurement import ALONE

MOST_PROBE_PANELS, MOST_AGENTS = 9, 6
STEP_AXIS = alt.Axis(tickCount=4, labelExpr="datum.value % 1 ? '' : format(datum.value, '~s')")
TITLES = {
    "drift": "drift (1 - CKA with the start)",
    "dead": "share of units dead",
    "dormant": "share of units dormant",
    "credit": "credit over idling",
    "credit_share": "share of the credit's size",
}


def history_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """A panel for each concept, then one for each other measure, with a line for each site."""
    frame = frame.drop(columns=["decodable", "learned"])
    probes, credit = frame["measure"] == "probe", frame["measure"].str.startswith("credit")
    sites = frame["site"][~credit].unique().tolist()
    blocks = []
    if probes.any():
        blocks.append(_probe_block(frame[probes], sites))
    if (layers := ~probes & ~credit).any():
        agents = frame["agent"][layers].unique()
        notes = [f"The first {MOST_AGENTS} of {len(agents)} agents: see select()."]
        shown = frame[layers & frame["agent"].isin(agents[:MOST_AGENTS])]
        groups = shown.groupby(["agent", "measure"], sort=False)
        panels = [_panel(x, _heading(a, TITLES[m]), "site", sites) for (a, m), x in groups]
        blocks.append(_block(panels, "Drift and idle units", notes * (len(agents) > MOST_AGENTS)))
    if credit.any():
        names = frame["agent"][credit].unique().tolist()
        groups = frame[credit].groupby("measure", sort=False)
        panels = [_panel(x, TITLES[measure], "agent", names) for measure, x in groups]
        blocks.append(_block(panels, "Teammates' credit", []))
    return alt.vconcat(*blocks, spacing=28).resolve_scale(color="independent")


def _probe_block(frame: pd.DataFrame, sites: Sequence[str]) -> alt.ConcatChart:
    drawn = ["value", "low", "high", "untrained", "shuffled", "observation"]
    frame = frame.assign(**frame[drawn].clip(0, 1))
    groups = list(frame.groupby(["agent", "concept"], sort=False))
    notes = ["Dotted: the raw observation. Grey: shuffled episodes, at the highest site."]
    notes += ["Scores below 0 are drawn at 0."]
    if len(groups) > MOST_PROBE_PANELS:
        notes += [f"These {MOST_PROBE_PANELS} of {len(groups)} panels change most: see select()."]
        groups.sort(key=lambda group: -_greatest_change(group[1]))
    panels = []
    for (agent, concept), curves in groups[:MOST_PROBE_PANELS]:
        controls = alt.Chart(curves.groupby("step")[drawn].max().reset_index()).encode(x="step:Q")
        panels.append(
            _panel(curves, _heading(agent, concept), "site", sites, alt.Scale(domain=[0, 1]))
            + controls.mark_line(strokeDash=[1, 3], color="black").encode(y="observation:Q")
            + controls.mark_line(color=CONTROL, strokeWidth=1).encode(y="shuffled:Q")
        )
    return _block(panels, "Held-out probe scores", notes)


def _greatest_change(curves: pd.DataFrame) -> float:
    by_site = curves.groupby("site")["value"]
    return float((by_site.max() - by_site.min()).max())


def _heading(agent: str, title: str) -> str:
    return title if agent == ALONE else f"{agent}: {title}"


def _panel(
    curves: pd.DataFrame, title: str, by: str, names: Sequence[str], scale: alt.Scale | None = None
) -> Any:
    palette: dict[str, Any] = (
        {"range": CATEGORIES} if len(names) <= len(CATEGORIES) else {"scheme": "viridis"}
    )
    legend = alt.Legend(labelLimit=300, symbolOpacity=1, symbolType="stroke", symbolStrokeWidth=3)
    colour = alt.Color(f"{by}:N", scale=alt.Scale(domain=names, **palette), legend=legend)
    x = alt.X("step:Q", title="step", scale=alt.Scale(nice=False), axis=STEP_AXIS)
    base = alt.Chart(curves).encode(x, colour)
    if scale is None:  # A share that stays at zero still needs an axis.
        is_flat = not curves[["value", "untrained"]].abs().max().max() > 0
        scale = alt.Scale(domain=[0, 1]) if is_flat else alt.Scale(zero=True)

    def y(field: str) -> alt.Y:
        return alt.Y(f"{field}:Q", title=None, scale=scale, axis=alt.Axis(tickCount=5))

    return alt.layer(
        base.mark_area(opacity=0.15).encode(y("low"), y2="high:Q"),
        base.mark_line(strokeDash=[5, 4], strokeWidth=1).encode(y("untrained")),
        base.mark_line(point=alt.OverlayMarkDef(size=14), strokeJoin="round").encode(y("value")),
    ).properties(width=200, height=140, title=alt.Title(title, fontSize=11, limit=220))


def _block(panels: Sequence[alt.LayerChart], title: str, notes: Sequence[str]) -> alt.ConcatChart:
    subtitle = ["Dashed: untrained copies. Bands: 95% intervals by episode.", *notes]
    heading = alt.Title(title, subtitle=subtitle, anchor="start", offset=10)
    columns = 2 if len(panels) == 4 else 3
    return alt.concat(*panels, columns=columns, title=heading).resolve_scale(color="shared")


def errors_chart(frame: pd.DataFrame, findings: Sequence[str]) -> alt.TopLevelMixin:
    frame = frame.assign(colour=[FINDING if arm in findings else CONTROL for arm in frame["arm"]])
    base = alt.Chart(frame).encode(alt.Y("arm:N", sort=None, title=None))
    bars = base.mark_bar().encode(
        alt.X("error:Q", title=frame["metric"].iloc[0]), alt.Color("colour:N", scale=None)
    )
    chart = bars + base.mark_rule().encode(x="low:Q", x2="high:Q")
    return chart.properties(width=320, height=alt.Step(24), title="Predicting the next step")
