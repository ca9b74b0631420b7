"""Finding a circuit on some pairs of states, and testing it on others."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal, TypeAlias, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.acting import spaced
from mechrl.patching.circuits import sampling
from mechrl.patching.circuits.acdc import prune_edges
from mechrl.patching.circuits.attribution import Level, attributions
from mechrl.patching.circuits.circuit import Circuit
from mechrl.patching.circuits.nodes import OUTPUT, Edges, Nodes, edges_among, flatten
from mechrl.patching.circuits.runs import Pairs, Run, centred, divergence
from mechrl.patching.parts import part_count
from mechrl.patching.samples import means_and_varying

Method: TypeAlias = Literal["integrated", "attribution", "acdc"]
# Nodes or edges.
Masks: TypeAlias = Mapping[Any, Tensor]

# Every circuit's curve has these shares of the graph.
SHARES = (0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 1.0)
FAITHFUL = 0.9


def find_circuit(
    agent: Agent,
    clean: Any,
    corrupt: Any = "mean",
    sites: SiteNames | None = None,
    *,
    method: Method = "integrated",
    by: Level = "edge",
    size: float | None = None,
    target: Target | None = None,
    threshold: float = 0.001,
    steps: int = 5,
    held_out: float = 0.5,
    controls: int = 3,
    state: Tree = None,
    seed: int = 0,
    progress: bool = True,
) -> Circuit:
    """Rank the edges or nodes on some pairs, and test circuits of each size on the others.

    This explains one step. For a circuit that must play well, see `learn_circuit`.

    `clean`, `corrupt` and `sites` are as for `path_patch`. With the default target, the default sites
    leave out the layers that only the critic reads. The `method` is "attribution" patching, the same
    with "integrated" gradients over `steps`, or "acdc", which drops an edge that adds less than
    `threshold` of the empty circuit's distance. A circuit's distance from the network is the size of
    the change in `target`; by default, the policy's KL divergence.

    `size` is the most edges or nodes to keep, or a share of them. By default it is ACDC's own
    circuit, or the smallest that is 90% faithful on the pairs that it was found on. Each size is
    tested beside `controls` random circuits, on a `held_out` share of the episodes, or of pairs that
    have none.
    """
    _check(method, by, threshold)
    require_positive(controls=controls, steps=steps)
    if sites is None and target is None:
        sites = sampling.policy_sites(agent, agent.inputs(clean, state))
    pairs, generator = Pairs(agent, clean, corrupt, sites, target, state), torch.Generator()
    fitted, test = _split(pairs, held_out, generator.manual_seed(seed))
    search = _Search(fitted, by, target or divergence)
    most = None if size is None else sampling.as_count(size, search.total, by)
    search.require_gap(test)
    settings = pairs.settings(search.target) | {"method": method, "by": by, "seed": seed}
    scores: Masks
    if method == "acdc":
        edge_scores = scores = prune_edges(fitted, search.target, threshold, progress)
        settings["threshold"] = threshold
    else:
        settings["steps"] = path = steps if method == "integrated" else None
        edge_scores = scores = found = _mean_sizes(fitted, target, by, path)
        if by == "node":
            # Edges take a pass for each receiver, and here they only shade the drawing.
            few = fitted.part(spaced(len(fitted)), fitted.held)
            edge_scores = _mean_sizes(few, target, "edge", path and 1) | found
            scores = {s: scores.get(s, torch.zeros(len(x))) for s, x in search.parts.items()}
    if most is not None:
        count = search.most_within(scores, most)
    elif method == "acdc":
        count = int((flatten(scores) >= threshold).sum())
    else:
        count = search.fewest_faithful(scores)
    chosen = search.strongest(scores, count)
    series = [search.strongest(scores, max(round(x * search.total), 1)) for x in SHARES]
    by_size = {_size(each): each for each in (*series, chosen, search.graph)}
    sizes = sorted(by_size)
    tested = search.tested([by_size[each] for each in sizes], test, controls, generator)
    return Circuit(
        sizes,
        sizes.index(_size(chosen)),
        **tested,
        links=list(pairs.links),
        edge_scores=[edge_scores[sites] for sites in pairs.links],
        settings=settings | {"found_on": len(fitted), "tested_on": len(test)},
    )


class _Search:
    """Sets of edges or of nodes, and how far each takes the target from the whole network's."""

    def __init__(self, fitted: Pairs, by: Level, target: Target) -> None:
        self.fitted, self.by, self.target, info = fitted, by, target, fitted.agent.sites.info
        self.parts = {site: torch.ones(part_count(info(site))).bool() for site in fitted.hidden}
        links = {sites: x.cpu() for sites, x in fitted.links.items()}
        self.graph: Masks = links if by == "edge" else self.parts
        self.total, self.empty = _size(self.graph), self.require_gap(fitted)

    def distances(self, pairs: Pairs, circuits: Sequence[Masks]) -> Float[Tensor, "circuit pair"]:
        blocks = []
        for run in pairs.runs():
            apply = run.with_edges if self.by == "edge" else run.with_nodes
            placed = ({k: x.to(pairs.agent.device) for k, x in each.items()} for each in circuits)
            blocks.append(torch.stack([run.effect(self.target, apply(x)[OUTPUT]) for x in placed]))
        return torch.cat(blocks, dim=1).abs().cpu()

    def require_gap(self, pairs: Pairs) -> Float[Tensor, " pair"]:
        """The distance of the empty circuit, which faithfulness is a share of."""
        (empty,) = self.distances(pairs, [{k: torch.zeros_like(x) for k, x in self.graph.items()}])
        sampling.require_gap(empty, self.by)
        return empty

    def strongest(self, scores: Masks, count: int) -> Masks:
        graph = self.graph
        flat = flatten({key: scores[key].masked_fill(~x, -torch.inf) for key, x in graph.items()})
        kept = flat.argsort(descending=True, stable=True).argsort() < count
        pieces = kept.split([x.numel() for x in graph.values()])
        top = {key: piece.view_as(x) for (key, x), piece in zip(graph.items(), pieces, strict=True)}
        return _reaching_output(top) if self.by == "edge" else top

    def most_within(self, scores: Masks, size: int) -> int:
        """How many of the strongest to take for at most `size`, as some edges lead nowhere."""
        counts = range(1, self.total + 1)
        return bisect_right(counts, size, key=lambda count: _size(self.strongest(scores, count)))

    def fewest_faithful(self, scores: Masks) -> int:
        """By bisection, which finds a size at which faithfulness crosses the line."""
        low, high, allowed = 0, self.total, (1 - FAITHFUL) * self.empty.sum()
        while high - low > 1:
            middle = (low + high) // 2
            distance = self.distances(self.fitted, [self.strongest(scores, middle)]).sum()
            low, high = (low, middle) if distance <= allowed else (middle, high)
        return high

    def tested(
        self, series: Sequence[Masks], test: Pairs, controls: int, generator: torch.Generator
    ) -> dict[str, Any]:
        """The fields of a `Circuit` that describe `series` and its random controls."""
        fitted = self.fitted
        means, varies = means_and_varying(fitted.agent, fitted.clean, fitted.sites)

        def with_controls(series: Sequence[Masks], graph: Masks) -> Masks:
            stacked = {}
            for key, exists in graph.items():
                places = sampling.random_places(
                    _preference(key, exists, varies), controls, generator
                )
                stacked[key] = torch.stack([sampling.with_controls(x[key], places) for x in series])
            return stacked

        arms = nodes = with_controls(series, self.graph)
        if self.by == "edge":
            nodes = with_controls([_ends(each, self.parts) for each in series], self.parts)
        edges = series if self.by == "edge" else [edges_among(x, fitted.links) for x in series]
        every = product(range(len(series)), range(controls + 1))
        distances = self.distances(test, [{k: x[at] for k, x in arms.items()} for at in every])
        held = fitted.held or means
        return {
            "values": distances.unflatten(0, (len(series), -1)),
            "empty": self.require_gap(test),
            "episode": test.episode,
            "partner": test.partner,
            "kept_nodes": nodes,
            "held": {
                s: held[s].cpu().expand(*x.shape[:2], *held[s].shape) for s, x in nodes.items()
            },
            "kept_edges": [torch.stack([each[sites] for each in edges]) for sites in fitted.links],
        }


def _split(pairs: Pairs, held_out: float, generator: torch.Generator) -> tuple[Pairs, Pairs]:
    episodes = [x for x in (pairs.episode, pairs.partner) if x is not None]
    episodes = episodes or [torch.arange(len(pairs))]
    pairs.episode = episodes[0]
    fitted_rows, test_rows = sampling.split(episodes, held_out, generator)
    fitted = pairs.part(fitted_rows)
    return fitted, pairs.part(test_rows, fitted.held)


def _size(kept: Masks) -> int:
    return int(flatten(kept).sum())


def _check(method: str, by: str, threshold: float) -> None:
    if method not in get_args(Method):
        raise UnknownNameError("method", method, get_args(Method))
    if by not in get_args(Level):
        raise UnknownNameError("part of a circuit", by, get_args(Level))
    if method == "acdc" and by == "node":
        raise ValueError("ACDC removes edges. Use by='edge', or another method for nodes.")
    if not 0 < threshold < 1:
        raise ValueError(f"threshold is a share between 0 and 1, but got {threshold!r}.")


def _toward_ablated(pairs: Pairs) -> Target:
    """How far the policy moves toward the fully ablated one.

    Unlike a divergence it has a gradient on the clean run, and unlike `targets.toward` it does not
    need the greedy action to change.
    """

    def policy(output: Output) -> Tensor:
        found = (x for x in (output.scores, output.mean, output.action) if x is not None)
        return next(found).float()

    def heading(run: Run) -> Tensor:
        ablated = pairs.stages[-1].compute(run.inputs, run.ablated)
        before, after = policy(run.output), policy(ablated)
        if ablated.logits is not None:
            return after.softmax(-1) - before.softmax(-1)
        return after - before if ablated.q is None else centred(after - before, before)

    with torch.no_grad():
        headings = torch.cat([heading(run) for run in pairs.runs()])
    return lambda output, at: (policy(output) * headings[at.rows]).reshape(len(at.rows), -1).sum(1)


def _mean_sizes(
    pairs: Pairs, target: Target | None, by: Level, steps: int | None
) -> dict[Any, Tensor]:
    """The mean size of each attribution, without keeping every pair's."""
    ranked = target or (divergence if steps else _toward_ablated(pairs))
    found, _ = attributions(pairs, ranked, by, steps, sizes=True)
    return {key: x[0] / len(pairs) for key, x in found.items()}


def _reaching_output(edges: Edges) -> Edges:
    """Without the edges whose receiver leads nowhere, which changes nothing."""
    leads, kept = {OUTPUT: torch.ones(1, dtype=torch.bool)}, dict(edges)
    for sender, receiver in reversed(kept):
        kept[sender, receiver] = edges[sender, receiver] & leads.get(receiver, False)
        leads[sender] = kept[sender, receiver].any(1) | leads.get(sender, False)
    return kept


def _ends(edges: Edges, parts: Nodes) -> Nodes:
    """Every node of a circuit sends an edge, since all of it leads to the output."""
    nodes = {site: torch.zeros_like(x) for site, x in parts.items()}
    for (sender, _), kept in edges.items():
        if sender in nodes:
            nodes[sender] |= kept.any(1)
    return nodes


def _preference(key: str | tuple[str, str], exists: Tensor, varies: Nodes) -> Tensor:
    if isinstance(key, str):
        return varies[key]
    return exists.float() + edges_among(varies, {key: exists})[key]
