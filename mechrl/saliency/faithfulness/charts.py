"""Charts of faithfulness scores."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING

if TYPE_CHECKING:
    from mechrl.saliency.faithfulness.curves import Curves


def curves_chart(curves: "Curves") -> alt.TopLevelMixin:
    settings, last = curves.settings, int(curves.counts[-1])
    verb = "deleted" if settings["kind"] == "deletion" else "inserted"
    is_log = settings["spacing"] == "log"
    scale = alt.Scale(type="symlog" if is_log else "linear", domain=[0, last], nice=False)
    axis = alt.Axis(values=[0, *(10**n for n in range(len(str(last))))]) if is_log else alt.Axis()
    colours = alt.Scale(domain=["saliency", "random"], range=[FINDING, CONTROL])
    base = alt.Chart(curves.to_frame()).encode(
        alt.X("locations:Q", title=f"Locations {verb}", scale=scale, axis=axis),
        color=alt.Color("order:N", scale=colours, title="Order"),
    )
    band = base.mark_area(opacity=0.18).encode(y="low:Q", y2="high:Q")
    line = base.mark_line(point=True).encode(alt.Y("mean:Q", title=settings["target"]))
    return (band + line).properties(width=320, height=200, title=settings["method"])


def intervals_chart(
    frame: pd.DataFrame, by: str, title: str, controls: Collection[str] = (), limit: float = 0.0
) -> Any:
    """A mean and its interval in each line, with the controls in grey and a rule at `limit`."""
    frame = frame.assign(colour=[CONTROL if name in controls else FINDING for name in frame[by]])
    base = alt.Chart(frame).encode(
        alt.Y(f"{by}:N", title=None, sort=list(frame[by])), color=alt.Color("colour:N", scale=None)
    )
    points = base.mark_point(filled=True, size=70, opacity=1).encode(alt.X("mean:Q", title=title))
    rule = alt.Chart(pd.DataFrame({"at": [limit]})).mark_rule(strokeDash=[3, 3]).encode(x="at:Q")
    intervals = base.mark_rule(size=2).encode(x="low:Q", x2="high:Q")
    return (points + intervals + rule).properties(width=280, height=alt.Step(24))


def ranking_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    """Each method's score in each set of states, in grey if it fails the sanity check."""
    notes = frame["sane"].map({True: "", False: ", fails the sanity check"})
    costs = frame["ms_per_map"].map("{:.2g}".format).astype(float).map(" ({:g} ms".format)
    frame = frame.assign(label=frame["method"] + costs + notes + ")").rename(
        columns={"score": "mean", "score_low": "low", "score_high": "high"}
    )
    failing = set(frame["label"][~frame["sane"]])
    panels = [
        intervals_chart(part, "label", "Gain over a random order", failing).properties(
            title=f"{states} states"
        )
        for states, part in frame.groupby("states", sort=False)
    ]
    return alt.vconcat(*panels).resolve_scale(x="shared").configure_axisY(labelLimit=320)
