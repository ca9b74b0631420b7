"""Observations side by side: frames for pictures, and labelled bars for vectors."""

import base64
import io
from collections.abc import Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any

import altair as alt
import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Shaped
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mechrl.core.charts import CONTROL, FINDING, SECOND

if TYPE_CHECKING:
    from mechrl.probes.exemplars import Leaf, Prototypes
    from mechrl.probes.maximisation import Maximised

SIDE, COLUMNS, MOST_BARS, BINS = 170, 6, 16, 40


def prototypes_chart(found: "Prototypes") -> alt.TopLevelMixin:
    frame = found.to_frame()
    captions = [
        f"{x.activation:.3g} in episode {x.episode}, step {x.step}" for x in frame.itertuples()
    ]
    counts, edges = np.histogram(found.activations.double().numpy(), BINS)
    bins = pd.DataFrame({"activation": edges[:-1], "end": edges[1:], "steps": counts})
    ticks = [0, *(10**power for power in range(len(str(counts.max()))))]
    height = alt.Y("steps:Q", scale=alt.Scale(type="symlog"), axis=alt.Axis(values=ticks))
    x = alt.X("activation:Q", title="activation at all steps, with the prototypes marked")
    bars = alt.Chart(bins).mark_rect(color=CONTROL).encode(x, height, x2="end:Q", y2=alt.datum(0))
    marks = alt.Chart(frame).mark_rule(color=SECOND, strokeWidth=2).encode(x)
    how = "least" if found.settings["lowest"] else "most"
    return alt.vconcat(
        *gallery(found.obs, found.leaves, captions),
        (bars + marks).properties(width=2 * SIDE, height=70),
        title=f"The states that {how} excite {found.settings['feature']}",
    )


def maximised_chart(found: "Maximised") -> alt.TopLevelMixin:
    obs = {name: torch.cat([seen, found.obs[name]]) for name, seen in found.seen.items()}
    captions = [f"Made from {x.start}: {x.reached:.3g}" for x in found.to_frame().itertuples()]
    panels = gallery(obs, found.leaves, [f"Largest in play: {found.largest_seen:.3g}", *captions])
    memory = f", with the {state} state" if (state := found.settings["state"]) else ""
    return alt.vconcat(*panels, title=f"Maximising {found.settings['feature']}{memory}")


def gallery(
    obs: Mapping[str, Tensor], leaves: Mapping[str, "Leaf"], captions: Sequence[str]
) -> list[Any]:
    rows = []
    for name, leaf in leaves.items():
        panels = (_bars if leaf.names else _frames)(obs[name].double(), leaf)
        titled = [
            panel.properties(title=alt.Title(caption, fontSize=11, fontWeight="normal"))
            for panel, caption in zip(panels, captions, strict=True)
        ]
        rows += [alt.hconcat(*titled[at : at + COLUMNS]) for at in range(0, len(titled), COLUMNS)]
    return rows


def _bars(obs: Float[Tensor, "state *entry"], leaf: "Leaf") -> list[Any]:
    """Entries differ in scale, so bars show how unusual each is, and the text what it is."""
    values = obs.reshape(len(obs), -1)
    z = ((values - leaf.mean.flatten()) / leaf.std.flatten()).nan_to_num(0, 0, 0)
    shown = z.abs().mean(0).argsort(descending=True, stable=True)[:MOST_BARS].sort().values
    limit, names = float(z[:, shown].abs().max()) or 1.0, np.array(leaf.names)[shown.numpy()]
    panels = []
    for at, (raw, unusual) in enumerate(zip(values[:, shown], z[:, shown], strict=True)):
        frame = pd.DataFrame({"entry": names, "value": raw.numpy(), "z": unusual.numpy()})
        axis = None if at % COLUMNS else alt.Axis()
        base = alt.Chart(frame).encode(alt.Y("entry:N", sort=None, title=None, axis=axis))
        x = alt.X("z:Q", title="SDs from the mean in play", scale=alt.Scale(domain=[-limit, limit]))
        text = base.mark_text(align="left", fontSize=10).encode(
            alt.Text("value:Q", format=".3~g"), x=alt.value(SIDE - 36)
        )
        bars = base.mark_bar(color=FINDING).encode(x)
        panels.append((bars + text).properties(width=SIDE - 40, height=alt.Step(18)))
    return panels


def _frames(obs: Float[Tensor, "state *picture"], leaf: "Leaf") -> list[Any]:
    """All on one scale, which covers real play."""
    low, high = min(leaf.low.min(), obs.min()), max(leaf.high.max(), obs.max())
    levels = 255 * (obs - low) / (float(high - low) or 1.0)
    return [
        alt.Chart(pd.DataFrame({"url": [_data_url(_picture(each, leaf.channel_axis))]}))
        .mark_image(width=SIDE, height=SIDE)
        .encode(url="url:N", x=alt.value(SIDE / 2), y=alt.value(SIDE / 2))
        .properties(width=SIDE, height=SIDE)
        for each in levels
    ]


def _picture(levels: Float[Tensor, "*picture"], channel_axis: int) -> Shaped[Tensor, "y x *colour"]:
    """Three channels are colours. Any other number, such as stacked frames, are tiled in order."""
    if levels.ndim == 2:
        return levels
    if levels.ndim > 3 and levels.shape[-1] <= 4:  # A stack of pictures with their colours last.
        levels = levels.movedim(-1, 1)
    planes = levels.movedim(channel_axis, 0) if levels.ndim == 3 else levels.flatten(0, -3)
    if len(planes) == 3:
        return planes.movedim(0, -1)
    across = ceil(len(planes) ** 0.5)
    planes = functional.pad(planes, (0, 1, 0, 1, 0, -len(planes) % across), value=255)
    return rearrange(planes, "(down across) y x -> (down y) (across x)", across=across)[:-1, :-1]


def _data_url(levels: Tensor) -> str:
    picture, file = Image.fromarray(levels.round().byte().numpy()), io.BytesIO()
    zoom = max(2 * SIDE // max(picture.size), 1)
    picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST).save(
        file, "png"
    )
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
