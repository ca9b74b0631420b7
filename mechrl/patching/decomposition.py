"""Which channels of a shared trunk the actor needs, which the critic does, and which neither."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.sites import Site
from mechrl.core.targets import PerRow
from mechrl.engine.blocks import site_means
from mechrl.engine.variants import Variants
from mechrl.patching.head_groups import GROUPS, HEADS, Decomposition
from mechrl.patching.parts import along, cut
from mechrl.patching.samples import sample
from mechrl.rollouts.rollout import Rollout

# Groups are chosen to use only part of the tolerance, so that they can pass on other episodes.
MARGIN = 0.5
FEWEST_EPISODES = 4
# Below this, a head has moved by rounding alone.
NO_HARM = 1e-10


def decompose(
    agent: Agent,
    rollout: Rollout,
    site: str,
    *,
    tolerance: float = 0.05,
    states: int = 1024,
    seed: int = 0,
) -> Decomposition:
    """Split a site's channels by the head that needs them, and check the split on other episodes.

    A head can spare as many of its least harmful channels as can be held at their mean together
    within the tolerance, and needs the rest. Of channels that back each other up, some are needed
    and the choice among them is arbitrary. Only this step's readout is ablated, and not memory.

    `tolerance` is the harm that a head may take from channels it does not need, as a share of what
    ablating the whole site does to it. `states` are drawn from each half of the episodes.
    """
    require_positive(states=states)
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance is a share between 0 and 1, but got {tolerance!r}.")
    generator = torch.Generator().manual_seed(seed)
    choosing, held_out = (sample(half, states, seed) for half in _halves(rollout, generator))
    inputs, info = agent.inputs(choosing), agent.sites.info(site)
    if agent(inputs[:1]).value is None:
        raise NotApplicableError(f"{agent.name} returns no value, so it has no critic to compare.")
    trunk = _Trunk(
        agent, info.name, cut(Site(site), info, "channel"), site_means(agent, inputs, [site])[site]
    )
    alone, needs = zip(*(trunk.needed_by(head, inputs, tolerance) for head in HEADS), strict=True)
    needed = torch.stack(needs, dim=1)
    members = torch.stack([(needed == torch.tensor(by)).all(1) for by in GROUPS.values()])
    ids, episode = held_out.episode.unique(return_inverse=True)
    shuffles = torch.rand(len(ids), len(needed), generator=generator).argsort(1)
    held = [*members, *members[:, shuffles[episode]], torch.ones_like(members[0])]
    held = [each.expand(len(held_out), -1) for each in held]
    harms = torch.stack([trunk.harm_of(held, head, agent.inputs(held_out)) for head in HEADS], -1)
    joint, control, whole = harms.split(len(GROUPS), dim=1)
    groups = {name: x.nonzero()[:, 0].tolist() for name, x in zip(GROUPS, members, strict=True)}
    settings = {"agent": agent.name, "site": site, "seed": seed}
    return Decomposition(
        torch.stack(alone),
        groups,
        joint,
        control,
        whole[:, 0],
        ids[episode],
        tolerance,
        settings=settings,
    )


def _halves(rollout: Rollout, generator: torch.Generator) -> tuple[Rollout, Rollout]:
    if not isinstance(rollout, Rollout):
        raise TypeError(f"decompose needs a rollout's episodes, but got {type(rollout).__name__}.")
    ids = rollout.episode.unique()
    if len(ids) < FEWEST_EPISODES:
        raise NotApplicableError(
            f"Choosing groups and checking them takes {FEWEST_EPISODES} episodes or more, but got "
            f"{len(ids)}. Record more steps, or cut episodes short with max_steps=."
        )
    first = torch.isin(rollout.episode, ids[torch.randperm(len(ids), generator=generator)[::2]])
    return rollout[first], rollout[~first]


@dataclass(frozen=True, eq=False)
class _Trunk:
    agent: Agent
    site: str
    channels: Int[Tensor, "channel entry"]
    mean: Float[Tensor, "*site"]

    def needed_by(
        self, head: str, inputs: Inputs, tolerance: float
    ) -> tuple[Float[Tensor, " channel"], Bool[Tensor, " channel"]]:
        """Each channel's share of the harm on its own, and whether the head needs it."""
        variants = Variants(self.agent, inputs, HARM[head], [self.site])

        def mean_harm(parts: Int[Tensor, "part entry"]) -> Float[Tensor, " part"]:
            harms = [b.replace_each(self.site, parts, self.mean[None]) for b in variants.blocks()]
            return torch.cat(harms).mean(0).cpu()

        whole = float(mean_harm(self.channels.reshape(1, -1)))
        if whole < NO_HARM:
            raise NotApplicableError(
                f"Ablating all of {self.site!r} does not move the {head}. Pick a site that both "
                "heads read."
            )
        alone = mean_harm(self.channels) / whole
        order = alone.argsort(stable=True)
        spared = bisect_right(
            range(1, len(order)),
            MARGIN * tolerance * whole,
            key=lambda count: float(mean_harm(self.channels[order[:count]].reshape(1, -1))),
        )
        return alone, order.argsort() >= spared

    def harm_of(
        self, sets: list[Bool[Tensor, "state channel"]], head: str, inputs: Inputs
    ) -> Float[Tensor, "state set"]:
        """The harm of holding each set of channels, which may differ from state to state."""
        info, everything = self.agent.sites.info(self.site), self.channels.reshape(1, -1)
        harms = []
        for block in Variants(self.agent, inputs, HARM[head], [self.site]).blocks():
            held = (along(each[block.rows], info).to(self.mean.device) for each in sets)
            ablated = (torch.where(each, self.mean, block.activations[self.site]) for each in held)
            harms.append(
                torch.cat([block.replace_each(self.site, everything, x) for x in ablated], 1)
            )
        return torch.cat(harms).float().cpu()


def _actor_harm(output: Output, context: Context) -> PerRow:
    """In double precision, since a KL divergence's rounding error would outweigh a small harm."""
    now, was = _policy(output), _policy(context.baseline)
    terms = (now - was).square() if output.logits is None else was.exp() * (was - now)
    return terms.masked_fill(was.isneginf(), 0).reshape(len(now), -1).sum(1)


def _policy(output: Output) -> Tensor:
    """Log-probabilities, or else Q-values less the best, or else the continuous action."""
    if output.logits is not None:
        return output.logits.double().log_softmax(-1)
    if output.q is not None:
        return (output.q - output.q.amax(-1, keepdim=True)).double().where(output.q > ILLEGAL, 0)
    return cast(Tensor, output.action).double()


def _critic_harm(output: Output, context: Context) -> PerRow:
    return (targets.value(output) - targets.value(context.baseline)).square()


HARM = {"actor": _actor_harm, "critic": _critic_harm}
