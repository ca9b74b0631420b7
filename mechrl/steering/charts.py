"""Charts of steering results."""

from typing import Any

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING
from mechrl.steering.curve import ARMS, SteeringCurve


def curve_chart(curve: SteeringCurve) -> alt.TopLevelMixin:
    """The paired change in behaviour, return and KL against strength, with 95% bands."""
    frame, measure = curve.to_frame(), curve.settings.get("measure")
    unit = "share of the edit" if "scaled" in curve.settings else "site spreads"
    titles = {
        "measured": f"Change in {measure}",
        "return": "Change in return",
        "kl": "KL per step (nats)",
    }
    scale = alt.Scale(domain=list(ARMS), range=[FINDING, CONTROL])
    base = alt.Chart(frame).encode(
        alt.X("strength:Q", title=f"Strength ({unit})"),
        color=alt.Color("direction:N", scale=scale, title=None, legend=alt.Legend(orient="top")),
    )
    panels = []
    for quantity, title in titles.items():
        if quantity in frame:
            band = base.mark_area(opacity=0.18).encode(
                y=f"{quantity}_low:Q", y2=f"{quantity}_high:Q"
            )
            line = base.mark_line(point=True).encode(alt.Y(f"{quantity}_change:Q", title=title))
            panels.append((band + line).properties(width=240, height=200))
    return alt.hconcat(*panels, spacing=30, title=alt.Title(curve.notes or "", fontSize=11))


def search_chart(frame: pd.DataFrame, measure: str, held_out: SteeringCurve) -> alt.TopLevelMixin:
    """Each candidate on the search's own seeds, hollow if too costly; then the choice on fresh ones."""
    base = alt.Chart(frame).encode(
        alt.X("strength:Q", title="Strength (site spreads)"),
        alt.Y("change:Q", title=f"Change in {measure}"),
        alt.Color("candidate:N", title=None, sort=None),
    )
    points = base.mark_point().encode(
        fill=alt.condition(
            "datum.allowed", alt.Fill("candidate:N", legend=None, sort=None), alt.value("white")
        )
    )
    tried = (base.mark_line() + points).properties(width=240, height=200, title="Search")
    fresh: Any = held_out.plot().properties(title=["Fresh seeds", *held_out.notes])
    return alt.vconcat(tried, fresh).resolve_scale(color="independent", fill="independent")


def gain_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """The target's gain for each direction at the same KL limit, with its interval."""
    scale = alt.Scale(domain=list(frame["direction"]), range=[FINDING, CONTROL])
    base = alt.Chart(frame).encode(alt.Y("direction:N", title=None, sort=None))
    bars = base.mark_bar().encode(
        alt.X("gain:Q", title="Gain in the target"),
        color=alt.Color("direction:N", scale=scale, legend=None),
    )
    return (bars + base.mark_rule().encode(x="low:Q", x2="high:Q")).properties(width=360)
