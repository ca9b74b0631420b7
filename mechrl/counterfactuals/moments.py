"""Choosing the moments of play to branch from."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals.changes import Change
from mechrl.rollouts.branching import Brancher, Saved
from mechrl.rollouts.environments import Env
from mechrl.rollouts.play import Episode, progress_bar
from mechrl.rollouts.replayable import InexactError
from mechrl.rollouts.snapshots import game_attributes, restore

# A stream of random numbers apart from those of the changes, which count from 0.
CHOOSING = 2


def choose_moments(
    player: Brancher,
    changes: Sequence[Change],
    episodes: int,
    per_episode: int,
    when: range,
    where: Callable[[Env], Any] | None,
    refusals: Counter[str],
    verify: bool,
    progress: bool,
) -> list[Saved]:
    """In each episode, a uniform sample of the steps at which all the changes can be made.

    Each step draws a ticket and the lowest win, so only a step that would win is saved and tried.
    """
    waiting = list(range(episodes))[::-1]
    winners: dict[int, dict[float, Saved]] = {index: {} for index in range(episodes)}
    tickets = {index: np.random.default_rng([player.seed, index, CHOOSING]) for index in waiting}
    verified: set[int] = set()

    def consider(episode: Episode) -> None:
        held, ticket = winners[episode.index], tickets[episode.index].random()
        if len(held) == per_episode and ticket > max(held):
            return
        if where is not None and not where(player.env_of(episode)):
            return
        saved = player.save(episode, verify and episode.index not in verified)
        verified.add(episode.index)
        if _takes_all(player.env_of(episode), saved, changes, player.seed, refusals):
            held[ticket] = saved
        if len(held) > per_episode:
            del held[max(held)]

    with progress_bar(episodes, "episode", "Saving states", progress) as bar:
        while waiting or player.running:
            while waiting and player.has_room:
                player.start(waiting.pop())
            for episode in list(player.running):
                if not episode.ended and episode.step in when:
                    consider(episode)
                if episode.ended or episode.step == when[-1]:
                    player.stop(episode)
                    bar.update()
            if player.running:
                player.advance(list(player.running))
    chosen = [saved for held in winners.values() for saved in held.values()]
    return sorted(chosen, key=lambda saved: (saved.episode, saved.step))


def luck_for(seed: int, saved: Saved, stream: int) -> np.random.Generator:
    return np.random.default_rng([seed, saved.episode, stream, saved.step + 1])


def _takes_all(
    env: Env, saved: Saved, changes: Sequence[Change], seed: int, refusals: Counter[str]
) -> bool:
    # A replay takes back only what a reset does, and plain numbers.
    read = game_attributes if saved.game.history is not None else lambda _: {}
    for stream, change in enumerate(changes):
        before = read(env)
        try:
            change(env, luck_for(seed, saved, stream))
            written = read(env).items() - before.items()
        except NotApplicableError as refusal:
            refusals[str(refusal)] += 1
            return False
        finally:
            restore(env, saved.game)
        for name, _ in written & read(env).items():
            raise InexactError(
                f"{change.name} writes to {name}, which a reset leaves as it is, so it would stay "
                "in every branch. Set it in reset(), or pass a factory that uses gymnasium.make, "
                "so that the game is copied and not replayed."
            )
    return True
