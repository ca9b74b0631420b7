"""Where one teammate hears another, and the messages that arrive there."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError
from mechrl.core.sites import Site, as_site
from mechrl.rollouts.rollout import Rollout, grouped
from mechrl.teams.team import Team, team_of

MESSAGE = "message"


@dataclass(frozen=True, eq=False)
class Channel:
    """A site of the listener's, under its own name, that holds what it hears.

    Where the game carries the message, that is a part of its observation: `Site("obs")[8:11]`.
    Where the networks do, it is the layer at which the message arrives.
    """

    listener: str
    site: str | Site

    @classmethod
    def between(cls, team: Team, speaker: str, listener: str) -> "Channel":
        """The entries of the listener's observation that `team.shows` gives for the speaker."""
        entries = team.shows.get(team.member(speaker).name, {}).get(team.member(listener).name)
        if entries is None:
            raise ValueError(
                f"The team does not say where {listener} hears {speaker}. Name the place, as in "
                f"teams.Channel({listener!r}, mechrl.Site('obs')[8:11])."
            )
        shape = team.member(listener).agent.sites["obs"]
        index = entries.tolist() if len(shape) == 1 else torch.unravel_index(entries, shape)
        return cls(listener, Site("obs", index))

    def __str__(self) -> str:
        return f"{self.listener}.{self.site}"

    def site_in(self, team: Team) -> Site:
        """The team's name for it. An edit there changes what the listener hears, and nothing else."""
        own = as_site(self.site)
        site = Site(team.site(self.listener, own.name), own.index)
        if not site.part_shape(team.sites[site.name]).numel():
            raise ValueError(f"{self} holds no entries of a site of {team.sites[site.name]}.")
        return site

    def edit(self, team: Team, fn: Callable[..., Tensor]) -> Edit:
        """An `Edit` of the message, which the listener also remembers as edited."""
        return Edit(self.site_in(team), fn, carry=not team.member(self.listener).agent.window)


def messages(rollout: Rollout, channel: Channel, *, team: Team | None = None) -> Rollout:
    """What the listener heard, as a rollout with the one site "message", for probes and the rest.

    Its observation is all else that the listener saw, so a probe's observation control shows what
    the listener could have known without being told. A first step at which nothing has been said
    yet is left out. `team` defaults to the one that was recorded.
    """
    team, site = team_of(rollout, team), as_site(channel.site)
    channel.site_in(team)
    own = team[channel.listener].with_site(rollout, site.name)
    heard, obs = own[site].reshape(len(own), -1).float(), own.obs
    if site.name == "obs":
        others = torch.ones(obs[0].numel(), dtype=torch.bool)
        others[site.entries(obs.shape[1:]).flatten()] = False
        obs = obs.flatten(1)[:, others] if others.any() else None
    kept = (own.step > 0) | heard[own.step == 0].any()
    if not kept.any():
        raise NotApplicableError(f"{channel.listener} hears nothing in these steps.")
    labels = {name: x for name, x in own.concepts.items() if not name.startswith("obs")}
    found = Rollout.from_tensors({MESSAGE: heard}, own.episode, obs=obs, step=own.step)
    columns = {**found.columns, **grouped("concepts", labels)}
    settings = {key: own.settings.get(key) for key in ("agent", "env", "seed")}
    return Rollout(columns, found.trees, settings | {"channel": str(channel)})[kept].apart()
