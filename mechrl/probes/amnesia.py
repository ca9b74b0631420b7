"""Whether the policy uses a concept: the return that it loses when the concept is erased."""

from typing import Any

import torch
from einops import einsum
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Context
from mechrl.probes.erasure import Erase, leace
from mechrl.probes.labels import Kinds
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.trial import Trial

ARMS = ["intact", "erased", "random subspace", "random, same size"]


def amnesic(
    agent: Agent,
    rollout: Rollout,
    site: str,
    concept: Any,
    env: EnvSource = None,
    *,
    kind: Kinds = None,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    carry: bool = False,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Trial:
    """Play with a concept erased from a site by `leace`, beside two controls (Elazar et al., 2021).

    One control erases a random subspace of the same rank. That is usually a much smaller change, so
    the other makes a change of the erasure's own size along that subspace. Each episode has its own
    subspace. The result's `matters` says that the concept is used; if it is false, the agent may
    still read the concept from another site, or non-linearly.
    """
    require_positive(episodes=episodes)
    agent.require_own(rollout)
    eraser = leace(rollout, site, concept, kind=kind)
    agent.edited(Erase(eraser))  # Says why, if the eraser does not fit.
    rank, width = eraser.writes.shape
    if not rank:
        raise NotApplicableError(
            f"{site!r} is uncorrelated with the concept, so nothing is erased."
        )
    draws = torch.randn(episodes, width, rank, generator=torch.Generator().manual_seed(seed))
    # Row 0 is no change, row 1 is the eraser's, and the rest are the episodes' random subspaces.
    reads, writes = (
        torch.cat([own[None] * 0, own[None], torch.linalg.qr(draws).Q.mT]).float().to(agent.device)
        for own in (eraser.reads, eraser.writes)
    )
    none, own, random = torch.zeros(episodes), torch.ones(episodes), torch.arange(episodes) + 2
    read_by = torch.cat([none, own, random, own]).long().to(agent.device)
    written_by = torch.cat([none, own, random, random]).long().to(agent.device)
    mean = eraser.mean.to(agent.device)

    def erase(rows: Tensor, context: Context) -> Tensor:
        centred = (rows - mean).flatten(1).float()
        amounts = einsum(centred, reads[read_by[context.episode]], "row x, row rank x -> row rank")
        change = einsum(
            amounts, writes[written_by[context.episode]], "row rank, row rank x -> row x"
        )
        return rows - change.view(rows.shape)

    edited = agent.edited(Edit(site, erase, carry=carry))
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    played = play_arms(edited, play, len(ARMS), episodes)
    name = concept if isinstance(concept, str) else "concept"
    settings = played.settings | {"site": site, "concept": name, "rank": rank, "carry": carry}
    return Trial(ARMS, played.returns, played.cut, settings=settings)
