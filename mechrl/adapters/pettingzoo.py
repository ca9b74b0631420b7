"""PettingZoo's parallel and turn-based games, and the Gymnasium ones that EPyMARL plays."""

from abc import ABC
from collections import Counter
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.env_registry.exceptions import PettingZooRegistryError
from pettingzoo.utils.conversions import aec_to_parallel

from mechrl.rollouts.environments import make_env
from mechrl.rollouts.foraging import is_foraging
from mechrl.rollouts.team_env import Rules, TeamEnv, Turn


def make_game(game_id: str, **options: Any) -> Any:
    """A game by its PettingZoo id, such as "mpe/simple_spread-v4", or by its Gymnasium id."""
    if game_id.startswith("mpe/"):
        import mpe2  # noqa: F401
    if game_id.startswith("Foraging"):
        import lbforaging  # noqa: F401
    if "/" not in game_id or game_id in gym.registry:
        # Gymnasium's checker expects one reward.
        return make_env(game_id, disable_env_checker=True, **options)
    try:
        return pettingzoo.make("aec", game_id, **options)
    except PettingZooRegistryError as error:
        raise ValueError(f"Cannot make the game {game_id!r}: {error}") from error


def team_env(game: Any, rules: Rules) -> TeamEnv:
    """`game` as one environment. Turns that only make up a simultaneous move become one step."""
    if isinstance(game, TeamEnv):
        game = game.game
    if isinstance(game, pettingzoo.AECEnv):
        is_simultaneous = game.metadata.get("is_parallelizable", False)
        return Parallel(aec_to_parallel(game), rules) if is_simultaneous else Turns(game, rules)
    if isinstance(game, pettingzoo.ParallelEnv):
        return Parallel(game, rules)
    if isinstance(game, gym.Env) and isinstance(game.action_space, spaces.Tuple):
        return Tuples(game, rules)
    if hasattr(game, "full_action_spec"):
        from mechrl.adapters.torchrl_game import TorchRLGame

        return TorchRLGame(game, rules)
    raise TypeError(
        "A team plays a PettingZoo or TorchRL game, or a Gymnasium one whose spaces are tuples with "
        f"an entry for each teammate, but got {game}."
    )


class _PettingZoo(TeamEnv, ABC):
    def __init__(self, game: Any, rules: Rules) -> None:
        # A dot would read as part of a site's path.
        self._name = {id_: str(id_).replace(".", "_") for id_ in game.possible_agents}
        sees = {name: game.observation_space(id_) for id_, name in self._name.items()}
        acts = {name: game.action_space(id_) for id_, name in self._name.items()}
        super().__init__(game, sees, acts, rules)

    def _by_name(self, by_id: Mapping[Any, Any]) -> dict[str, Any]:
        return {name: by_id[id_] for id_, name in self._name.items() if id_ in by_id}


class Parallel(_PettingZoo):
    def begin(self, seed: int | None, options: Any) -> Turn:
        obs, infos = self.game.reset(seed=seed, options=options)
        active = [self._name[id_] for id_ in self.game.agents]
        return Turn(self._by_name(obs), active, self._by_name(infos))

    def advance(self, actions: Mapping[str, Any]) -> Turn:
        moves = {id_: actions[self._name[id_]] for id_ in self.game.agents}
        obs, rewards, terminated, truncated, infos = map(self._by_name, self.game.step(moves))
        present = [self._name[id_] for id_ in self.game.agents]
        active = [name for name in present if not (terminated.get(name) or truncated.get(name))]
        if active:  # One who has just died is still in the step's dicts.
            obs = {name: obs[name] for name in active}
        return Turn(obs, active, infos, rewards, any(truncated.values()))


class Turns(_PettingZoo):
    """Each step is one teammate's turn. The others see the game too, for the critic's sake."""

    def begin(self, seed: int | None, options: Any) -> Turn:
        self.game.reset(seed=seed, options=options)
        return self._next_turn(Counter())

    def advance(self, actions: Mapping[str, Any]) -> Turn:
        self.game.step(actions[self._name[self.game.agent_selection]])
        return self._next_turn(Counter(self._by_name(self.game.rewards)))

    def _next_turn(self, rewards: Counter[str]) -> Turn:
        game = self.game
        obs, infos = self._by_name({id_: game.observe(id_) for id_ in game.agents}), game.infos
        infos, truncated = self._by_name(infos), any(game.truncations.values())
        while game.agents and self._is_done(game.agent_selection):
            game.step(None)  # The finished take a last, empty turn to leave the game.
            rewards.update(self._by_name(game.rewards))
        if not game.agents:
            return Turn(obs, [], infos, rewards, truncated)
        alive = [self._name[id_] for id_ in game.agents if not self._is_done(id_)]
        obs = {name: obs[name] for name in alive}
        return Turn(obs, [self._name[game.agent_selection]], infos, rewards)

    def _is_done(self, id_: Any) -> bool:
        return self.game.terminations[id_] or self.game.truncations[id_]


class Tuples(TeamEnv):
    """Level-Based Foraging's and RWARE's manner. The teammates are agent_0, agent_1 and so on."""

    def __init__(self, game: Any, rules: Rules) -> None:
        names = [f"agent_{index}" for index in range(len(game.action_space))]
        sees, acts = (
            dict(zip(names, space, strict=True))
            for space in (game.observation_space, game.action_space)
        )
        super().__init__(game, sees, acts, rules)

    def begin(self, seed: int | None, options: Any) -> Turn:
        if is_foraging(self.unwrapped):
            # It spawns nobody where a player last stood, so a seed would not fix the episode.
            for player in self.unwrapped.players:
                player.position = None
        obs, info = self.game.reset(seed=seed, options=options)
        return Turn(dict(zip(self.names, obs, strict=True)), self.names, info)

    def advance(self, actions: Mapping[str, Any]) -> Turn:
        obs, rewards, terminated, truncated, info = self.game.step(tuple(actions.values()))
        if np.ndim(rewards) == 0:  # One reward for all, shared out so that the team's is that one.
            rewards = [rewards / len(self.names)] * len(self.names)
        obs, rewards = (dict(zip(self.names, each, strict=True)) for each in (obs, rewards))
        is_over = np.all(np.logical_or(terminated, truncated))
        return Turn(obs, () if is_over else self.names, info, rewards, not np.all(terminated))
