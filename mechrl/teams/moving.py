"""Taking an edit from a teammate to its team, and from a team to one of its parts."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeVar

from jaxtyping import Bool
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.detour import Detour
from mechrl.core.edits import Condition, Edit, Rows, Splice, When
from mechrl.core.inputs import Context, wants_second_argument
from mechrl.core.output import Output
from mechrl.core.sites import Site, SiteInfo, as_site
from mechrl.rollouts.team_env import MASK
from mechrl.teams.lineup import Lineup
from mechrl.teams.members import Member

Rename: TypeAlias = Callable[[str], str]
Part = TypeVar("Part", bound=Agent)


def lifted(lineup: Lineup, teammate: str, edit: Edit) -> Edit:
    """An edit in one teammate's own terms as an edit of its team."""
    if not isinstance(edit, Edit):
        raise TypeError(f"This takes an edit such as mechrl.Steer, but got {edit!r}.")
    member = lineup.members[teammate]
    if isinstance(edit, Splice):
        detour, when = _renamed(edit.detour, member.team_site), _lifted_when(edit.when, member)
        return Splice(detour, error=edit.keeps_error, carry=edit.carry, when=when)
    return _TeammateEdit(lineup, member, edit)


def splices_of(agent: Agent) -> list[Edit]:
    """Edits that change nothing, and give another agent the sites of this one's dictionaries."""
    return [Splice(x, error=True, carry=False, when=None) for x in agent.network.detours.values()]


class _TeammateEdit(Edit):
    """Gives the edit the context that it would have on the teammate alone."""

    def __init__(self, lineup: Lineup, member: Member, edit: Edit) -> None:
        self.lineup, self.name, self.edit = lineup, member.name, edit
        site, when = member.team_site(edit.site.name), _lifted_when(edit.when, member)
        super().__init__(Site(site, edit.site.index), lambda x: x, carry=edit.carry, when=when)

    def __repr__(self) -> str:
        return f"{self.edit!r} on {self.name}"

    def check(self, info: SiteInfo) -> None:
        self.edit.check(replace(info, name=self.edit.site.name))

    def apply(self, rows: Rows, info: SiteInfo, context: Context) -> Rows:
        own = narrowed(context, self.lineup, self.name)
        return self.edit.apply(rows, replace(info, name=self.edit.site.name), own)

    def active(self, context: Context) -> Bool[Tensor, " batch"]:
        return self.edit.active(narrowed(context, self.lineup, self.name))


def _lifted_when(when: When, member: Member) -> When:
    if isinstance(when, Condition):
        site = as_site(when.site)
        return replace(when, site=Site(member.team_site(site.name), site.index))
    return (lambda obs: when(member.sees(obs))) if callable(when) else when


def narrowed(context: Context, lineup: Lineup, name: str) -> Context:
    """A team's context as one teammate would have it."""
    member, source = lineup.members[name], context.source

    def read_unedited(sites: tuple[str, ...]) -> Output:
        output = context.read_unedited(tuple(map(member.team_site, sites)))
        cache = {site: (output.cache or {})[member.team_site(site)] for site in sites}
        return replace(lineup.narrow(output, name), cache=cache or None)

    state, mask = source.state and source.state.get(name), source.obs.get(MASK, {}).get(name)
    own = replace(source, obs=member.sees(source.obs), state=state, mask=mask)
    return replace(context, source=own, read_unedited=read_unedited)


def with_edits_of(team: Agent, part: Part, concerns: Callable[[str], bool], rename: Rename) -> Part:
    """`part` with those of the team's edits whose site `concerns` it, under its own names."""
    network, detours = part.network, team.network.detours.values()
    for detour in detours:
        if concerns(detour.target):
            network = network.with_detour(_renamed(detour, rename))
    part, edits = replace(part, network=network), []
    for edit in team.edits:
        site = next((x.target for x in detours if edit.site.name in x.names), edit.site.name)
        if concerns(site):
            edits.append(_lowered(edit, part, rename))
    return replace(part, edits=tuple(edits))


def _lowered(edit: Edit, part: Agent, rename: Rename) -> Edit:
    site = rename(edit.site.name)
    if isinstance(edit, _TeammateEdit):
        if site == edit.edit.site.name:
            return edit.edit
        edit = edit.edit
    is_plain = isinstance(edit.when, range | None) and not wants_second_argument(edit.fn)
    if site not in part.sites or not is_plain:
        raise ValueError(
            f"{edit!r} needs the whole team, so the {part.name} cannot take it along. Work on the "
            "team, or take the part from team.unedited() and edit that."
        )
    own = copy.copy(edit)
    own.site = Site(site, edit.site.index)
    if isinstance(own, Splice):
        own.detour = _renamed(own.detour, rename)
    return own


def _renamed(detour: Detour, rename: Rename) -> Detour:
    names = {key: rename(getattr(detour, key)) for key in ("name", "source", "target")}
    return Detour(code=detour.code, **names)
