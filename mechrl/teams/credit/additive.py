"""Computing a critic's first layers once for each teammate, and not once for each coalition.

Whatever depends on one player alone, such as its own encoder, has just two values in a game. The
first linear layer that mixes players is a sum of one term for each. A coalition only picks among
these, so the wide first layer, which is most of the work in a large team, is never run for it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs
from mechrl.core.network import Network
from mechrl.core.output import Output
from mechrl.engine import kernels
from mechrl.engine.capture import capture
from mechrl.engine.coalitions import Game, Present, Worths
from mechrl.engine.fusion import faster_nodes
from mechrl.engine.graph import Graph, Node, Ref
from mechrl.engine.sparse import COPIES, RESHAPES
from mechrl.teams.credit.game import CriticGame
from mechrl.teams.credit.masks import Masks
from mechrl.teams.credit.subject import Subject

MOVES = RESHAPES | COPIES | {"permute", "transpose", "expand", "repeat", "split", "chunk", "unbind"}
LINEAR_IN_ALL = {"cat", "concat", "concatenate", "stack", "hstack", "add", "sub", "neg"}
LINEAR_IN_FIRST = MOVES | {"linear", "matmul", "mul", "div", "sum", "mean", "getitem", "item"}
MOST_ENTRIES_KEPT, ENTRIES_IN_CACHE, COALITIONS_ASKED = 50_000_000, 800_000, 131_072
CHECKED_PAIRS, CHECKED_COALITIONS = 4, 8
FEWEST_ROWS, MOST_ROWS = 256, 12_500


class Sum(NamedTuple):
    """A node that equals `bias` plus each node in `weights`, flattened, times its weights."""

    bias: Float[Tensor, "*shape"]
    weights: Mapping[int, Float[Tensor, "entry width"]]


@dataclass(frozen=True, eq=False)
class Cut:
    """A graph in two parts. The nodes `after` read only `picked` nodes and `sums`.

    `owners` has the player of each node that has only one, or the player of each of a leaf's entries.
    """

    graph: Graph
    owners: Mapping[int, int | Int[Tensor, "*entries"]]
    picked: Sequence[int]
    sums: Mapping[int, Sum]
    after: Sequence[int]

    def widths(self, nodes: Any) -> list[int]:
        return [x.row_size for x in (self.graph.nodes[index].layout for index in nodes) if x]


class _Unsurveyed(Network):
    """Capturing needs no sites, and a survey would take longer than many a whole attribution."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.batched = subject, True

    def run(self, obs: Any, state: Any, visitors: Any) -> Output:
        return Output(value=self.subject.run(obs))


def find_cut(subject: Subject, masks: Masks) -> Cut | None:
    """None where there is no graph, or where whole inputs would have to be mixed all the same."""
    if masks.shown:  # An entry that needs two players is no one player's term.
        return None
    example = tree.map_leaves(lambda leaf: leaf[:1].clone(), subject.point)
    try:
        graph = capture(_Unsurveyed(subject), Inputs(example), [])
    except RuntimeError:  # As for weights made in inference mode. A real error comes again later.
        return None
    if graph is None:
        return None
    owners, mixing = _sort_nodes(graph, masks)
    sums = {
        index: found for index in mixing if (found := _as_sum(graph, index, owners)) is not None
    }
    after = graph.upstream(graph.output_nodes, known={*owners, *sums})
    read = {*graph.output_nodes, *(x for index in after for x in graph.nodes[index].reads)}
    picked = sorted(read & owners.keys())
    if any(isinstance(owners[x], Tensor) or not _has_rows_first(graph.nodes[x]) for x in picked):
        return None
    return Cut(graph, owners, picked, {x: sums[x] for x in sums if x in read}, after)


def faster(game: CriticGame, cut: Cut | None) -> tuple[Game, int]:
    """The game from terms if that gives the same worths, and how many rows to ask it for at once."""
    if cut is not None:
        kept = (game.masks.players + 1) * sum(cut.widths(cut.sums)) + sum(cut.widths(cut.owners))
        if game.pooled * kept <= MOST_ENTRIES_KEPT:
            pairs = slice(0, min(len(game), CHECKED_PAIRS))
            shape = (pairs.stop, CHECKED_COALITIONS, game.masks.players)
            present = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
            from_terms, expected = _FromTerms(game, cut), game(pairs, present)
            if (from_terms(pairs, present) - expected).abs().max() <= 2e-5 * expected.abs().max():
                return from_terms, max(COALITIONS_ASKED * from_terms.rows // MOST_ROWS, 2)
    return game, game.rows


class _FromTerms:
    def __init__(self, game: CriticGame, cut: Cut) -> None:
        self.game, self.cut, graph = game, cut, cut.graph
        widest = max(cut.widths([*cut.after, *cut.sums]))
        self.rows = min(max(ENTRIES_IN_CACHE // widest, FEWEST_ROWS), MOST_ROWS)
        self.nodes = _for_many_chunks(cut)
        # What nobody owns has no rows from the reference, and those that stand in are never read.
        padding = torch.arange(game.pooled, device=game.device) % game.states
        leaves = [x if len(x) == game.pooled else x[padding] for x in game.pool.values()]
        values: dict[int, Any] = dict(enumerate(leaves))
        wanted = [*cut.picked, *(x for each in cut.sums.values() for x in each.weights)]
        for index in graph.upstream(wanted, known=values):
            values[index] = graph.nodes[index].run(values, game.pooled)
        self.values = {index: values[index] for index in cut.picked}
        self.terms = {index: self._terms(each, values) for index, each in cut.sums.items()}
        # A state's terms minus these are what each player adds, and last the sum with none present.
        self.without = {}
        for index, terms in self.terms.items():
            own = terms[game.states :, :-1]
            self.without[index] = torch.cat([own, -own.sum(1, keepdim=True)], dim=1)

    def _terms(
        self, each: Sum, values: Mapping[int, Tensor]
    ) -> Float[Tensor, "row player+1 width"]:
        terms = each.bias.new_zeros(
            self.game.masks.players + 1, self.game.pooled, each.bias.numel()
        )
        terms[-1] = each.bias.flatten()
        for index, weights in each.weights.items():
            owner, rows = self.cut.owners[index], values[index].reshape(self.game.pooled, -1)
            if isinstance(owner, int):
                terms[owner].addmm_(rows.to(weights), weights)
                continue
            for player in owner.unique().tolist():
                own = owner.flatten() == player
                terms[player].addmm_(rows[:, own].to(weights), weights[own])
        return terms.transpose(0, 1).contiguous()

    def __call__(self, pairs: slice, present: Present) -> Worths:
        """In chunks that stay in the processor's cache."""
        own, other = self.game.own[pairs], self.game.other[pairs]
        present = self.game.presence(pairs, present)
        found = []
        for some in present.split(self.rows, dim=1):
            size = max(self.rows // some.shape[1], 1)
            chunks = zip(own.split(size), other.split(size), some.split(size), strict=True)
            found.append(torch.cat([self._worths(*chunk) for chunk in chunks]))
        return torch.cat(found, dim=1)

    def _worths(self, own: Tensor, other: Tensor, present: Tensor) -> Worths:
        values: dict[int, Any] = {}
        drawn = other - self.game.states
        if self.values:
            sources = self.game.sources(own, other, present)
            owners = self.cut.owners
            values = {
                x: rows.index_select(0, sources[owners[x]]) for x, rows in self.values.items()
            }
        for index, terms in self.terms.items():
            gains = terms.index_select(0, own).sub_(self.without[index].index_select(0, drawn))
            # As bytes, booleans convert several times faster.
            weights = present.view(torch.uint8).to(terms.dtype)
            total = torch.baddbmm(gains[:, -1:], weights, gains[:, :-1])
            values[index] = total.view(-1, *self.cut.sums[index].bias.shape)
        for index, node in self.nodes.items():
            values[index] = node.run(values, present.shape[:2].numel())
        return values[self.cut.graph.output_nodes[0]].view(present.shape[:2])


def _for_many_chunks(cut: Cut) -> dict[int, Node]:
    """The nodes after the cut, with weights laid out once and ReLUs that overwrite a spent sum."""
    graph = cut.graph
    nodes = {index: graph.nodes[index] for index in cut.after}
    nodes |= faster_nodes(graph, cut.after, graph.output_nodes, {})
    uses = Counter(read for node in nodes.values() for read in node.reads)
    for index, node in nodes.items():
        if node.name == "relu" and node.reads[0] in cut.sums and uses[node.reads[0]] == 1:
            nodes[index] = replace(node, fn=torch.relu_, args=node.args[:1], kwargs={})
        elif node.fn is kernels.linear and len(node.reads) == 1 and _inputs_per_output(node):
            weight, bias = node.args[1], (*node.args, None)[2]
            if weight.ndim == 2 and len(weight) > 1 and not node.kwargs:
                nodes[index] = replace(
                    node, fn=kernels.linear_with(weight, bias), args=node.args[:1]
                )
    return nodes


def _sort_nodes(graph: Graph, masks: Masks) -> tuple[dict[int, int | Tensor], list[int]]:
    """The nodes with an owner, and the first linear layers that narrow several players' values."""
    owners: dict[int, int | Tensor] = dict(enumerate(masks.owners.values()))
    varying, linear, mixing = set(owners), set(owners), []
    for index in range(len(owners), len(graph.nodes)):
        node = graph.nodes[index]
        if not (reads := [read for read in node.reads if read in varying]):
            continue
        varying.add(index)
        players = [owners.get(read) for read in reads]
        if all(isinstance(x, int) and x == players[0] for x in players):
            owners[index] = owners[reads[0]]
            linear.add(index)
        elif linear.issuperset(reads) and _is_linear(node, reads):
            if _inputs_per_output(node) > masks.players and _has_rows_first(node):
                mixing.append(index)
            else:
                linear.add(index)
    return owners, mixing


def _as_sum(graph: Graph, index: int, owners: Mapping[int, Any]) -> Sum | None:
    """The layer's weights on each of the owned nodes, read off one backward pass."""
    between = graph.upstream([index], known=owners)
    sources = sorted({x for each in between for x in graph.nodes[each].reads} & owners.keys())
    nodes, layout = [graph.nodes[x] for x in sources], graph.nodes[index].layout
    weight = graph.nodes[index].args[1]
    if layout is None or not all(map(_has_rows_first, nodes)) or weight.dtype.itemsize < 4:
        return None
    width, shapes = layout.row_size, [x.layout.shape_for(1)[1:] for x in nodes if x.layout]
    if width * sum(torch.Size(shape).numel() for shape in shapes) > MOST_ENTRIES_KEPT:
        return None
    with torch.enable_grad():
        zeros = [weight.new_zeros(width, *shape).requires_grad_() for shape in shapes]
        values: dict[int, Any] = dict(zip(sources, zeros, strict=True))
        for each in between:
            values[each] = graph.nodes[each].run(values, width)
        total = values[index].reshape(width, width).trace()
        found = torch.autograd.grad(total, zeros, materialize_grads=True)
    weights = {x: each.reshape(width, -1).T for x, each in zip(sources, found, strict=True)}
    return Sum(values[index][0].detach(), weights)


def _is_linear(node: Node, varying: Sequence[int]) -> bool:
    only_first = len(varying) == 1 and node.args[:1] == (Ref(varying[0]),)
    is_plain = only_first and "rounding_mode" not in node.kwargs
    return node.name in LINEAR_IN_ALL or (node.name in LINEAR_IN_FIRST and is_plain)


def _inputs_per_output(node: Node) -> int:
    is_layer = node.name in ("linear", "matmul") and len(node.args) > 1
    if not is_layer or not isinstance(node.args[1], Tensor):
        return 0
    return node.args[1].shape[-1 if node.name == "linear" else 0]


def _has_rows_first(node: Node) -> bool:
    return node.layout is not None and node.layout.batch_first
