"""Charts of dictionaries and their features."""

from typing import TYPE_CHECKING, Any

import altair as alt
import numpy as np
import pandas as pd
import torch

from mechrl.core.charts import CONTROL, FINDING, SECOND, samples_chart, signed_scale
from mechrl.probes.exemplars import Leaf
from mechrl.probes.state_charts import gallery

if TYPE_CHECKING:
    from mechrl.sae.feature_cards import Card, Cards
    from mechrl.sae.fidelity import Fidelity
    from mechrl.sae.matching import Matches
    from mechrl.sae.reconstruction import Reconstruction

MOST_ROWS = 48


def frequency_chart(found: "Reconstruction") -> alt.TopLevelMixin:
    counts, edges = np.histogram(found.frequency[found.frequency > 0].log10().numpy(), 30)
    bins = pd.DataFrame({"low": 10 ** edges[:-1], "high": 10 ** edges[1:], "features": counts})
    title = (
        f"{found.variance_explained.mean:.1%} of variance explained at L0 {found.l0.mean:.3g}; "
        f"{found.dead:.1%} dead, {found.dense:.1%} dense"
    )
    x = alt.X(
        "low:Q", title="Share of samples in which a feature fires", scale=alt.Scale(type="log")
    )
    bars = alt.Chart(bins, title=alt.Title(title, fontSize=12)).mark_rect(color=FINDING)
    encoded = bars.encode(x, alt.Y("features:Q", title="Features"), x2="high:Q", y2=alt.datum(0))
    return encoded.properties(width=420, height=110)


def fidelity_chart(found: "Fidelity") -> alt.TopLevelMixin:
    returns: Any = samples_chart(
        dict(zip(found.arms, found.returns, strict=True)), "Return", found.cut
    )
    if lost := [f"{arm}: NaN in {n} episodes" for arm, n in found.diverged.items() if n]:
        returns = returns.properties(title=alt.Title(lost, fontSize=12))
    charts: list[Any] = [returns, frequency_chart(found.reconstruction)]
    return alt.vconcat(*charts)


def matches_chart(found: "Matches") -> alt.TopLevelMixin:
    frame = found.to_frame().nlargest(MOST_ROWS, "r")
    frame["name"] = frame["label"] + " (feature " + frame["feature"].astype(str) + ")"
    names = {
        "r": "feature",
        "unit_r": "best unit, same range",
        "any_unit_r": "best unit, any range",
    }
    points = frame[["name", *names]].rename(columns=names).melt("name", var_name="by")
    row = alt.Y("name:N", sort=list(frame["name"]), title=None, axis=alt.Axis(labelLimit=320))
    domain = list(names.values())
    dots = alt.Chart(points).mark_point(filled=True, size=70, opacity=1)
    dots = dots.encode(
        row,
        alt.X("value:Q", title="Correlation on held-out episodes"),
        alt.Color(
            "by:N", title=None, scale=alt.Scale(domain=domain, range=[FINDING, SECOND, CONTROL])
        ),
        alt.Shape("by:N", title=None, scale=alt.Scale(domain=domain)),
    )
    rules = alt.Chart(frame).mark_rule(color=FINDING).encode(row, x="low:Q", x2="high:Q")
    return (rules + dots).properties(width=360)


def card_chart(card: "Card") -> alt.TopLevelMixin:
    shown = pd.DataFrame(card.examples)
    captions = [
        f"{x.kind}: {x.activation:.3g} (ep. {x.episode}, step {x.step})" for x in shown.itertuples()
    ]
    if len(card.settings["positions"]) == 1:  # A feature map's position is drawn as a box.
        captions = [
            f"{x[:-1]}, at {at})" for x, at in zip(captions, shown["position"], strict=True)
        ]
    levels = torch.tensor([0.0]), torch.tensor([255.0])
    drawn = Leaf(*levels, *levels, None, channel_axis=2)
    leaves = {name: card.leaves.get(name, drawn) for name in card.obs}
    bins = pd.DataFrame({"low": card.edges[:-1], "high": card.edges[1:], "steps": card.counts})
    histogram = alt.Chart(bins).mark_rect(color=CONTROL)
    histogram = histogram.encode(
        alt.X("low:Q", title="Activation, where it fires"),
        y="steps:Q",
        x2="high:Q",
        y2=alt.datum(0),
    )
    below = alt.hconcat(histogram.properties(width=340, height=120), _effects_chart(card))
    title = alt.Title(f"Feature {card.feature}", subtitle=summary(card), anchor="start")
    return alt.vconcat(*gallery(card.obs, leaves, captions), below, title=title)


def summary(card: "Card") -> str:
    words = f"Fires at {100 * card.frequency:.2g}% of steps.".replace("1e+02", "100")
    if card.match:
        words += (
            f" Best concept: {card.match['label']}, r = {card.match['r']:.2f} "
            f"(best unit {card.match['unit_r']:.2f}; over any range, {card.match['any_unit_r']:.2f})."
        )
    return words


def _effects_chart(card: "Card") -> Any:
    base = alt.Chart(card.to_frame().iloc[: len(card.settings["actions"])])
    base = base.encode(alt.Y("output:N", sort=None, title=None))
    title = f"What it adds to the {card.settings['measure']} (orange: a random direction)"
    return (
        base.mark_bar(color=FINDING).encode(alt.X("effect:Q", title=title))
        + base.mark_rule().encode(x="low:Q", x2="high:Q")
        + base.mark_tick(color=SECOND, thickness=2).encode(x="control:Q")
    ).properties(width=340)


def cards_chart(found: "Cards") -> alt.TopLevelMixin:
    values, features = found.values[:MOST_ROWS], [card.feature for card in found][:MOST_ROWS]
    cells = pd.DataFrame(
        {"feature": feature, "action": action, "effect": effect}
        for feature, effects in zip(features, values.tolist(), strict=True)
        for action, effect in zip(found.settings["actions"], effects, strict=True)
    )
    scale = signed_scale(float(values.abs().max()))
    chart = alt.Chart(cells).mark_rect()
    return chart.encode(
        alt.X("feature:N", sort=None, title="Feature"),
        alt.Y("action:N", sort=None, title=None),
        alt.Color("effect:Q", scale=scale, title=["Added to the", found.settings["measure"]]),
    ).properties(width=alt.Step(15), height=alt.Step(18))
