"""Splitting the critic's value among concepts, step by step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.direction import Direction
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.intervals import jackknife, sum_by
from mechrl.core.result import Result
from mechrl.core.sites import Site, SiteInfo
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.saliency.question import Question
from mechrl.saliency.relevance.concepts import (
    Concept,
    Rows,
    is_per_channel,
    mask_of,
    site_of,
    unit_relevance,
)
from mechrl.saliency.relevance.layerwise import RuleOptions, propagate_blocks

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

REST, OUTSIDE = "(rest of the site)", "(biases and other paths)"
CONTROLS, MOST_POINTS = 8, 500

# From a site's activations and multipliers, the relevance of each concept.
Split = Callable[[Rows, Rows], Float[Tensor, "batch concept"]]


@dataclass(frozen=True, eq=False, repr=False)
class ValueParts(Result):
    """The value as a sum of parts: the concepts, the rest of their site, and what lies outside it.

    Each row of `values` adds up to its value. `control` has, for each draw, the parts of random
    concepts of the same sizes.
    """

    values: Float[Tensor, "row part"]
    names: Sequence[str]
    control: Float[Tensor, "row draw concept"]
    episode: Int[Tensor, " row"] | None = None
    step: Int[Tensor, " row"] | None = None

    @property
    def value(self) -> Float[Tensor, " row"]:
        return self.values.sum(1)

    def to_frame(self) -> "pd.DataFrame":
        """Each part's mean, and its `share` of the value's variance. The shares add up to 1.

        `random` is the largest share that a random other concept of the same size has.
        """
        import pandas as pd

        share, low, high = self._shares(self.values)
        random = self._shares(self.control.flatten(1))[0].view(self.control.shape[1:]).amax(0)
        columns = {"mean": self.values.mean(0), "share": share, "low": low, "high": high}
        frame = pd.DataFrame({"part": self.names} | {k: x.numpy() for k, x in columns.items()})
        return frame.assign(random=pd.Series(random.numpy()))

    def plot(self, episode: int | None = None) -> "alt.TopLevelMixin":
        """The parts stacked under the value, along one episode. The default is the first."""
        import altair as alt
        import pandas as pd

        from mechrl.core.charts import CONTROL

        rows = torch.arange(len(self.values))
        if self.episode is not None:
            rows = rows[self.episode == (self.episode[0] if episode is None else episode)]
        if not len(rows):
            raise ValueError(f"This result has no rows of episode {episode}.")
        rows = rows[:: -(-len(rows) // MOST_POINTS)]
        steps = (rows if self.step is None else self.step[rows]).numpy()
        parts = pd.concat(
            pd.DataFrame({"step": steps, "part": name, "order": order, "value": column.numpy()})
            for order, (name, column) in enumerate(
                zip(self.names, self.values[rows].T, strict=True)
            )
        )
        x = alt.X(
            "step:O", title="Step", axis=alt.Axis(labelAngle=0, labelOverlap=True, ticks=False)
        )
        y = alt.Y("value:Q", title=f"Parts, and their sum: {self.settings.get('target', 'value')}")
        hues = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
        colours = [hues[at % len(hues)] for at in range(len(self.names) - 2)] + [CONTROL, "#D5D8DC"]
        colour = alt.Color("part:N", title=None, scale=alt.Scale(domain=self.names, range=colours))
        bars = (
            alt.Chart(parts)
            .mark_bar(width=alt.RelativeBandSize(1))
            .encode(x, y, colour, order="order:Q")
        )
        total = alt.Chart(pd.DataFrame({"step": steps, "value": self.value[rows].numpy()}))
        return (bars + total.mark_line(color="black").encode(x, y)).properties(
            width=560, height=260
        )

    def _shares(self, parts: Float[Tensor, "row part"]) -> tuple[Tensor, Tensor, Tensor]:
        """Each part's covariance with the value, over the value's variance."""
        parts, value = parts.double(), self.value.double()[:, None].expand_as(parts)
        moments = torch.stack([parts * value, parts, value, value**2, torch.ones_like(parts)], -1)

        def slope(sums: Tensor) -> Tensor:
            product, part, value, square, count = sums.unbind(-1)
            return (product - part * value / count) / (square - value**2 / count)

        episode = torch.arange(len(parts)) if self.episode is None else self.episode
        return jackknife(sum_by(moments, episode), slope)


def decompose_value(
    agent: Agent,
    obs: Any,
    concepts: str | Mapping[str, Concept],
    *,
    target: Target = targets.value,
    state: Tree = None,
    top: int = 5,
    seed: int = 0,
    **rules: Unpack[RuleOptions],
) -> ValueParts:
    """Give each concept at a site its relevance for the value, in every row.

    Directions need not be orthogonal: the activations are written in all of them at once, so that
    nothing is counted twice.

    `concepts` holds, by name, either parts of one site or directions at one site. The name of a site
    stands for the `top` channels that account for most of the value's variance; picked on the same
    rows, those are bound to look good beside the control. The rules are `lrp`'s.
    """
    require_positive(top=top)
    question, chosen = Question(agent, obs, state, target), isinstance(concepts, str)
    if isinstance(concepts, str):
        concepts = _top_channels(question, agent.sites.info(concepts), top, rules)
    if not isinstance(concepts, Mapping) or not concepts:
        raise TypeError("concepts is a site's name, or a dict of one or more concepts by name.")
    infos = {site_of(agent, concept) for concept in concepts.values()}
    if len(infos) > 1 or len(set(map(type, concepts.values()))) > 1:
        raise ValueError(
            "The concepts must all be parts of one site, or all be directions at one site. "
            "Otherwise the same relevance would be counted twice."
        )
    (info,), given = infos, list(concepts.values())
    make: Any = _by_entries if isinstance(given[0], Site) else _by_directions
    splits = [make(given, info, each) for each in (None, *range(seed, seed + CONTROLS))]
    blocks = []
    for cache, block in propagate_blocks(question, [info.name], **rules):
        x, multipliers = cache[info.name], block.multipliers[info.name]
        own, *random = (split(x, multipliers) for split in splits)
        at_site = (x * multipliers).reshape(len(x), -1).sum(1)
        others = torch.stack([at_site - own.sum(1), block.value - at_site], 1)
        blocks.append((torch.cat([own, others], 1), torch.stack(random, 1)))
    values, control = tree.concatenate(blocks)
    if not (values[:, :-1] != 0).any():
        raise NotApplicableError(
            f"No relevance reaches {info.name!r} from {question.target_name}. If the critic has layers "
            "of its own, take the concepts from those."
        )
    found = tree.map_leaves(Tensor.cpu, (values, control, question.episode, question.inputs.step))
    about = {"agent": agent.name, "target": question.target_name, "site": info.name, "seed": seed}
    names = [*map(str, concepts), REST, OUTSIDE]
    return ValueParts(found[0], names, *found[1:], settings=about | {"top": chosen, **rules})


def _top_channels(
    question: Question, info: SiteInfo, top: int, rules: RuleOptions
) -> dict[str, Site]:
    found = unit_relevance(
        question.agent, question.inputs, info.name, target=question.target, **rules
    )
    relevance, value = found.values[info.name], question.value.cpu()
    scores = (value - value.mean()) @ relevance if len(value) > 1 else relevance[0].abs()
    before = (slice(None),) * info.channel_axis
    best = scores.argsort(descending=True)[:top].tolist()
    return {f"{info.name} {channel}": Site(info.name)[(*before, channel)] for channel in best}


def _by_entries(parts: Sequence[Site], info: SiteInfo, seed: int | None) -> Split:
    """With a seed, each part moves to a random place outside itself."""
    masks = torch.stack([mask_of(part, info) for part in parts])
    if (masks.sum(0) > 1).any():
        raise ValueError("Some of the concepts overlap, so their relevance would be counted twice.")
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
        masks = torch.stack([_elsewhere(mask, info, generator) for mask in masks])
    return lambda x, multipliers: (x * multipliers).flatten(1) @ masks.T.to(x)


def _elsewhere(mask: Tensor, info: SiteInfo, generator: torch.Generator) -> Float[Tensor, " entry"]:
    """As many other channels, or else other entries. It is NaN if there are too few."""
    channels = mask.view(info.shape).movedim(info.channel_axis, 0)
    units = channels.reshape(len(channels), -1)
    if not torch.equal(units.any(1), units.all(1)):
        units = units.reshape(-1, 1)
    taken, free = int(units[:, 0].sum()), (~units[:, 0]).nonzero()[:, 0]
    moved = torch.full(units.shape, 0.0 if taken <= len(free) else torch.nan)
    moved[free[torch.randperm(len(free), generator=generator)[:taken]]] += 1
    return moved.view(channels.shape).movedim(0, info.channel_axis).flatten()


def _by_directions(directions: Sequence[Direction], info: SiteInfo, seed: int | None) -> Split:
    """With a seed, random directions stand in."""
    per_channel = {is_per_channel(direction, info) for direction in directions}
    if len(per_channel) > 1:
        raise ValueError("Either all directions have one entry per channel, or none has.")
    basis = torch.cat([direction.basis.flatten(1).cpu() for direction in directions])
    if torch.linalg.matrix_rank(basis, rtol=1e-3) < len(basis):
        raise ValueError("One of the directions is a mix of the others. Leave it out.")
    if seed is not None:
        basis = torch.randn(basis.shape, generator=torch.Generator().manual_seed(seed))
    owners = torch.block_diag(*(torch.ones(len(each.basis), 1) for each in directions))
    coordinates = torch.linalg.pinv(basis)

    def split(x: Rows, multipliers: Rows) -> Float[Tensor, "batch concept"]:
        if True in per_channel:
            x, multipliers = (each.movedim(info.channel_axis + 1, -1) for each in (x, multipliers))
        x, multipliers = (each.reshape(len(x), -1, basis.shape[1]) for each in (x, multipliers))
        return ((x @ coordinates.to(x)) * (multipliers @ basis.T.to(x))).sum(1) @ owners.to(x)

    return split
