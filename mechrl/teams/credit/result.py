"""Who earned the value, and who works with whom."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError
from mechrl.core.intervals import Estimate, grouped_mean, sum_by
from mechrl.core.result import Result
from mechrl.engine import coalitions

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

NORMAL_95 = 1.96
AVERAGES_ZERO = (
    "Over the whole rollout this credit averages zero for workers and idlers alike, and its size only "
    "shows whose inputs vary the value. For who contributes, use the no-op baseline or shares of the "
    "return."
)


@dataclass(frozen=True, eq=False, repr=False)
class InteractionMap(Result):
    """`values[row, i, j]` is how much teammate i draws on teammate j, or what the pair adds.

    `control` is the same map from untrained weights, where that is of use.
    """

    names: Sequence[str]
    values: Float[Tensor, "batch teammate other"]
    episode: Int[Tensor, " batch"] | None = None
    control: Float[Tensor, "batch teammate other"] | None = None

    @property
    def mean(self) -> Float[Tensor, "teammate other"]:
        """The map, averaged over the rows."""
        return self.values.mean(0)

    @property
    def strength(self) -> Float[Tensor, "teammate other"]:
        """The mean size. A signed interaction can be strong in every state and average zero."""
        return self.values.abs().mean(0)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        index = pd.MultiIndex.from_product([self.names] * 2, names=["teammate", "other"])
        strength, low, high = mean_size(self.values, self.episode)
        columns = {"mean": self.mean, "strength": strength, "low": low, "high": high}
        if self.control is not None:
            columns["untrained"] = self.control.abs().mean(0)
        frame = pd.DataFrame({name: x.flatten().numpy() for name, x in columns.items()}, index)
        is_pair = ~torch.eye(len(self.names), dtype=torch.bool) | (self.strength > 0)
        return frame[is_pair.flatten().numpy()].reset_index()

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.credit.charts import interaction_chart

        return interaction_chart(self)

    def describe(self) -> str:
        """The method and any baseline, in words."""
        against = self.settings.get("baseline")
        return self.settings["method"] + (f", against {against}" if against else "")


@dataclass(frozen=True, eq=False, repr=False)
class Credit(Result):
    """Each teammate's credit in each state, or episode, for `value` against `baseline_value`.

    `parts` has the credit of "obs" and of "actions", where the method tells them apart. `errors` are
    the standard errors of sampled Shapley values, and `luck` is the one that the draw of a background
    gives each teammate's mean. Where a row is an episode, `lengths` has the intact team's steps.
    """

    names: Sequence[str]
    values: Float[Tensor, "batch teammate"]
    value: Float[Tensor, " batch"]
    baseline_value: Float[Tensor, " batch"] | None = None
    _: KW_ONLY
    errors: Float[Tensor, "batch teammate"]
    samples: int = 0
    parts: Mapping[str, Float[Tensor, "batch teammate"]] = field(default_factory=dict)
    luck: Float[Tensor, " teammate"] | None = None
    episode: Int[Tensor, " batch"] | None = None
    step: Int[Tensor, " batch"] | None = None
    lengths: Int[Tensor, " batch"] | None = None
    interactions: InteractionMap | None = None

    def __getitem__(self, name: str) -> Float[Tensor, " batch"]:
        return self.values[:, place_of(name, self.names)]

    @property
    def baseline(self) -> str | None:
        """The baseline's name. Gradients and LRP have none."""
        return self.settings["baseline"]

    @property
    def margins(self) -> Float[Tensor, "batch teammate"]:
        """Half the width of each value's 95% interval from sampling; NaN below 8 samples."""
        return coalitions.margins(self.errors, self.samples)

    @property
    def explained(self) -> Float[Tensor, " batch"]:
        """What the credit should add up to."""
        return self.value if self.baseline_value is None else self.value - self.baseline_value

    @property
    def relative_error(self) -> float:
        """How far the sums are from `explained`, over its size; NaN for a method with no sum."""
        if self.settings["method"] in ("gradient", "importance"):
            return math.nan
        missed = (self.values.sum(1) - self.explained).abs().sum()
        return float(missed / self.explained.abs().sum()) if missed else 0.0

    @property
    def per_episode(self) -> Float[Tensor, "episode teammate"]:
        """The mean over each episode's steps, in the order of the episodes' ids."""
        if self.episode is None:
            raise ValueError("These states have no episodes. Pass episode=, or a rollout.")
        return (
            sum_by(self.values, self.episode) / self.episode.unique(return_counts=True)[1][:, None]
        )

    def estimate(self, name: str) -> Estimate:
        """A teammate's mean credit, with an interval by episode."""
        return Estimate(*(float(x[place_of(name, self.names)]) for x in self._means()))

    def size(self, name: str) -> Estimate:
        """The mean size of a teammate's credit: how much it moves the value, up or down."""
        sizes = mean_size(self.values, self.episode)
        return Estimate(*(float(x[place_of(name, self.names)]) for x in sizes))

    def _means(self) -> tuple[Tensor, Tensor, Tensor]:
        mean, _, high = by_episode(self.values, self.episode)
        margin = high - mean if self.luck is None else (high - mean).hypot(NORMAL_95 * self.luck)
        return mean, mean - margin, mean + margin

    def to_frame(self) -> "pd.DataFrame":
        """One row for each teammate. `steps_frame` has every state."""
        import pandas as pd

        names = ("credit", "low", "high", "size", "size_low", "size_high")
        found = (*self._means(), *mean_size(self.values, self.episode))
        columns = dict(zip(names, found, strict=True))
        if len(self.parts) > 1:
            columns |= {part: values.mean(0) for part, values in self.parts.items()}
        return pd.DataFrame({"teammate": self.names} | {n: x.numpy() for n, x in columns.items()})

    def steps_frame(self) -> "pd.DataFrame":
        """One row for each teammate in each state."""
        import pandas as pd

        rows, count = self.values.shape
        by_row = {"row": torch.arange(rows), "episode": self.episode, "step": self.step}
        return pd.DataFrame(
            {n: x.repeat_interleave(count).numpy() for n, x in by_row.items() if x is not None}
            | {"teammate": list(self.names) * rows}
            | {
                name: x.flatten().numpy()
                for name, x in {"credit": self.values, "error": self.errors, **self.parts}.items()
            }
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.credit.charts import credit_chart

        return credit_chart(self)

    def plot_over_time(self, episode: int | None = None) -> "alt.TopLevelMixin":
        """Each teammate's credit through one episode, by default the first."""
        from mechrl.teams.credit.charts import time_chart

        frame = self.steps_frame()
        if self.episode is not None:
            episode = int(self.episode[0]) if episode is None else episode
            if episode not in self.episode:
                raise UnknownNameError("episode", episode, map(str, self.episode.unique().tolist()))
            frame = frame[frame["episode"] == episode]
        return time_chart(frame, self.describe())

    def describe(self) -> str:
        """The method, what it explains and its baseline, in words."""
        method = self.settings["method"].replace("_", " ").replace("lrp", "LRP")
        method += " Shapley values" if method in ("exact", "sampled") else ""
        against = f", against {self.baseline}" if self.baseline else ""
        return f"{method[0].upper()}{method[1:]} of {self.settings['of']}{against}"

    @property
    def caveat(self) -> str:
        """What a reader of the table or the chart must know."""
        if self.settings.get("cut"):
            return f"Episodes were cut at {self.settings['max_steps']:,} steps."
        return AVERAGES_ZERO if self.settings.get("averages_zero") else ""

    def __repr__(self) -> str:
        error = self.relative_error
        missed = "" if math.isnan(error) else f"; the sums are off by {error:.1%}"
        table = super().__repr__().replace(type(self).__name__, self.describe() + missed, 1)
        return "\n".join([table, *textwrap.wrap(self.caveat, 100)])


def by_episode(values: Tensor, episode: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and its interval. Rows of unknown episodes may all be of one, so they get none."""
    # An ignored teammate's rounding error must not get an interval that excludes zero.
    values = values.masked_fill(values.abs() < 1e-12 * values.abs().max(), 0)
    return grouped_mean(values, torch.zeros(len(values)) if episode is None else episode)


def mean_size(values: Tensor, episode: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    mean, low, high = by_episode(values.abs(), episode)
    return mean, low.clamp_min(0), high


def played_as(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """What decides a team's episodes. Data gathered elsewhere do not say."""
    return (
        {key: settings.get(key) for key in ("env", "seed", "act")} if "seed" in settings else None
    )


def place_of(name: str, names: Sequence[str]) -> int:
    if str(name) not in names:
        raise UnknownNameError("teammate", name, names)
    return names.index(str(name))
