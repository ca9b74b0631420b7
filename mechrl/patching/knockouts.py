"""Checking in the environment that the channels a sweep blames are ones the agent needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.inputs import Context
from mechrl.engine.moments import mean_and_spread
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.trial import Trial

ARMS = ["intact", "chosen channels", "random channels"]


def knockout(
    agent: Agent,
    rollout: Rollout,
    site: str,
    channels: Sequence[int],
    env: EnvSource = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    carry: bool = False,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> Trial:
    """Play with `channels` held at their mean in `rollout`, beside as many random channels.

    Each control episode draws its own channels, from those that vary in the rollout: holding a dead
    one would cost nothing and flatter the chosen ones.
    """
    agent.require_own(rollout)
    info = agent.sites.info(site)
    count, chosen = info.shape[info.channel_axis], sorted(set(map(int, channels)))
    if not chosen or not 0 <= chosen[0] <= chosen[-1] < count:
        raise ValueError(f"{site!r} has channels 0 to {count - 1}, but got {list(channels)}.")
    mean = mean_and_spread(rows for _, rows in rollout.batches(site))[0].to(agent.device)
    if mean.shape != info.shape:
        raise ValueError(f"The rollout holds {site!r} pooled, and a knockout needs all of it.")
    held = torch.zeros(len(ARMS), episodes, count, dtype=torch.bool)
    held[1, :, chosen] = True
    draws = torch.rand(episodes, count, generator=torch.Generator().manual_seed(seed))
    draws += _varies(rollout, site, info.channel_axis)
    held[2].scatter_(1, draws.topk(len(chosen)).indices, True)
    along = [size if axis == info.channel_axis else 1 for axis, size in enumerate(info.shape)]
    held = held.view(-1, *along).to(agent.device)

    def hold(rows: Tensor, context: Context) -> Tensor:
        return torch.where(held[context.episode], mean, rows)

    edited = agent.edited(Edit(site, hold, carry=carry))
    played, settings = play_arms(
        edited, env, len(ARMS), episodes, None, seed, max_steps, act, envs, progress
    )
    return Trial(
        ARMS, played.returns, played.cut, settings=settings | {"site": site, "channels": chosen}
    )


def _varies(rollout: Rollout, site: str, channel_axis: int) -> Tensor:
    first = rollout[:1][site]
    differs = [(rows != first).any(0) for _, rows in rollout.batches(site)]
    by_channel = torch.stack(differs).any(0).movedim(channel_axis, 0)
    return by_channel.reshape(len(by_channel), -1).any(1)
