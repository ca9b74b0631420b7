"""A team as one agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.adapters.pettingzoo import team_env
from mechrl.core import tree
from mechrl.core.actions import Generators
from mechrl.core.agent import Agent, EditSet
from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.targets import SiteTarget, Target, checked
from mechrl.engine.blocks import run_in_blocks
from mechrl.rollouts.environments import innermost
from mechrl.rollouts.joint import Space
from mechrl.rollouts.play import chooser
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.team_env import ACTIVE, TeamEnv
from mechrl.teams.critic import Critic
from mechrl.teams.members import Member
from mechrl.teams.moving import lifted, narrowed
from mechrl.teams.parts import is_a_teams
from mechrl.teams.roster import CRITIC, Roster
from mechrl.teams.teammate import Teammate

# The layer that makes QMIX's first weights, as PyMARL, EPyMARL and TorchRL all name it.
HYPERNETWORK = f"{CRITIC}.hyper_w_1"


@dataclass(frozen=True, eq=False, repr=False)
class Team(Agent):
    """Teammates and their centralized critic as one `Agent`. Make one with `teams.wrap`.

    The observation is a dict by teammate, the action has a teammate axis, and the reward is the sum
    of the teammates'. Each teammate has sites of its own, such as "agent_0.fc1", even where weights
    are shared. The value is the critic's, at the greedy actions.

    `shows[name][key]` lists the flat entries of `obs[key]` that describe the teammate `name`, where
    the key is another teammate or "state".
    """

    roster: Roster = field(kw_only=True)
    shows: Mapping[str, Mapping[str, Int[Tensor, " entry"]]] = field(kw_only=True)

    def __repr__(self) -> str:
        edits = f", edits={list(self.edits)}" if self.edits else ""
        return f"Team({self.name!r}, {', '.join(self.names)}, {len(self.sites)} sites{edits})"

    @property
    def names(self) -> tuple[str, ...]:
        """Everyone who plays, in the game's order."""
        return self.roster.names

    @property
    def scored(self) -> tuple[str, ...]:
        """The teammates whose rewards and critics count: all but the opponents."""
        return self.roster.scored

    @property
    def opponents(self) -> tuple[str, ...]:
        """Those who play, but whose rewards and critics are not the team's."""
        return tuple(name for name in self.names if name not in self.scored)

    @property
    def spaces(self) -> Mapping[str, Space]:
        """Each teammate's action space."""
        return self.roster.lineup.joint.own

    @property
    def has_critic_each(self) -> bool:
        """Whether each teammate has a critic of its own."""
        return bool(self.roster.critics) and CRITIC not in self.roster.critics

    def __getitem__(self, name: str) -> Teammate:
        """One teammate as an agent of its own, which plays beside the others."""
        return Teammate.of(self, self.member(name))

    def critic(self, of: str | None = None) -> Critic:
        """The critic as an agent of its own: one teammate's, or the mean of those who are scored."""
        if not self.roster.critics:
            raise NotApplicableError(f"{self.name} has no critic. Give one to teams.wrap.")
        teammates = self.scored if of is None else (self.member(of).name,)
        if teammates not in self._critics:
            self._critics[teammates] = Critic.of(self, teammates)
        return self._critics[teammates]

    @cached_property
    def _critics(self) -> dict[tuple[str, ...], Critic]:
        """Kept, since finding a critic's sites takes longer than sharing out its value."""
        return {}

    def on(self, name: str, edit: Edit) -> Edit:
        """An edit in a teammate's own terms, such as `Steer("fc1", ...)`, as one of the team."""
        return lifted(self.roster.lineup, self.member(name).name, edit)

    def site(self, name: str, site: str) -> str:
        """The team's name for one of a teammate's sites."""
        return self.member(name).team_site(site)

    def output_site(self, name: str) -> str:
        """The site that holds a teammate's decision: its logits, Q-values, mean or action."""
        return f"{name}.out.{self.member(name).decides_by}"

    def output_of(self, name: str, output: Output) -> Output:
        """One teammate's part of the team's output."""
        return self.roster.lineup.narrow(output, self.member(name).name)

    def target(self, name: str, target: Target) -> Target:
        """`target`, measured on one teammate's part of the output."""
        if isinstance(target, SiteTarget):
            return replace(target, site=self.site(name, target.site))
        measure, lineup, name = checked(target), self.roster.lineup, self.member(name).name

        def own(output: Output, context: Context) -> Float[Tensor, " batch"]:
            return measure(lineup.narrow(output, name), narrowed(context, lineup, name))

        own.__name__ = f"{getattr(target, '__name__', 'custom')} of {name}"
        return own

    def split(self, actions: Shaped[Tensor, "batch *joint"]) -> dict[str, Tensor]:
        """Joint actions as a dict by teammate."""
        return self.roster.lineup.joint.split(actions)

    def join(self, actions: Mapping[str, Any]) -> Shaped[Tensor, "batch *joint"]:
        """A dict of actions by teammate as joint actions."""
        return self.roster.lineup.joint.join(actions)

    def choose(self, output: Output, generators: Generators) -> Shaped[Tensor, "batch *joint"]:
        """The joint action that the team takes in its usual way, for an `act=` to build on."""
        return chooser(self, self.act)(output, generators).cpu()

    def mixing_weights(
        self, obs: Any, *, state: Any = None
    ) -> Float[Tensor, "batch teammate embed"]:
        """The weights |W1(s)| with which a QMIX mixer takes in each teammate's Q-value."""
        if not self.roster.mixes or HYPERNETWORK not in self.sites:
            raise NotApplicableError(f"{self.name} has no QMIX mixer with a layer hyper_w_1.")
        raw = (run_in_blocks(self, self.inputs(obs, state), [HYPERNETWORK]).cache or {})[
            HYPERNETWORK
        ]
        return raw.abs().reshape(len(raw), len(self.scored), -1)

    def env_for(self, game: Any) -> Any:
        """The game as this team plays it. A wrapper around such an environment is kept."""
        inner = innermost(game)
        is_wrapped = inner is not game and isinstance(inner, TeamEnv)
        env = inner if is_wrapped else team_env(game, self.roster.rules)
        if env.names != self.names or env.joint.own != self.spaces:
            raise ValueError(
                f"{self.name} does not fit this game. Its teammates act in {dict(self.spaces)}, "
                f"and the game's in {env.joint.own}."
            )
        return game if is_wrapped else env

    def edited(self, *given: Edit | EditSet) -> "Team":
        """A new team that makes these edits. For one in a teammate's own terms, see `on`."""
        team: Any = super().edited(*given)
        for edit in team.edits[len(self.edits) :]:
            member = self.roster.members.get(edit.site.name.partition(".")[0])
            if edit.carry and member and member.agent.window:
                raise ValueError(
                    f"{member.name} reads a window of steps, in which a team cannot carry an edit. "
                    f"Edit team[{member.name!r}] instead."
                )
        return team

    def _conform(self, given: Inputs) -> Inputs:
        obs = given.obs
        if isinstance(obs, Mapping) and ACTIVE not in obs and self.names[0] in obs:
            rows = tree.row_count(obs[self.names[0]])
            obs = {**obs, ACTIVE: torch.ones(rows, len(self.names), dtype=torch.bool)}
        return super()._conform(replace(given, obs=obs))

    def member(self, name: str) -> Member:
        """One teammate's place in the team's step. An unknown name is refused."""
        if name not in self.roster.members:
            raise UnknownNameError("teammate", name, self.names)
        return self.roster.members[name]


def require_team(agent: Any) -> Team:
    if not isinstance(agent, Team):
        what = f"{agent.name} is a single agent" if isinstance(agent, Agent) else f"got {agent!r}"
        raise TypeError(f"This needs a Team, but {what}. Make one with mechrl.teams.wrap.")
    return agent


def team_of(rollout: Rollout, team: Team | None) -> Team:
    """`team`, or else the one that was recorded."""
    found = team or rollout.agent
    if not isinstance(found, Team) or not is_a_teams(rollout):
        raise ValueError("This takes a team's rollout. For one opened from disk, pass team= too.")
    return found
