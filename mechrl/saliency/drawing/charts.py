"""Charts of saliency: overlays for pictures, and labelled bars for vectors."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import altair as alt
import pandas as pd
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mechrl.core.charts import CONTROL, FINDING
from mechrl.saliency.drawing.overlays import BACKDROP, LOWERS, RAISES, backdrops_for, paint

if TYPE_CHECKING:
    from mechrl.saliency.result import Saliency

MOST_PICTURES, COLUMNS, WIDTH, GAP = 8, 4, 180, 22
MOST_BARS, MOST_TICKS = 20, 100


def saliency_chart(saliency: "Saliency", part: str | None) -> alt.TopLevelMixin:
    charts = []
    for name in saliency.parts if part is None else [saliency.part(part)]:
        if saliency.axes(name) is None:
            charts.append(bar_chart(saliency.maps(name)[:, 0], saliency.names(name)))
        else:
            charts.append(_overlays(saliency, name))
        if len(saliency.parts) > 1:
            charts[-1] = charts[-1].properties(title=name)
    if saliency.objects:
        charts.append(
            bar_chart(torch.stack(list(saliency.objects.values()), 1), list(saliency.objects))
        )
    about = saliency.settings
    notes = [
        f"{key}: {about[key]}"
        for key in ("site", "layer", "baseline")
        if about.get(key) is not None
    ]
    if saliency.relative_error is not None:
        notes.append(f"the sum is {saliency.relative_error:.1%} off what it explains")
    title = f"{about.get('method')} of {about.get('target')}, for {about.get('agent')}"
    chart = alt.vconcat(*charts, title=alt.Title(title, subtitle="; ".join(notes), anchor="start"))
    return chart.resolve_scale(color="independent")


def picture_chart(pictures: Sequence[Image.Image], captions: Sequence[str]) -> alt.LayerChart:
    """Pictures of one size in a grid, each under its caption."""
    height = WIDTH * pictures[0].height // pictures[0].width
    places = [divmod(index, COLUMNS) for index in range(len(pictures))]
    frame = pd.DataFrame(
        {
            "url": list(map(_data_uri, pictures)),
            "caption": captions,
            "x": [column * (WIDTH + GAP // 2) for _, column in places],
            "y": [line * (height + GAP) + GAP for line, _ in places],
        }
    )
    size: dict[str, Any] = {"width": WIDTH, "height": height}
    base = alt.Chart(frame).encode(
        alt.X("x:Q", scale=None, axis=None), alt.Y("y:Q", scale=None, axis=None)
    )
    images = base.mark_image(align="left", baseline="top", **size).encode(url="url:N")
    texts = base.mark_text(align="left", baseline="bottom", dy=-3, limit=WIDTH).encode(
        text="caption:N"
    )
    return alt.LayerChart(layer=[images, texts], view=alt.ViewBackground(stroke=None)).properties(
        width=int(frame["x"].max()) + WIDTH, height=int(frame["y"].max()) + height
    )


def bar_chart(values: Float[Tensor, "batch entry"], names: Sequence[str]) -> alt.LayerChart:
    """One row's values. For several, each entry's mean size, under the signed value in some rows."""
    sizes = values.abs().nanmean(0).nan_to_num()
    kept = sizes.argsort(descending=True, stable=True)[:MOST_BARS]
    labels = [names[entry] for entry in kept.tolist()]
    bars = pd.DataFrame(
        {"name": labels, "value": (sizes if len(values) > 1 else values[0])[kept].numpy()}
    )
    some = values[_spread_out(len(values), MOST_TICKS)][:, kept]
    ticks = pd.DataFrame({"name": labels * len(some), "value": some.flatten().numpy()}).dropna()
    largest = f"{len(kept)} largest of {len(names)}" if len(kept) < len(names) else None
    channels = (
        alt.Y("name:N", sort=labels, title=largest),
        alt.X("value:Q", title="mean size, and single rows" if len(values) > 1 else "attribution"),
    )
    layers = [alt.Chart(bars).mark_bar(color=FINDING).encode(*channels)]
    if len(values) > 1:
        layers.append(
            alt.Chart(ticks).mark_tick(color=CONTROL, opacity=0.5, size=8).encode(*channels)
        )
    return alt.LayerChart(layer=layers).properties(width=420, height=alt.Step(22))


def _overlays(saliency: "Saliency", part: str) -> alt.LayerChart:
    rows = _spread_out(len(saliency), MOST_PICTURES)
    some, limits = saliency[rows], saliency.limits(part)[rows].tolist()
    backdrops, region = backdrops_for(some, None, part)
    pictures = [
        paint(*each, region) for each in zip(some.maps(part), backdrops, limits, strict=True)
    ]
    captions = [f"row {row}" for row in rows.tolist()]
    if some.step is not None and some.episode is not None:
        times = zip(some.episode.tolist(), some.step.tolist(), strict=True)
        captions = [f"episode {episode}, step {step}" for episode, step in times]
    limit, title = limits[0] or 1.0, "attribution"
    if len(set(limits)) > 1:
        captions = [
            f"{caption} (scale {x:.2g})" for caption, x in zip(captions, limits, strict=True)
        ]
        limit, title = 1.0, "share of scale"
    ends, colours = [-limit, 0, limit], [LOWERS, BACKDROP, RAISES]
    first = 0 if some.maps(part).min() < 0 else 1
    scale = alt.Scale(domain=ends[first:], range=colours[first:], interpolate="rgb")
    legend = alt.Chart(pd.DataFrame({"value": ends[first:]})).mark_point(size=0)
    colour = alt.Color("value:Q", title=title, scale=scale, legend=alt.Legend(format=".2~g"))
    return picture_chart(pictures, captions) + legend.encode(colour)


def _spread_out(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def _data_uri(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
