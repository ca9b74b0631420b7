"""Saving an episode with its agent, and playing on from there any number of times."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.environments import Env, EnvPool, env_name
from mechrl.rollouts.hosts import Moment
from mechrl.rollouts.play import Episode, Player
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.snapshots import Snapshot, restore, snapshot


class LocalPool(EnvPool):
    """Environments that stay in this process, where their state can be read and written."""

    @property
    def suits_workers(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Saved:
    """An episode before a step: the game, what the agent sees and remembers, and its luck."""

    episode: int
    step: int
    game: Snapshot
    moment: Moment
    generator: np.random.Generator


class Brancher(Player):
    """A player whose episodes can be saved and resumed. It needs a `LocalPool`."""

    def env_of(self, episode: Episode) -> Env:
        return self.pool[episode.slot]

    def save(self, episode: Episode, verify: bool = True) -> Saved:
        moment = copy.deepcopy(episode.now())
        episode.now = lambda: moment  # Verifying steps a game that may reuse its buffer.
        memory = tree.take(self._states, [episode.slot])
        game = snapshot(self.env_of(episode), state=memory, verify=verify)
        return Saved(episode.index, episode.step, game, moment, _copy_of(episode.generator))

    def resume(self, saved: Saved, luck: np.random.Generator | None = None) -> Episode:
        """Go on from `saved` as the episode itself would have, or with other `luck`."""
        slot, generator = self._free_slots.pop(), _copy_of(saved.generator)
        _, memory = restore(self.pool[slot], saved.game)
        self._write_states([slot], memory)
        if luck is not None:
            generator, games = luck.spawn(2)
            reseed(self.pool[slot], games)
        self.running.append(
            Episode(saved.episode, slot, generator, lambda: saved.moment, saved.step)
        )
        return self.running[-1]


def _copy_of(generator: np.random.Generator) -> np.random.Generator:
    """Several times quicker than `deepcopy`, which first draws a seed from the system."""
    bits = generator.bit_generator
    copied = type(bits)(copy.copy(bits.seed_seq))  # type: ignore[arg-type]
    copied.state = bits.state
    return np.random.Generator(copied)


def reseed(env: Env, luck: np.random.Generator) -> None:
    """Give the game other random numbers from here on, and leave its state as it is."""
    env.unwrapped.np_random = luck
    ale = getattr(env.unwrapped, "ale", None)
    if ale is not None and ale.getFloat("repeat_action_probability"):
        # The emulator's own generator cannot be seeded in mid-game, but it can be run on.
        state = ale.cloneState()
        for _ in range(luck.integers(1, 16)):
            ale.act(0)
        ale.restoreState(state)


def revisit(
    rows: Rollout, pool: LocalPool, before: int = 0, agent: Agent | None = None
) -> Iterator[tuple[int, int, Env]]:
    """The environment as it was in each recorded row and `before` it, with its episode and step."""
    agent = agent or rows.agent
    if agent is None or "seed" not in rows.settings:
        raise NotApplicableError("Only a rollout from mechrl.record can be played again.")
    player, whole = Player(agent, pool, rows.settings["seed"], "greedy"), rows.whole
    episodes, steps, every_episode = rows.episode, rows.step, whole.episode
    for index in episodes.unique().tolist():
        own = steps[episodes == index].tolist()
        wanted = {step - back for step in own for back in range(before + 1)}
        playing, recorded = player.start(index), whole[every_episode == index][: max(own) + 1]
        for step, action in enumerate(recorded.actions):
            if step in wanted:
                seen = tree.leaves(player.inputs([playing]).obs)
                if not all(map(torch.equal, seen, tree.leaves(recorded[step : step + 1].obs))):
                    raise NotApplicableError(
                        f"{env_name(pool.first)} does not repeat step {step} of episode {index} "
                        "from its seed. Pass env=, the environment that the rollout was recorded in."
                    )
                yield index, step, pool[playing.slot]
            player.repeat(playing, action)
        player.stop(playing)
