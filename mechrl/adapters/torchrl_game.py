"""A multi-agent TorchRL environment, with its transforms, as a team's game."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs.utils import step_mdp

from mechrl.core.step import forked_random_state
from mechrl.rollouts.joint import Space
from mechrl.rollouts.team_env import Rules, TeamEnv, Turn


class TorchRLGame(TeamEnv):
    """Reads each group's "observation", "reward", "action_mask" and "mask", and the root's "state"."""

    def __init__(self, game: Any, rules: Rules) -> None:
        if not getattr(game, "group_map", None) or game.batch_size.numel() != 1:
            raise ValueError(
                "A team plays one copy of a TorchRL environment that has a group_map, as "
                "PettingZooEnv and VmasEnv(num_envs=1) do."
            )
        self._places = {
            str(name).replace(".", "_"): (group, index)
            for group, names in game.group_map.items()
            for index, name in enumerate(names)
        }
        self._row = (0,) * len(game.batch_size)
        sees, acts = {}, {}
        for name, (group, index) in self._places.items():
            seen = game.observation_spec[self._obs_key(game, group)][(*self._row, index)]
            sees[name] = spaces.Box(-np.inf, np.inf, tuple(seen.shape))
            acts[name] = _space(game.full_action_spec[group, "action"][(*self._row, index)])
        super().__init__(game, sees, acts, rules)

    @staticmethod
    def _obs_key(game: Any, group: str) -> tuple[str, ...]:
        nested = (group, "observation", "observation")
        return nested if nested in game.observation_spec.keys(True) else nested[:2]

    @property
    def unwrapped(self) -> Any:
        """The game inside a wrapper such as PettingZooEnv, where it is of a kind that we know."""
        inner: Any = getattr(self.game, "_env", None)
        return inner.unwrapped if hasattr(inner, "possible_agents") else self

    def begin(self, seed: int | None, options: Any) -> Turn:
        with forked_random_state():  # set_seed also seeds torch.
            if seed is not None:
                self.game.set_seed(seed)
            self._data = self.game.reset(**({} if self.unwrapped is self else {"seed": seed}))
        return self._turn(self._data, {})

    def advance(self, actions: Mapping[str, Any]) -> Turn:
        data = self._data.update(self.game.full_action_spec.zero())
        for name, (group, index) in self._places.items():
            chosen = data[group, "action"][(*self._row, index)]
            if isinstance(self.game.full_action_spec[group, "action"], OneHot):
                chosen[actions[name]] = 1
            else:
                chosen.copy_(torch.as_tensor(actions[name]))
        stepped = self.game.step(data)
        self._data, after = step_mdp(stepped), stepped["next"]
        rewards = {name: self._own(after, name, "reward").item() for name in self.names}
        return self._turn(after, rewards)

    def _turn(self, data: Any, rewards: Mapping[str, float]) -> Turn:
        obs, infos, active = {}, {}, []
        for name, (group, _) in self._places.items():
            obs[name] = self._own(data, name, *self._obs_key(self.game, group)[1:])
            if "action_mask" in data[group]:
                infos[name] = {"action_mask": self._own(data, name, "action_mask")}
            if "mask" not in data[group] or self._own(data, name, "mask"):
                active.append(name)
        is_over, is_terminal = (bool(data[key].any()) for key in ("done", "terminated"))
        return Turn(obs, [] if is_over else active, infos, rewards, not is_terminal)

    def _own(self, data: Any, name: str, *key: str) -> np.ndarray:
        group, index = self._places[name]
        return data[(group, *key)][(*self._row, index)].cpu().numpy()

    def global_state(self) -> Any:
        if "state" not in self._data:
            raise ValueError("The team reads a global state, but the environment has no 'state'.")
        return self._data["state"][self._row].cpu().numpy()


def _space(spec: Any) -> Space:
    if isinstance(spec, Categorical | OneHot) and spec.shape.numel() in (1, spec.space.n):
        return spaces.Discrete(spec.space.n)
    if isinstance(spec, Bounded):
        return spaces.Box(spec.space.low.cpu().numpy(), spec.space.high.cpu().numpy())
    raise TypeError(f"Categorical, OneHot and Bounded actions can be played, but got {spec}.")
