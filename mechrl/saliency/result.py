"""The result of every saliency method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.result import Result
from mechrl.core.tree import Tree
from mechrl.saliency.layout import Axes, as_planes, part_named, picture_axes

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Saliency(Result):
    """How much each entry of each observation matters to a target.

    `settings` names the method, the target and the baseline.

    Attributes:
        values: Like the observations, or like the site where one was asked for. A part of a
            dictionary that the method left out, such as a categorical one, is None.
        obs: The observations.
        target: The target in each row.
        explained: What each row's attributions should add up to, where the method claims that.
        state: The attribution to the recurrent state, where the method gives one.
        objects: Each object's score, from object masking.
        checks: What else the method measured in each row, such as the target under a learned mask.
    """

    values: Tree
    obs: Tree
    target: Float[Tensor, " batch"]
    explained: Float[Tensor, " batch"] | None = None
    state: Tree = None
    episode: Int[Tensor, " batch"] | None = None
    step: Int[Tensor, " batch"] | None = None
    objects: Mapping[str, Float[Tensor, " batch"]] = field(default_factory=dict, kw_only=True)
    checks: Mapping[str, Float[Tensor, " batch"]] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.target)

    @property
    def parts(self) -> dict[str, Float[Tensor, "batch *part"]]:
        """The values by the name of their site, such as "obs" or "obs.image"."""
        return tree.named_leaves(self.settings.get("site") or "obs", self.values)

    @property
    def total(self) -> Float[Tensor, " batch"]:
        """Each row's sum, over the observation and the state."""
        leaves = tree.leaves((self.values, self.state))
        return torch.stack([leaf.reshape(len(leaf), -1).sum(1) for leaf in leaves]).sum(0)

    @property
    def error(self) -> Float[Tensor, " batch"] | None:
        """How far each row's sum is from what it explains: the completeness error."""
        return None if self.explained is None else self.total - self.explained

    @property
    def relative_error(self) -> float | None:
        """The errors' total size, as a share of the total size of what is explained."""
        if self.explained is None:
            return None
        missed = (self.total - self.explained).abs().sum()
        return float(missed / self.explained.abs().sum()) if missed else 0.0

    def part(self, name: str | None = None) -> str:
        """The full name of a part. The default is the largest."""
        return part_named(name, self.parts)

    def axes(self, part: str | None = None) -> Axes | None:
        """The axes of a row that run down and across a part's picture."""
        name = self.part(part)
        return self.settings.get("axes", {}).get(name, picture_axes(self.parts[name].shape[1:]))

    def maps(self, part: str | None = None) -> Float[Tensor, "batch y x"]:
        """One picture per row, or one line for a vector.

        Channels and stacked frames are combined as `settings["channels"]` says: shares of the target
        add up, a score for a whole location stays as it is, and gradients give their length.
        """
        planes = as_planes(self.parts[self.part(part)], self.axes(part))
        how = self.settings.get("channels", "sum")
        if planes.shape[1] == 1 or how == "same":
            return planes[:, 0]
        return planes.norm(dim=1) if how == "length" else planes.sum(1)

    def to_frame(self) -> "pd.DataFrame":
        """One line per row: the target, the attributions' sum, and its error."""
        import pandas as pd

        columns = {
            "episode": self.episode,
            "step": self.step,
            "target": self.target,
            "total": self.total,
            "explained": self.explained,
            "error": self.error,
            **self.checks,
            **{f"object {name}": scores for name, scores in self.objects.items()},
        }
        return pd.DataFrame({name: x.numpy() for name, x in columns.items() if x is not None})

    def plot(self) -> "alt.TopLevelMixin":
        import altair as alt

        table = self.to_frame().reset_index(names="row")
        return alt.Chart(table).mark_point().encode(x="row:Q", y="total:Q")
