"""What the charts of teams share."""

import textwrap
from collections.abc import Mapping, Sequence

import altair as alt
import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from mechrl.core.charts import FINDING, SECOND, THIRD
from mechrl.core.intervals import share_estimate

OKABE_ITO = [FINDING, SECOND, THIRD, "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]


def titled(text: str, note: str = "") -> alt.Title:
    below = textwrap.wrap(note, 100) or alt.Undefined
    return alt.Title(textwrap.wrap(text, 90), subtitle=below, anchor="start", fontSize=12)


def colours(names: Sequence[str], field: str = "teammate", legend: bool = True) -> alt.Color:
    names = list(names)
    scale = alt.Scale(domain=names, range=OKABE_ITO)
    scale = scale if len(names) <= len(OKABE_ITO) else alt.Scale(domain=names, scheme="viridis")
    return alt.Color(f"{field}:N", scale=scale, legend=alt.Legend(title=None) if legend else None)


def shares_chart(
    hits: Mapping[str, Bool[Tensor, "arm episode"]], arms: Sequence[str], title: str
) -> alt.TopLevelMixin:
    """For each arm, a bar with its interval for each kind of hit."""
    frame = pd.DataFrame(
        {"kind": kind, "arm": arm, **share_estimate(row)._asdict()}
        for kind, rows in hits.items()
        for arm, row in zip(arms, rows, strict=True)
    )
    base = alt.Chart(frame).encode(
        alt.Y("arm:N", title=None, sort=None), yOffset=alt.YOffset("kind:N", sort=None)
    )
    share = alt.X("mean:Q", title="Share of episodes", scale=alt.Scale(domain=[0, 1]))
    bars = base.mark_bar().encode(share, colours(list(hits), "kind").legend(title=title))
    return (bars + base.mark_rule().encode(x="low:Q", x2="high:Q")).properties(
        width=420, height=14 * (len(hits) + 1) * len(arms)
    )
