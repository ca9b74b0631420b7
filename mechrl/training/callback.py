"""The monitor as a Stable-Baselines3 callback."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypedDict, Unpack

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat

from mechrl.adapters import sb3
from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError
from mechrl.core.files import PathLike
from mechrl.probes.labels import Kinds
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.training.history import History
from mechrl.training.monitor import Concepts, Monitor, WholeRead, Writer


class MonitorOptions(TypedDict, total=False):
    concepts: Concepts
    sites: SiteNames | None
    every: int | None
    overhead: float
    tensorboard: PathLike | Writer | None
    steps: int
    max_steps: int
    act: Act | None
    kind: Kinds
    read: WholeRead
    max_features: int | None
    seed: int


class MonitorCallback(BaseCallback):
    """A `Monitor`, with its options, for `model.learn(..., callback=...)`. Steps are timesteps.

    By default it plays in new copies of the model's registered environment, and writes to the model's
    TensorBoard log if there is one. Further calls of `learn` on the model extend the same history.
    """

    _monitor: Monitor

    def __init__(self, env: EnvSource | Rollout = None, **options: Unpack[MonitorOptions]) -> None:
        super().__init__()
        for name in options.keys() - MonitorOptions.__annotations__.keys():
            raise UnknownNameError("option", name, MonitorOptions.__annotations__)
        self._env, self._options = env, options
        self._watched: Any = None
        self._offset = self._reached = 0

    @property
    def monitor(self) -> Monitor:
        if self._watched is None:
            raise ValueError(
                "Nothing has been trained yet. Pass this to model.learn(callback=...)."
            )
        return self._monitor

    def history(self) -> History:
        """The run so far. Measurements that are still waiting are made now."""
        return self.monitor.history()

    def _on_training_start(self) -> None:
        model = self.model
        logs = [
            x.writer for x in self.logger.output_formats if isinstance(x, TensorBoardOutputFormat)
        ]
        own, models = self._options.get("tensorboard"), next(iter(logs), None)
        if model is self._watched:  # learn() counts from zero again, unless it is told not to.
            self._offset = max(self._reached - model.num_timesteps, 0)
            self._monitor.writer = self._monitor.writer if own else models
            return
        options = self._options | {"tensorboard": own or models}
        self._monitor = Monitor(_wrapper(model), self._env, start=model.num_timesteps, **options)
        self._watched, self._offset = model, 0

    def _on_rollout_start(self) -> None:
        self._update()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._update(force=True)
        if self._monitor.writer is not None:  # A log must be complete without a further call.
            self._monitor.history()

    def _update(self, force: bool = False) -> None:
        self._reached = self._offset + self.model.num_timesteps
        self._monitor.update(self._reached, force=force)


def _wrapper(model: Any) -> Callable[[], Agent]:
    """An agent holds VecNormalize's statistics as they were, so then each stage needs a new one."""
    wrap, normaliser = partial(sb3.wrap, model), model.get_vec_normalize_env()
    return wrap if normaliser is not None and normaliser.norm_obs else cache(wrap)
