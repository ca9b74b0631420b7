"""The schedule on which a mask is learned: updates, and play that supplies new states."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.patching.circuits.masks import Learner, Lesson
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.evaluation import evaluate
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout

RECORDINGS_KEPT, TRYOUT_EPISODES = 5, 8
# Far from the seeds that a user will test on, and from those of a search with another seed.
PLAY_SEEDS, SEEDS_PER_SEARCH = 1_000_000, 1000


class School:
    """Trains a `Learner` in equal parts on the agent's `rollout` and on its circuits' latest play."""

    def __init__(
        self,
        learner: Learner,
        rollout: Rollout,
        env: EnvSource,
        act: Act | None,
        play_steps: int,
        updates: int,
        seed: int,
    ) -> None:
        self.learner, self.env, self.act = learner, env, act
        self.play_steps, self.updates = play_steps, updates
        self._max_steps = rollout.settings.get("max_steps")
        self._first, self._latest = Lesson.of(learner.agent, rollout), list[Lesson]()
        self._size, self._seed = len(learner.logits), PLAY_SEEDS + seed * SEEDS_PER_SEARCH

    def shrink(self, goal: int, rounds: int) -> Bool[Tensor, " node"]:
        """The best `goal` nodes. The size falls in the first half of the first round."""
        for number in range(rounds):
            if number:
                self.play(self.learner.strongest(goal))
            for update in range(self.updates):
                left = max(1 - 2 * (update + 1) / self.updates, 0)
                self.learner.select(self._lesson(), goal + (self._size - goal) * left)
            self._size = goal
        return self.learner.strongest(goal)

    def settle(self, nodes: Bool[Tensor, " node"], arm: int, updates: int, pace: float = 2) -> None:
        for update in range(updates):
            self.learner.settle(self._lesson(), nodes, arm, pace * (1 - update / updates))

    def play(self, nodes: Bool[Tensor, " node"], whole_episodes: bool = False) -> None:
        if not self.play_steps:
            return
        played = record(
            self.learner.player(nodes, self.learner.shifts[0]),
            self.env,
            self.play_steps,
            sites=[],
            seed=self._seed,
            act=self.act,
            max_steps=None if whole_episodes else self._max_steps,
            progress=False,
        )
        self._seed += 1
        self._latest = [*self._latest, Lesson.of(self.learner.agent, played)][-RECORDINGS_KEPT:]

    def try_out(self, nodes: Bool[Tensor, " node"], tryouts: int) -> Float[Tensor, " entry"]:
        """The shifts that play best. Equally faithful circuits can score very differently."""
        seed, found = self._seed + SEEDS_PER_SEARCH // 2, []
        for _ in range(tryouts):
            self.play(nodes, whole_episodes=True)
            self.settle(nodes, 0, self.updates, pace=1)
            shifts = self.learner.shifts[0]
            player = self.learner.player(nodes, shifts)
            played = evaluate(
                player, self.env, TRYOUT_EPISODES, seed=seed, act=self.act, progress=False
            )
            found.append((float(played.returns.mean()), shifts))
        return max(found, key=lambda each: each[0])[1]

    def _lesson(self) -> Lesson:
        lessons = [self._first, *self._latest]
        draw = int(torch.randint(2 * len(lessons), (), generator=self.learner.generator))
        return lessons[draw if draw < len(lessons) else 0]
