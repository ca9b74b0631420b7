"""Choosing which agents share their experience, by clustering their transitions in latent space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import (
    NotApplicableError,
    UnknownNameError,
    require_memory,
    require_positive,
)
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.core.sites import Site
from mechrl.rollouts.rollout import Rollout
from mechrl.teams.parts import is_a_teams
from mechrl.teams.team import Team
from mechrl.training.common_space import Points, in_common_space, overlaps
from mechrl.training.outcomes import OUTCOMES, excess_errors
from mechrl.training.transitions import Sample, Transitions, kind_of

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# A disagreement counts if it is large and surely above 0, or surely above the models' own misfit.
# Mirrored controls are not large where momentum moves the state more than the action does.
LARGE_DISAGREEMENT, MISFIT = 0.1, 0.03
# With less in common than this, there is neither evidence that two agree nor much to gain.
LEAST_OVERLAP = 0.05
FEWEST_EPISODES = 8
# Groups merge while the mean distance across them is under a half.
DISTANCES = {
    "agree": 0.0,
    "unsure": 0.4,
    "disagree": 1.0,
    "few states in common": 1.0,
    "different spaces": 1.0,
}


@dataclass(frozen=True, eq=False, repr=False)
class Sharing(Result):
    """Each agent's group, and the evidence on each pair. Groups are numbered by their first members.

    `sums` holds, for each agent's `episodes` and each other agent, the excess error in each outcome
    and then the number of rows. `overlap` is NaN for a pair whose spaces differ.
    """

    names: Sequence[str]
    values: Int[Tensor, " agent"]
    sums: Sequence[Float[Tensor, "episode other statistic"]]
    episodes: Sequence[Int[Tensor, " episode"]]
    overlap: Float[Tensor, "agent other"]

    def groups(self) -> list[list[str]]:
        pairs = list(zip(self.names, self.values.tolist(), strict=True))
        return [[n for n, own in pairs if own == label] for label in self.values.unique().tolist()]

    def partners(self, name: str) -> list[str]:
        """The agent itself, and then the others in its group."""
        if name not in self.names:
            raise UnknownNameError("agent", name, self.names)
        group = next(group for group in self.groups() if name in group)
        return [name, *(other for other in group if other != name)]

    def sample(self, buffers: Mapping[str, Any], name: str, batch_size: int) -> Any:
        """A batch for one agent, in equal parts from its partners' TorchRL or SB3 buffers."""
        require_positive(batch_size=batch_size)
        partners = self.partners(name)
        for missing in set(partners) - set(buffers):
            raise UnknownNameError("buffer", missing, buffers)
        counts = [len(part) for part in torch.arange(batch_size).tensor_split(len(partners))]
        parts = [
            buffers[n].sample(count) for n, count in zip(partners, counts, strict=True) if count
        ]
        return torch.cat(parts) if hasattr(parts[0], "batch_size") else tree.concatenate(parts)

    def shuffled(self, *, seed: int = 0) -> "Sharing":
        """The control: groups of the same sizes, with their members drawn at random.

        Agents trade places only with those whose observations and actions have the same shapes.
        """
        generator, labels = torch.Generator().manual_seed(seed), self.values.clone()
        for kind in (~self.overlap.isnan()).unique(dim=0):
            labels[kind] = labels[kind][torch.randperm(int(kind.sum()), generator=generator)]
        settings = {**self.settings, "shuffled_with_seed": seed}
        return replace(self, values=_numbered(labels.tolist()), settings=settings)

    @cached_property
    def _pairs(self) -> list[dict[str, Any]]:
        return [self._pair(*pair) for pair in combinations(range(len(self.names)), 2)]

    def _pair(self, first: int, second: int) -> dict[str, Any]:
        # Teammates' rows from one episode are one sample.
        ids, index = torch.cat([self.episodes[first], self.episodes[second]]).unique(
            return_inverse=True
        )
        both = torch.cat([self.sums[first][:, second], self.sums[second][:, first]])
        sums = both.new_zeros(len(ids), both.shape[1]).index_add_(0, index, both)

        def excess(total: Tensor) -> Tensor:
            return total[..., :-1] / total[..., -1:]

        value, low, high = jackknife(sums, excess)
        is_large, least = value > LARGE_DISAGREEMENT, jackknife(sums, excess, len(OUTCOMES))[1]
        is_sure = (is_large & (least > 0)) | (least > MISFIT)
        worst = int(value.where(is_sure if is_sure.any() else value != 0, -torch.inf).argmax())
        overlap = float(self.overlap[first, second].maximum(self.overlap[second, first]))
        verdict = "disagree" if is_sure.any() else "unsure" if is_large.any() else "agree"
        if not overlap >= LEAST_OVERLAP:
            verdict = "different spaces" if math.isnan(overlap) else "few states in common"
        return (
            {"agent": self.names[first], "other": self.names[second], "verdict": verdict}
            | {"disagreement": float(value[worst]), "low": float(low[worst])}
            | {"high": float(high[worst]), "outcome": OUTCOMES[worst] if sums.any() else ""}
            | {"overlap": overlap, "share": bool(self.values[first] == self.values[second])}
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row for each pair, with the `outcome` in which they disagree most."""
        import pandas as pd

        return pd.DataFrame(self._pairs)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.training.guidance_charts import sharing_chart

        return sharing_chart(self.to_frame(), [name for group in self.groups() for name in group])


@torch.inference_mode(False)
def sharing_groups(
    agents: Team | Mapping[str, Agent],
    experience: Rollout | Mapping[str, Rollout | Transitions],
    site: str | Site,
    *,
    samples: int = 8192,
    seed: int = 0,
) -> Sharing:
    """Group the agents for whom the same action in the same latent state has the same outcome.

    That is when one's transitions are valid for another's off-policy learning. Separately trained
    networks have unrelated latent spaces, so every agent's transitions pass through every network's
    `site`. A team without roles stays one group, even if its members' policies differ. Agents are
    compared only in states that both have visited, so give experience with some exploration.

    `agents` is a team, with its rollout as `experience`; or both are dicts by name. At most `samples`
    transitions of each agent are used.
    """
    require_positive(samples=samples)
    members, sources = _by_name(agents, experience)
    generator = torch.Generator().manual_seed(seed)
    drawn = [Sample.of(sources[name], samples, generator) for name in members]
    episodes = [sample.column("episode").unique() for sample in drawn]
    for name, ids in zip(members, episodes, strict=True):
        if len(ids) < FEWEST_EPISODES:
            raise NotApplicableError(
                f"Sharing needs transitions from {FEWEST_EPISODES} or more episodes of each agent, "
                f"but {name} has {len(ids)}. Record more steps, or shorter episodes with max_steps=."
            )
    sums = [torch.zeros(len(ids), len(drawn), len(OUTCOMES) + 1).double() for ids in episodes]
    networks, overlap = (
        list(members.values()),
        torch.full((len(drawn),) * 2, math.nan).fill_diagonal_(1),
    )
    kinds = list(map(kind_of, networks))
    for kind in dict.fromkeys(kind for kind in kinds if kinds.count(kind) > 1):
        alike = [number for number, own in enumerate(kinds) if own == kind]
        points = _embedded([networks[n] for n in alike], [drawn[n] for n in alike], site, generator)
        found = zip(alike, excess_errors(points, generator), overlaps(points), strict=True)
        for number, errors, shares in found:
            sums[number][:, alike], overlap[number, alike] = errors, shares
    settings = {"site": str(site), "samples": samples, "seed": seed}
    alone = Sharing(
        list(members), torch.arange(len(drawn)), sums, episodes, overlap, settings=settings
    )
    return replace(alone, values=_linked([DISTANCES[pair["verdict"]] for pair in alone._pairs]))


def _by_name(agents: Any, experience: Any) -> tuple[dict[str, Agent], dict[str, Any]]:
    if isinstance(agents, Team):
        agents = {name: agents[name] for name in agents.scored}
    if not isinstance(agents, Mapping) or not all(isinstance(x, Agent) for x in agents.values()):
        raise TypeError("agents is a team, or a dict by name of agents from mechrl.wrap.")
    if len(agents) < 2:
        raise NotApplicableError(f"Sharing needs two or more agents, but got {len(agents)}.")
    if is_a_teams(experience) and all(hasattr(each, "view") for each in agents.values()):
        experience = {name: each.view(experience) for name, each in agents.items()}
    if not isinstance(experience, Mapping):
        raise TypeError("experience is the team's own rollout, or a dict with each agent's.")
    for missing in agents.keys() - experience.keys():
        raise UnknownNameError("agent's experience", missing, map(str, experience))
    return dict(agents), dict(experience)


def _embedded(
    agents: Sequence[Agent], samples: Sequence[Sample], site: str | Site, generator: torch.Generator
) -> Points:
    widest = max(agent.sites[agent.resolve(site)[0].name].numel() for agent in agents)
    size = 24 * widest * sum(len(sample.rows) for sample in samples)
    require_memory(size, f"Comparing agents at {site}", "Lower samples=, or use a narrower site.")
    # Agents that share their weights have one latent space.
    encoders = {agent.network.step.fingerprint(): agent for agent in agents}.values()
    spaces = (
        torch.cat([sample.latents(agent, agent.resolve(site)[0]) for sample in samples], dim=1)
        for agent in encoders
    )
    output = agents[0].run(agents[0].network.example)
    discrete = output.scores is not None or not samples[0].column("actions").is_floating_point()
    return in_common_space(samples, spaces, discrete, generator)


def _linked(distances: list[float]) -> Int[Tensor, " agent"]:
    """Average linkage, in which a stray verdict is outvoted by the other pairs across two groups."""
    from scipy.cluster.hierarchy import fcluster, linkage

    return _numbered(fcluster(linkage(distances, "average"), 0.499, "distance").tolist())


def _numbered(labels: list[int]) -> Int[Tensor, " agent"]:
    in_order = list(dict.fromkeys(labels))
    return torch.tensor([in_order.index(label) for label in labels])
