"""Charts of steering results."""

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING
from mechrl.steering.curve import ARMS


def curve_chart(frame: pd.DataFrame, measure: str | None) -> alt.TopLevelMixin:
    """The paired change in behaviour and in return against strength, with 95% bands."""
    titles = {"measured": f"Change in {measure}", "return": "Change in return"}
    scale = alt.Scale(domain=list(ARMS), range=[FINDING, CONTROL])
    base = alt.Chart(frame).encode(
        alt.X("strength:Q", title="Strength (site spreads)"),
        color=alt.Color("direction:N", scale=scale, title=None, legend=alt.Legend(orient="top")),
    )
    panels = []
    for quantity, title in titles.items():
        if quantity in frame:
            band = base.mark_area(opacity=0.18).encode(
                y=f"{quantity}_low:Q", y2=f"{quantity}_high:Q"
            )
            line = base.mark_line(point=True).encode(alt.Y(f"{quantity}_change:Q", title=title))
            panels.append((band + line).properties(width=300, height=220))
    return alt.hconcat(*panels, spacing=30)
