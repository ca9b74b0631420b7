"""The mean of a gradient: along the straight path to a point, or under noise around it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.tree import Tree
from mechrl.engine import kinks
from mechrl.engine.gradients import value_and_gradient, values_and_pullback
from mechrl.engine.graph import Graph, Node, Ref, bind
from mechrl.engine.kernels import Convolution
from mechrl.engine.regions import CASTS
from mechrl.engine.sparse import COPIES, RESHAPES
from mechrl.engine.variants import Block

# A function of some points, and of the row of the batch that each of them belongs to.
PointFunction: TypeAlias = Callable[[Tree, Int[Tensor, " point"]], Float[Tensor, " point"]]
BySite: TypeAlias = Mapping[str, Float[Tensor, "batch *site"]]

LINEAR_IN_ALL = RESHAPES | COPIES | CASTS | {"add", "sub", "neg", "cat", "permute", "transpose"}
LINEAR_IN_FIRST = {"linear", "conv2d", "conv1d", "mul", "div", "truediv", "getitem", "avg_pool2d"}
MOST_GAIN, MOST_GAIN_PAST_KINKS = 2, 4


def mean_gradient(fn: PointFunction, start: Tree, end: Tree, steps: int, at_once: int) -> Tree:
    """Each row's mean gradient between `start` and `end`, by the midpoint rule.

    Times `end - start`, that is integrated gradients. Both are trees of floats with the same
    shapes, and `fn` is called with `at_once` points at most.
    """
    shares = _midpoints(steps, tree.leaves(end)[0].device)

    def between(rows: slice, samples: slice, start: Tensor, end: Tensor) -> Tensor:
        along = shares[samples].to(end).view(-1, *[1] * (end.ndim - 1))
        return torch.addcmul(start[rows, None], along, (end[rows] - start[rows])[:, None])

    def points(rows: slice, samples: slice) -> Tree:
        return tree.map_leaves(partial(between, rows, samples), start, end)

    return _over_samples(fn, points, end, steps, at_once)


def noisy_gradient(
    fn: PointFunction, centre: Tree, spread: Tree, draws: Tree, at_once: int
) -> Tree:
    """Each row's mean gradient at `centre + spread * draw`. All rows meet the same draws."""

    def points(rows: slice, samples: slice) -> Tree:
        return tree.map_leaves(
            lambda x, size, noise: torch.addcmul(x[rows, None], size[rows, None], noise[samples]),
            centre,
            spread,
            draws,
        )

    return _over_samples(fn, points, centre, tree.row_count(draws), at_once)


def _over_samples(
    fn: PointFunction, points: Callable[[slice, slice], Tree], like: Tree, count: int, at_once: int
) -> Tree:
    """Each row's mean gradient over `count` points. `points(rows, samples)` has those two axes."""
    totals = tree.map_leaves(torch.zeros_like, like)
    every_row = torch.arange(tree.row_count(like), device=tree.leaves(like)[0].device)
    for rows, samples in _chunks(len(every_row), count, at_once):
        owners = every_row[rows].repeat_interleave(samples.stop - samples.start)
        flat = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), points(rows, samples))
        _, found = value_and_gradient(partial(_for_rows, fn, owners), flat)
        tree.map_leaves(_add_samples, tree.take(totals, rows), found)
    return tree.map_leaves(lambda total: total.div_(count), totals)


def _midpoints(steps: int, device: torch.device) -> Float[Tensor, " step"]:
    return (torch.arange(steps, device=device) + 0.5) / steps


def _chunks(
    batch: int, count: int, at_once: int, most_samples: int | None = None
) -> Iterator[tuple[slice, slice]]:
    """Rows and their samples, in about equal pieces of `at_once` points at most."""
    samples = -(-count // -(-count // min(at_once, most_samples or at_once)))
    for row in range(0, batch, at_once // samples):
        for first in range(0, count, samples):
            yield slice(row, row + at_once // samples), slice(first, min(first + samples, count))


def _for_rows(fn: PointFunction, rows: Tensor, points: Tree) -> Tensor:
    return fn(points, rows)


def _add_samples(total: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        # Into the total's own memory format: a sum that changes it is ten times slower.
        total += torch.sum(gradient.unflatten(0, (len(total), -1)), 1, out=torch.empty_like(total))


def mean_gradient_on_graph(
    block: Block, fn: PointFunction, start: BySite, end: BySite, steps: int, at_once: int
) -> BySite:
    """`mean_gradient` of a block's target, with the linear layers that come first run once a path.

    A straight path is still straight after them. `fn` gives the same target through the hooks,
    which check the graph and take over where it is missing or wrong. Its rows are the batch's.
    """
    plain = partial(mean_gradient, _within(block, fn))
    if block.graph is not None:
        fast = _Split(block, block.graph, list(end), steps)
        first, last = tree.take((start, end), slice(2))
        sample = (
            first,
            last,
            3 if fast.rectified else 1,
            at_once,
        )  # A kink shows only between points.
        if _close(fast.mean_gradient(*sample), plain(*sample)):
            return fast.mean_gradient(start, end, steps, at_once)
    return plain(start, end, steps, at_once)


def noisy_gradient_on_graph(
    block: Block, fn: PointFunction, centre: BySite, spread: BySite, draws: BySite, at_once: int
) -> BySite:
    """`noisy_gradient` likewise. The first linear layers run once for each row and for each draw.

    That takes one site, whose `spread` is one number for each row or else the same for all rows.
    """
    plain = partial(noisy_gradient, _within(block, fn))
    size, *others = spread.values()
    if block.graph is not None and not others and (size[0].numel() == 1 or not size.stride(0)):
        fast, sample = _Split(block, block.graph, list(centre)), (centre, spread, draws)
        few: Any = (*tree.take(sample, slice(2)), at_once)
        if fast.suits_noise and _close(fast.noisy_gradient(*few), plain(*few)):
            return fast.noisy_gradient(*sample, at_once)
    return plain(centre, spread, draws, at_once)


def _within(block: Block, fn: PointFunction) -> PointFunction:
    rows = block.variants.edit_context.rows[block.rows]
    return lambda points, within: fn(points, rows[within])


class _Split:
    """A block's graph, cut where it stops being linear in some sites."""

    def __init__(self, block: Block, graph: Graph, sites: Collection[str], steps: int = 0) -> None:
        self.block, self.graph = block, graph
        inputs = [*tree.named_leaves("obs", block.inputs.obs)]
        inputs += tree.named_leaves("state", block.inputs.state)
        self.starts = {x: inputs.index(x) if x in inputs else graph.sites[x] for x in sites}
        moving = set().union(*map(graph.downstream, self.starts.values())) & block.values.keys()
        linear = set(self.starts.values())
        for index in sorted(moving - linear):
            node = graph.nodes[index]
            is_plain = node.site not in block.variants.edits
            moved = [read for read in node.reads if read in moving]
            if (
                is_plain
                and linear.issuperset(moved)
                and _is_linear(node, moved, block.values[index])
            ):
                linear.add(index)
        read = {x for index in moving - linear for x in graph.nodes[index].reads}
        self.cut = sorted(linear & (read | set(block.ends)))
        fixed = {x for x in block.values if x not in linear and graph.nodes[x].layout is not None}
        self.order = graph.upstream(self.cut, known={*self.starts.values(), *fixed})
        self.fixed = fixed & {read for index in self.order for read in graph.nodes[index].reads}
        conv = self._convolution_after_relu() if steps >= kinks.FEWEST_POINTS else None
        self.rectified = None if conv is None else self._rectified(conv)
        rest_from = [conv] if conv is not None and self.rectified else self.cut
        self.rest = block.on_graph(rest_from)
        # The input is often the widest value, and without it more points fit in a pass.
        later = set().union(*map(graph.downstream, rest_from)) & moving
        most = MOST_GAIN_PAST_KINKS if self.rectified else MOST_GAIN
        self.gain = min(_widest(graph, moving) / _widest(graph, later), most)

    def _convolution_after_relu(self) -> int | None:
        if len(self.cut) != 1 or self.block.agent.device.type != "cpu":
            return None
        relu = self.block.only_into("relu", self.cut[0])
        return None if relu is None else self.block.only_into("conv2d", relu)

    def _rectified(self, index: int) -> kinks.RectifiedConvolution | None:
        node, maps = self.graph.nodes[index], self.block.values[self.cut[0]]
        if maps.ndim != 4 or len(maps) != len(self.block.inputs) or len(node.reads) != 1:
            return None
        args, kwargs = bind((node.args[1:], node.kwargs), self.block.values, len(maps))
        conv = Convolution(*args, **kwargs)
        suits = conv.is_plain and maps.dtype in (torch.float32, torch.float64)
        return kinks.RectifiedConvolution(conv, maps.shape[1:]) if suits else None

    def mean_gradient(self, start: BySite, end: BySite, steps: int, at_once: int) -> BySite:
        if not self.cut:
            return tree.map_leaves(torch.zeros_like, end)
        last, pull_back = values_and_pullback(self._at_cut, end)
        is_shared = not self.fixed and not any(x.stride(0) for x in start.values())
        with torch.no_grad():
            first = self._at_cut(tree.take(start, slice(2)) if is_shared else start)
        if is_shared:
            first = [x[:1].expand_as(like) for x, like in zip(first, last, strict=True)]
        integrate = self._through_kinks if self.rectified else partial(mean_gradient, self._target)
        return _or_zeros(pull_back(integrate(first, last, steps, int(at_once * self.gain))), end)

    @property
    def suits_noise(self) -> bool:
        return bool(self.cut) and not self.fixed

    def noisy_gradient(self, centre: BySite, spread: BySite, draws: BySite, at_once: int) -> BySite:
        ((site, size),), (middle, pull_back) = (
            spread.items(),
            values_and_pullback(self._at_cut, centre),
        )
        by_row, by_entry = (
            (size, 1) if size[0].numel() == 1 else (size.new_ones(len(size)), size[0])
        )
        with torch.no_grad():
            noise = torch.cat([torch.zeros_like(draws[site][:1]), draws[site] * by_entry])
            moves = [x[1:] - x[:1] for x in self._at_cut({site: noise})]
        sizes = [by_row.view(-1, *[1] * (x.ndim - 1)) for x in middle]
        found = noisy_gradient(self._target, middle, sizes, moves, int(at_once * self.gain))
        return _or_zeros(pull_back(found), centre)

    def _through_kinks(
        self, first: list[Tensor], last: list[Tensor], steps: int, at_once: int
    ) -> list[Tensor]:
        (start,), (end,), layers = first, last, self.rectified
        assert layers is not None
        total, shares = torch.zeros_like(end), _midpoints(steps, end.device).to(end)

        def target(rows: slice, samples: slice, start: Tensor) -> Tensor:
            outputs = layers.along(start, end[rows] - start.data, shares[samples])
            owners = torch.arange(len(end))[rows].repeat(len(shares[samples]))
            return self._target([outputs], owners)

        for rows, samples in _chunks(len(end), steps, at_once, kinks.MOST_POINTS):
            found = value_and_gradient(partial(target, rows, samples), start[rows])[1]
            total[rows] += 0 if found is None else found
        return [total.div_(steps)]

    def _at_cut(self, points: BySite) -> list[Tensor]:
        """The values at the cut, for the first rows of the block."""
        batch, size = tree.row_count(points), len(self.block.inputs)
        values = {self.starts[name]: point for name, point in points.items()}
        rows = torch.arange(batch, device=self.block.agent.device)
        for index in self.fixed:
            layout = self.graph.nodes[index].layout
            assert layout is not None
            values[index] = layout.take(self.block.values[index], size, rows)
        for index in self.order:
            values[index] = self.graph.nodes[index].run(values, batch)
        return [values[index] for index in self.cut]

    def _target(self, at_cut: list[Tensor], rows: Tensor) -> Tensor:
        if len(rows) == 1:  # A graph is never run on one row.
            return self._target([x.expand(2, *x.shape[1:]) for x in at_cut], rows.repeat(2))[:1]
        return self.block.measure(self.rest(at_cut, rows), rows)


def _or_zeros(found: Mapping[str, Tensor | None], like: BySite) -> BySite:
    return {name: torch.zeros_like(like[name]) if x is None else x for name, x in found.items()}


def _widest(graph: Graph, nodes: Collection[int]) -> int:
    layouts = (graph.nodes[index].layout for index in nodes)
    return max((layout.row_size for layout in layouts if layout is not None), default=1)


def _is_linear(node: Node, moved: list[int], value: Any) -> bool:
    if node.layout is None or not node.layout.batch_first:
        return False
    if not value.is_floating_point():
        return node.name in RESHAPES | COPIES | {"permute", "transpose"}
    only_first = len(moved) == 1 and node.args[:1] == (Ref(moved[0]),)
    return node.name in LINEAR_IN_ALL or (
        node.name in LINEAR_IN_FIRST and only_first and "rounding_mode" not in node.kwargs
    )


def _close(fast: BySite, hooked: BySite) -> bool:
    return all((fast[name] - x).norm() <= 1e-3 * x.norm() for name, x in hooked.items())
