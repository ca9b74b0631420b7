"""Relevance inside the network: of each unit, and of the input through one concept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, Unpack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.direction import Direction
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.sites import Site, SiteInfo
from mechrl.core.targets import SiteTarget, Target
from mechrl.core.tree import Tree
from mechrl.patching.effects import Effects
from mechrl.saliency.question import Question
from mechrl.saliency.relevance.layerwise import (
    Relevance,
    RuleOptions,
    chosen_lead,
    propagate_blocks,
    relevance_at,
)

Concept: TypeAlias = Site | Direction
Rows: TypeAlias = Float[Tensor, "batch *site"]


def crp(
    agent: Agent,
    obs: Any,
    concept: Concept,
    *,
    target: Target = chosen_lead,
    state: Tree = None,
    site: str | None = None,
    **rules: Unpack[RuleOptions],
) -> Relevance:
    """The part of `lrp`'s result that passes through one concept (Achtibat et al. 2023).

    `.explained` is the concept's own relevance. What goes around it, as by a residual path, is left
    out, so the results for all of a layer's channels add up to what passes that layer.

    `concept` is channels or units, as in `Site("relu2")[7]`, or a `Direction`, such as a probe's or
    an SAE feature's. A direction with one entry per channel counts at every position. `site` and the
    rules are `lrp`'s.
    """
    question, info = Question(agent, obs, state, target), site_of(agent, concept)
    if info.kind == "input":
        raise ValueError(
            f"crp needs a hidden concept. For a part of {info.name!r}, index lrp's values."
        )
    order = list(agent.sites)
    if site is not None and order.index(agent.sites.info(site).name) > order.index(info.name):
        raise ValueError(f"site={site!r} comes after the concept's site, {info.name!r}.")
    blocks = propagate_blocks(question, [info.name], **rules)
    value, multipliers = tree.concatenate([(x.value, x.multipliers[info.name]) for _, x in blocks])
    through = _Through(info.name, torch.clone, within(concept, info)(multipliers))
    found = relevance_at(question.about(through), "crp", site, **rules)
    named = str(concept) if isinstance(concept, Site) else f"a direction at {info.name}"
    settings = {**found.settings, "target": question.target_name, "concept": named}
    return replace(found, target=value.cpu(), settings=settings)


@dataclass(frozen=True, eq=False)
class _Through(SiteTarget):
    """A concept's relevance, as a linear function of its site."""

    multipliers: Tensor

    def __call__(self, output: Output, context: Context) -> Tensor:  # type: ignore[override]
        weighted = super().__call__(output) * self.multipliers[context.rows]
        return weighted.reshape(len(weighted), -1).sum(1)


@dataclass(frozen=True, eq=False, repr=False)
class UnitRelevance(Effects):
    """Each unit's or channel's relevance, row by row. `patching.prune` takes it as its scores.

    The `effect` is what a unit adds to the target, so its sign is the opposite of an ablation's.
    """


def unit_relevance(
    agent: Agent,
    obs: Any,
    sites: SiteNames | None = None,
    *,
    target: Target = chosen_lead,
    state: Tree = None,
    **rules: Unpack[RuleOptions],
) -> UnitRelevance:
    """The relevance of every unit and channel of some sites, from one backward pass.

    The default sites are the hidden layers, and the rules are `lrp`'s. A gate gets no relevance.
    """
    question = Question(agent, obs, state, target)
    infos = [agent.sites.info(_whole(site)) for site in agent.resolve(sites)]

    def by_channel(relevance: Rows, info: SiteInfo) -> Float[Tensor, "batch channel"]:
        channels = relevance.movedim(info.channel_axis + 1, 1) if info.shape else relevance[:, None]
        return channels.reshape(*channels.shape[:2], -1).sum(2).cpu()

    blocks = [
        {x.name: by_channel(cache[x.name] * block.multipliers[x.name], x) for x in infos}
        for cache, block in propagate_blocks(question, [info.name for info in infos], **rules)
    ]
    settings = {"agent": agent.name, "target": question.target_name, "by": "channel", **rules}
    return UnitRelevance(tree.concatenate(blocks), None, question.episode, settings=settings)


def site_of(agent: Agent, concept: Concept) -> SiteInfo:
    if not isinstance(concept, Site | Direction):
        raise TypeError(
            f"A concept is a part of a site, such as mechrl.Site('relu2')[7], or a Direction, but "
            f"got {concept!r}."
        )
    info = agent.sites.info(concept.name if isinstance(concept, Site) else concept.site)
    if isinstance(concept, Direction) and info.kind == "input":
        raise ValueError(f"Relevance along a direction needs a hidden site, but got {info.name!r}.")
    return info


def within(concept: Concept, info: SiteInfo) -> Callable[[Rows], Rows]:
    """The orthogonal projection of a site onto a concept."""
    if isinstance(concept, Site):
        return lambda rows: rows * mask_of(concept, info).view(info.shape).to(rows)

    def project(rows: Rows) -> Rows:
        basis = concept.basis.flatten(1).to(rows)
        if not is_per_channel(concept, info):
            return (rows.flatten(1) @ basis.T @ basis).view(rows.shape)
        axis = info.channel_axis + 1
        return (rows.movedim(axis, -1) @ basis.T @ basis).movedim(-1, axis)

    return project


def mask_of(part: Site, info: SiteInfo) -> Bool[Tensor, " entry"]:
    return torch.isin(torch.arange(info.shape.numel()), part.entries(info.shape).flatten())


def is_per_channel(direction: Direction, info: SiteInfo) -> bool:
    shape = direction.basis.shape[1:]
    if shape.numel() != info.shape.numel() and shape != (info.shape[info.channel_axis],):
        raise ValueError(
            f"A direction of shape {tuple(shape)} fits neither {info.name!r}, of shape "
            f"{tuple(info.shape)}, nor its channels."
        )
    return shape.numel() != info.shape.numel()


def _whole(site: Site) -> str:
    if site.index is not None:
        raise ValueError(f"unit_relevance scores whole sites. Pass {site.name!r}, not {site}.")
    return site.name
