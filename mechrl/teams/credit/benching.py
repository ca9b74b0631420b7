"""Play in which each episode has its own absent teammates."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.actions import Act, Generators
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.rollouts.branching import Brancher, Saved
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.play import Episode, Tick, chooser
from mechrl.teams.absence import StandIn


class Benching(Brancher):
    """A player that overrules the teammates in `absent`, which goes by an episode's index."""

    def __init__(self, stand_in: StandIn, pool: EnvPool, seed: int, act: Act | None) -> None:
        super().__init__(stand_in.team, pool, seed, self._act)
        self.stand_in, self._usual = stand_in, chooser(stand_in.team, act or stand_in.team.act)
        self.absent: Bool[Tensor, "episode teammate"] | None = None
        self._recorded: Tensor | None = None
        self._luck: dict[int, np.random.Generator] = {}
        self._deciding: Sequence[Episode] = ()

    def start(self, index: int, key: int | None = None) -> Episode:
        episode = super().start(index, key)
        # Stand-ins have their own numbers, so that the intact team plays its usual episode.
        self._luck[episode.slot] = episode.generator.spawn(1)[0]
        return episode

    def _begin_step(
        self, episodes: Sequence[Episode], forced: Tensor | None = None
    ) -> Callable[[], Tick]:
        self._deciding = episodes
        return super()._begin_step(episodes, forced)

    def _act(self, output: Output, generators: Generators) -> Tensor:
        chosen = as_tensor(self._usual(output, generators)).cpu()
        if self.absent is None:
            return chosen
        indices = [episode.index for episode in self._deciding]
        chosen = chosen if self._recorded is None else self._recorded[indices]
        luck = [self._luck[episode.slot] for episode in self._deciding]
        return self.stand_in.overrule(chosen, output, self.absent[indices], luck)

    def branch(
        self, moments: Sequence[Saved], actions: Tensor, arms: Tensor, horizon: int, discount: float
    ) -> Float[Tensor, "moment arm"]:
        """The discounted rewards after each moment, with each arm's teammates absent for a step."""
        waiting = list(enumerate(saved for saved in moments for _ in arms))
        totals = np.zeros(len(waiting))
        absent, recorded = arms.repeat(len(moments), 1), actions.repeat_interleave(len(arms), 0)
        while waiting:
            while waiting and self.has_room:
                index, saved = waiting.pop()
                episode = self.resume(saved)
                episode.index = index
                self._luck[episode.slot] = np.random.default_rng(
                    [self.seed, saved.episode, saved.step]
                )
            self.absent, self._recorded = absent, recorded
            for ahead in range(horizon):
                if not self.running:
                    break
                tick = self.advance(list(self.running))
                self.absent = self._recorded = None
                totals[np.asarray(tick.inputs.episode)] += discount**ahead * tick.rewards
                for episode in tick.episodes:
                    if episode.ended or ahead == horizon - 1:
                        self.stop(episode)
        return torch.from_numpy(totals).view(len(moments), len(arms))
