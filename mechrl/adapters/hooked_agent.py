"""An agent behind TransformerLens's interface. Importing this file imports TransformerLens."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from mechrl.adapters.transformer_lens import to_activation_cache
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.sites import Sites
from mechrl.core.tree import Tree


class HookedAgent(HookedRootModule):
    """A view of an agent. The hooks belong to the view, and a deep copy has its own."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.points = nn.ModuleList(HookPoint() for _ in agent.sites)
        self.setup()

    def setup(self) -> None:
        """Name the HookPoints after the sites, whose names need not be valid attributes."""
        self.hook_dict = _BySiteName(self.agent.sites, self.points)
        self.mod_dict = _BySiteName(self.agent.sites, self.points)
        for name, point in self.hook_dict.items():
            point.name = name

    def __deepcopy__(self, memo: dict[int, Any]) -> "HookedAgent":
        # The agent is shared: its step may be a closure, which would not follow a copied network.
        twin = HookedAgent(self.agent)
        twin.points = copy.deepcopy(self.points, memo)
        twin.setup()
        return twin

    def forward(self, obs: Any, state: Tree = None, *, mask: Any = None) -> Output:
        hooked = {name: point for name, point in self.hook_dict.items() if point.has_hooks()}
        edits = [Edit(name, _OneStep(point)) for name, point in hooked.items()]
        return self.agent.edited(*edits)(obs, state, mask=mask)

    def run_with_cache(
        self, *inputs: Any, names_filter: Any = None, **options: Any
    ) -> tuple[Output, ActivationCache]:
        """One step and an `ActivationCache`. The options are TransformerLens's."""
        if options.get("pos_slice") is not None:
            raise ValueError(
                "pos_slice would cut the batch or an image's rows at a site without tokens. Index "
                "the cached tensors instead."
            )
        if options.get("incl_bwd"):
            raise ValueError(
                "incl_bwd needs a scalar, and an agent returns an Output. Call backward() yourself "
                "within view.hooks(bwd_hooks=...), on observations that require gradients."
            )
        if callable(names_filter):
            names = list(filter(names_filter, self.hook_dict))
        else:
            sites = self.agent.resolve(self.hook_dict if names_filter is None else names_filter)
            names = [self.agent.sites.info(site.name).name for site in sites]
        if not names:
            raise ValueError("names_filter matches no site. view.hook_dict lists them all.")
        output, tensors = super().run_with_cache(*inputs, names_filter=names, **options)
        cache = to_activation_cache(self.agent, tensors)
        cache.has_batch_dim = not options.get("remove_batch_dim")
        return output, cache


class _BySiteName(dict[str, Any]):
    """It also finds a site by its other names, and suggests the nearest to an unknown one."""

    def __init__(self, sites: Sites, points: nn.ModuleList) -> None:
        super().__init__(zip(sites, points, strict=True))
        self.sites = sites

    def __missing__(self, name: str) -> Any:
        return self[self.sites.info(name).name]


class _OneStep:
    """A HookPoint as an edit for one step.

    After an edit at a recurrent layer, the agent makes a second pass to get its memory. Hooks that
    record must be left with what they saw in the first.
    """

    def __init__(self, point: HookPoint) -> None:
        self.point = point
        self.first: Tensor | None = None
        self.edits = False

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        if len(rows) < len(context.source):
            raise ValueError("This network runs one row at a time, so hook a batch of one.")
        if self.first is None:
            self.first, hooked = rows.clone(), self.point(rows)
            self.edits = not torch.equal(hooked, self.first)
            return hooked.clone()  # An in-place ReLU would overwrite what a hook has kept.
        if self.edits:
            rows = self.point(rows)
            self.point(self.first.clone())
        return rows
