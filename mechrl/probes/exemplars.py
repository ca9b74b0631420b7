"""The real states that most excite a unit, a channel or a direction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.files import Stored
from mechrl.core.result import Result
from mechrl.core.sites import Site, as_site
from mechrl.core.targets import SiteTarget
from mechrl.probes.states import input_blocks
from mechrl.rollouts.concepts import entry_names
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Feature: TypeAlias = Site | Direction | str


@dataclass(frozen=True, eq=False)
class Leaf(Stored):
    """One array of the observation, as it is in real play: what a picture of it is drawn against.

    `names` labels a vector's entries, and is None for a picture.
    """

    low: Float[Tensor, "*obs"]
    high: Float[Tensor, "*obs"]
    mean: Float[Tensor, "*obs"]
    std: Float[Tensor, "*obs"]
    names: Sequence[str] | None
    channel_axis: int

    @classmethod
    def of(cls, rollout: Rollout, name: str) -> "Leaf":
        first = rollout[:1].read(name).double()
        low, high, total, squares = first[0], first[0], 0 * first[0], 0 * first[0]
        for _, rows in rollout.batches(name):
            low, high = low.minimum(rows.amin(0)), high.maximum(rows.amax(0))
            shifted = rows.double() - first
            total, squares = total + shifted.sum(0), squares + shifted.square_().sum(0)
        shift = total / len(rollout)
        std = (squares / len(rollout) - shift.square()).clamp_min(0).sqrt()
        env = rollout.settings.get("obs_of", "")
        names = list(entry_names(first, env)) if name == "obs" else []
        names = names or [f"{name}[{entry}]" for entry in range(first.numel() * (first.ndim < 3))]
        return cls(low, high, first[0] + shift, std, names or None, rollout.channel_axis(name))


@dataclass(frozen=True, eq=False, repr=False)
class Prototypes(Result):
    """The strongest steps, at most one from each episode, beside the `activations` at every step."""

    rows: Int[Tensor, " prototype"]
    episode: Int[Tensor, " prototype"]
    step: Int[Tensor, " prototype"]
    activations: Float[Tensor, " step"]
    obs: Mapping[str, Shaped[Tensor, "prototype *obs"]]
    leaves: Mapping[str, Leaf]

    @property
    def values(self) -> Float[Tensor, " prototype"]:
        return self.activations[self.rows]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each prototype. `z` is in standard deviations from the mean over all steps."""
        import pandas as pd

        z = (self.values - self.activations.mean()) / self.activations.std()
        columns = {"row": self.rows, "episode": self.episode, "step": self.step}
        columns |= {"activation": self.values, "z": z}
        return pd.DataFrame({name: column.numpy() for name, column in columns.items()})

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.state_charts import prototypes_chart

        return prototypes_chart(self)


def prototypes(
    rollout: Rollout, feature: Feature, k: int = 6, *, lowest: bool = False
) -> Prototypes:
    """The `k` steps that most excite a feature, each from a different episode.

    There are fewer if the feature fires in fewer episodes. The extremes need not be typical of it.

    `feature` is a Direction, or a unit or channel such as `Site("conv2")[3]`, which is averaged over
    its positions. A site that was not recorded is computed by the rollout's agent. `lowest` finds the
    steps that excite it least.
    """
    require_positive(k=k)
    if len(rollout) == 0:
        raise ValueError("The rollout has no steps: the mask or slice left none.")
    activations = excitation(rollout.agent, rollout, feature)
    if activations.min() == activations.max():
        raise NotApplicableError(
            f"{describe(feature)} is {activations[0]:.3g} at every step, so no state excites it."
        )
    rows = best_of_each_episode(-activations if lowest else activations, rollout.episode)[:k]
    leaves = {leaf: Leaf.of(rollout, leaf) for leaf in tree.leaves(rollout.trees.get("obs"))}
    return Prototypes(
        rows,
        rollout.episode[rows],
        rollout.step[rows],
        activations,
        {leaf: rollout[rows].read(leaf) for leaf in leaves},
        leaves,
        settings={**rollout.settings, "feature": describe(feature), "lowest": lowest},
    )


def excitation(agent: Agent | None, rollout: Rollout, feature: Feature) -> Float[Tensor, " step"]:
    """The feature at every step: as it was recorded from this agent, or else computed."""
    name = site_of(feature)
    is_whole = name in rollout.sites and name not in rollout.settings.get("pooled", ())
    if agent is None or (is_whole and agent is rollout.agent):
        target = as_target(feature, rollout.columns[rollout.site_column(name)].shape[1:])
        return _checked([target.read(x) for _, x in rollout.batches(name)], feature)
    if agent is rollout.agent:
        agent.require_own(rollout)
    target, blocks = as_target(feature, agent.sites[name]), input_blocks(agent, rollout)
    return _checked([target(agent.run(x, [target.site])).cpu() for _, x in blocks], feature)


def site_of(feature: Feature) -> str:
    return feature.site if isinstance(feature, Direction) else as_site(feature).name


def describe(feature: Feature) -> str:
    return f"a direction at {feature.site}" if isinstance(feature, Direction) else str(feature)


def as_target(feature: Feature, shape: torch.Size) -> SiteTarget:
    if isinstance(feature, Direction):
        own = feature.basis.shape[1:]
        if own != shape and not (len(own) == 1 and own[0] in (*shape[:1], *shape[-1:])):
            raise ValueError(
                f"The direction has shape {tuple(feature.basis.shape[1:])}, but {feature.site!r} has "
                f"shape {tuple(shape)}. It must match, or have one entry per channel."
            )
        return targets.direction(feature)
    site = as_site(feature)
    if site.index is None and shape.numel() > 1:
        raise ValueError(
            f"{site.name!r} is a whole site of shape {tuple(shape)}. Name a unit or a channel, as in "
            f"mechrl.Site({site.name!r})[0], or pass a Direction."
        )
    return targets.unit(site)


def _checked(parts: list[Tensor], feature: Feature) -> Float[Tensor, " step"]:
    activations = torch.cat(parts).float()
    if not activations.isfinite().all():
        raise DivergedError(
            f"{describe(feature)} is NaN or infinite at some steps. Drop them with rollout[rows]."
        )
    return activations


def best_of_each_episode(
    strength: Float[Tensor, " step"], episode: Int[Tensor, " step"]
) -> Int[Tensor, " episode"]:
    """Strongest first. A step at the floor, where a ReLU rests, is no example of anything."""
    order = strength.argsort(descending=True, stable=True)
    order = order[strength[order] > strength.min()]
    ids, index = episode[order].unique(return_inverse=True)
    first = torch.full_like(ids, len(order))
    return order[first.scatter_reduce(0, index, torch.arange(len(order)), "amin").sort().values]
