"""The pointing game: whether a map's peak is on an object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import as_tensor
from mechrl.core.intervals import Estimate
from mechrl.core.layout import box_masks
from mechrl.core.result import Result
from mechrl.saliency.faithfulness.maps import Maps, by_episode, episodes_of, maps_of

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Pointing(Result):
    """Each row's hit, and the `chance` of a random point. Both are NaN where no object is seen."""

    values: Float[Tensor, " batch"]
    chance: Float[Tensor, " batch"]
    episode: Int[Tensor, " batch"]

    @property
    def rate(self) -> Estimate:
        return by_episode(self.values, self.episode)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        points = {"the map's peak": self.values, "a random point": self.chance}
        rows = ({"point": n, **by_episode(x, self.episode)._asdict()} for n, x in points.items())
        return pd.DataFrame(rows)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.saliency.faithfulness.charts import intervals_chart

        return intervals_chart(self.to_frame(), "point", "Share on an object", ["a random point"])


def pointing_game(saliency: Any, boxes: Any) -> Pointing:
    """How often the strongest location, of either sign, is in a box (Zhang et al. 2018).

    It scores agreement with what you think matters, which need not be what the agent uses. Tied
    peaks share the hit, so a flat map scores as chance does.

    `boxes` is one box, one for each row, or several of those by name as from `object_boxes`.
    """
    maps = maps_of(saliency).abs()
    inside = covered(boxes, maps).flatten(1)
    if not inside.any():
        raise NotApplicableError("No box covers a pixel. A box is (top, left, bottom, right).")
    peaks = maps.flatten(1) == maps.flatten(1).amax(1, keepdim=True)
    hits, chance = (peaks & inside).sum(1) / peaks.sum(1), inside.float().mean(1)
    hits, chance = (x.where(inside.any(1), torch.nan) for x in (hits, chance))
    settings = {"method": getattr(saliency, "settings", {}).get("method", "given")}
    return Pointing(hits, chance, episodes_of(saliency, len(maps)), settings=settings)


def covered(boxes: Any, maps: Maps) -> Tensor:
    """The pixels of each map that are in any of the boxes."""
    inside = torch.zeros(maps.shape, dtype=torch.bool)
    for given in boxes.values() if isinstance(boxes, Mapping) else [boxes]:
        box = as_tensor(given).cpu().float()
        if box.shape not in ((4,), (len(maps), 4)):
            raise ValueError(
                f"A box is 4 numbers, for all {len(maps)} rows or for each, but got the shape "
                f"{tuple(box.shape)}."
            )
        inside |= box_masks(box, (maps.shape[1], maps.shape[2]))
    return inside
