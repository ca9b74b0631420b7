"""Causal tracing through time: patch at one step, and read the effect at a later one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mechrl.core import targets, tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.edits import Patch
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.core.output import Output
from mechrl.core.sites import Site, SiteInfo
from mechrl.core.targets import Target
from mechrl.core.window import Window
from mechrl.engine import kernels
from mechrl.engine.backward import unfused_cell
from mechrl.engine.blocks import row_blocks, run_in_blocks
from mechrl.patching.stretches import stretches
from mechrl.patching.traces import Trace
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout

Variant = Int[Tensor, " variant"]


def trace(
    agent: Agent,
    clean: Rollout,
    corrupt: Rollout,
    sites: SiteNames | None = None,
    *,
    target: Target | None = None,
    lag: int | None = None,
) -> Trace:
    """Run `corrupt` with one site at one step taken from `clean`, and score the change later on.

    The patch is carried into memory. Observations, actions and rewards stay as they were recorded,
    so this finds what passes through memory, and not what would pass through the environment.
    Steps that repeat each other's evidence share the effect, and each may score little.

    `clean` and `corrupt` are parts of rollouts, as `episodes_by_concept` builds. Each run of
    consecutive steps in one pairs with the run of the same length in the other. `sites` are by
    default the observation, the hidden layers and an LSTM's cell state. `target` is by default the
    preference for the clean episode's action over the corrupt one's. It is read `lag` steps after the
    patch, or else at the pair's last step.
    """
    if not agent.recurrent:
        raise NotApplicableError("This agent has no memory to trace. Use patching.sweep.")
    starts, lengths = _paired(clean, corrupt)
    if lag is not None and lag not in range(int(lengths.max())):
        raise ValueError(f"lag is from 0 to {int(lengths.max()) - 1} in these pairs, not {lag!r}.")
    places = agent.resolve(_usual_sites(agent) if sites is None else sites)
    steps = torch.arange(int(lengths.max()) - (lag or 0))
    exists = steps + (lag or 0) < lengths[:, None]
    patched = (starts[:, None] + steps)[exists]
    read = (starts + lengths - 1).repeat_interleave(lengths) if lag is None else patched + lag
    tracer = _Tracer(agent, clean, corrupt, places, target)
    blocks = [tracer.effects(patched[x], read[x]) for x in row_blocks(agent, len(read))]
    found = torch.cat(blocks, dim=1)
    if not found.isfinite().all():
        raise DivergedError("The target is NaN or infinite, with or without a patch.")
    grid = torch.full((len(found), *exists.shape), torch.nan)
    grid[:, exists] = found
    settings = {"agent": agent.name, "target": tracer.target_name, "lag": lag}
    values = dict(zip(map(str, places), grid[1:], strict=True))
    return Trace(values, grid[0], corrupt.episode[starts], settings=settings)


def _usual_sites(agent: Agent) -> list[str]:
    """An LSTM's output is only half of its memory, and a map without the cell would miss the rest."""
    info = agent.sites.info
    cells = [x for x in agent.sites if info(x).kind == "gate" and x.split("@")[0].endswith(".c")]
    shown = {*(info(layer).name for layer in agent.sites.layers), *cells}
    observed = tree.named_leaves("obs", agent.network.example.obs)
    return [*observed, *(site for site in agent.sites if site in shown)]


def _paired(clean: Rollout, corrupt: Rollout) -> tuple[Tensor, Tensor]:
    for given in (clean, corrupt):
        if not isinstance(given, Rollout) or len(given) == 0:
            got = "an empty one" if isinstance(given, Rollout) else type(given).__name__
            raise TypeError(f"trace takes rollout[rows] with some steps in it, but got {got}.")
    (starts, lengths), (_, others) = stretches(clean), stretches(corrupt)
    if not torch.equal(lengths, others):
        raise ValueError(
            f"Tracing pairs runs of consecutive steps one to one, but got {len(lengths)} clean runs "
            f"of lengths {lengths[:8].tolist()} and {len(others)} corrupt ones of lengths "
            f"{others[:8].tolist()}. episodes_by_concept(rollout, concept) builds both."
        )
    return starts, lengths


class _Tracer:
    """Both sides with the state at every step, from which variants start."""

    def __init__(
        self,
        agent: Agent,
        clean: Rollout,
        corrupt: Rollout,
        sites: Sequence[Site],
        target: Target | None,
    ) -> None:
        self.agent, self.sites = agent, sites
        self.names = tuple(site.name for site in sites)
        # Recorded states may be another agent's, and that difference would pass for an effect.
        self.clean, self.corrupt = (
            agent.inputs(replay(agent, side, sites=[], progress=False)) for side in (clean, corrupt)
        )
        self.answers = (corrupt.actions, corrupt.rewards) if agent.feedback else None
        self.sites_read = targets.sites_read_by(target)
        # If the activations fit in one block, the passes that give the outputs give them too.
        fits = len(list(row_blocks(agent, len(corrupt)))) == 1
        wanted = (*self.sites_read, *(self.names if fits else ()))
        unpatched = cache(partial(run_in_blocks, agent, self.corrupt))
        with _kernels_for(len(corrupt)):
            clean_output, output = run_in_blocks(agent, self.clean, wanted), unpatched(wanted)
        target = target or targets.toward(clean_output)
        self.measure, self.target_name = (
            targets.checked(target),
            getattr(target, "__name__", "custom"),
        )
        self.context = replace(agent.context(self.corrupt), read_unedited=unpatched)
        every_row = torch.arange(len(corrupt))
        self.kept = [clean_output.cache, output.cache] if fits else None
        self.before = self._score(output, every_row)
        self.gap = self._score(clean_output, every_row) - self.before

    def effects(self, patched: Variant, read: Variant) -> Float[Tensor, "gap_then_site variant"]:
        """The gap at each variant's row `read`, then the effect there of each site's patch."""
        at_patch, at_read = (cache(partial(self._activations, x)) for x in (patched, read))
        found = torch.zeros(len(self.sites), len(read))
        for effects, site in zip(found, self.sites, strict=True):
            info, window = self.agent.sites.info(site.name), self.agent.window
            if window and info.kind != "input":
                mask = _tokens_of_step(window, site, info, read - patched)
                runs = self._in_window(site.name, mask, *at_read()[site.name], read)
            else:
                runs = self._through_memory(site, *at_patch()[site.name], patched, read)
            for variants, output in runs:
                rows = read[variants]
                effects[variants] = self._score(output, rows) - self.before[rows]
        return torch.cat([self.gap[None, read], found])

    def _through_memory(
        self, site: Site, source: Tensor, base: Tensor, patched: Variant, read: Variant
    ) -> Iterator[tuple[Variant, Output]]:
        """Step all variants side by side, and yield each as it comes to the row where it is read."""
        live = _differing(site.select(source), site.select(base))
        agent = (
            self.agent.edited(Patch(site, source[live], carry=True)) if len(live) else self.agent
        )
        rows, stateless = patched[live], replace(self.corrupt, state=None)
        state = tree.take(self.corrupt.state, rows)
        while len(live):
            with _kernels_for(len(rows)):
                output = agent.run(replace(stateless[rows], state=state), self.sites_read)
            agent, state, done = self.agent, output.state, rows == read[live]
            if done.any():
                yield live[done], output[done]
            if self.answers:
                state = agent.after_step(state, *tree.take(self.answers, rows))
            left = (~done).nonzero()[:, 0]
            live, rows, state = live[left], rows[left] + 1, tree.take(state, left)

    def _in_window(
        self, site: str, mask: Tensor, source: Tensor, base: Tensor, read: Variant
    ) -> Iterator[tuple[Variant, Output]]:
        """A window recomputes its past, so the pass at the step that is read is the only one needed.

        The tokens come from the clean pass at that same step. Those from the step of the patch hold
        the position that they had then, and would have an effect even between equal episodes.
        """
        mixed = torch.where(mask.to(base.device), source, base)
        live = _differing(mixed, base)
        if len(live):
            agent = self.agent.edited(Patch(site, mixed[live]))
            yield live, agent.run(self.corrupt[read[live]], self.sites_read)

    def _activations(self, rows: Variant) -> dict[str, tuple[Tensor, Tensor]]:
        caches = self.kept
        if caches is None:
            distinct, rows = rows.unique(return_inverse=True)
            caches = [
                self.agent.run(x[distinct], self.names).cache for x in (self.clean, self.corrupt)
            ]
        source, base = (each or {} for each in caches)
        return {name: (source[name][rows], base[name][rows]) for name in self.names}

    def _score(self, output: Output, rows: Variant) -> Float[Tensor, " variant"]:
        context = replace(self.context, rows=rows.to(self.agent.device))
        return self.measure(output, context).detach().float().cpu()


class _FastCells(TorchFunctionMode):
    """Recurrent cells and linear layers through oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cell := unfused_cell(func, args):
            with self:
                return cell(*args, **(kwargs or {}))
        return (kernels.linear if func is functional.linear else func)(*args, **(kwargs or {}))


def _kernels_for(rows: int) -> AbstractContextManager[Any]:
    """A mode slows every torch call, which only a large batch repays."""
    return _FastCells() if rows >= kernels.USUAL_BATCH else nullcontext()


def _differing(source: Tensor, base: Tensor) -> Variant:
    return (source != base).reshape(len(base), -1).any(1).nonzero()[:, 0].cpu()


def _tokens_of_step(
    window: Window, site: Site, info: SiteInfo, age: Variant
) -> Bool[Tensor, "variant *site"]:
    """The entries of the step `age` steps ago. An index points at them as when they were newest."""
    axis, width = window.token_axis(info)
    picked = torch.isin(torch.arange(info.shape.numel()), site.entries(info.shape))
    picked = picked.view(info.shape).movedim(axis, 0)
    # The newest step may lack its action's token, which only an index over all tokens picks.
    step = torch.cat([picked[(window.steps - 1) * width :], *[picked.all(0)[None]] * width])[:width]
    if not step.any():
        raise ValueError(
            f"{site} picks none of the present step's tokens, which come last. Tracing moves the "
            "index back to each earlier step itself."
        )
    tokens = torch.arange(len(picked))
    of_step = tokens // width == (window.steps - 1 - age)[:, None]
    mask = of_step.view(*of_step.shape, *[1] * (picked.ndim - 1)) & step[tokens % width]
    return mask.movedim(1, axis + 1)
