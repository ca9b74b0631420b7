"""Patching or ablating each part of each site in turn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.direction import Direction
from mechrl.core.errors import UnknownNameError, require_memory
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks, run_in_blocks, run_rows, site_means
from mechrl.engine.changes import Entries
from mechrl.engine.variants import Block, Variants
from mechrl.patching.effects import Effects
from mechrl.patching.parts import By, cut, usual_sites
from mechrl.rollouts.workers import spread

Places: TypeAlias = SiteNames | Direction | Iterable[Direction] | None
Mode: TypeAlias = Literal["denoise", "noise"]
Value: TypeAlias = Literal["mean", "zero", "resample"]
Source: TypeAlias = Callable[[slice | Tensor], Output]


def sweep(
    agent: Agent,
    clean: Any,
    corrupt: Any,
    sites: Places = None,
    *,
    by: By = "channel",
    target: Target | None = None,
    mode: Mode = "denoise",
    state: Tree = None,
    carry: bool = False,
    n_jobs: int = 1,
) -> Effects:
    """Run `corrupt` with each part of each site taken from `clean`, and score the change.

    Parts that back each other up can all score near zero, and effects need not add up.

    `clean` and `corrupt` are paired batches: observations, `rollout[rows]` or `mechrl.Inputs`. A
    recurrent agent's bare observations share one `state`, and `carry` says whether a patch at a
    recurrent layer shows in the state that the target sees.

    `by` is "site", "channel" (a unit of a vector), "unit", "position", "head" or "token". `sites` are
    by default the hidden layers that have such parts; Directions given there are patched one by one.
    The default `target` is the preference for the other batch's action over this one's.

    `mode="denoise"` shows what is enough to restore the clean behaviour. "noise" runs `clean` with
    parts of `corrupt`, and shows what it cannot do without. `n_jobs` spreads the sites and blocks of
    states over joblib's workers.
    """
    if mode not in get_args(Mode):
        raise UnknownNameError("mode", mode, get_args(Mode))
    if isinstance(corrupt, str):
        raise TypeError("sweep needs corrupt states. To use a mean or zero, call patching.ablate.")
    source, base = (clean, corrupt) if mode == "denoise" else (corrupt, clean)
    episode, partner = (getattr(side, "episode", None) for side in (base, source))
    source, base = agent.inputs(source, state), agent.inputs(base, state)
    if len(source) != len(base):
        sizes = (len(source), len(base))[:: 1 if mode == "denoise" else -1]
        raise ValueError(
            f"Patching pairs states one to one, but got {sizes[0]} clean and {sizes[1]} corrupt "
            "observations. pairs_by_action(rollout) builds both."
        )
    target = target or targets.toward(run_in_blocks(agent, source))
    cuts = _cuts(agent, sites, by)
    read = [*(each.site for each in cuts), *targets.sites_read_by(target)]
    values, gap = _sweep(
        agent, base, cuts, target, carry, partial(run_rows, agent, source, sites=read), n_jobs
    )
    settings = _settings(agent, cuts, by, target, carry, mode=mode)
    return Effects(values, gap, episode, partner=partner, settings=settings)


def ablate(
    agent: Agent,
    obs: Any,
    sites: Places = None,
    *,
    by: By = "channel",
    value: Value = "mean",
    reference: Any = None,
    target: Target = targets.preference,
    state: Tree = None,
    carry: bool = False,
    seed: int = 0,
    n_jobs: int = 1,
) -> Effects:
    """Ablate each part of each site, and score the change. The other options are `sweep`'s.

    The `value` "mean" or "resample" (another state's values) keeps the site among those that the
    network knows; "zero" may not, and so can blame a part that carries no information. `reference`
    holds the states to average or to draw from, by default `obs`. `target` is by default the agent's
    preference for its own action; for a Q-network's level, pass `targets.value`.
    """
    if value not in get_args(Value):
        raise UnknownNameError("ablation", value, get_args(Value))
    base, cuts = agent.inputs(obs, state), _cuts(agent, sites, by)
    names = [each.site for each in cuts]
    others = base if reference is None else agent.inputs(reference, state)
    if value != "zero" and reference is None and len(base) < 2:
        raise ValueError(f"value={value!r} needs other states than this one. Pass reference=.")
    if value == "mean":
        _require_means(agent, base, names)
    source: Source
    if value == "resample":
        drawn = _draw_others(len(base), len(others), reference is None, seed)
        source = lambda rows: run_rows(agent, others, drawn[rows], names)  # noqa: E731
    else:
        held = (
            tree.take(site_means(agent, others, names), None)
            if value == "mean"
            else {n: torch.zeros(1, *agent.sites[n], device=agent.device) for n in names}
        )
        source = lambda _: Output(cache=held)  # noqa: E731
    values, _ = _sweep(agent, base, cuts, target, carry, source, n_jobs)
    settings = _settings(agent, cuts, by, target, carry, value=value, seed=seed)
    return Effects(values, None, getattr(obs, "episode", None), settings=settings)


@dataclass(frozen=True, eq=False)
class _Cut:
    """A site's parts, shown under `label`: sets of entries, or the whole site along directions."""

    label: str
    site: str
    entries: Int[Tensor, "*part entry"]
    directions: tuple[Direction, ...] = ()

    def requests(self, block: Block, source: Tensor) -> Iterator[tuple[str, Entries, Tensor]]:
        if not self.directions:
            yield self.site, self.entries.flatten(0, -2), source
        for along in self.directions:
            base = block.activations[self.site].float()
            yield self.site, self.entries, base + along.project(source.to(base) - base)

    def effects(self, answers: Iterator[Tensor]) -> Float[Tensor, "batch *part"]:
        """Takes one answer for each of its requests."""
        if not self.directions:
            return next(answers).unflatten(1, self.entries.shape[:-1])
        return torch.cat([next(answers) for _ in self.directions], dim=1)


def _cuts(agent: Agent, places: Any, by: By) -> list[_Cut]:
    places = usual_sites(agent, by) if places is None and by != "direction" else places
    places = (
        list(places) if isinstance(places, Iterable) and not isinstance(places, str) else places
    )
    listed = places if isinstance(places, list) else [places]
    directions = [place for place in listed if isinstance(place, Direction)]
    if not directions and by != "direction":
        infos = {site: agent.sites.info(site.name) for site in agent.resolve(places)}
        return [_Cut(str(site), info.name, cut(site, info, by)) for site, info in infos.items()]
    if len(directions) != len(listed):
        raise ValueError("To sweep by direction, sites= must hold Directions and nothing else.")
    cuts = []
    for site in agent.resolve(list(dict.fromkeys(each.site for each in directions))):
        info, own = agent.sites.info(site.name), tuple(d for d in directions if d.site == site.name)
        if any(each.basis.shape[1:] != info.shape for each in own):
            raise ValueError(f"A direction at {site} does not have its shape, {tuple(info.shape)}.")
        cuts.append(_Cut(site.name, info.name, cut(site, info, "direction"), own))
    return cuts


def _sweep(
    agent: Agent,
    base: Inputs,
    cuts: list[_Cut],
    target: Target,
    carry: bool,
    source: Source,
    n_jobs: int,
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Each cut's effects and, if `source` gives whole outputs, the effect of taking everything."""
    if not cuts:
        raise ValueError("There are no sites to sweep. agent.sites lists them.")
    size = 4 * len(base) * sum(each.entries[..., 0].numel() for each in cuts)
    require_memory(size, "This sweep's result", "Use fewer states, or by='channel'.")

    def work(parts: Sequence[tuple[slice, int]]) -> Iterator[tuple[Tensor, Tensor | None]]:
        variants = Variants(agent, base, target, [each.site for each in cuts], carry)
        for rows, of_block in groupby(parts, key=lambda part: part[0]):
            block, other = Block(variants, rows), source(rows)
            own, cache = [cuts[at] for _, at in of_block], other.cache or {}
            is_whole = other.action is not None and cache.keys() >= {*targets.sites_read_by(target)}
            gap = block.effect_of(other).cpu() if is_whole else None
            requests = (x for each in own for x in each.requests(block, cache[each.site]))
            answers = block.replace_in_turn(requests)
            yield from ((each.effects(answers).cpu(), gap) for each in own)

    parts = [(rows, at) for rows in row_blocks(agent, len(base)) for at in range(len(cuts))]
    effects, gaps = zip(*spread(work, parts, n_jobs), strict=True)
    values = {each.label: torch.cat(effects[at :: len(cuts)]) for at, each in enumerate(cuts)}
    return values, None if gaps[0] is None else torch.cat(gaps[:: len(cuts)])


def _require_means(agent: Agent, inputs: Inputs, sites: list[str]) -> None:
    """Pixels are the only whole numbers with values in between."""
    for site, x in (agent.run(inputs[:1], sites).cache or {}).items():
        if not x.is_floating_point() and x.dtype != torch.uint8:
            raise ValueError(
                f"{site!r} holds codes or counts, which have no mean. Use value='resample'."
            )


def _draw_others(count: int, among: int, is_same_batch: bool, seed: int) -> Int[Tensor, " batch"]:
    generator = torch.Generator().manual_seed(seed)
    if not is_same_batch:
        return torch.randint(among, (count,), generator=generator)
    return (torch.arange(count) + torch.randint(1, among, (count,), generator=generator)) % among


def _settings(
    agent: Agent, cuts: list[_Cut], by: By, target: Target, carry: bool, **others: Any
) -> dict[str, Any]:
    by = "direction" if any(each.directions for each in cuts) else by
    name = getattr(target, "__name__", "custom")
    return {"agent": agent.name, "by": by, "target": name, "carry": carry, **others}
