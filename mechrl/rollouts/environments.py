"""Opening environments, and checking that an agent fits one."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation

from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.rollouts.replayable import replayable

Env: TypeAlias = gym.Env[Any, Any]
EnvSource: TypeAlias = str | Callable[[], Env] | Env | gym.vector.VectorEnv[Any, Any, Any] | None

# Loading a ROM takes as long as hundreds of steps, so fewer Atari games run at once.
ENVS_AT_ONCE, ATARI_ENVS_AT_ONCE = 32, 16
# These step so quickly that a forward pass takes as long as dozens of them.
LIGHT_GAMES = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.")
LIGHT_GAMES_AT_ONCE = 128
KEEP_OBSERVATIONS = frozenset(
    {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"}
    | {"Replayable", "Changed", "TaskEnv"}
)


@runtime_checkable
class PlaysGames(Protocol):
    """An agent that makes its own environment of a multi-agent game, as a team does."""

    def env_for(self, game: Any, /) -> Env: ...


def make_env(env_id: str, **options: Any) -> Env:
    """`gymnasium.make`, with the Atari, MiniGrid and bundled ids registered."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # No banner for every copy.
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        import minigrid  # noqa: F401
    if env_id.startswith("mechrl/"):  # A bundled task is registered by the module of its name.
        with suppress(ModuleNotFoundError):
            import_module(f"mechrl.zoo.{env_id.removeprefix('mechrl/').partition('-')[0].lower()}")
    try:
        return replayable(gym.make(env_id, **options))
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(f"Cannot make the environment {env_id!r}: {error}") from error


def is_atari(env: Env) -> bool:
    return hasattr(env.unwrapped, "ale")


def env_name(env: Env) -> str:
    game = env.unwrapped
    if hasattr(game, "possible_agents"):
        return game.metadata.get("name", type(game).__name__)
    return type(game).__name__ if game.spec is None else game.spec.id


def plain_name(env: Env) -> str:
    """The environment's name if it shows its own observations, and "" if a wrapper may alter them."""
    is_plain = all(type(wrapper).__name__ in KEEP_OBSERVATIONS for wrapper in _wrappers(env))
    return env_name(env) if is_plain else ""


class EnvPool:
    """Copies of one environment, opened as they are needed and closed on exit.

    Each copy is reset and stepped on its own. Gymnasium's vector wrappers reset for you, which ties
    an episode's seed to its slot and hides either its last observation or a step.
    """

    def __init__(self, agent: Agent, source: EnvSource, size: int | None) -> None:
        self.on_exit = ExitStack()
        source = agent.env if source is None else source
        self._adapt = agent.env_for if isinstance(agent, PlaysGames) else _for_one_agent
        self._given = list(map(self._adapt, self._instances(source)))
        self._factory = None if self._given else env_factory(agent, source)
        self.opened: dict[int, Env] = {}
        self._games: dict[int, Env] = {}
        self.first = self._given[0] if self._factory is None else self._open(self._factory)
        self._freeze_normalisation(self.first)
        self.resize(size or _usual_count(self.first))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.on_exit.close()

    def resize(self, size: int) -> None:
        self.size = min(size, len(self._given) or size)

    @property
    def is_given(self) -> bool:
        """Whether the copies are the user's own, and not made here."""
        return self._factory is None

    @property
    def suits_workers(self) -> bool:
        """An emulator is slow enough to repay a process, and only Linux forks one safely."""
        return not self.is_given and is_atari(self.first) and sys.platform == "linux"

    def __getitem__(self, slot: int) -> Env:
        if slot not in self.opened:
            if self._factory is None:
                env = self._given[slot]
            else:
                env = self._open(self._factory) if self.opened else self.first
            self._freeze_normalisation(env)
            self.opened[slot] = env
        return self.opened[slot]

    def _instances(self, source: Any) -> list[Env]:
        if is_instance(source):
            return [source]
        if type(source) is gym.vector.SyncVectorEnv:
            return list(source.envs)
        if type(source) is gym.vector.AsyncVectorEnv:
            return [self.on_exit.enter_context(make()) for make in source.env_fns]
        return []

    def _open(self, factory: Callable[[], Env]) -> Env:
        env = self._adapt(factory())
        if id(env.unwrapped) in self._games:
            raise ValueError(
                "The factory returned the same environment twice, so episodes would trample on "
                "each other. Make a new one in each call, or pass the environment itself."
            )
        self._games[id(env.unwrapped)] = env.unwrapped
        self.on_exit.callback(env.close)
        return env

    def _freeze_normalisation(self, env: Env) -> None:
        for wrapper in _wrappers(env):
            if isinstance(wrapper, NormalizeObservation) and wrapper.update_running_mean:
                if wrapper.obs_rms.count < 1:
                    raise ValueError(
                        "The environment's NormalizeObservation has no statistics yet, so the agent "
                        "would not see what it was trained on. Set its obs_rms to the training run's."
                    )
                wrapper.update_running_mean = False
                self.on_exit.callback(setattr, wrapper, "update_running_mean", True)


def _usual_count(env: Env) -> int:
    if type(env.unwrapped).__module__.startswith(LIGHT_GAMES):
        return LIGHT_GAMES_AT_ONCE
    return ATARI_ENVS_AT_ONCE if is_atari(env) else ENVS_AT_ONCE


def is_instance(source: Any) -> bool:
    """Whether this is an environment or a team's game, and not a way to make one."""
    is_game = hasattr(source, "possible_agents") or hasattr(source, "group_map")
    return isinstance(source, gym.Env) or (is_game and not isinstance(source, type))


def innermost(env: Any) -> Any:
    """`env` without Gymnasium's wrappers. Unlike `unwrapped`, this stops at a team's environment."""
    return innermost(env.env) if isinstance(env, gym.Wrapper) else env


def _for_one_agent(env: Any) -> Env:
    if isinstance(env, gym.Env):
        return env
    if is_instance(env):
        raise TypeError("A multi-agent game is played by a team. Make one with mechrl.teams.wrap.")
    raise TypeError(f"The factory must return one gymnasium.Env, but returned {env!r}.")


def _wrappers(env: Env) -> Iterator[Env]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def env_factory(agent: Agent, source: Any) -> Callable[[], Env]:
    if isinstance(source, str):
        # Gymnasium's checker takes longer on each copy's first steps than a short episode does.
        return partial(agent.make_env or partial(make_env, disable_env_checker=True), source)
    if source is None:
        raise ValueError(
            f"{agent.name} has no environment of its own. Name one: an id or a factory."
        )
    if not callable(source):
        raise TypeError(
            f"Cannot seed each episode of a {type(source).__name__}. Pass an id, or a function that "
            "makes one environment; mechrl runs many copies of it."
        )
    return source


def action_mask(env: Env, info: Mapping[str, Any]) -> np.ndarray:
    """The legal actions, by sb3-contrib's convention or by Gymnasium's."""
    if env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    elif "action_mask" in info:
        mask = info["action_mask"]
    else:
        raise ValueError(
            f"The agent acts under an action mask, but {env_name(env)} has neither an "
            "action_masks() method nor info['action_mask']."
        )
    return (np.concatenate(mask) if np.ndim(mask[0]) else np.asarray(mask)).astype(bool)


def require_fit(
    agent: Agent,
    env: Env,
    read_first_inputs: Callable[[], Inputs],
    space: spaces.Space[Any] | None = None,
) -> None:
    """Raise unless the agent can read the observations and choose the actions, or those in `space`."""
    space = env.action_space if space is None else space
    misfit = f"{agent.name} does not fit {env_name(env)}."
    try:
        inputs = agent.inputs(read_first_inputs())
    except ValueError as error:
        raise ValueError(f"{misfit} {error}") from error
    output = agent.unedited().run(inputs)
    if not _chooses_from(space, agent.actions.space, output):
        raise ValueError(
            f"{misfit} The environment's actions are {space}, but the agent "
            f"{_describe_actions(agent.actions.space, output)}."
        )


def _chooses_from(space: spaces.Space[Any], own: spaces.Space[Any] | None, output: Output) -> bool:
    if output.action is None or output.action[0].numel() != np.prod(space.shape or ()):
        return False
    if isinstance(space, spaces.Box):
        return output.scores is None and output.action.is_floating_point()
    if output.scores is None:
        return not isinstance(own, spaces.Box) and bool((output.action % 1 == 0).all())
    if isinstance(space, spaces.Discrete):
        return bool(output.scores.shape[-1] == space.n)
    return own is None or own == space


def _describe_actions(own: spaces.Space[Any] | None, output: Output) -> str:
    miscounts = isinstance(own, spaces.Discrete) and not _chooses_from(own, own, output)
    if own is not None and not miscounts:
        return f"chooses from {own}"
    if output.scores is not None:
        return (
            f"scores {output.scores.shape[-1]} discrete actions. If its output is something else, "
            "say so with outputs= or action_space= in wrap()"
        )
    if output.action is None:
        return "returns no action, logits or Q-values"
    return f"returns actions of shape {tuple(output.action.shape[1:])}"
