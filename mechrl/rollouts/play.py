"""The one loop in which agents meet environments."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Shaped
from torch import Tensor
from tqdm.auto import tqdm

from mechrl.core import tree
from mechrl.core.actions import Act, Generators
from mechrl.core.agent import Agent
from mechrl.core.allocator import keep_freed_memory
from mechrl.core.errors import DivergedError, UnknownNameError, require_positive
from mechrl.core.inputs import Inputs, as_tensor, wants_second_argument
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.rollouts.concepts import Labeller
from mechrl.rollouts.environments import Env, EnvPool, EnvSource, require_fit
from mechrl.rollouts.hosts import Moment, Now, open_hosts
from mechrl.rollouts.workers import require_jobs

Item = TypeVar("Item")


@dataclass(frozen=True)
class Play:
    """How episodes are to be played: the options that `evaluate` describes."""

    env: EnvSource = None
    seed: int = 0
    max_steps: int | None = None
    act: Act | None = None
    envs: int | None = None
    n_jobs: int = 1
    progress: bool = True

    def __post_init__(self) -> None:
        require_positive(max_steps=self.max_steps, envs=self.envs)
        require_jobs(self.n_jobs)


@dataclass(eq=False, slots=True)
class Episode:
    """An episode under way. `now` gives what the agent will act on next, and may wait for it."""

    index: int
    slot: int
    generator: np.random.Generator
    now: Now
    step: int = 0
    ended: bool = False
    stepping: bool = False


class Tick(NamedTuple):
    """One step of several episodes. The labels describe the moment at which `inputs` was seen."""

    episodes: Sequence[Episode]
    inputs: Inputs
    output: Output
    actions: Shaped[Tensor, "batch *parts"]
    rewards: Float[np.ndarray, " batch"]
    terminated: Bool[np.ndarray, " batch"]
    truncated: Bool[np.ndarray, " batch"]
    labels: Sequence[Mapping[str, Any]]
    teammate_rewards: Float[np.ndarray, "batch teammate"] | None = None


class Player:
    """Runs episodes side by side, with one forward pass for all of them at each step.

    All randomness is keyed by the seed and the episode, so an episode is the same whatever runs
    beside it. If `diverged` is set to a dict, an episode in which the agent reaches NaN is noted
    there with its step and dropped, and the others play on.
    """

    def __init__(
        self,
        agent: Agent,
        pool: EnvPool,
        seed: int,
        act: Act | None = None,
        sites: Sequence[str] = (),
        labeller: Labeller | None = None,
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a whole number of at least 0, but got {seed!r}.")
        keep_freed_memory()
        self.agent, self.pool, self.seed = agent, pool, seed
        self.sites, self._hosts = sites, open_hosts(pool, labeller, agent.actions.masked)
        self.running: list[Episode] = []
        self.diverged: dict[int, int] | None = None
        self._choose = chooser(agent, agent.act if act is None else act)
        self._example = agent.network.example.obs
        self._states = agent.initial_state(pool.size)
        self._free_slots = list(range(pool.size))[::-1]
        self._fit_is_checked = False

    @property
    def has_room(self) -> bool:
        return bool(self._free_slots)

    def start(self, index: int, key: int | None = None) -> Episode:
        """Begin episode `index`. Episodes given the same `key` get the same random numbers."""
        slot = self._free_slots.pop()
        sequence = np.random.SeedSequence(self.seed, spawn_key=(index if key is None else key,))
        env_seed, space_seed, action_seed = (sequence.generate_state(3, np.uint64) >> 33).tolist()
        (now,) = self._hosts[slot % len(self._hosts)].ask("reset", [slot], [(env_seed, space_seed)])
        episode = Episode(index, slot, np.random.default_rng(action_seed), now)
        if self.agent.recurrent:
            self._write_states([slot], self.agent.initial_state(1))
        if not self._fit_is_checked:
            episode.now()  # An error in the environment itself is not a misfit.
            require_fit(self.agent, self.pool.first, lambda: self.inputs([episode]))
            self._fit_is_checked = True
        self.running.append(episode)
        return episode

    def stop(self, episode: Episode) -> None:
        self.running.remove(episode)
        self._free_slots.append(episode.slot)

    def ticks(self, plan: Callable[[], Sequence[Episode]]) -> Iterator[Tick]:
        """Step the episodes that `plan` names, until it names none.

        In an emulator, the agent thinks for one half of them while the other half are being stepped.
        The halves are kept where nothing is forked too, so that every batch is the same there.
        """
        depth = 2 if self.pool.suits_workers else 1
        under_way: deque[Callable[[], Tick]] = deque()
        while True:
            planned = plan()
            ready = [episode for episode in planned if not episode.stepping]
            if ready and len(under_way) < depth:
                try:
                    under_way.append(self._begin_step(ready[: -(-len(planned) // depth)]))
                except _Diverged as error:
                    self._drop(error)
                    continue
            if not under_way:
                return
            if not ready or len(under_way) == depth:
                yield under_way.popleft()()

    def advance(self, episodes: Sequence[Episode], forced: Tensor | None = None) -> Tick:
        """Step `episodes` once, with the agent's actions or with `forced` ones."""
        return self._begin_step(episodes, forced)()

    def repeat(self, episode: Episode, action: Tensor) -> None:
        """Take a recorded action without asking the agent, whose memory is left behind."""
        self._send([episode], _for_environment(action[None], self.pool.first))
        _land([episode])

    def _drop(self, error: "_Diverged") -> None:
        if self.diverged is None:
            raise error
        for episode in [each for each in self.running if each.index in error.episodes]:
            self.diverged[episode.index] = episode.step
            self.stop(episode)

    def _begin_step(
        self, episodes: Sequence[Episode], forced: Tensor | None = None
    ) -> Callable[[], Tick]:
        inputs, labels = self.inputs(episodes), [episode.now().labels for episode in episodes]
        output = self.agent.run(self.agent.inputs(inputs), self.sites)
        _require_finite(inputs, output, episodes)
        # The agent chooses even when overruled, so that its random numbers keep their place.
        chosen = self._choose(output, [episode.generator for episode in episodes])
        actions = executable(chosen if forced is None else forced, self.pool.first, len(episodes))
        self._send(episodes, _for_environment(actions, self.pool.first))

        def finish() -> Tick:
            rewards, terminated, truncated, own = _land(episodes)
            self._remember(episodes, output.state, actions, rewards)
            outcome = (rewards, terminated, truncated, labels, own)
            return Tick(episodes, inputs, output, actions, *outcome)

        return finish

    def _send(self, episodes: Sequence[Episode], actions: Sequence[Any]) -> None:
        count = len(self._hosts)
        for number, host in enumerate(self._hosts):
            own, taken = episodes, actions
            if count > 1:
                rows = [row for row, each in enumerate(episodes) if each.slot % count == number]
                own, taken = [episodes[row] for row in rows], [actions[row] for row in rows]
            answers = host.ask("step", [each.slot for each in own], taken) if own else []
            for episode, now in zip(own, answers, strict=True):
                episode.now, episode.stepping = now, True

    def inputs(self, episodes: Sequence[Episode]) -> Inputs:
        """What the agent will act on next."""
        moments = [episode.now() for episode in episodes]
        obs = stack_observations(self._example, [moment.obs for moment in moments])
        steps = torch.from_numpy(np.array([episode.step for episode in episodes]))
        indices = torch.from_numpy(np.array([episode.index for episode in episodes]))
        state = self._states
        if state is not None:
            state = tree.take(state, [episode.slot for episode in episodes])
        masks = [moment.mask for moment in moments if moment.mask is not None]
        mask = torch.from_numpy(np.stack(masks)) if masks else None
        return Inputs(obs, state, mask, steps, indices)

    def _remember(
        self, episodes: Sequence[Episode], state: Tree, actions: Tensor, rewards: np.ndarray
    ) -> None:
        if state is not None:
            state = self.agent.after_step(state, actions, torch.from_numpy(rewards))
            self._write_states([episode.slot for episode in episodes], state)

    def _write_states(self, slots: list[int], state: Tree) -> None:
        write_rows(self._states, slots, state)


def progress_bar(total: int, unit: str, what: str, show: bool) -> "tqdm[Any]":
    """A bar that appears in a terminal or a notebook once a job has taken a second."""
    return tqdm(
        total=total, unit=unit, desc=what, leave=False, delay=1, disable=None if show else True
    )


def write_rows(held: Tree, rows: list[int], new: Tree) -> None:
    for leaf, values in zip(tree.leaves(held), tree.leaves(new), strict=True):
        leaf[rows] = values.to(leaf.dtype)


def counted(items: Iterable[Item], total: int, unit: str, what: str, show: bool) -> Iterator[Item]:
    """The items, under a progress bar."""
    with progress_bar(total, unit, what, show) as bar:
        for item in items:
            yield item
            bar.update()


def act_name(agent: Agent, act: Act | None) -> str:
    act = agent.act if act is None else act
    return act if isinstance(act, str) else getattr(act, "__qualname__", type(act).__name__)


def chooser(agent: Agent, act: Act) -> Callable[[Output, Generators], Any]:
    if callable(act):
        return act if wants_second_argument(act) else lambda output, _: act(output)
    if act not in ("greedy", "sample"):
        raise UnknownNameError("way to act", act, ("greedy", "sample"), "A function works too.")
    return agent.actions.sample if act == "sample" else lambda output, _: output.action


def stack_observations(example: Tree, observations: Sequence[Any]) -> Tree:
    """A copied batch of the parts that the agent reads. What does not fit is left for `conform`."""
    first = observations[0]
    if isinstance(first, Mapping):
        keys = [key for key in example if key in first] if isinstance(example, Mapping) else []
        parts = {
            key: stack_observations(example[key], [obs[key] for obs in observations])
            for key in keys
        }
        return parts or dict.fromkeys(first)
    if (
        isinstance(first, tuple)
        and isinstance(example, tuple | list)
        and len(first) == len(example)
    ):
        return tuple(map(stack_observations, example, zip(*observations, strict=True)))
    return torch.from_numpy(np.array(observations))


def executable(chosen: Any, env: Env, batch: int) -> Tensor:
    space, actions = env.action_space, as_tensor(chosen).detach().cpu()
    shape = (batch, *(space.shape or ()))
    if actions.numel() != math.prod(shape):
        raise ValueError(f"act= must return actions of shape {shape}, not {tuple(actions.shape)}.")
    if isinstance(space, spaces.Box):
        bounded = np.clip(actions.double().numpy().reshape(shape), space.low, space.high)
        return torch.from_numpy(bounded.astype(space.dtype))
    return actions.long() if actions.shape == shape else actions.long().reshape(shape)


def _for_environment(actions: Tensor, env: Env) -> Any:
    """Actions count from 0 here, and from the space's `start` there."""
    space = env.action_space
    if isinstance(space, spaces.Discrete) and not space.start:
        return actions.tolist()
    sent = (actions.numpy() + getattr(space, "start", 0)).astype(space.dtype)
    return sent.tolist() if isinstance(space, spaces.Discrete) else sent


def _land(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """Wait for the episodes' step and count it. Gives the rewards, endings and teammates' rewards."""
    moments: list[Moment] = [episode.now() for episode in episodes]
    _, rewards, terminated, truncated, _, _, own = zip(*moments, strict=True)
    for episode, reward in (
        () if math.isfinite(sum(rewards)) else zip(episodes, rewards, strict=True)
    ):
        if not math.isfinite(reward):
            raise DivergedError(
                f"The reward is {reward} at step {episode.step} of episode {episode.index}."
            )
    for episode, moment in zip(episodes, moments, strict=True):
        episode.step += 1
        episode.ended, episode.stepping = moment.terminated or moment.truncated, False
    by_teammate = None if own[0] is None else np.array(own)
    return np.array(rewards), np.array(terminated), np.array(truncated), by_teammate


class _Diverged(DivergedError):
    """The agent reached NaN in these `episodes`, before any of the batch was stepped."""

    episodes: Sequence[int] = ()


def _require_finite(inputs: Inputs, output: Output, episodes: Sequence[Episode]) -> None:
    given = [("obs", inputs.obs), *(output.cache or {}).items(), *vars(output).items()]
    parts: dict[str, Tensor] = {}
    for name, x in given:
        if x is not None and x is not output.cache:
            parts |= {name: x} if isinstance(x, Tensor) else tree.named_leaves(name, x)
    for name, part in parts.items():
        if not part.is_floating_point() or math.isfinite(part.sum().item()):
            continue
        rows = part.reshape(len(part), -1)
        # Minus infinity is how a network masks some of its actions or attention scores.
        broken = rows.isnan().any(1) | rows.isposinf().any(1) | rows.isneginf().all(1)
        if broken.any():
            episode = episodes[int(broken.nonzero()[0])]
            remedy = (
                "" if name.startswith("obs") else " An edit may be too strong, or feed on itself."
            )
            error = _Diverged(
                f"{name!r} became NaN or infinite at step {episode.step} of episode "
                f"{episode.index}.{remedy}"
            )
            error.episodes = [episodes[row].index for row in broken.nonzero()[:, 0].tolist()]
            raise error
