"""The chart of a sparse probe."""

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING, SECOND, THIRD

ARMS = {
    "score": ("Chosen units", FINDING),
    "full": ("All units", THIRD),
    "random": ("Random units", SECOND),
    "shuffled": ("Shuffled episodes", CONTROL),
}
# R² has no lower bound, and one wild control must not flatten the rest.
LOWEST_SHOWN = -0.25


def sparse_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """Scores against the number of units, with each named unit written beside its point."""
    first, (names, colours) = frame.iloc[0], zip(*ARMS.values(), strict=True)
    arms = frame.rename(columns=dict(zip(ARMS, names, strict=True)))
    arms = arms.melt("units", list(names), var_name="arm")
    scale = alt.Scale(domain=[max(min(arms["value"].min(), 0), LOWEST_SHOWN), 1], clamp=True)
    x = alt.X(
        "units:Q",
        title="Units",
        axis=alt.Axis(tickMinStep=1),
        scale=alt.Scale(nice=False, zero=False, padding=14),
    )
    y = alt.Y("value:Q", title=f"Held-out {first['metric']}", scale=scale)
    colour = alt.Color("arm:N", title=None, scale=alt.Scale(domain=names, range=colours))
    own = alt.Chart(frame.assign(value=frame["score"])).encode(x, y)
    band = own.mark_area(color=FINDING, opacity=0.15).encode(y="low:Q", y2="high:Q")
    lines = alt.Chart(arms).mark_line(point=True).encode(x, y, colour)
    labels = own.transform_filter(alt.datum.named).mark_text(dy=13, dx=7, color=FINDING)
    named, subtitle = frame[frame["named"]], ["No units are named"]
    if len(named):
        subtitle = [
            f"Named, in order: {', '.join(map(str, named['unit']))}",
            f"They score {named['score'].iloc[-1]:.2f}, and all units {first['full']:.2f}",
        ]
    title = alt.Title(f"{first['concept']} in {first['site']}", subtitle=subtitle)
    return alt.layer(lines, band, labels.encode(text="unit:N"), title=title, width=400, height=240)
