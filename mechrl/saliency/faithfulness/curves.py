"""Deletion and insertion: what the target does as a map's locations go, or come, in its order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.inputs import Context
from mechrl.core.intervals import Estimate
from mechrl.core.output import Output
from mechrl.core.result import Result
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.nested import Nested, nested_targets
from mechrl.saliency.faithfulness.maps import (
    Maps,
    by_episode,
    episodes_of,
    maps_of,
    masker_for,
    order_keys,
)
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Kind: TypeAlias = Literal["deletion", "insertion"]
Spacing: TypeAlias = Literal["log", "even"]
STEPS = 12


def keeps_action(output: Output, context: Context) -> Float[Tensor, " batch"]:
    """The probability of the action that is really chosen; without logits, `chosen_action`."""
    chosen = targets.chosen_action(output, context)
    return chosen if output.logits is None else chosen.exp()


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Result):
    """The target once `counts` locations are deleted or inserted, in a map's order and at random."""

    counts: Int[Tensor, " point"]
    values: Float[Tensor, "batch point"]
    random: Float[Tensor, "batch point"] | None
    episode: Int[Tensor, " batch"]

    @property
    def area(self) -> Float[Tensor, " batch"]:
        """Each curve's mean height, along the axis on which its points are evenly spaced."""
        return self._area(self.values)

    @property
    def gains(self) -> Float[Tensor, " batch"]:
        """How much better each row's area is than the random order's. More is better."""
        if self.random is None:
            raise ValueError("These curves have no random order to compare with: control=False.")
        gap = self.area - self._area(self.random)
        return -gap if self.settings["kind"] == "deletion" else gap

    @property
    def gain(self) -> Estimate:
        return by_episode(self.gains, self.episode)

    def _area(self, curves: Tensor) -> Float[Tensor, " batch"]:
        axis = self.counts.to(curves)
        axis = axis.log1p() if self.settings["spacing"] == "log" else axis
        return torch.trapezoid(curves, axis / axis[-1])

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        orders = {"saliency": self.values, "random": self.random}
        return pd.DataFrame(
            {"order": order, "locations": count, **by_episode(column, self.episode)._asdict()}
            for order, curves in orders.items()
            if curves is not None
            for count, column in zip(self.counts.tolist(), curves.T, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.saliency.faithfulness.charts import curves_chart

        return curves_chart(self)

    def __repr__(self) -> str:
        gain = "" if self.random is None else f", better than a random order by {self.gain}"
        return f"Curves({self.settings['kind']}: area {float(self.area.mean()):.3g}{gain})"


def deletion(
    agent: Agent,
    obs: Any,
    saliency: Any,
    *,
    target: Target = keeps_action,
    state: Tree = None,
    fill: Any = None,
    steps: int = STEPS,
    spacing: Spacing = "log",
    control: bool = True,
    seed: int = 0,
) -> Curves:
    """Fill in locations from the most salient down (Petsiuk et al. 2018). A good map falls fast.

    A location is a pixel in all channels and stacked frames, or an entry of a vector.

    `saliency` is a `Saliency` of these rows, or their maps. `fill` is as in `occlusion`, but a
    vector's default is the mean of these rows. Scores favour a method that uses the same fill.

    With `spacing="log"` most of the `steps` fall among the first locations, as a ball of a few
    pixels needs; "even" gives the area that papers on photographs report. `control` also deletes in
    a random order.
    """
    question = Question(agent, obs, state, target)
    return _curves("deletion", question, saliency, fill, steps, spacing, control, seed)


def insertion(
    agent: Agent,
    obs: Any,
    saliency: Any,
    *,
    target: Target = keeps_action,
    state: Tree = None,
    fill: Any = None,
    steps: int = STEPS,
    spacing: Spacing = "log",
    control: bool = True,
    seed: int = 0,
) -> Curves:
    """Start from the fill and bring locations back. A good map rises fast. See `deletion`."""
    question = Question(agent, obs, state, target)
    return _curves("insertion", question, saliency, fill, steps, spacing, control, seed)


def _curves(
    kind: Kind,
    question: Question,
    saliency: Any,
    fill: Any,
    steps: int,
    spacing: Spacing,
    control: bool,
    seed: int,
) -> Curves:
    maps, rng = maps_of(saliency), np.random.default_rng(seed)
    masker = masker_for(question, maps, fill, saliency)
    counts = counts_for(maps[0].numel(), steps, spacing)
    values = trace(kind, masker, maps, counts, rng)
    random = trace(kind, masker, torch.zeros_like(maps), counts, rng) if control else None
    settings = {
        "agent": question.agent.name,
        "method": getattr(saliency, "settings", {}).get("method", "given"),
        "target": question.target_name,
        "fill": masker.fill_name,
    }
    settings |= {"kind": kind, "spacing": spacing, "seed": seed}
    return Curves(counts, values, random, episodes_of(question, len(maps)), settings=settings)


def counts_for(locations: int, steps: int, spacing: Spacing) -> Int[Tensor, " point"]:
    require_positive(steps=steps)
    if spacing not in ("log", "even"):
        raise UnknownNameError("spacing", spacing, ("log", "even"))
    if locations <= steps:
        return torch.arange(locations + 1)
    shares = torch.linspace(0, 1, steps + 1, dtype=torch.double)
    counts = (locations + 1) ** shares - 1 if spacing == "log" else locations * shares
    return counts.round().long().unique()


def trace(
    kind: Kind, masker: Masker, maps: Maps, counts: Tensor, rng: np.random.Generator
) -> Float[Tensor, "batch point"]:
    """The target at each count. Insertion is deletion from the other end, read backwards."""
    deletes, steps = kind == "deletion", len(counts) - 1
    stages = torch.from_numpy(_stages(order_keys(maps, rng), counts.numpy())).view(maps.shape)
    masks = Nested((stages if deletes else steps - 1 - stages).to(masker.leaf.device), steps)
    before, after = nested_targets(masker.question.variants([masker.name]), masker.canvas, masks)
    values = torch.cat([before[:, None], after], dim=1).cpu()
    return values if deletes else values.flip(1)


def _stages(
    keys: Int[np.ndarray, "batch location"], counts: Int[np.ndarray, " point"]
) -> Int[np.ndarray, "batch location"]:
    """The step at which each location's turn comes. Sorting is three times as fast as argsort."""
    stages = np.zeros(keys.shape, np.min_scalar_type(len(counts)))
    for first in np.sort(keys)[:, counts[1:-1]].T:
        stages += (keys >= first[:, None]).view(np.uint8)
    return stages.astype(np.int32)
