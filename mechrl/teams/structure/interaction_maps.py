"""Who draws on whom: from attention, from a graph's edge weights, or by patching."""

from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.engine.blocks import run_in_blocks
from mechrl.rollouts.team_env import ACTIVE, STATE
from mechrl.teams.credit.result import InteractionMap
from mechrl.teams.team import Team, require_team

METHODS = ("auto", "attention", "edges", "patching")


def interaction_map(
    team: Team,
    obs: Any,
    *,
    state: Any = None,
    method: str = "auto",
    site: str | None = None,
    edges: Any = None,
    draws: int = 4,
    seed: int = 0,
) -> InteractionMap:
    """How much each teammate draws on each other one, in each of `rollout[rows]`.

    Attention and edge weights show where a network looks, which need not be what it uses. Patching
    shows what changes a teammate's decision.

    `method` is "attention", "edges", "patching", or "auto" for the first that the team has. `site`
    holds the weights: [..., teammate, teammate], with or without each one's own column, or a site
    of each teammate that holds its row. Heads are averaged. If it is [edge, ...], `edges` [2, edge]
    gives the teammates that each edge leads from and to. Each patch is taken from `draws` other
    states.
    """
    if method not in METHODS:
        raise UnknownNameError("method", method, METHODS)
    require_positive(draws=draws)
    inputs, episode = require_team(team).inputs(obs, state), getattr(obs, "episode", None)
    if method == "patching" and (site is not None or edges is not None):
        raise ValueError("Patching changes observations, so site= and edges= do not apply.")
    if site is None and (method == "edges" or edges is not None):
        raise ValueError("Name the site that holds the edges' weights, with site=.")
    if method != "patching":
        site = site or next(reversed(attention_sites(team)), None)
    if site is None and method == "attention":
        raise NotApplicableError(
            f"{team.name} has no softmax over its teammates. Name a site=, or use method='patching'."
        )
    if site is None:
        settings = {"method": "Change in each teammate's decision, by patching", "seed": seed}
        found = _patched(team, inputs, draws, seed)
        return InteractionMap(list(team.names), found, episode, settings=settings)
    own, control = (_weights(each, inputs, site, edges) for each in (team, team.untrained(seed)))
    kind = "Edge weights" if method == "edges" or edges is not None else "Attention"
    settings = {"method": f"{kind} at {site}", "site": site, "seed": seed}
    return InteractionMap(list(team.names), own, episode, control, settings=settings)


def attention_sites(team: Team) -> list[str]:
    """Softmaxes from teammates to teammates. Any square of that size is taken for one."""
    square = (len(team.names),) * 2
    return [
        name
        for name, shape in team.sites.items()
        if tuple(shape[-2:]) == square
        and (name.endswith("pattern") or team.sites.info(name).kind.lower() == "softmax")
    ]


def _weights(team: Any, inputs: Inputs, site: str, edges: Any) -> Float[Tensor, "batch to from"]:
    count, is_shared = len(team.names), site in team.sites
    if not is_shared and site not in team[team.names[0]].sites:
        raise UnknownNameError("site", site, team.sites)
    sites = [site] if is_shared else [team.site(name, site) for name in team.names]
    cache = run_in_blocks(team, inputs, sites).cache or {}
    raw = (cache[site] if is_shared else torch.stack([cache[x] for x in sites], -2)).float().cpu()
    if edges is not None:
        return _from_edges(raw, as_tensor(edges).long().cpu(), count, site)
    if raw.ndim < 3 or raw.shape[-2] != count or raw.shape[-1] not in (count, count - 1):
        raise ValueError(
            f"{site} has rows of shape {tuple(raw.shape[1:])}, and weights between {count} teammates "
            f"need (..., {count}, {count}). For a list of edges, pass edges=."
        )
    weights = raw.reshape(len(raw), -1, *raw.shape[-2:]).mean(1)
    if weights.shape[-1] == count:
        return weights
    others = ~torch.eye(count, dtype=torch.bool)
    return weights.new_zeros(len(raw), count, count).masked_scatter(others, weights)


def _from_edges(raw: Tensor, edges: Int[Tensor, "2 edge"], count: int, site: str) -> Tensor:
    if edges.shape != (2, *raw.shape[1:2]) or edges.min() < 0 or edges.max() >= count:
        raise ValueError(
            f"edges= needs the shape (2, edge) and teammates' numbers below {count}, with one edge "
            f"for each row of {site}, of shape {tuple(raw.shape[1:])}; it has {tuple(edges.shape)}."
        )
    weights = raw.reshape(len(raw), edges.shape[1], -1).mean(2)
    flat = raw.new_zeros(len(raw), count**2).index_add_(1, edges[1] * count + edges[0], weights)
    return flat.view(-1, count, count)


def _patched(team: Team, inputs: Inputs, draws: int, seed: int) -> Float[Tensor, "batch to from"]:
    """Column j: j's observation, and all that shows j, come from another state.

    The diagonal, for scale, is then the change from the rest of a teammate's own observation.
    """
    if not any(team.shows.values()) and not any(m.reads for m in team.roster.members.values()):
        raise NotApplicableError(
            "Nothing says where each teammate shows in the others' observations. Give shows= to "
            "teams.wrap, or ask the critic with teams.attribute(..., interactions=True)."
        )
    if len(inputs) < 2:
        raise ValueError("Patching takes entries from other states, so it needs at least two.")
    original, rows = run_in_blocks(team, inputs), len(inputs)
    shifts = torch.randint(1, rows, (draws, rows), generator=torch.Generator().manual_seed(seed))
    found = torch.zeros(rows, len(team.names), len(team.names))
    for donors in (torch.arange(rows) + shifts) % rows:
        donor = tree.take(inputs.obs, donors)
        for j, source in enumerate(team.names):
            patched = run_in_blocks(
                team, replace(inputs, obs=_swap(team, inputs.obs, donor, source))
            )
            for i, name in enumerate(team.names):
                found[:, i, j] += _change(*(team.output_of(name, x) for x in (original, patched)))
    return found / draws * inputs.obs[ACTIVE].cpu()[:, :, None]


def _swap(team: Team, obs: Any, donor: Any, name: str) -> dict[str, Any]:
    swapped = {**obs, name: donor[name]}
    for other, places in team.shows.items():
        for holder, entries in places.items():
            is_own = other == name and (holder in team.names or holder == STATE)
            if holder in obs and (is_own or holder == name):
                flat = swapped[holder].reshape(len(obs[holder]), -1).clone()
                flat[:, entries] = (donor if is_own else obs)[holder].reshape_as(flat)[:, entries]
                swapped[holder] = flat.view(obs[holder].shape)
    return swapped


def _change(before: Output, after: Output) -> Float[Tensor, " batch"]:
    """The total variation between policies, whether a choice changed, or an action's distance."""
    rows = len(before.action)  # type: ignore[arg-type]
    if before.logits is not None and after.logits is not None:
        moved = (before.logits.softmax(-1) - after.logits.softmax(-1)).abs().sum(-1) / 2
        return moved.reshape(rows, -1).mean(1).cpu()
    first, second = (torch.as_tensor(x.action).reshape(rows, -1).cpu() for x in (before, after))
    return (
        (first - second).norm(dim=1)
        if first.is_floating_point()
        else (first != second).float().mean(1)
    )
