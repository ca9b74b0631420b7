"""One teammate's policy as a part of the team's step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.rollouts.joint import Space
from mechrl.rollouts.team_env import ACTIVE, STATE
from mechrl.teams.seats import Seat


class Member:
    """`agent` under `name`, in a seat of its own.

    `decides_by` is the output from which its action follows. `reads` lists the entries of the
    team's observation that it takes as a dict, and is empty if it takes just its own.
    """

    def __init__(self, name: str, agent: Agent, space: Space, names: Collection[str]) -> None:
        self.name, self.agent, self.space = name, agent, space
        self.actions = replace(agent.actions, space=agent.actions.space or space, masked=False)
        self.reads = entries_read(agent, names)
        step, example = agent.network.step, agent.network.example
        self._network = agent.network.with_weights(None)  # type: ignore[arg-type]
        self.decides_by = self._deciding_output(agent.network.run(example.obs, example.state, {}))
        self._door = nn.Identity()
        self.seat = Seat(step.module, self._think, step.weights)
        self.seat._modules.setdefault("obs", self._door)

    def _deciding_output(self, raw: Output) -> str:
        if raw.scores is not None:
            return "q" if raw.logits is None else "logits"
        if raw.mean is not None:
            derived = self.actions.complete(replace(raw, action=None), None).action
            if raw.action is None or torch.allclose(derived.flatten(), raw.action.flatten()):  # type: ignore[union-attr]
                return "mean"
        if raw.action is None:
            raise ValueError(f"{self.name}'s actor returns no action, logits or Q-values.")
        return "action"

    def _think(self, obs: Tree, state: Tree) -> dict[str, Tree]:
        """The seat's output, of which only "out" is offered as a site."""
        raw = self._network.run(self._door(obs), state, {})
        return {"out": {self.decides_by: getattr(raw, self.decides_by)}, "rest": raw}

    def sees(self, obs: Mapping[str, Tree]) -> Tree:
        """Its part of the team's observation."""
        return {key: obs[key] for key in self.reads} if self.reads else obs[self.name]

    def think(self, obs: Mapping[str, Tree], state: Tree) -> Output:
        """Its output, before any mask."""
        returned = self.seat(self.sees(obs), state)
        rest = returned["rest"]
        std = rest.std if self.decides_by in ("mean", "action") else None
        return self.actions.complete(Output(**returned["out"], std=std, state=rest.state), None)

    def restricted(
        self, output: Output, active: Bool[Tensor, " batch"], mask: Bool[Tensor, "batch n"] | None
    ) -> Output:
        """`output` under its mask. One who is not active has action 0, whatever its network says."""
        scores = output.scores
        if scores is None:
            parts = replace(output, state=None).parts()
            held = {name: where_active(active, x, int(name == "std")) for name, x in parts.items()}
            return replace(output, **held)
        if mask is not None:
            scores = scores.masked_fill(~self.actions.by_part(mask, padding=False), ILLEGAL)
        idle = (torch.arange(scores.shape[-1], device=scores.device) > 0) * ILLEGAL
        scores = where_active(active, scores, idle.to(scores.dtype))
        return replace(output, action=scores.argmax(-1), **{self.decides_by: scores})

    def team_site(self, site: str) -> str:
        """The team's name for one of this teammate's sites."""
        if site not in self.agent.sites:  # A dictionary's, or else one that the team will refuse.
            return f"{self.name}.{site}"
        info = self.agent.sites.info(site)
        if info.kind == "input" and info.name.startswith("state"):
            return f"state.{self.name}{info.name.removeprefix('state')}"
        return f"{self.name}.{info.name}"


def agent_fields(agent: Agent) -> dict[str, Any]:
    """What it takes to make this agent again, as another kind of agent."""
    return {each.name: getattr(agent, each.name) for each in fields(Agent)}


def entries_read(agent: Agent, names: Collection[str]) -> tuple[str, ...]:
    """The keys of an actor's observation, if those are teammates' names or the global state."""
    obs = agent.network.example.obs
    is_shared = isinstance(obs, Mapping) and set(obs) <= {*names, STATE} and set(obs) != {STATE}
    return tuple(obs) if is_shared else ()


def where_active(active: Bool[Tensor, " batch"], values: Tree, otherwise: Tree) -> Tree:
    def choose(leaf: Tensor, other: Tensor) -> Tensor:
        return torch.where(active.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, other)

    return tree.map_leaves(choose, values, otherwise)


def dead_in(obs: Tree, names: Sequence[str]) -> Bool[Tensor, "batch teammate"] | None:
    """A teammate that only waits for its turn still has an observation."""
    if ACTIVE not in obs or obs[ACTIVE].all():
        return None
    seen = [
        torch.stack([x.reshape(len(x), -1).any(1) for x in tree.leaves(obs[name])]).any(0)
        for name in names
    ]
    return ~(obs[ACTIVE].bool() | torch.stack(seen, dim=1))
