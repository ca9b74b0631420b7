"""A game as one teammate meets it, with the rest of the team inside."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs
from mechrl.core.tree import Tree
from mechrl.rollouts.play import executable, stack_observations
from mechrl.rollouts.team_env import ACTIVE, MASK, TEAMMATE_REWARDS, Accompanied, TeamEnv
from mechrl.teams.members import Member

if TYPE_CHECKING:
    from mechrl.teams.team import Team


class SoloEnv(Accompanied):
    """A step lasts until the teammate acts again or the game ends, and pays what it earned itself."""

    def __init__(self, team: "Team", member: Member, game: TeamEnv) -> None:
        self.team, self.member, self.game = team, member, game
        self._index = team.names.index(member.name)
        self.action_space, self.metadata, self.spec = member.space, game.metadata, game.spec
        seen: Any = game.observation_space
        shown = [(key, seen[key]) for key in member.reads if key in seen.spaces]
        self.observation_space = spaces.Dict(shown) if member.reads else seen[member.name]
        self._obs: Tree = None
        self._plan: tuple[Tensor, Tree] | None = None

    @property
    def unwrapped(self) -> Any:
        return self.game.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # The game's generator starts from the same seed, and must not give the same numbers.
        super().reset(seed=None if seed is None else seed + 1)
        self._obs, self._info = self.game.reset(seed=seed, options=options)
        self._memory, self._plan = self.team.initial_state(1), None
        self._step, self._earned, self._ending = 0, 0.0, (False, False)
        self._wait_for_turn()
        if any(self._ending):
            raise ValueError(f"The game ended before {self.member.name} had a turn.")
        return self._shown()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._move(np.asarray(action) - getattr(self.action_space, "start", 0))
        self._wait_for_turn()
        (obs, info), earned, self._earned = self._shown(), self._earned, 0.0
        return obs, earned, *self._ending, info

    def prepare(self, copies: Sequence["SoloEnv"]) -> None:
        team = self.team
        obs = stack_observations(team.network.example.obs, [each._obs for each in copies])
        memory = tree.concatenate([each._memory for each in copies])
        steps = torch.tensor([each._step for each in copies])
        output = team.run(team.inputs(Inputs(obs, memory, step=steps)))
        chosen = team.choose(output, [each.np_random for each in copies])
        actions = executable(chosen, self.game, len(copies))
        for row, each in enumerate(copies):
            each._plan = tree.take((actions, output.state), slice(row, row + 1))

    def _move(self, own: np.ndarray | None) -> None:
        if self._plan is None:
            self.prepare([self])
        plan: Any = self._plan
        (joint, memory), self._plan = plan, None
        if own is not None:
            joint = self.team.join(self.team.split(joint) | {self.member.name: own[None]})
        self._obs, reward, terminated, truncated, self._info = self.game.step(joint[0].numpy())
        self._memory = self.team.after_step(memory, joint, torch.tensor([reward]))
        self._earned += float(self._info[TEAMMATE_REWARDS][self._index])
        self._step, self._ending = self._step + 1, (terminated, truncated)

    def _wait_for_turn(self) -> None:
        while not (any(self._ending) or self._obs[ACTIVE][self._index]):
            self._move(None)

    def _shown(self) -> tuple[Any, dict[str, Any]]:
        info, masks = dict(self._info.get(self.member.name, {})), self._obs.get(MASK, {})
        info |= {"action_mask": masks[self.member.name]} if self.member.name in masks else {}
        return self.member.sees(self._obs), info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
