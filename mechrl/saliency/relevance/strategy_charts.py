"""Showing each of SpRAy's strategies."""

from typing import TYPE_CHECKING

import altair as alt
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.charts import signed_scale

if TYPE_CHECKING:
    from mechrl.saliency.relevance.strategies import Strategies

SIDE, EXAMPLES, MOST_BARS = 100, 3, 12


def strategies_chart(found: "Strategies") -> alt.TopLevelMixin:
    """A vector has bars by entry. A picture has bars by channel, and maps."""
    is_vector = found.maps.shape[1] == found.channels.shape[2] == 1
    shares = found.channels
    if is_vector:
        shares = torch.cat([found.maps.clamp(min=0), found.maps.clamp(max=0)], 1)
    means = torch.stack([shares[found.values == each].mean(0) for each in range(len(found))])
    # Of many, show those in which the strategies differ most.
    spread = (means - means.mean(0) * (len(found) > 1)).abs().sum((0, 1))
    shown = spread.argsort(descending=True)[:MOST_BARS].sort().values
    limit, lines = float(means.abs().max()), []
    for strategy, mean in enumerate(means):
        own = found.values == strategy
        parts = [_bars(mean, shown, "Entry" if is_vector else "Channel", limit)]
        if not is_vector:
            rows = found.examples(strategy, EXAMPLES).tolist()
            parts.append(_map(found.maps[own].mean(0), "Mean map"))
            parts += [_map(found.maps[row], f"Row {row}") for row in rows]
        title = f"Strategy {strategy}: {own.float().mean():.0%} of decisions"
        lines.append(alt.hconcat(*parts, title=title, spacing=12))
    return alt.vconcat(*lines).configure_view(stroke=None)


def _bars(mean: Float[Tensor, "side=2 part"], shown: Tensor, name: str, limit: float) -> alt.Chart:
    sides = mean[:, shown]
    frame = pd.DataFrame({"part": shown.repeat(2).numpy(), "share": sides.flatten().numpy()})
    frame["value"] = frame["share"].map(lambda share: 0.7 if share > 0 else -0.7)
    x = alt.X("share:Q", title="Share against and for", scale=alt.Scale(domain=[-limit, limit]))
    bars = (
        alt.Chart(frame)
        .mark_bar()
        .encode(x.axis(format="%"), alt.Y("part:O", title=name), _colour())
    )
    return bars.properties(width=200, height=max(SIDE, 12 * len(shown)))


def _map(values: Float[Tensor, "y x"], title: str) -> alt.Chart:
    y, x = torch.ones_like(values).nonzero().T.numpy()
    scaled = values.flatten() / values.abs().max().clamp(min=1e-30)
    cells = alt.Chart(pd.DataFrame({"y": y, "x": x, "value": scaled.numpy()}))
    cells = cells.mark_rect().encode(alt.X("x:O", axis=None), alt.Y("y:O", axis=None), _colour())
    title_ = alt.Title(title, fontSize=11, fontWeight="normal")
    return cells.properties(width=SIDE * values.shape[1] // len(values), height=SIDE, title=title_)


def _colour() -> alt.Color:
    return alt.Color("value:Q", scale=signed_scale(1.0), title="Relevance (each map's own scale)")
