"""Playing several variants of an agent on the same seeds, all in one batch."""

from collections.abc import Callable
from typing import Any

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.rollouts.concepts import measurer
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.evaluation import Played, play_out, play_settings
from mechrl.rollouts.play import Player


def play_arms(
    agent: Agent,
    env: EnvSource,
    arms: int,
    episodes: int,
    measure: str | Callable[..., Any] | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> tuple[Played, dict[str, Any]]:
    """Totals of shape [arm, episode], and the settings.

    The agent's edits tell the arms apart by `context.episode`, which is arm * episodes + episode.
    """
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    with EnvPool(agent, env, envs) as pool:
        labeller = None if measure is None else measurer(pool.first, measure)
        player = Player(agent, pool, seed, act, labeller=labeller)
        played = play_out(player, list(range(episodes)) * arms, max_steps, progress)
        name = getattr(measure, "__name__", "measure").strip("<>") if callable(measure) else measure
        settings = play_settings(agent, pool, seed, act, max_steps) | {"measure": name}
    return Played(*(totals.view(arms, episodes) for totals in played)), settings
