"""Checking in the environment that the channels a sweep blames are ones the agent needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import require_positive
from mechrl.core.inputs import Context
from mechrl.patching.parts import along, channel_mask, part_count
from mechrl.patching.samples import means_and_varying
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.trial import Trial

ARMS = ["intact", "chosen channels", "random channels"]


def knockout(
    agent: Agent,
    rollout: Rollout,
    site: str,
    channels: int | Sequence[int] | Tensor,
    env: EnvSource = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    carry: bool = False,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Trial:
    """Play with `channels` held at their mean in `rollout`, beside as many random channels.

    Each control episode draws its own channels, from those that vary in the rollout: holding a dead
    one would cost nothing and flatter the chosen ones. The agent is run on the rollout's states, so
    the site need not have been recorded.

    `channels` are numbers in the whole site, or a mask. A random draw may include chosen channels, so
    with few channels the test is strict. The options of play are `mechrl.evaluate`'s.
    """
    require_positive(episodes=episodes)
    if not isinstance(site, str):
        raise TypeError(f"knockout takes a whole site's name and its channels, but got {site}.")
    info = agent.sites.info(site)
    count = part_count(info)
    chosen = channel_mask(site, channels, count).nonzero()[:, 0].tolist()
    mean, varying = (x[site] for x in means_and_varying(agent, rollout, [site]))
    held = torch.zeros(len(ARMS), episodes, count, dtype=torch.bool)
    held[1, :, chosen] = True
    draws = torch.rand(episodes, count, generator=torch.Generator().manual_seed(seed))
    draws += varying
    held[2].scatter_(1, draws.topk(len(chosen)).indices, True)
    held = along(held.flatten(0, 1), info).to(agent.device)

    def hold(rows: Tensor, context: Context) -> Tensor:
        return torch.where(held[context.episode], mean, rows)

    edited = agent.edited(Edit(site, hold, carry=carry))
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    played = play_arms(edited, play, len(ARMS), episodes)
    return Trial(
        ARMS,
        played.returns,
        played.cut,
        settings=played.settings | {"site": site, "channels": chosen},
    )
