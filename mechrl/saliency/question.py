"""What every saliency method starts from: an agent's decisions, and a target that is tied to them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.allocator import keep_freed_memory
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError, require_memory
from mechrl.core.inputs import Context, as_tensor
from mechrl.core.output import Output
from mechrl.core.targets import Target, checked, sites_read_by
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks, run_in_blocks, run_rows, with_leaves
from mechrl.engine.variants import Variants, chunk_rows
from mechrl.saliency.result import Saliency

# In bytes. Asking how much is free takes a tenth as long as one frame's gradient.
SURELY_FITS = 20_000_000

# Values for some sites, by name: "obs", "obs.image", "state[0]" or a hidden site.
Points = Mapping[str, Shaped[Tensor, "point *site"]]


class Question:
    """Why `target` is what it is, for an agent in each of some situations.

    However the input is changed, the target's `context.baseline` stays the agent's output on the real
    input. So `chosen_action` follows the action that was chosen, and not each variant's own.
    """

    def __init__(self, agent: Agent, obs: Any, state: Tree, target: Target) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(
                f"The first argument is an agent, but got {type(agent).__name__}. Make one with "
                "mechrl.wrap(network, example) or mechrl.load."
            )
        self.agent, self.target = agent, target
        self.inputs = agent.inputs(obs, state)
        self.episode = getattr(obs, "episode", None)
        self._env_name = getattr(obs, "settings", {}).get("obs_of", "")
        self.obs_parts: dict[str, Tensor] = tree.named_leaves("obs", self.inputs.obs)
        self.leaves = self.obs_parts | tree.named_leaves("state", self.inputs.state)
        size = 4 * sum(leaf.numel() for leaf in self.leaves.values())
        require_room(2 * size, "This result")
        keep_freed_memory()
        self._measure, self._edit_context = checked(target), agent.context(self.inputs)
        unchanged = cache(torch.no_grad()(partial(run_in_blocks, agent, self.inputs)))
        self._target_context = replace(self._edit_context, read_unedited=unchanged)
        self.rows = self._edit_context.rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def target_name(self) -> str:
        name = getattr(self.target, "__name__", getattr(self.target, "site", "custom"))
        return "custom" if name == "<lambda>" else name

    def about(self, target: Target) -> "Question":
        """The same decisions, with another target."""
        other = copy.copy(self)
        other.target, other._measure = target, checked(target)
        vars(other).pop("value", None)
        return other

    def spans(self) -> Iterator[slice]:
        """The rows, in pieces of `at_once`."""
        return (slice(first, first + self.at_once) for first in range(0, len(self), self.at_once))

    def blocks(self) -> Iterator[Int[Tensor, " row"]]:
        return (self.rows[span] for span in self.spans())

    @cached_property
    def at_once(self) -> int:
        """How many points to differentiate in one pass."""
        return min(chunk_rows(self.agent, 3), next(row_blocks(self.agent, 1)).stop)

    def variants(self, sites: Sequence[str], target: Target | None = None) -> Variants:
        """The engine for many changes at `sites`, which shares this question's real outputs."""
        variants = Variants(self.agent, self.inputs, target or self.target, sites)
        variants.target_context = self._target_context
        return variants

    def measure(self, output: Output, rows: Int[Tensor, " point"]) -> Float[Tensor, " point"]:
        """The target, if these rows gave `output`."""
        return self._measure(output, replace(self._target_context, rows=rows))

    def run(self, points: Points, rows: Int[Tensor, " point"], added: bool = False) -> Output:
        """These rows, which may repeat, with some sites set to `points`.

        A part of the input is set before the agent's own edits, and a hidden site after them. With
        `added`, points are added to hidden sites, which the output's cache then holds.
        """
        inputs = with_leaves(self.inputs, points, rows)
        edits = [
            Edit(site, partial(torch.add if added else _instead, x), carry=not self.agent.window)
            for site, x in points.items()
            if site not in self.leaves
        ]
        if edits and len(rows) > 1 and not self.agent.network.batched:
            alone = [slice(n, n + 1) for n in range(len(rows))]
            return Output.concatenate(
                [self.run(tree.take(points, n), rows[n], added) for n in alone]
            )
        agent = self.agent.edited(*edits) if edits else self.agent
        read = [*sites_read_by(self.target), *(edit.site.name for edit in edits if added)]
        return agent.run(inputs, read, replace(self._edit_context, rows=rows))

    def at(self, points: Points, rows: Int[Tensor, " point"]) -> Float[Tensor, " point"]:
        """The target in these rows, with some sites set to `points`."""
        return self.measure(self.run(points, rows), rows)

    def measure_real(self, output: Output, rows: Int[Tensor, " point"]) -> Float[Tensor, " point"]:
        """`measure` for an output on the real inputs, which serves as its own baseline."""
        usual = self._target_context
        return self._measure(
            output, _Unchanged(usual.source, rows, usual.read_unedited, own=output)
        )

    @torch.no_grad()
    def at_every_row(self, points: Points) -> Float[Tensor, " batch"]:
        return torch.cat([self.at(tree.take(points, rows), rows) for rows in self.blocks()])

    @cached_property
    @torch.no_grad()
    def value(self) -> Float[Tensor, " batch"]:
        """The target on the real inputs."""
        if sites_read_by(self.target):
            return self.at_every_row({})
        return self.measure(self._target_context.read_unedited(()), self.rows)

    @torch.no_grad()
    def activations(self, site: str, obs: Tree = None) -> Float[Tensor, "batch *site"]:
        """A site on the real observations, or on others with the same state."""
        inputs = self.inputs if obs is None else replace(self.inputs, obs=obs)
        size = 8 * len(self) * self.agent.sites[site].numel()
        require_room(size, f"A result at {site!r}")
        outputs = (run_rows(self.agent, inputs, rows, [site]) for rows in self.blocks())
        return torch.cat([(output.cache or {})[site] for output in outputs])

    def like(self, name: str, given: Any, what: str) -> Tensor:
        """A number, one row or a batch, or a tree of those, as a batch for the leaf `name`."""
        leaf, root = self.leaves[name], "obs" if name.startswith("obs") else "state"
        is_tree = isinstance(given, Mapping) or (name != root and isinstance(given, tuple | list))
        parts = tree.named_leaves(root, given) if is_tree else {name: given}
        if name not in parts:
            raise ValueError(f"{what}= has nothing for {name}. It has {', '.join(parts)}.")
        values = as_tensor(parts[name]).detach().to(leaf.device, as_float(leaf[:0]).dtype)
        if not values.isfinite().all():
            raise ValueError(f"{what}= holds a NaN or an infinity.")
        try:
            return values.expand(leaf.shape)
        except RuntimeError as error:
            raise ValueError(
                f"{what}= must be a number, one row or a batch that fits {name}, of shape "
                f"{tuple(leaf.shape)}, but has shape {tuple(values.shape)}."
            ) from error

    def result(
        self,
        method: str,
        found: Points,
        *,
        baseline: Any = None,
        explained: Float[Tensor, " batch"] | None = None,
        channels: Literal["sum", "same", "length"] = "sum",
        **settings: Any,
    ) -> Saliency:
        """Attributions by site as a result: to the observation and the state, or to one other site.

        `baseline` is a number or a few words. `channels` says how a map combines them.
        """
        for name, values in found.items():
            # A sum is finite only if every term is, and is far quicker to test.
            if not values.sum().isfinite():
                raise DivergedError(f"The attribution to {name!r} is NaN or infinite.")
        found = {
            name: values.detach().to("cpu", torch.promote_types(values.dtype, torch.float))
            for name, values in found.items()
        }
        site = None if found.keys() & self.obs_parts.keys() else next(iter(found))
        values, state = (
            tree.map_named(lambda name, _: found.get(name), root, getattr(self.inputs, root))
            for root in ("obs", "state")
        )
        has_state = site is None and bool(tree.leaves(state))
        about: dict[str, Any] = {
            "agent": self.agent.name,
            "method": method,
            "target": self.target_name,
            "baseline": described(baseline),
            "site": site,
            "channels": channels,
            "env": self._env_name,
        }
        if (
            site is not None
            and found[site].ndim == 4
            and not self.agent.sites.info(site).channel_axis
        ):
            about["axes"] = {site: (1, 2)}
        rest = (self.inputs.obs, self.value, explained, state if has_state else None)
        return Saliency(
            values if site is None else found[site],
            *tree.map_leaves(lambda x: x.detach().cpu(), (*rest, self.episode, self.inputs.step)),
            settings=about | settings,
        )


@dataclass(frozen=True, eq=False)
class _Unchanged(Context):
    own: Output = field(kw_only=True)

    @property
    def baseline(self) -> Output:
        return self.own.map(lambda part: part.data)  # A pass for gradients ignores .detach().


def require_room(size: int, job: str) -> None:
    if size > SURELY_FITS:
        require_memory(size, job, "Explain fewer rows at a time, as in rollout[:1000].")


def described(option: Any) -> Any:
    """An option as the settings hold it: a number or a few words."""
    return option if isinstance(option, str | int | float | None) else "given"


def as_float(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.to(torch.get_default_dtype())


def _instead(values: Tensor, _: Tensor) -> Tensor:
    return values
