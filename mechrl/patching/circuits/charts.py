"""Charts of circuits and of edges' effects."""

from typing import TYPE_CHECKING

import altair as alt
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING
from mechrl.patching.circuits.nodes import OUTPUT

if TYPE_CHECKING:
    from mechrl.patching.circuits.circuit import Circuit

MOST_EDGES, MOST_NODES, MOST_BARS = 240, 40, 25


def circuit_chart(circuit: "Circuit") -> alt.TopLevelMixin:
    return alt.hconcat(graph_chart(circuit), curve_chart(circuit)).configure_view(stroke=None)


def graph_chart(circuit: "Circuit") -> alt.LayerChart:
    """A row for each site, from the inputs at the bottom. A large circuit shows its strongest part."""
    every = pd.DataFrame(circuit.edges, columns=["sender", "u", "receiver", "v", "score"])
    hidden = circuit.nodes
    inputs = [sender for sender in dict(circuit.links) if sender not in hidden]
    sites = [*(site for site in inputs if site in {*every["sender"]}), *hidden, OUTPUT]
    rows = []
    for site in sites:
        weight = every[every["sender"] == site].groupby("u")["score"].sum()
        parts = [0] if site == OUTPUT else hidden.get(site, weight.index.tolist())
        shown = sorted(weight.reindex(parts).fillna(0).astype(float).nlargest(MOST_NODES).index)
        label = site if len(shown) == len(parts) else f"{site} ({len(shown)} of {len(parts)})"
        rows += [(site, label, x, (i + 0.5) / len(shown)) for i, x in enumerate(shown)]
    nodes = pd.DataFrame(rows, columns=["site", "row", "part", "x"])
    edges = every.merge(nodes, left_on=["sender", "u"], right_on=["site", "part"]).merge(
        nodes, left_on=["receiver", "v"], right_on=["site", "part"], suffixes=("", "_to")
    )
    between = ["sender", "receiver"]
    edges = edges.sort_values("score", ascending=False)
    edges = edges.groupby(between).head(MOST_EDGES // max(edges.groupby(between).ngroups, 1) or 1)
    strongest = edges.groupby(between)["score"].transform("max")
    edges["strength"] = (edges["score"] / strongest).astype(float).fillna(0).clip(0, 1)
    order = list(dict.fromkeys(nodes["row"]))[::-1]
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1]))
    y = alt.Y("row:N", title=None, scale=alt.Scale(domain=order, type="point", padding=0.25))
    lines = alt.Chart(edges[["x", "row", "x_to", "row_to", "strength"]]).mark_rule(color=FINDING)
    lines = lines.encode(
        x,
        y,
        x2="x_to:Q",
        y2="row_to:N",
        opacity=alt.Opacity(
            "strength:Q", legend=None, scale=alt.Scale(domain=[0, 1], range=[0.1, 0.9])
        ),
    )
    dots = alt.Chart(nodes).encode(x, y)
    marks = dots.mark_point(size=230, fill="white", stroke=CONTROL, strokeWidth=1, opacity=1)
    numbers = (
        dots.transform_filter(alt.datum.site != OUTPUT).mark_text(fontSize=8).encode(text="part:N")
    )
    title = f"{sum(map(len, hidden.values())):,} nodes and {len(every):,} edges"
    title += f", the {len(edges)} strongest drawn" if len(edges) < len(every) else ""
    step = max(6 * len(str(nodes["part"].max())), 18)
    width = max(step * int(nodes["site"].value_counts().max()), 280)
    return (lines + marks + numbers).properties(
        width=width, height=max(70 * len(order), 280), title=title
    )


def curve_chart(circuit: "Circuit") -> alt.LayerChart:
    frame, by = circuit.to_frame(), circuit.settings["by"]
    frame = frame.assign(size=circuit.sizes).query("size > 0")
    own = frame[["size", "faithfulness", "low", "high"]]
    random = frame[["size", "random", "random_low", "random_high"]].set_axis(own.columns, axis=1)
    both = pd.concat([own.assign(arm="circuit"), random.assign(arm="random circuits")])
    scale = alt.Scale(type="log" if by == "edge" else "linear", nice=False)
    x = alt.X("size:Q", title=f"{by.capitalize()}s kept", scale=scale).axis(labelSeparation=6)
    colours = alt.Scale(domain=["circuit", "random circuits"], range=[FINDING, CONTROL])
    base = alt.Chart(both).encode(
        x, color=alt.Color("arm:N", title=None, scale=colours).legend(orient="bottom")
    )
    floor = min(float(both["faithfulness"].min()), 0) - 0.05
    y = alt.Y("faithfulness:Q", title="Faithfulness on held-out states").scale(
        domain=[floor, 1.02], nice=False
    )
    band = base.mark_area(opacity=0.2, clip=True).encode(y="low:Q", y2="high:Q")
    chosen = alt.Chart(frame[frame["chosen"]][["size"]]).mark_rule(strokeDash=[4, 4]).encode(x)
    return (base.mark_line(point=True).encode(y) + band + chosen).properties(width=300, height=280)


def strongest_edges_chart(frame: pd.DataFrame) -> alt.TopLevelMixin:
    shown = frame.sort_values("effect", key=abs, ascending=False)[:MOST_BARS]
    names = [f"{x.sites}: {x.sender} to {x.receiver}" for x in shown.itertuples()]
    base = alt.Chart(shown.assign(edge=names)).encode(alt.Y("edge:N", title=None, sort=None))
    bars = base.mark_bar(color=FINDING).encode(alt.X("effect:Q", title="Mean effect of removal"))
    title = f"The {len(shown)} strongest of {len(frame):,} edges"
    return (bars + base.mark_rule().encode(x="low:Q", x2="high:Q")).properties(title=title)
