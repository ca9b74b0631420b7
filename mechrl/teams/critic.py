"""A team's critic as an agent of its own, whose observation holds the actions too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.joint import encode
from mechrl.rollouts.rollout import Rollout, skeleton
from mechrl.rollouts.team_env import ACTIVE, MASK
from mechrl.teams.members import agent_fields, where_active
from mechrl.teams.moving import with_edits_of
from mechrl.teams.parts import Part, is_a_teams
from mechrl.teams.roster import CRITIC, Roster

if TYPE_CHECKING:
    from mechrl.teams.team import Team


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Part):
    """An agent with only a value, and the same site names as in its team.

    Its observation is a dict: "obs" and, where they are read, "actions" (one-hot if discrete) and
    "memory", each by teammate. From the team's rollout it takes the actions that were executed. A
    mixer's critic includes the teammates' Q-networks.
    """

    teammates: Sequence[str] = field(kw_only=True)

    @classmethod
    def of(cls, team: "Team", teammates: Sequence[str]) -> "Critic":
        roster, example = team.roster, team.network.example
        keys = [key for key in roster.critics if key in (CRITIC, *teammates)]
        if not keys:
            raise ValueError(f"Only {', '.join(roster.critics)} have a critic, not {teammates[0]}.")
        module = roster.module(roster.scored if roster.mixes else (), keys)
        actions = team.split(torch.as_tensor(team.unedited().run(example).action))
        agent = wrap_module(
            module,
            _inputs(roster, keys, example.obs, actions, example.state),
            step=partial(_judge, roster, keys, teammates),
            name=f"critic of {teammates[0] if len(teammates) == 1 else team.name}",
        )
        if weights := team.network.step.weights:
            own = module.state_dict().keys()
            agent = agent.with_weights({name: x for name, x in weights.items() if name in own})
        parts = agent_fields(agent)
        critic = cls(**parts, team=team, teammates=teammates)
        return with_edits_of(team, critic, lambda site: _own_site(site) in agent.sites, _own_site)

    @property
    def watches(self) -> "Team":
        return self.team

    @property
    def reads_actions(self) -> bool:
        """Whether it is an action-value critic or a mixer."""
        return "actions" in self.network.example.obs

    def value(self, inputs: Tree) -> Float[Tensor, " batch"]:
        """The value of a batch that is already in the critic's form, without any checks."""
        return torch.as_tensor(self.run(Inputs(inputs)).value)

    def tree(self, obs: Mapping[str, Tree], actions: Tree = None, memory: Tree = None) -> Tree:
        """The critic's observation, from dicts by teammate. Actions may be one-hot already."""
        if self.reads_actions and actions is None:
            raise ValueError(f"The {self.name} reads the teammates' actions. Pass them too.")
        if "memory" in self.network.example.obs and memory is None:
            raise ValueError(f"The {self.name} has memory. Pass rollout[rows], or state=.")
        roster, obs = self.team.roster, tree.map_leaves(as_tensor, dict(obs))
        first = tree.leaves(obs)[0]
        everyone = first.new_ones(len(first), len(roster.names), dtype=torch.bool)
        keys = [key for key in roster.critics if key in (CRITIC, *self.teammates)]
        return _inputs(roster, keys, {ACTIVE: everyone} | obs, actions, memory)

    def view(self, rollout: Rollout) -> Rollout:
        """The team's rollout with the critic's observation. `mechrl.replay` adds its sites."""
        if not is_a_teams(rollout):
            return rollout
        whole = rollout.whole
        given = self._from_team(whole)
        shared = ("episode", "step", "actions", "rewards", "terminated", "truncated", "concepts/")
        columns = {name: x for name, x in whole.columns.items() if name.startswith(shared)}
        columns |= tree.named_leaves("obs", given)
        settings = self._settings(rollout)
        return Rollout(columns, {"obs": skeleton("obs", given)}, settings, self, rollout.rows)

    def _own_inputs(self, rollout: Rollout) -> Inputs:
        return Inputs(self._from_team(rollout), step=rollout.step)

    def _from_team(self, rollout: Rollout) -> Tree:
        if "memory" in self.network.example.obs:
            self.team.require_own(rollout)
        return self.tree(rollout.obs, self.team.split(rollout.actions), rollout.state)

    def env_for(self, game: Any) -> Any:
        raise TypeError(
            "A critic does not act, so it cannot play. Its team can, and has the same sites."
        )


def _inputs(roster: Roster, keys: Sequence[str], obs: Tree, actions: Tree, state: Tree) -> Tree:
    inputs = {"obs": {key: part for key, part in obs.items() if key != MASK}}
    if any(roster.critics[key].reads_actions for key in keys):
        inputs["actions"] = {
            name: _encoded(member.space, as_tensor(actions[name]).to(active.device), active)
            for active, (name, member) in zip(obs[ACTIVE].T, roster.members.items(), strict=True)
        }
    state = state or {}
    memory = {name: state[name] for name in roster.scored if roster.mixes and name in state}
    if critics := {key: state[CRITIC][key] for key in keys if key in state.get(CRITIC, ())}:
        memory[CRITIC] = critics
    return inputs | ({"memory": memory} if memory else {})


def _encoded(space: spaces.Space[Any], action: Tensor, active: Tensor) -> Tensor:
    is_choice = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if is_choice and action.shape[1:] == (spaces.flatdim(space),):
        return action.float()
    return encode(space, where_active(active, action, 0))


def _judge(roster: Roster, keys: Sequence[str], teammates: Sequence[str], inputs: Tree) -> Output:
    obs, memory = inputs["obs"], inputs.get("memory", {})
    mixed = roster.scored if roster.mixes else ()
    raw = {name: roster.members[name].think(obs, memory.get(name)) for name in mixed}
    values, _ = roster.judge(keys, obs, inputs.get("actions", {}), raw, memory.get(CRITIC, {}))
    return Output(value=roster.value_for(teammates, values))


def _own_site(site: str) -> str:
    if site.startswith("state."):
        return f"obs.memory{site.removeprefix('state')}"
    return f"obs.{site}" if site.startswith("obs.") else site
