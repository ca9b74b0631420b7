"""Playing whole episodes, and adding up what came of each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.rollouts.environments import EnvPool, env_name, innermost
from mechrl.rollouts.play import Episode, Player, Tick, act_name, progress_bar
from mechrl.rollouts.team_env import TeamEnv


class Played(NamedTuple):
    """Totals by episode. `measured` is the mean of the player's one label, where it has one."""

    returns: Float[Tensor, " episode"]
    lengths: Int[Tensor, " episode"]
    cut: Bool[Tensor, " episode"]
    measured: Float[Tensor, " episode"]


def play_out(
    player: Player,
    keys: Sequence[int],
    max_steps: int | None,
    progress: bool,
    watchers: Sequence[Callable[[Tick], None]] = (),
    first: int = 0,
) -> Played:
    """Play an episode for each key, numbered from `first`. Equal keys give the same start and luck."""
    returns, label_sums, label_counts = np.zeros((3, len(keys)))
    lengths, cut = np.zeros(len(keys), dtype=np.int64), np.zeros(len(keys), dtype=bool)
    waiting = list(enumerate(keys, first))[::-1]

    def plan() -> list[Episode]:
        while waiting and player.has_room:
            player.start(*waiting.pop())
        return player.running

    with progress_bar(len(keys), "episode", "Playing", progress) as bar:
        for tick in player.ticks(plan):
            places = np.asarray(tick.inputs.episode) - first
            returns[places] += tick.rewards
            for watch in watchers:
                watch(tick)
            if len(tick.labels[0]) == 1:
                labels = as_numbers(tick.labels)
                label_sums[places] += np.nan_to_num(labels)
                label_counts[places] += ~np.isnan(labels)
            for episode in tick.episodes:
                if episode.ended or episode.step == max_steps:
                    place = episode.index - first
                    lengths[place], cut[place] = episode.step, not episode.ended
                    player.stop(episode)
                    bar.update()
    with np.errstate(invalid="ignore"):  # An episode without a label has no mean.
        return Played(*map(torch.from_numpy, (returns, lengths, cut, label_sums / label_counts)))


def as_numbers(labels: Sequence[Mapping[str, Any]]) -> Float[np.ndarray, " row"]:
    """Each row's one label, with NaN for None."""
    values = [list(row.values()) for row in labels]
    try:
        return np.array(values, dtype=float).reshape(len(labels))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A measure must give one number, a boolean or None, but gave {values[0][0]!r}. "
            "For a category, compare with it, as in goal == 'gem'."
        ) from error


def play_settings(
    agent: Agent, pool: EnvPool, seed: int, act: Act | None, max_steps: int | None
) -> dict[str, Any]:
    game = innermost(pool.first)
    team = {"teammates": list(game.names)} if isinstance(game, TeamEnv) else {}
    return team | {
        "agent": agent.name,
        "edits": [repr(edit) for edit in agent.edits],
        "env": env_name(pool.first),
        "seed": int(seed),
        "act": act_name(agent, act),
        "max_steps": max_steps,
    }
