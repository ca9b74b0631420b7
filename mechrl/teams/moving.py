"""Taking an edit from a teammate to its team, and from a team to one of its parts."""

import copy
from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from mechrl.core.edits import Edit, Rows
from mechrl.core.inputs import Context, wants_second_argument
from mechrl.core.output import Output
from mechrl.core.sites import Site, SiteInfo
from mechrl.rollouts.team_env import MASK
from mechrl.teams.lineup import Lineup


class TeammateEdit(Edit):
    """An edit in one teammate's own terms, made in its team. Its context is that teammate's."""

    def __init__(self, lineup: Lineup, teammate: str, edit: Edit) -> None:
        self.lineup, self.teammate, self.edit = lineup, teammate, edit
        self.member = lineup.members[teammate]
        site = Site(self.member.team_site(edit.site.name), edit.site.index)
        # `active` asks the edit itself, so this `when` only says that there is one.
        when = edit.when if isinstance(edit.when, range | None) else lambda obs: None
        super().__init__(site, lambda rows: rows, carry=edit.carry, when=when)

    def __repr__(self) -> str:
        return f"{self.edit!r} on {self.teammate}"

    def check(self, info: SiteInfo) -> None:
        self.edit.check(self._own_info())

    def apply(self, rows: Rows, info: SiteInfo, context: Context) -> Rows:
        return self.edit.apply(
            rows, self._own_info(), narrowed(context, self.lineup, self.teammate)
        )

    def active(self, context: Context) -> Bool[Tensor, " batch"]:
        return self.edit.active(narrowed(context, self.lineup, self.teammate))

    def _own_info(self) -> SiteInfo:
        return self.member.agent.sites.info(self.edit.site.name)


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


def moved(edit: Edit, site: str | None, part: str) -> Edit:
    """One of a team's edits at `site` of a `part` of it. None means that the part lacks the site."""
    if site is None or not isinstance(edit.when, range | None) or wants_second_argument(edit.fn):
        raise ValueError(
            f"{edit!r} needs the whole team, so {part} cannot take it along. Work on the team, or "
            "take the part from team.unedited() and edit that."
        )
    own = copy.copy(edit)
    own.site = Site(site, edit.site.index)
    return own
