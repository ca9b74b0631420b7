"""The result of a patching sweep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.intervals import grouped_mean, jackknife, sum_by
from mechrl.core.result import Result

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# A pair's gap is too small below this share of the mean gap, or below what rounding makes.
SMALL_GAP, ROUNDING = 0.01, 1e-5

Estimates: TypeAlias = tuple[Tensor, Tensor, Tensor]


def by_either_side(
    estimate: Callable[[Tensor], Estimates],
    episode: Int[Tensor, " pair"],
    partner: Int[Tensor, " pair"] | None,
) -> Estimates:
    """An estimate over pairs, with the wider of its intervals by each side's episodes.

    Mining gives many states the same few partners, and pairs that share one are not independent.
    """
    if partner is None:
        return estimate(episode)
    (mean, low, high), (_, other_low, other_high) = (
        _for_uneven_episodes(estimate(ids), ids) for ids in (episode, partner)
    )
    return mean, low.minimum(other_low), high.maximum(other_high)


def _for_uneven_episodes(estimates: Estimates, episode: Int[Tensor, " pair"]) -> Estimates:
    """With the degrees of freedom of Kish's effective number of episodes.

    One episode that fails to swing up can be the partner in half of a pendulum's pairs, and then ten
    episodes say about as much as three.
    """
    from scipy.special import stdtrit

    mean, _, high = estimates
    pairs = episode.unique(return_counts=True)[1].double()
    effective = max(float(pairs.sum().square() / pairs.square().sum()), 2)
    margin = (high - mean) * float(stdtrit(effective - 1, 0.975) / stdtrit(len(pairs) - 1, 0.975))
    return mean, mean - margin, mean + margin


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """For each site, the target with one part changed minus the target without, row by row.

    `gap` is what patching everything would give, and None for an ablation. Intervals go by `episode`
    where the states came from a rollout, and else by row. `partner` is the episode of each pair's
    other state.
    """

    values: Mapping[str, Float[Tensor, "batch *part"]]
    gap: Float[Tensor, " batch"] | None
    episode: Int[Tensor, " batch"] | None = None
    partner: Int[Tensor, " batch"] | None = field(default=None, kw_only=True)

    @property
    def normalised(self) -> dict[str, Float[Tensor, "batch *part"]]:
        """Each effect as a share of its pair's gap; NaN where that gap is too small to divide by."""
        gap = self._require_gap()
        gap = gap.where(gap.abs() > max(SMALL_GAP * float(gap.abs().mean()), ROUNDING), torch.nan)
        return {site: x / gap.view(-1, *[1] * (x.ndim - 1)) for site, x in self.values.items()}

    def share(self, effects: Float[Tensor, "batch *part"]) -> tuple[Tensor, Tensor, Tensor]:
        """The share of the gap that some effects close, over all pairs, with its interval.

        It is a ratio of sums, so a pair with next to no gap counts for next to nothing, and gaps of
        opposite signs do not cancel. It is NaN if all gaps are next to nothing.
        """
        gap = self._require_gap().view(-1, *[1] * (effects.ndim - 1)).expand_as(effects)
        size = gap.abs() if gap.abs().mean() > ROUNDING else gap * torch.nan
        both = torch.stack([effects * gap.sign(), size], dim=-1).double()
        return self._widest(
            lambda ids: jackknife(sum_by(both, ids), lambda total: total[..., 0] / total[..., 1])
        )

    def top(self, site: str, k: int = 5) -> list[int]:
        """The parts that go furthest the way of the gap or, in an ablation, either way.

        A part with no effect at all is never among them.
        """
        require_positive(k=k)
        if site not in self.values:
            raise UnknownNameError("swept site", site, self.values)
        values = self.values[site].flatten(1)
        means = values.mean(0).abs() if self.gap is None else self.gap.sign() @ values
        ranked = means.argsort(descending=True)
        return ranked[values.any(0)[ranked]][:k].tolist()

    def to_frame(self) -> "pd.DataFrame":
        """Each part's mean effect with its interval, the mean size, and its `share` of the gap."""
        import pandas as pd

        frames = []
        for site, values in self.values.items():
            values = values.flatten(1)
            estimates = self._widest(partial(grouped_mean, values))
            columns = dict(zip(("effect", "low", "high"), estimates, strict=True))
            columns["size"] = values.abs().mean(0)
            columns |= {} if self.gap is None else {"share": self.share(values)[0]}
            frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
            frames.append(frame.reset_index(names="part").assign(site=site))
        return pd.concat(frames, ignore_index=True)[["site", "part", *columns]]

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.patching.charts import effects_chart

        by = self.settings.get("by", "part")
        widths = {site: x.shape[-1] for site, x in self.values.items() if by == "position"}
        return effects_chart(self.to_frame(), by, widths)

    def _widest(self, estimate: Callable[[Tensor], Estimates]) -> Estimates:
        rows = len(next(iter(self.values.values())))
        episode = torch.arange(rows) if self.episode is None else self.episode
        return by_either_side(estimate, episode, self.partner)

    def _require_gap(self) -> Float[Tensor, " batch"]:
        if self.gap is None:
            raise ValueError("An ablation has no clean-to-corrupt gap to be a share of.")
        return self.gap
