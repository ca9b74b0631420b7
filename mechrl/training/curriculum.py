"""Training more on the tasks whose concepts the agent does not yet hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.probes.labels import Kinds
from mechrl.rollouts.concepts import ConceptSource
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout
from mechrl.training.gaps import ConceptGaps, concept_gaps, require_floor
from mechrl.training.tasks import Source, Task, TaskEnv, has_own_env

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback

# By default a task's steps are cut into at least this many episodes, one for each fold.
FEWEST_EPISODES = 5
ENVS_AT_ONCE = 16


class Curriculum:
    """Weights over tasks or start states, from how poorly `site` holds each one's concepts.

    `tasks` is a list or a dict by name. Each is a dict of options for `env.reset`, a seed for it, or
    an environment of its own, as an id or a factory. `concepts` names ready-made concepts, or is a
    dict of functions as in `record`; a label of None says that a concept has no place in a task.

    Each `update` plays `steps` steps of every task, in episodes of at most `max_steps`. `kind` and
    `floor` are as in `concept_gaps`. `shuffled=True` is the control: the same weights, dealt to the
    tasks at random in each update.
    """

    def __init__(
        self,
        tasks: Mapping[str, Task] | Sequence[Task],
        site: str,
        concepts: str | Sequence[str] | Mapping[str, Any],
        env: Source | None = None,
        *,
        steps: int = 500,
        max_steps: int | None = None,
        kind: Kinds = None,
        floor: float = 0.1,
        act: Act | None = None,
        shuffled: bool = False,
        seed: int = 0,
    ) -> None:
        require_positive(steps=steps, max_steps=max_steps)
        require_floor(floor)
        if callable(concepts) or not concepts:
            raise TypeError("concepts is a list of names, or a dict of functions by name.")
        self.tasks, self.env, self.site = _named(tasks, env), env, site
        self.concepts = [concepts] if isinstance(concepts, str) else concepts
        self.steps, self.max_steps = steps, max_steps or max(steps // FEWEST_EPISODES, 1)
        self.kind, self.floor, self.act, self.shuffled = kind, floor, act, shuffled
        self.history: list[ConceptGaps] = []
        self._weights = np.full(len(self.tasks), 1 / len(self.tasks))
        self._generator = np.random.default_rng(seed)

    @property
    def weights(self) -> dict[str, float]:
        """The chance with which each task is drawn now. Before the first update they are equal."""
        return dict(zip(self.tasks, self._weights.tolist(), strict=True))

    def make_env(self) -> TaskEnv:
        """An environment to train in, which draws a task by the weights at each reset."""
        return TaskEnv(self.tasks, self.env, self._weights)

    def update(self, agent: Agent, *, vector_env: Any = None) -> ConceptGaps:
        """Probe the agent in every task, and set the weights.

        Environments in other processes have their own copy of the weights. To reach them, pass the
        Gymnasium or SB3 `vector_env` that holds them.
        """
        if not isinstance(agent, Agent):
            raise TypeError(
                f"update() takes an agent from mechrl.wrap, not {type(agent).__name__}."
            )
        seeds = self._generator.integers(2**31, size=len(self.tasks) + 1).tolist()
        played = [
            self._play(agent, name, seed) for name, seed in zip(self.tasks, seeds, strict=False)
        ]
        gaps = concept_gaps(
            _joined(played),
            self.site,
            list(self.concepts),
            np.repeat(list(self.tasks), [len(each) for each in played]),
            kind=self.kind,
            floor=self.floor,
            seed=seeds[-1],
        )
        # Drawn in either case, so that the control plays the same seeds.
        order = self._generator.permutation(len(self.tasks))
        self._weights[:] = gaps.weights.numpy()[order if self.shuffled else slice(None)]
        if vector_env is not None:
            send = vector_env.env_method if hasattr(vector_env, "env_method") else vector_env.call
            send("set_task_weights", self._weights)
        self.history.append(gaps)
        return gaps

    def callback(self, every: int) -> "BaseCallback":
        """For SB3's `learn`: an update at the start, and then after `every` environment steps."""
        from mechrl.training.curriculum_callback import CurriculumCallback

        require_positive(every=every)
        return CurriculumCallback(self, every)

    def _play(self, agent: Agent, name: str, seed: int) -> Rollout:
        labels: ConceptSource = self.concepts if isinstance(self.concepts, Mapping) else None
        played = record(
            agent,
            partial(TaskEnv, {name: self.tasks[name]}, self.env, np.ones(1)),
            self.steps,
            sites=[self.site],
            seed=seed,
            concepts=labels,
            act=self.act,
            max_steps=self.max_steps,
            envs=ENVS_AT_ONCE,
            progress=False,
        )
        return _without_copies(played, list(self.concepts))


def _without_copies(played: Rollout, concepts: Sequence[str]) -> Rollout:
    """Only the longest episode, if all the others repeat it, as a fixed level's do in greedy play.

    A probe would otherwise be scored on copies of the steps that it was fitted to.
    """
    episode, step = played.episode, played.step
    longest = (episode == episode[step.argmax()]).nonzero()[:, 0]
    same_step = longest[step[longest].argsort()][step]
    labels = [x.double() for name, x in played.concepts.items() if name in concepts]
    relabelled = any((x - x[same_step]).nan_to_num().any() for x in labels)
    if relabelled or not all(torch.equal(x, x[same_step]) for x in tree.leaves(played.obs)):
        return played
    return replace(played, columns={name: x[longest] for name, x in played.columns.items()})


def _named(tasks: Any, env: Any) -> dict[str, Task]:
    if isinstance(tasks, Mapping):
        named = {str(name): task for name, task in tasks.items()}
    else:
        given = [tasks] if isinstance(tasks, str) else list(tasks)
        by_value = all(isinstance(task, str | Integral) for task in given)
        named = {str(task if by_value else number): task for number, task in enumerate(given)}
    if len(named) < 2:
        raise ValueError(f"A curriculum needs two or more different tasks, but got {len(named)}.")
    for name, task in named.items():
        if not (has_own_env(task) or isinstance(task, Mapping | Integral)):
            raise TypeError(
                f"The task {name!r} must be a dict of options for reset, a seed, or an environment's "
                f"id or factory, but is a {type(task).__name__}."
            )
        if not has_own_env(task) and not has_own_env(env):
            raise TypeError(
                f"The task {name!r} is a start state, so it needs env=: an id, or a function that "
                "makes one environment."
            )
    return named


def _joined(parts: Sequence[Rollout]) -> Rollout:
    """One rollout with distinct episodes. A concept that a task lacks is NaN there."""
    own = [
        dict(part.columns) | {f"concepts/{n}": x for n, x in part.concepts.items()}
        for part in parts
    ]
    examples = {name: column for columns in own for name, column in columns.items()}
    first_episode = 0
    for part, columns in zip(parts, own, strict=True):
        columns["episode"] = part.episode + first_episode
        first_episode += int(part.episode.max()) + 1
        for name in examples.keys() - columns.keys():
            columns[name] = torch.full((len(part), *examples[name].shape[1:]), torch.nan)
    joined = {name: torch.cat([columns[name][:] for columns in own]) for name in examples}
    return Rollout(joined, parts[0].trees, parts[0].settings, parts[0].agent)
