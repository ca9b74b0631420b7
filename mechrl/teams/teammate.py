"""One teammate as an agent of its own."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechrl.adapters.pettingzoo import make_game
from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.environments import innermost, is_instance
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Column, Rollout, count_within, grouped, skeleton
from mechrl.rollouts.team_env import ACTIVE, MASK
from mechrl.teams.members import Member, agent_fields
from mechrl.teams.moving import with_edits_of
from mechrl.teams.parts import Part, is_a_teams
from mechrl.teams.solo import SoloEnv

if TYPE_CHECKING:
    from mechrl.teams.team import Team


@dataclass(frozen=True, eq=False, repr=False)
class Teammate(Part):
    """A teammate with its own observation, action, reward and site names.

    When it plays, the rest of the team is a part of its environment, and its steps are those at
    which it acts.
    """

    member: Member = field(kw_only=True)

    @classmethod
    def of(cls, team: "Team", member: Member) -> "Teammate":
        name = member.name
        agent, alone = _in_team(team, member), partial(_alone, team, member)
        own = agent_fields(agent)
        own |= {
            "name": f"{name} of {team.name}",
            "actions": replace(member.actions, masked=name in team.roster.rules.masked),
            "env": alone(team.env) if is_instance(team.env) else lambda: alone(team.env()),
            "make_env": lambda game_id: alone(make_game(game_id)),
        }
        teammate = cls(**own, team=team, member=member)
        return with_edits_of(team, teammate, partial(_is_about, member), partial(_own_site, member))

    def env_for(self, game: Any) -> Any:
        return _alone(self.team, self.member, game)

    def view(self, rollout: Rollout) -> Rollout:
        """The rows of the team's rollout in which this teammate acts, as if it had recorded them."""
        if not is_a_teams(rollout):
            return rollout
        whole, member, name = rollout.whole, self.member, self.member.name
        acts = self._acts(whole)
        if not acts.any():
            raise NotApplicableError(f"{name} never acts in this rollout.")
        own = whole[acts]
        trees = {"obs": member.sees(whole.trees["obs"])}
        trees |= {"state": whole.trees["state"][name]} if self.recurrent else {}
        sources = {key: key for key in whole.columns if key.startswith("concepts/")}
        for key, leaves in trees.items():
            sources |= tree.named_leaves(key, leaves)
        if self.actions.masked:
            sources["mask"] = whole.trees["obs"][MASK][name]
        sites = {site.removeprefix(f"{name}."): site for site in whole.sites}
        sites = {a: b for a, b in sites.items() if a != b and not a.startswith("out.")}
        sources |= {f"sites/{site}": f"sites/{theirs}" for site, theirs in sites.items()}
        columns: dict[str, Column] = {key: own.column(source) for key, source in sources.items()}
        outputs = replace(self.team.output_of(name, own.outputs), value=None, action=None)
        columns |= grouped("outputs", outputs.parts()) | self._outcomes(whole, acts)
        axes = whole.settings.get("channel_axes", {})
        settings = self._settings(whole) | {
            "sites": list(sites),
            "channel_axes": {
                site: axes[theirs] for site, theirs in sites.items() if theirs in axes
            },
            "pooled": [a for a, b in sites.items() if b in whole.settings.get("pooled", ())],
        }
        rows = (
            None if rollout.rows is None else (acts.cumsum(0) - 1)[rollout.rows[acts[rollout.rows]]]
        )
        trees = {key: skeleton(key, leaves) for key, leaves in trees.items()}
        return Rollout(columns, trees, settings, self, rows)

    def with_site(self, rollout: Rollout, site: str) -> Rollout:
        """`view`, replayed if it lacks the site."""
        own = self.view(rollout)
        is_there = site in own.sites or site in own.columns
        return own if is_there else replay(self, own, sites=[site], progress=False)

    def _acts(self, rollout: Rollout) -> Bool[Tensor, " step"]:
        if rollout.settings.get("teammates") != list(self.team.names):
            raise ValueError(
                f"This rollout is of {rollout.settings.get('teammates')}: another team."
            )
        return rollout.read(f"obs.{ACTIVE}")[:, self.team.names.index(self.member.name)]

    def _outcomes(self, whole: Rollout, acts: Bool[Tensor, " step"]) -> dict[str, Column]:
        """Its actions, each with all that followed until it acted again."""
        name, episode = self.member.name, whole.episode
        turn = _turn_of_each_row(episode, whole.step, acts)
        earned = whole.teammate_rewards[:, self.team.names.index(name)]
        following = {
            "rewards": earned,
            "terminated": whole.terminated,
            "truncated": whole.truncated,
        }
        columns: dict[str, Column] = {
            key: x.new_zeros(int(acts.sum())).index_add_(0, turn[turn >= 0], x[turn >= 0])
            for key, x in following.items()
        }
        own = {"episode": episode[acts], "actions": self.team.split(whole.actions)[name][acts]}
        is_always = bool(acts.all())
        return columns | own | {"step": whole.step if is_always else count_within(episode[acts])}

    def _own_inputs(self, rollout: Rollout) -> Rollout:
        if not self._acts(rollout).all():
            raise ValueError(
                f"{self.member.name} is dead or waiting in some of these rows. Pick the rows from "
                f"team[{self.member.name!r}].view(rollout), which has only those in which it acts."
            )
        return self.view(rollout)

    def _weights_in_team(self) -> str:
        return _in_team(self.team, self.member).network.step.fingerprint()


def _alone(team: "Team", member: Member, game: Any) -> Any:
    """The game with the rest of `team` inside. A wrapper around such an environment is kept."""
    if isinstance(game, SoloEnv):
        game = game.game
    elif isinstance(innermost(game), SoloEnv):
        return game
    return SoloEnv(team, member, team.env_for(game))


def _in_team(team: "Team", member: Member) -> Agent:
    """The member's agent, on any stand-in weights that the team has for it."""
    prefix, given = f"{member.name}.", team.network.step.weights or {}
    own = {name.removeprefix(prefix): x for name, x in given.items() if name.startswith(prefix)}
    earlier = member.agent.network.step.weights or {}
    return member.agent.with_weights({**earlier, **own}) if own else member.agent


def _is_about(member: Member, site: str) -> bool:
    first, second, *_ = [*site.replace("[", ".").split("."), ""]
    if first == "obs":
        return second in (member.reads or [member.name])
    return member.name == (second if first == "state" else first)


def _own_site(member: Member, site: str) -> str:
    if site.startswith(("state.", *["obs."] * (not member.reads))):
        return site.replace(f".{member.name}", "", 1)
    return site.removeprefix(f"{member.name}.")


def _turn_of_each_row(
    episode: Int[Tensor, " step"], step: Int[Tensor, " step"], acts: Bool[Tensor, " step"]
) -> Int[Tensor, " step"]:
    """For each row, the last acting row up to it, or its episode's first; -1 if there is none."""
    order, turns = time_order(episode, step), acts.cumsum(0) - 1
    acting = order[acts[order]]
    before = (acts[order].cumsum(0) - 1).clamp_min(0)
    after = (before + 1).clamp_max(len(acting) - 1)
    nearest = acting[before.where(episode[acting[before]] == episode[order], after)]
    found = turns[nearest].where(episode[nearest] == episode[order], -1)
    return torch.empty_like(found).index_copy_(0, order, found)
