"""Several agents' transitions as points in one space, though their networks' latents are unrelated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.training.transitions import Sample

MOST_COMPONENTS = 32
# Differences below this share of a quantity's size are taken for rounding.
ROUNDING = 1e-4
# Another agent has been in a state too if it has one that is as near as this many of one's own.
NEIGHBOURS, STATES_COMPARED = 8, 512


@dataclass(frozen=True, eq=False)
class Points:
    """All agents' transitions. `outcome` is the reward's rank, the ending and the change of state."""

    state: Float[Tensor, "row component"]
    action: Float[Tensor, "row entry"]
    outcome: Float[Tensor, "row entry"]
    agent: Int[Tensor, " row"]
    episode: Int[Tensor, " row"]

    @property
    def agents(self) -> int:
        return int(self.agent.max()) + 1


def in_common_space(
    samples: Sequence[Sample], spaces: Iterator[Tensor], discrete: bool, generator: torch.Generator
) -> Points:
    """`spaces` gives every sample's latents in each network in turn, as [2, row, unit].

    Each network's latents are scaled to one variance and set side by side. A squared distance is
    then the mean of those within the networks, and no unit is compared with another network's.
    """
    joined = torch.cat([_standardised(latents, generator) for latents in spaces], dim=-1)
    if not joined.any():
        raise NotApplicableError("The site never changes, so it cannot tell states apart.")
    now, after = _standardised(joined, generator)
    actions, rewards, ended, episode = (
        torch.cat([sample.column(name).reshape(len(sample.rows), -1) for sample in samples])
        for name in ("actions", "rewards", "terminated", "episode")
    )
    if not (rewards.isfinite().all() and actions.isfinite().all()):
        raise DivergedError("The rewards or the actions hold NaN or infinity.")
    if discrete:
        actions = torch.cat([one_hot(x.unique(return_inverse=True)[1]) for x in actions.T], dim=1)
    outcome = torch.cat([_ranks(rewards), ended.float(), (after - now) * ~ended.bool()], dim=1)
    agent = torch.repeat_interleave(torch.tensor([len(sample.rows) for sample in samples]))
    action = _standardised(actions[None].float(), generator)[0]
    return Points(now, action, outcome, agent, episode[:, 0])


def _ranks(rewards: Float[Tensor, "row 1"]) -> Float[Tensor, "row 1"]:
    """From 0 to 1, so that a rare bonus does not hide a difference in everyday rewards.

    Rewards are rounded first, since noise in their last digits would be ranked too.
    """
    step = ROUNDING * rewards.abs().max().double().clamp_min(torch.finfo(torch.float).tiny)
    _, index, counts = (rewards / step).round().unique(return_inverse=True, return_counts=True)
    return ((counts.cumsum(0) - counts / 2) / len(rewards))[index]


def _standardised(
    points: Float[Tensor, "time row unit"], generator: torch.Generator
) -> Float[Tensor, "time row component"]:
    """Centred, with a total variance of 1, and in their leading components if they are wide."""
    if not points.sum().isfinite():
        raise DivergedError("The activations to be compared hold NaN or infinity.")
    size, points = points[0].abs().max(), points - points[0].mean(0)
    spread = points[0].square().sum(1).mean().sqrt()
    if spread <= ROUNDING * size:
        return points[..., :1] * 0
    if points.shape[-1] > MOST_COMPONENTS:
        basis = torch.randn(points.shape[-1], MOST_COMPONENTS, generator=generator)
        for _ in range(2):
            basis = torch.linalg.qr(points[0].T @ (points[0] @ basis)).Q
        points = points @ basis
    return points / spread


def overlaps(points: Points) -> Float[Tensor, "agent other"]:
    """The share of each agent's states that the other has been near, in another episode."""
    rows = [(points.agent == n).nonzero()[:STATES_COMPARED, 0] for n in range(points.agents)]

    def distances(own: Tensor, others: Tensor) -> Tensor:
        x, y = points.state[own], points.state[others]
        found = torch.addmm(y.square().sum(1), x, y.T, alpha=-2)  # All but each row's own term.
        return found.masked_fill_(points.episode[own, None] == points.episode[others], torch.inf)

    shares = []
    for own in rows:
        some = own[: STATES_COMPARED // 2]
        reach = distances(some, own).topk(min(NEIGHBOURS, len(own)), largest=False).values[:, -1]
        shares.append(
            [(distances(some, x).amin(1) <= reach + ROUNDING).float().mean() for x in rows]
        )
    return torch.tensor(shares)
