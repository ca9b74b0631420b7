"""The result of a patching sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import grouped_mean
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """For each site, the target with one part patched minus the target without, pair by pair.

    `gap` is the target on clean minus the target on corrupt: what patching everything would give.
    Intervals go by the corrupt states' `episode` where they came from a rollout, and else by pair.
    """

    values: Mapping[str, Float[Tensor, "batch *part"]]
    gap: Float[Tensor, " batch"]
    episode: Int[Tensor, " batch"] | None = None

    def top(self, site: str, k: int = 5) -> list[int]:
        """The parts of a site with the largest mean effect, strongest first."""
        if site not in self.values:
            raise UnknownNameError("swept site", site, self.values)
        return self.values[site].flatten(1).mean(0).argsort(descending=True)[:k].tolist()

    def to_frame(self) -> "pd.DataFrame":
        """Each part's mean effect with its interval, and the mean size of the effect."""
        import pandas as pd

        episode = torch.arange(len(self.gap)) if self.episode is None else self.episode
        frames = []
        for site, values in self.values.items():
            effect, low, high = grouped_mean(values.flatten(1), episode)
            columns = {
                "effect": effect,
                "low": low,
                "high": high,
                "size": values.flatten(1).abs().mean(0),
            }
            frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
            frames.append(frame.reset_index(names="part").assign(site=site))
        return pd.concat(frames, ignore_index=True)[["site", "part", *columns]]

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.patching.charts import effects_chart

        return effects_chart(self.to_frame(), self.settings.get("by", "part"))
