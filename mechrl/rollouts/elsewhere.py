"""Playing in a worker, in an environment that is checked to be the one that this process has."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.rollouts.environments import EnvPool, env_name
from mechrl.rollouts.play import Play, Player
from mechrl.rollouts.workers import Done, Part

STEPS_COMPARED = 8


def portable(
    work: Callable[[EnvPool, Sequence[Part]], Iterable[Done]],
    agent: Agent,
    play: Play,
    pool: EnvPool,
) -> Callable[[Sequence[Part]], Iterator[Done]]:
    """`work`, with all that it takes to open a pool like this one in another process."""
    if pool.is_given:
        raise ValueError(
            f"Workers make their own copies of {env_name(pool.first)}, and a copy of an open "
            "environment may start afresh. With n_jobs, pass an id or a function that makes one."
        )
    opening, again = _opening(agent, play), _opening(agent, play)
    # An environment that draws from a global generator cannot be compared with itself either.
    expected = opening if _alike(opening, again) else None
    return partial(_work_there, work, agent, play, pool.size, _registration(pool), expected)


def nearly_equal(now: Tensor, then: Tensor) -> bool:
    """Equal up to the rounding that comes with another batch size or processor."""
    if now.shape != then.shape or not now.is_floating_point():
        return torch.equal(now, then)
    share = max(1e-4, 2 * torch.finfo(now.dtype).eps)
    scale = float(then.nan_to_num(0, 0, 0).abs().max()) if then.numel() else 0.0
    return torch.allclose(now, then, rtol=0, atol=share * scale + 1e-6, equal_nan=True)


def _work_there(
    work: Callable[[EnvPool, Sequence[Part]], Iterable[Done]],
    agent: Agent,
    play: Play,
    envs: int,
    registration: EnvSpec | None,
    expected: list[Tensor] | None,
    parts: Sequence[Part],
) -> Iterator[Done]:
    if registration is not None:
        gym.registry[registration.id] = registration
    if expected is not None and not _alike(_opening(agent, play), expected):
        raise RuntimeError(
            f"{agent.name} plays the first steps of episode 0 differently in a worker. A worker "
            "imports your modules afresh, so it lacks what was set in them since: make such "
            "settings inside the environment's factory. Check its libraries' versions too."
        )
    with EnvPool(agent, play.env, envs) as pool:
        yield from work(pool, parts)


def _registration(pool: EnvPool) -> EnvSpec | None:
    """The game's entry in Gymnasium's registry, which may have been made in this process alone."""
    spec = gym.registry.get(getattr(getattr(pool.first.unwrapped, "spec", None), "id", ""))
    if spec is None or not isinstance(spec.entry_point, str):
        return spec
    # A name such as "__main__:Game" means nothing there, and the class itself can be sent.
    make: Any = load_env_creator(spec.entry_point)
    return replace(spec, entry_point=make)


def _opening(agent: Agent, play: Play) -> list[Tensor]:
    """What the agent sees, computes and earns in its first steps. Its edits may diverge."""
    with EnvPool(agent, play.env, 1) as pool:
        player, seen = Player(agent.unedited(), pool, play.seed, play.act), []
        episode = player.start(0)
        while not episode.ended and episode.step < STEPS_COMPARED:
            tick = player.advance([episode])
            seen += tree.leaves((tick.inputs.obs, tick.output.scores, tick.actions))
            seen.append(torch.from_numpy(tick.rewards))
    return [tensor.cpu() for tensor in seen]


def _alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(nearly_equal, first, second))
