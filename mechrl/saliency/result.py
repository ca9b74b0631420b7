"""The result of every saliency method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from mechrl.core import tree
from mechrl.core.layout import Axes, as_planes, part_named, picture_axes
from mechrl.core.result import Result
from mechrl.core.tree import Tree
from mechrl.rollouts.concepts import MAX_OBSERVATION_ENTRIES, entry_names
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.video import pictures_of
from mechrl.saliency.drawing.overlays import limits_of

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Saliency(Result):
    """How much each entry of each observation matters to a target.

    `values` is like the observations `obs`, or like the site where one was asked for. A part of a
    dictionary that the method left out, such as a categorical one, is None. `state` is the
    attribution to the recurrent state, where the method gives one. `settings` names the method, the
    target and the baseline.

    For each row, `target` is the target, `explained` what the attributions should add up to where
    the method claims that, `objects` the scores from object masking, and `checks` whatever else the
    method measured. `screens` are the pictures that `plot` draws on, once `over` has added them.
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
    screens: UInt8[Tensor, "batch y x 3"] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Any) -> Self:
        """Some rows, as a result of their own."""
        rows = torch.arange(len(self))[rows].reshape(-1)
        by_row = {each.name: getattr(self, each.name) for each in fields(self)}
        del by_row["settings"]
        return replace(self, **tree.take(by_row, rows))

    def over(self, shown: Rollout | Sequence[Any], env: EnvSource = None) -> Self:
        """This result with each row's rendered screen, to draw on.

        `shown` is the rows that were explained, which are played again in `env`, or their pictures.
        """
        if len(shown) != len(self):
            raise ValueError(f"There are {len(self)} maps, but {len(shown)} rows to draw them on.")
        if isinstance(shown, Rollout):
            if shown.agent is None:
                raise ValueError("This rollout has no agent to play it again. Pass its pictures.")
            seen = tree.leaves(shown.agent.inputs(shown).obs)
            if not all(
                torch.equal(x.cpu(), y) for x, y in zip(seen, tree.leaves(self.obs), strict=False)
            ):
                raise ValueError(
                    "These are not the rows that were explained: their observations differ. To draw "
                    "on other screens, pass the pictures."
                )
            shown = pictures_of(shown.agent, env, shown)
        screens = torch.tensor(np.stack([np.asarray(picture) for picture in shown]))
        if screens.dtype != torch.uint8 or screens.shape[3:] != (3,):
            raise ValueError(
                "Pictures are RGB images, or uint8 arrays of shape (height, width, 3)."
            )
        return replace(self, screens=screens)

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
        # Plane by plane, since a reduction over a few channels that lie last is ten times slower.
        total = reduce(torch.add, (planes.square() if how == "length" else planes).unbind(1))
        return total.sqrt() if how == "length" else total

    def limits(self, part: str | None = None) -> Float[Tensor, " batch"]:
        """The size that gets the full colour in each row's overlay: one number for each episode."""
        return limits_of(self.maps(part).abs().amax((1, 2)), self.episode)

    def names(self, part: str | None = None) -> list[str]:
        """What the entries of a vector are called."""
        name = self.part(part)
        known = entry_names(self.values, self.settings.get("env", "")) if name == "obs" else {}
        return list(known) or [f"{name}[{entry}]" for entry in range(self.parts[name][0].numel())]

    def to_frame(self) -> "pd.DataFrame":
        """One line per row: the target, the attributions' sum and its error, and a vector's entries."""
        import pandas as pd

        entries = {
            entry: column
            for name, values in self.parts.items()
            if self.axes(name) is None and values[0].numel() <= MAX_OBSERVATION_ENTRIES
            for entry, column in zip(self.names(name), self.maps(name)[:, 0].T, strict=True)
        }
        columns = {
            "episode": self.episode,
            "step": self.step,
            "target": self.target,
            "peak": self.maps().abs().amax((1, 2)),
            "total": self.total if self.settings.get("channels", "sum") == "sum" else None,
            "explained": self.explained,
            "error": self.error,
            **self.checks,
            **entries,
            **{f"object {name}": scores for name, scores in self.objects.items()},
        }
        return pd.DataFrame({name: x.numpy() for name, x in columns.items() if x is not None})

    def plot(self, part: str | None = None) -> "alt.TopLevelMixin":
        """Overlays of up to eight rows for a picture, and labelled bars for a vector."""
        from mechrl.saliency.drawing.charts import saliency_chart

        return saliency_chart(self, part)
