"""Any policy as a pure step, with sites to read and edit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Act, Actions
from mechrl.core.detour import Visitor
from mechrl.core.edits import Condition, Edit, Rows, Splice
from mechrl.core.inputs import Context, Inputs, as_tensor
from mechrl.core.network import Network
from mechrl.core.output import Output
from mechrl.core.sites import Site, Sites, as_site
from mechrl.core.tree import Tree
from mechrl.core.window import MOST_CARRIED_EDITS, Window

SiteNames: TypeAlias = str | Site | Iterable[str | Site]


@runtime_checkable
class EditSet(Protocol):
    """Something that stands for several edits, as a circuit does."""

    def edits_for(self, agent: "Agent", /) -> Sequence[Edit]: ...


@dataclass(frozen=True, eq=False)
class Agent:
    """A policy as `(obs, state) -> Output`. Make one with `mechrl.wrap` or `mechrl.load`.

    The module is shared, not copied: each call puts it in eval mode, adds hooks, and undoes both.
    Gradients are tracked only when an observation or the state requires them.

    `env` is where the agent plays unless told otherwise, and `make_env` turns an id into the
    environment as this agent sees it. `feedback(state, action, reward)` gives the next state of a
    policy that remembers what it did and earned. With a `window`, the state is the last steps.
    """

    network: Network
    name: str
    actions: Actions = field(default_factory=Actions)
    act: Act = "greedy"
    env: Any = None
    make_env: Callable[[str], Any] | None = None
    feedback: Callable[[Tree, Tensor, Tensor], Tree] | None = None
    edits: tuple[Edit, ...] = ()
    window: Window | None = None

    def __repr__(self) -> str:
        edits = f", edits={list(self.edits)}" if self.edits else ""
        return f"Agent({self.name!r}, {len(self.sites)} sites{edits})"

    @property
    def sites(self) -> Sites:
        return self.network.sites

    @property
    def module(self) -> torch.nn.Module:
        return self.network.step.module

    @property
    def device(self) -> torch.device:
        return self.network.step.device

    @property
    def recurrent(self) -> bool:
        return self.network.recurrent

    def initial_state(self, batch: int) -> Tree:
        """The state at an episode's first step; None for an agent without memory."""
        return tree.take(self.network.example.state, [0] * batch)

    def __call__(self, obs: Any, state: Tree = None, *, mask: Any = None) -> Output:
        """One step for a batch, or for `rollout[rows]`. No state means an episode's first step."""
        return self.run(self._step_inputs(obs, state, mask))

    def run_with_cache(
        self, obs: Any, state: Tree = None, sites: SiteNames | None = None, *, mask: Any = None
    ) -> tuple[Output, Mapping[str, Tensor]]:
        """One step, and a copy of each site's activations after any edits. The default is all."""
        wanted = self.resolve(self.sites if sites is None else sites)
        output = self.run(self._step_inputs(obs, state, mask), [site.name for site in wanted])
        whole = output.cache or {}
        return output, {str(site): site.select(whole[site.name]) for site in wanted}

    def run_with_hooks(
        self,
        obs: Any,
        state: Tree = None,
        fwd_hooks: Iterable[tuple[str | Site, Callable[..., Any]]] = (),
        *,
        carry: bool = False,
        mask: Any = None,
    ) -> Output:
        """One step with `(site, fn(tensor, hook))` pairs, as in TransformerLens. See `Edit`."""
        edits = [Edit(site, fn, carry=carry) for site, fn in fwd_hooks]
        return self.edited(*edits)(obs, state, mask=mask)

    def edited(self, *given: "Edit | EditSet") -> "Agent":
        """A new agent that makes these edits at every step. At one site they apply in order."""
        groups = [each.edits_for(self) if isinstance(each, EditSet) else [each] for each in given]
        edits = [edit for group in groups for edit in group]
        for at, edit in enumerate(edits):
            if isinstance(edit, Splice) and edit.detour not in self.network.detours.values():
                return self.edited(*edits[:at])._with_sites_of(edit).edited(*edits[at:])
        edits = [edit for edit in edits if not (isinstance(edit, Splice) and edit.keeps_error)]
        for edit in edits:
            if not isinstance(edit, Edit):
                raise TypeError(f"edited() takes edits such as mechrl.Steer, but got {edit!r}.")
            edit.check(self.sites.info(edit.site.name))
            if isinstance(edit.when, Condition):
                self.resolve(edit.when.site)
            if self.window and self._is_reapplied(edit):
                self.window.token_axis(self.sites.info(edit.site.name))
        agent = replace(self, edits=(*self.edits, *edits))
        if len(agent._reapplied) > MOST_CARRIED_EDITS:
            raise ValueError(
                f"A window carries at most {MOST_CARRIED_EDITS} edits, but got "
                f"{len(agent._reapplied)}. Merge those at one site into one."
            )
        return agent

    def _with_sites_of(self, splice: Splice) -> "Agent":
        network = self.network.with_detour(splice.detour)
        taken = {self.sites.info(splice.detour.target).name, *splice.detour.names}
        if earlier := [
            edit for edit in self.edits if self.sites.info(edit.site.name).name in taken
        ]:
            raise ValueError(
                f"A splice comes before every edit at its site, but this agent has {earlier}. "
                "Splice agent.unedited(), and make the edits after that."
            )
        return replace(self, network=network)

    def _is_reapplied(self, edit: Edit) -> bool:
        """An edit of the observation or the state is stored in the window as it is."""
        return bool(self.window and edit.carry and self.sites.info(edit.site.name).kind != "input")

    @property
    def _reapplied(self) -> list[Edit]:
        return list(filter(self._is_reapplied, self.edits))

    def unedited(self) -> "Agent":
        return replace(self, edits=())

    def untrained(self, seed: int = 0) -> "Agent":
        """A control: the same architecture and preprocessing, with fresh weights and no edits."""
        network = self.network.untrained(seed)
        return replace(self, network=network, name=f"untrained {self.name}", edits=())

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Agent":
        """The agent on stand-in parameters and buffers, by name. Its module keeps its own."""
        return replace(self, network=self.network.with_weights(weights))

    def resolve(self, sites: SiteNames | None) -> list[Site]:
        """`sites` as a checked list. None means the hidden layers."""
        names = self.sites.layers if sites is None else sites
        found = [as_site(site) for site in ([names] if isinstance(names, str | Site) else names)]
        for site in found:
            site.part_shape(self.sites[site.name])
        return found

    def inputs(self, obs: Any, state: Tree = None) -> Inputs:
        """Checked inputs for a method, which must not assume a recurrent state or a mask."""
        given = _as_inputs(obs, state, None)
        if self.recurrent and given.state is None:
            raise ValueError(
                "This agent is recurrent, and its behaviour depends on its state. Pass "
                "rollout[rows], which carries it, or state=; state='initial' means a first step."
            )
        if self.recurrent and state is None:
            self.require_own(obs)
        if self.actions.masked and given.mask is None:
            raise ValueError(
                "This agent acts under an action mask. Pass rollout[rows], which carries it, or "
                "mechrl.Inputs(obs, mask=...)."
            )
        return self._conform(given)

    def require_own(self, rollout: Any) -> None:
        """Refuse activations or memory that other weights made, such as another checkpoint's."""
        made_by = getattr(rollout, "settings", {}).get("weights")
        if made_by is not None and made_by != self.network.step.fingerprint():
            raise ValueError(
                f"This rollout's activations and memory come from other weights than {self.name} has "
                "now. Get its own on the same steps with mechrl.replay(agent, rollout)."
            )

    def _step_inputs(self, obs: Any, state: Tree, mask: Any) -> Inputs:
        return self._conform(_as_inputs(obs, state, mask))

    def _conform(self, given: Inputs) -> Inputs:
        device = self.device
        obs = self.network.conformed("obs", given.obs, device)
        state, step, batch = given.state, given.step, tree.row_count(obs)
        if isinstance(state, str) and state != "initial":
            raise ValueError(f"state= is a recurrent state or 'initial', but got {state!r}.")
        if isinstance(state, str) or (state is None and self.recurrent):
            state = self.initial_state(batch)
            step = torch.zeros(batch, dtype=torch.long) if step is None else step
        if state is not None and not self.recurrent:
            raise ValueError("A state was passed, but this agent has no memory.")
        state = None if state is None else self.network.conformed("state", state, device)
        if self.window and state is not None:
            self.window.require_feedback(state)
            step = state["step"] if step is None else step
        mask, step, episode = (
            None if extra is None else as_tensor(extra).to(device)
            for extra in (given.mask, step, given.episode)
        )
        counts = set(map(tree.row_count, tree.leaves((obs, state, mask, step))))
        if counts != {batch} or batch == 0:
            raise ValueError(
                "Observations, state and mask need the same number of rows, and at least one, but "
                f"have {' and '.join(map(str, sorted(counts)))}."
            )
        return Inputs(obs, state, None if mask is None else mask.bool(), step, episode)

    def context(self, inputs: Inputs) -> Context:
        """What edits may ask about `inputs`. The unedited pass runs only if one does ask."""
        passes: dict[tuple[str, ...], Output] = {}

        def unedited(sites: tuple[str, ...]) -> Output:
            if sites not in passes:
                passes[sites] = self.unedited().run(inputs, sites)
            return passes[sites]

        first = tree.leaves(inputs.obs)[0]
        return Context(inputs, _row_numbers(first.shape[0], first.device), unedited)

    def run(
        self, inputs: Inputs, sites: Sequence[str] = (), context: Context | None = None
    ) -> Output:
        """One step on checked inputs, with `sites` in the output's cache.

        An engine that has repeated or skipped rows passes the `context` that says how.
        """
        if context is None and self.edits:
            context = self.context(inputs)
        if not self.network.batched and len(inputs) > 1:
            rows = [slice(row, row + 1) for row in range(len(inputs))]
            contexts = [context and replace(context, rows=context.rows[row]) for row in rows]
            pairs = zip(rows, contexts, strict=True)
            return Output.concatenate([self.run(inputs[row], sites, each) for row, each in pairs])
        output, changed = self._forward(inputs, self.edits, sites, context)
        if not all(map(self.lasts, changed)):
            lasting = list(filter(self.lasts, self.edits))
            output = output.with_parts(state=self._forward(inputs, lasting, (), context)[0].state)
        if self.window and context and (carried := self._reapplied):
            output = output.with_parts(state=self.window.note_edits(output.state, carried, context))
        return self.actions.complete(output, inputs.mask)

    def after_step(self, state: Tree, actions: Tensor, rewards: Tensor) -> Tree:
        """The state once the environment has answered `actions` with `rewards`."""
        if self.feedback is None:
            return state
        return self.feedback(state, actions.to(self.device), rewards.to(self.device, torch.float))

    def lasts(self, edit: Edit) -> bool:
        """Whether the next state is computed with `edit` in place."""
        return edit.carry or bool(self.window) or not self.network.is_memory(edit.site.name)

    def apply_edit(self, edit: Edit, rows: Rows, context: Context) -> Rows:
        """`rows` with `edit` made wherever its `when` holds, or held in a carried window."""
        info = self.sites.info(edit.site.name)
        edited = edit.apply(rows, info, context)
        if edit.when is not None:
            active = edit.active(context).view(-1, *[1] * (rows.ndim - 1))
            edited = torch.where(active, edited, rows)
        if self.window and edit.carry and edit in (carried := self._reapplied):
            return self.window.reapply(edit, carried.index(edit), rows, edited, info, context)
        return edited

    def _forward(
        self, inputs: Inputs, edits: Sequence[Edit], sites: Sequence[str], context: Context | None
    ) -> tuple[Output, list[Edit]]:
        """One pass, and the edits that changed a recurrent agent's activations in it."""
        if not edits and not sites:
            return self.network.run(inputs.obs, inputs.state, {}).with_parts(cache=None), []
        changed: list[Edit] = []
        copies: dict[str, Tensor] = {}
        canonical = {name: self.sites.info(name).name for name in sites}
        edits_at: dict[str, list[Edit]] = {name: [] for name in canonical.values()}
        read = set(edits_at)
        for edit in edits:
            edits_at.setdefault(self.sites.info(edit.site.name).name, []).append(edit)

        def visit(name: str, rows: Rows) -> Rows:
            for edit in edits_at[name]:
                before, rows = rows, self.apply_edit(edit, rows, context or self.context(inputs))
                if self.recurrent and not torch.equal(before.to(rows.dtype), rows):
                    changed.append(edit)
            if name in read:  # Copied, because an in-place ReLU may come next.
                copies[name] = rows.clone(memory_format=torch.contiguous_format)
            return rows

        visitors: dict[str, Visitor] = {name: partial(visit, name) for name in edits_at}
        output = self.network.run(inputs.obs, inputs.state, visitors)
        cached = {name: copies[site] for name, site in canonical.items()}
        return output.with_parts(cache=cached or None), changed


@lru_cache(maxsize=64)
def _row_numbers(count: int, device: torch.device) -> Tensor:
    """Kept, since an edited agent needs them at every step."""
    with torch.inference_mode(False):
        return torch.arange(count, device=device)


def _as_inputs(obs: Any, state: Tree, mask: Any) -> Inputs:
    """Bare observations, an `Inputs`, or anything that has one, as a rollout does."""
    given = getattr(obs, "inputs", obs)
    if not isinstance(given, Inputs):
        return Inputs(obs, state, mask)
    overrides = {name: x for name, x in (("state", state), ("mask", mask)) if x is not None}
    return replace(given, **overrides) if overrides else given
