"""A team's forward pass: every teammate in turn, then the critic."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.rollouts.joint import encode
from mechrl.rollouts.team_env import ACTIVE, MASK, Rules
from mechrl.teams.critics import Mixer, Value
from mechrl.teams.lineup import Lineup
from mechrl.teams.members import Member, where_active
from mechrl.teams.seats import Seat

CRITIC = "critic"
# Who acted in the last step, kept in the state for those who remember their actions.
ACTED = "acted"


class Roster:
    """The members and the critics. `critics` has one under `CRITIC`, or one for each teammate."""

    def __init__(
        self, members: Mapping[str, Member], critics: Mapping[str, Value], rules: Rules
    ) -> None:
        self.members, self.critics, self.rules = members, critics, rules
        self.names = tuple(members)
        self.scored = tuple(name for name in members if name not in rules.opponents)
        self.mixes = any(isinstance(critic, Mixer) for critic in critics.values())
        self.seats = {key: Seat(critic.module, critic.evaluate) for key, critic in critics.items()}
        self.lineup = Lineup(members, {name: _example(member) for name, member in members.items()})

    def module(self, members: Sequence[str], critics: Sequence[str]) -> nn.Module:
        """The seats of these members and critics, under the names that their sites begin with."""
        root = nn.Module()
        root._modules.update({name: self.members[name].seat for name in members})
        if critics:
            own = {key: self.seats[key] for key in critics}
            root._modules[CRITIC] = own[CRITIC] if CRITIC in own else nn.ModuleDict(own)
        return root

    def initial_state(self) -> dict[str, Tree]:
        """One environment's."""
        states = {name: member.agent.initial_state(1) for name, member in self.members.items()}
        state = {name: tree.take(own, 0) for name, own in states.items() if own is not None}
        memories = {key: c.memory for key, c in self.critics.items() if c.memory is not None}
        state |= {CRITIC: memories} if memories else {}
        if any(member.agent.feedback for member in self.members.values()):
            state[ACTED] = torch.ones(len(self.names), dtype=torch.bool)
        return state

    def __call__(self, obs: Mapping[str, Tree], state: Tree = None) -> Output:
        state, active = dict(state or {}), dict(zip(self.names, obs[ACTIVE].unbind(1), strict=True))
        raw, outputs = {}, {}
        for name, member in self.members.items():
            raw[name] = member.think(obs, state.get(name))
            outputs[name] = member.restricted(raw[name], active[name], obs.get(MASK, {}).get(name))
            if name in state:
                state[name] = where_active(active[name], raw[name].state, state[name])
        if ACTED in state:
            state[ACTED] = obs[ACTIVE]
        value = None
        if self.critics:
            actions = self.encoded({name: output.action for name, output in outputs.items()})
            keys = list(self.critics)
            values, memories = self.judge(keys, obs, actions, raw, state.get(CRITIC, {}))
            value = self.value_for(self.scored, values)
            state |= {CRITIC: memories} if memories else {}
        return replace(self.lineup.join(outputs), value=value, state=state or None)

    def encoded(self, actions: Mapping[str, Any]) -> dict[str, Tensor]:
        if not any(critic.reads_actions for critic in self.critics.values()):
            return {}
        return {name: encode(member.space, actions[name]) for name, member in self.members.items()}

    def judge(
        self,
        keys: Sequence[str],
        obs: Mapping[str, Tree],
        actions: Mapping[str, Tensor],
        raw: Mapping[str, Output],
        memories: Mapping[str, Tree],
    ) -> tuple[dict[str, Float[Tensor, "batch value"]], dict[str, Tree]]:
        """These critics' values and next memories. Only a mixer needs the members' `raw` outputs."""
        joint: Any = actions
        if self.mixes:
            joint = torch.stack([(raw[name].q * actions[name]).sum(1) for name in self.scored], 1)  # type: ignore[operator]
        values = {}
        remembered: dict[str, Tree] = {}
        for key in keys:
            output = self.seats[key](obs, joint, memories.get(key))
            values[key] = self._by_row(output.value, obs[ACTIVE].shape[0])
            remembered |= {} if output.state is None else {key: output.state}
        return values, remembered

    def _by_row(self, value: Any, batch: int) -> Float[Tensor, "batch value"]:
        if not isinstance(value, Tensor) or value.numel() not in (batch, batch * len(self.names)):
            got = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise ValueError(
                f"A critic returns one value for each row, or one for each of the "
                f"{len(self.names)} teammates, but for {batch} row(s) this one returned {got}."
            )
        return value.reshape(batch, -1)

    def value_for(
        self, names: Sequence[str], values: Mapping[str, Tensor]
    ) -> Float[Tensor, " batch"]:
        """The mean of these teammates' values, or the one value that there is."""
        if CRITIC in values and values[CRITIC].shape[1] == 1:
            return values[CRITIC][:, 0]
        own = [(values.get(name, values.get(CRITIC)), self.names.index(name)) for name in names]
        columns = [x[:, index if x.shape[1] > 1 else 0] for x, index in own if x is not None]
        return columns[0] if len(columns) == 1 else torch.stack(columns).mean(0)

    def feedback(self, state: Tree, actions: Tensor, rewards: Tensor) -> Tree:
        state, own = dict(state), self.lineup.joint.split(actions)
        for acted, (name, member) in zip(state[ACTED].unbind(1), self.members.items(), strict=True):
            if member.agent.feedback:
                told = member.agent.feedback(state[name], own[name], rewards)
                state[name] = where_active(acted, told, state[name])
        return state


def _example(member: Member) -> Output:
    example = member.agent.network.example
    obs = example.obs if member.reads else {member.name: example.obs}
    return member.think(obs, example.state)
