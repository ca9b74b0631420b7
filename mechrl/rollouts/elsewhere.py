"""Playing in a worker, in an environment that is checked to be the one that this process has."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError
from mechrl.rollouts.concepts import Labeller
from mechrl.rollouts.environments import Env, EnvPool, env_name
from mechrl.rollouts.play import Play, Player
from mechrl.rollouts.workers import Done, Part

Labels: TypeAlias = Callable[[Env], Labeller | None]
STEPS_COMPARED, FREE_STEPS = 64, 4
# The jobs whose opening this process has played as their sender did.
_CHECKED: set[uuid.UUID] = set()
_THIS_PROCESS = uuid.uuid4()


class _Opening(NamedTuple):
    """The first steps of episode 0: what was seen, chosen and earned, and each label's values."""

    actions: list[Tensor]
    play: list[Tensor]
    labels: dict[str, list[Tensor]]


def portable(
    work: Callable[[EnvPool, Sequence[Part]], Iterable[Done]],
    agent: Agent,
    play: Play,
    pool: EnvPool,
    labels: Labels | None = None,
) -> Callable[[Sequence[Part]], Iterator[Done]]:
    """`work`, with all that it takes to open a pool like this one in another process.

    `labels` makes the labeller that `work` uses, so that it is checked there too.
    """
    if pool.is_given:
        raise ValueError(
            f"Workers make their own copies of {env_name(pool.first)}, and a copy of an open "
            "environment may start afresh. With n_jobs, pass an id or a function that makes one."
        )
    opening = _opening(agent, play, labels)
    again = _opening(agent, play, labels, opening.actions)
    if not _alike(opening.play, again.play):
        raise ValueError(
            f"{agent.name} plays episode 0 of {env_name(pool.first)} differently each time, so the "
            "environment, an edit or act= draws random numbers that the seed does not fix. Workers "
            "may get copies of that generator, and count the same episodes many times. Draw from "
            "the environment's np_random, act's generators or a seed made of the edit's "
            "context.episode and context.step, or pass n_jobs=1."
        )
    # A label may well be noise or a time.
    steady = {name: x for name, x in opening.labels.items() if _same_label(name, opening, again)}
    expected = opening._replace(labels=steady)
    return _Portable(work, agent, play, labels, pool.size, _registration(pool), expected)


def nearly_equal(now: Tensor, then: Tensor) -> bool:
    """Equal up to the rounding that comes with another batch size or processor."""
    if now.shape != then.shape or not now.is_floating_point():
        return torch.equal(now, then)
    share = max(1e-4, 2 * torch.finfo(now.dtype).eps)
    scale = float(then.nan_to_num(0, 0, 0).abs().max()) if then.numel() else 0.0
    return torch.allclose(now, then, rtol=0, atol=share * scale + 1e-6, equal_nan=True)


@dataclass(frozen=True, eq=False)
class _Portable(Generic[Part, Done]):
    work: Callable[[EnvPool, Sequence[Part]], Iterable[Done]]
    agent: Agent
    play: Play
    labels: Labels | None
    envs: int
    registration: EnvSpec | None
    expected: _Opening
    job: uuid.UUID = field(default_factory=uuid.uuid4)
    sender: uuid.UUID = field(default_factory=lambda: _THIS_PROCESS)

    def __call__(self, parts: Sequence[Part]) -> Iterator[Done]:
        # With a backend of threads, this is the user's own registry.
        if self.registration is not None and self.sender != _THIS_PROCESS:
            gym.registry[self.registration.id] = self.registration
        if self.job not in _CHECKED:
            self._require_same_opening()
            _CHECKED.add(self.job)
        with EnvPool(self.agent, self.play.env, self.envs) as pool:
            yield from self.work(pool, parts)

    def _require_same_opening(self) -> None:
        expected = self.expected
        found = _opening(self.agent, self.play, self.labels, expected.actions)
        faults = [] if _alike(found.play, expected.play) else [f"{self.agent.name} plays"]
        faults += [f"{x!r} reads" for x in expected.labels if not _same_label(x, found, expected)]
        if faults:
            raise RuntimeError(
                f"{faults[0]} the first steps of episode 0 differently in a worker. A worker "
                "imports your modules itself, once, so it lacks what was set or reloaded in them "
                "since. Send such a module along with cloudpickle.register_pickle_by_value(module),"
                " or make the settings inside the environment's factory. Check the worker's "
                "working directory and its libraries' versions too."
            )


def _registration(pool: EnvPool) -> EnvSpec | None:
    """The game's entry in Gymnasium's registry, which may have been made in this process alone."""
    spec = gym.registry.get(getattr(getattr(pool.first.unwrapped, "spec", None), "id", ""))
    if spec is None or not isinstance(spec.entry_point, str):
        return spec
    # A name such as "__main__:Game" means nothing there, and the class itself can be sent.
    make: Any = load_env_creator(spec.entry_point)
    return replace(spec, entry_point=make)


def _opening(
    agent: Agent, play: Play, labels: Labels | None, forced: Sequence[Tensor] = ()
) -> _Opening:
    """Another opening's actions are `forced`, or a game could magnify the agent's rounding."""
    opening, steps = _Opening([], [], {}), min(STEPS_COMPARED, play.max_steps or STEPS_COMPARED)
    with EnvPool(agent, play.env, 1) as pool, suppress(DivergedError):
        labeller = labels(pool.first) if labels else None
        player = Player(agent, pool, play.seed, play.act, labeller=labeller)
        episode, actions = player.start(0), iter(forced)
        while not episode.ended and episode.step < steps:
            # A few steps are left free, to show the way of acting.
            action = next(actions, None)
            tick = player.advance([episode], action if episode.step >= FREE_STEPS else None)
            output, rewards = tick.output, torch.from_numpy(tick.rewards)
            greedy = output.action if output.scores is None else output.scores
            seen = tree.leaves((tick.inputs.obs, greedy, tick.actions, rewards))
            opening.actions.append(tick.actions)
            opening.play.extend(tensor.cpu() for tensor in seen)
            for name, label in tick.labels[0].items():
                with suppress(TypeError, ValueError):  # The job itself says what is no number.
                    value = torch.from_numpy(np.array(label, dtype=np.float32))
                    opening.labels.setdefault(name, []).append(value)
    return opening


def _same_label(name: str, first: _Opening, second: _Opening) -> bool:
    return _alike(first.labels.get(name, ()), second.labels.get(name, ()))


def _alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(nearly_equal, first, second))
