"""Linear centred kernel alignment (CKA) between sites, within an agent or across two."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.core.intervals import jackknife, sum_by
from mechrl.core.result import Result
from mechrl.engine.kernels import linear
from mechrl.probes.features import Features, Read
from mechrl.probes.fitting import recorded_sites
from mechrl.probes.labels import Split
from mechrl.probes.states import matching_sites, replayed, whole_steps
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

FEWEST_EPISODES = 4
SMALLEST_BATCH = 16


@dataclass(frozen=True, eq=False, repr=False)
class Similarity(Result):
    """CKA between each of `sites` and each of `others`, beside the same with episodes shuffled.

    `sums` holds, for the pairs of steps that start in each episode, the products of the two sites'
    centred kernels: across, and each with itself. Its arms are the real and the shuffled pairing.
    """

    sums: Float[Tensor, "episode site other arm product"]
    sites: Sequence[str]
    others: Sequence[str]

    @property
    def values(self) -> Float[Tensor, "site other"]:
        return _alignment(self.sums.sum(0))[..., 0]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each pair of sites. `gap` is the CKA minus that with shuffled episodes."""
        import pandas as pd

        total = self.sums.sum(0)

        def with_gap(kept: Tensor) -> Tensor:
            # An episode leaves with the pairs that end in it too, which are as many again.
            real, shuffled = _alignment(2 * kept - total).unbind(-1)
            return torch.stack([real, shuffled, real - shuffled], dim=-1)

        value, low, high = (x.flatten(0, 1).T.numpy() for x in jackknife(self.sums, with_gap))
        pairs = pd.MultiIndex.from_product([self.sites, self.others], names=["site", "other"])
        return pairs.to_frame(index=False).assign(
            cka=value[0],
            low=low[0].clip(min=-1),
            high=high[0].clip(max=1),
            shuffled=value[1],
            gap=value[2],
            gap_low=low[2],
            gap_high=high[2],
            episodes=len(self.sums),
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.representation_charts import similarity_chart

        return similarity_chart(self.to_frame(), *self.settings["compared"])


def cka(
    rollout: Rollout,
    other: Agent | Rollout | None = None,
    *,
    sites: str | Sequence[str] | None = None,
    other_sites: str | Sequence[str] | None = None,
    read: Read = "flat",
    batch_size: int = 1024,
    seed: int = 0,
) -> Similarity:
    """How alike two sites' geometries are on the same states: 1 up to rotation and scale, 0 if
    unrelated.

    Only pairs of steps from different episodes count, so neither a site's width nor its smoothness
    in time raises the score. With one step to an episode, that is the unbiased HSIC estimator. CKA
    follows the directions of greatest variance, which need not be those that the policy uses.

    `other` is an agent to replay on these states, or a replay of them; without it, the rollout's
    sites are compared with each other. `sites` are by default all that were recorded, and "obs" is
    the raw observation. `other_sites` are by default `sites`, or else the other side's recorded sites
    or hidden layers. A feature map is `read` "flat" or "pooled" over positions. Steps are dealt at
    random into batches of `batch_size`, and paired within them.
    """
    require_positive(batch_size=batch_size)
    episodes = len(rollout.episode.unique())
    if episodes < FEWEST_EPISODES or batch_size < SMALLEST_BATCH:
        raise NotApplicableError(
            f"CKA pairs steps across episodes, and needs {FEWEST_EPISODES} episodes and a batch_size "
            f"of {SMALLEST_BATCH}, but got {episodes} and {batch_size}. Record more steps, or shorter "
            "episodes with max_steps=."
        )
    names = recorded_sites(rollout, sites)
    wanted = sites if other_sites is None else other_sites
    with ExitStack() as stack:
        if isinstance(other, Agent):
            chosen = matching_sites(other, rollout, wanted)
            other, wanted = stack.enter_context(replayed(other, rollout, chosen)), None
        other = rollout if other is None else other
        _require_same_states(rollout, other)
        other_names = recorded_sites(other, wanted)
        left = [whole_steps(rollout, site, read) for site in names]
        right = [whole_steps(other, site, read) for site in other_names]
        same = other is rollout and names == other_names
        sums = _sums(left, left if same else right, rollout.episode, batch_size, seed)
    compared = [
        x.settings.get("replayed_by", x.settings.get("agent", "")) for x in (rollout, other)
    ]
    options = {"compared": compared, "read": read, "batch_size": batch_size, "probe_seed": seed}
    return Similarity(sums, names, other_names, settings={**rollout.settings, **options})


def _alignment(sums: Float[Tensor, "*batch product"]) -> Float[Tensor, "*batch"]:
    across, left, right = sums.unbind(-1)
    return across / (left * right).sqrt()


def _require_same_states(rollout: Rollout, other: Rollout) -> None:
    if not isinstance(other, Rollout):
        raise TypeError(
            f"other= is an agent or a rollout, but got {other!r}. Name sites in sites=."
        )
    same = torch.equal(rollout.episode, other.episode) and torch.equal(rollout.step, other.step)
    if same and "obs" in rollout.trees and "obs" in other.trees:
        rows = torch.linspace(0, len(rollout) - 1, 64).long()
        ours, theirs = (tree.leaves(each[rows].obs) for each in (rollout, other))
        same = len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    if not same:
        raise ValueError(
            "CKA compares activations on the same states, and these rollouts hold different ones. "
            "Pass the other agent itself, or mechrl.replay(other_agent, rollout)."
        )


@torch.no_grad()
def _sums(
    left: list[Features], right: list[Features], episode: Tensor, batch_size: int, seed: int
) -> Float[Tensor, "episode site other arm product"]:
    steps, both = len(episode), [*left, *right]
    size = min(batch_size, steps)
    needed = 4 * size * (3 * len(both) * size + max(site.width for site in both))
    require_memory(needed, "CKA", "Lower batch_size.")
    split = Split.of(episode, torch.ones(steps, dtype=torch.bool), 2, seed)
    sums = torch.zeros(split.episodes, len(left), len(right), 2, 3, dtype=torch.float64)
    order = torch.randperm(steps, generator=torch.Generator().manual_seed(seed))
    for batch in order.tensor_split(ceil(steps / batch_size)):
        rows = batch.sort().values
        owner = split.episode[rows]
        ours = _kernels(left, rows, owner)
        our_squares = torch.linalg.vector_norm(ours, dim=-1).square()[:, :, None]
        real = ours if right is left else _kernels(right, rows, owner)
        for arm, theirs in enumerate([real, _kernels(right, split.donor[rows], owner)]):
            their_squares = torch.linalg.vector_norm(theirs, dim=-1).square()[:, None]
            products = torch.broadcast_tensors(ours @ theirs.mT, our_squares, their_squares)
            sums[:, :, :, arm].index_add_(0, owner, torch.stack(products, dim=-1).double())
    total = sums.sum(0)[:, :, 0]
    for site, energy in zip(both, [*total[:, 0, 1], *total[0, :, 2]], strict=True):
        if energy == 0:
            raise NotApplicableError(
                f"{site.name!r} never changes, so it has no CKA. Leave it out."
            )
    return sums


def _kernels(
    sites: list[Features], rows: Int[Tensor, " row"], episode: Int[Tensor, " row"]
) -> Float[Tensor, "row site row"]:
    """Inner products across episodes, less the best fit of the form a[i] + a[j].

    That is what centring subtracts. Fitting it to these pairs alone keeps the large products within
    an episode from leaking in through the mean.
    """
    apart = (episode[:, None] != episode).float()
    kernels = apart.new_empty(len(rows), len(sites), len(rows))
    for site, kernel in zip(sites, kernels.unbind(1), strict=True):
        x = site.take(rows).float()
        torch.mul(linear(x, x), apart, out=kernel)
        site.require_finite(x.square().sum())
    offsets = _offsets(kernels.sum(-1).double(), episode).float()
    return kernels.sub_(offsets[:, :, None]).sub_(offsets.T.contiguous()).mul_(apart[:, None])


def _offsets(sums: Float[Tensor, "row site"], episode: Int[Tensor, " row"]) -> Tensor:
    """The a for which a[i] + a[j], over the j of other episodes, adds up to each row's sum.

    Adding up an episode's equations leaves one for each episode, in its total of a.
    """
    _, index, sizes = episode.unique(return_inverse=True, return_counts=True)
    # The system is singular where a batch holds only two episodes.
    others = len(episode) - sizes.double() + 1e-9
    totals = torch.linalg.solve((others - sizes).diag() + sizes[:, None], sum_by(sums, episode))
    return (sums - totals.sum(0) + totals[index]) / others[index, None]
