"""What a teammate and a critic have in common: both read their team's rollouts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.tree import Tree
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.team_env import ACTIVE

if TYPE_CHECKING:
    from mechrl.teams.team import Team


@dataclass(frozen=True, eq=False, repr=False)
class Part(Agent, ABC):
    """An agent that takes its `team`'s `rollout[rows]` wherever it takes its own."""

    team: "Team" = field(kw_only=True)

    @abstractmethod
    def view(self, rollout: Rollout) -> Rollout: ...

    @abstractmethod
    def _own_inputs(self, rollout: Rollout) -> Any:
        """This part's inputs in each of the team's rows."""

    def inputs(self, obs: Any, state: Tree = None) -> Inputs:
        return super().inputs(self._own_inputs(obs) if is_a_teams(obs) else obs, state)

    def _step_inputs(self, obs: Any, state: Tree, mask: Any) -> Inputs:
        return super()._step_inputs(self._own_inputs(obs) if is_a_teams(obs) else obs, state, mask)

    def _settings(self, rollout: Rollout) -> dict[str, Any]:
        """The settings of a view, which is this part's own if the team's weights made it."""
        settings = {**rollout.settings, "agent": self.name}
        settings.pop("teammates", None)
        if settings.get("weights") == self.team.network.step.fingerprint():
            settings["weights"] = self._weights_in_team()
        return settings

    def _weights_in_team(self) -> str:
        return self.network.step.fingerprint()


def is_a_teams(rollout: Any) -> bool:
    obs = rollout.trees.get("obs") if isinstance(rollout, Rollout) else None
    return isinstance(obs, dict) and ACTIVE in obs and "teammate_rewards" in rollout.columns
