"""The states on which every stage of a run is measured, and the concepts that label them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from mechrl.core.actions import Act, Generators, epsilon_greedy
from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.probes.similarity import FEWEST_EPISODES
from mechrl.rollouts.environments import EnvSource, is_instance
from mechrl.rollouts.recording import Onlooker, record
from mechrl.rollouts.rollout import Rollout, grouped

# Few, since an emulator takes as long to open as to play hundreds of steps.
ENVS = 8
EPSILON = 0.5


@dataclass(frozen=True, eq=False)
class StateSource:
    """A rollout that was given, or how to record one. `concepts` is as `Monitor` takes it."""

    env: EnvSource | Rollout
    concepts: Any
    steps: int
    max_steps: int
    act: Act | None
    seed: int

    @property
    def names(self) -> list[str] | None:
        """The concepts that were asked for by name."""
        if self.concepts is None or callable(self.concepts):
            return None
        return [self.concepts] if isinstance(self.concepts, str) else list(self.concepts)

    def sample(self, agent: Agent) -> Rollout:
        """A few steps, on which a mistake shows before training begins."""
        if isinstance(self.env, Rollout):
            return self._labelled(self.env)
        require_positive(steps=self.steps, max_steps=self.max_steps)
        if self.steps < FEWEST_EPISODES * self.max_steps:
            raise ValueError(
                f"The monitor needs {FEWEST_EPISODES} episodes, and steps={self.steps} with "
                f"max_steps={self.max_steps} may give fewer. Raise steps, or lower max_steps."
            )
        env = agent.env if self.env is None else self.env
        if is_instance(env) or isinstance(env, gym.vector.VectorEnv) or hasattr(env, "step_async"):
            raise TypeError(
                "The monitor plays in environments of its own, since stepping the run's would change "
                "its training. Pass env= an id, a function that makes a new one, or a rollout."
            )
        # With two at once, a function that hands out one environment again and again is refused.
        envs = 1 if isinstance(env, str) else 2
        return self._record(agent, steps=2 * envs, max_steps=2, envs=envs)

    def states(self, agent: Agent) -> Rollout:
        if isinstance(self.env, Rollout):
            return self._labelled(self.env)
        return self._record(agent, self.steps, self.max_steps, ENVS)

    def _record(self, agent: Agent, steps: int, max_steps: int, envs: int) -> Rollout:
        assert not isinstance(self.env, Rollout)
        labels = (
            self.concepts if self._has_functions or isinstance(self.concepts, Mapping) else None
        )
        return record(
            agent,
            self.env,
            steps,
            sites=[],
            seed=self.seed,
            concepts=labels,
            act=self.act or _exploring(agent),
            max_steps=max_steps,
            envs=envs,
            progress=False,
        )

    @property
    def _has_functions(self) -> bool:
        given = self.concepts
        return callable(given) or (
            isinstance(given, Mapping) and any(map(callable, given.values()))
        )

    def _labelled(self, rollout: Rollout) -> Rollout:
        if "obs" not in rollout.trees or len(rollout.episode.unique()) < FEWEST_EPISODES:
            raise ValueError(
                f"The monitor needs observations from {FEWEST_EPISODES} episodes or more, but got "
                f"{rollout!r}. Record more steps, or shorter episodes with max_steps=."
            )
        if self._has_functions:
            raise TypeError(
                "A concept that is a function needs an environment. With a rollout, give the names of "
                "its concepts, or a label for each of its steps."
            )
        if not isinstance(self.concepts, Mapping):
            return rollout
        labels = {name: _of_whole(rollout, name, x) for name, x in self.concepts.items()}
        return replace(rollout, columns={**rollout.columns, **grouped("concepts", labels)})


def _of_whole(rollout: Rollout, name: str, labels: Any) -> Tensor:
    """Labels for the rows that a rollout shows, as a column of the rollout that it is a part of."""
    given = as_tensor(labels).detach().cpu()
    if given.shape[:1] != (len(rollout),):
        raise ValueError(
            f"The labels for {name!r} have shape {tuple(given.shape)}, but need one row for each of "
            f"the {len(rollout)} steps."
        )
    if rollout.rows is None:
        return given
    return given.new_zeros(len(rollout.whole), *given.shape[1:]).index_copy_(0, rollout.rows, given)


def _exploring(agent: Agent) -> Act | None:
    """Played greedily, a new network repeats one action and visits few states."""
    if isinstance(agent, Onlooker):
        return None
    output, space = agent.run(agent.network.example), agent.actions.space
    if output.logits is not None or output.std is not None:
        return "sample"
    if output.q is not None:
        return epsilon_greedy(EPSILON)
    is_continuous = output.action is not None and output.action.is_floating_point()
    if not is_continuous or output.mean is not None:
        return None
    is_bounded = isinstance(space, gym.spaces.Box) and space.is_bounded()
    spread = (space.high - space.low) / 4 if is_bounded else 0.5  # type: ignore[union-attr]

    def with_noise(output: Output, generators: Generators) -> Tensor:
        action = as_tensor(output.action).cpu()
        noise = np.stack([each.normal(size=action.shape[1:]) * spread for each in generators])
        return action + torch.from_numpy(noise)

    return with_noise
