"""What is explained: an agent's policy or its value estimate, in states described by features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core import targets
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.engine.blocks import row_blocks, run_in_blocks
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout, TeamPart
from mechrl.shapley.features import FeatureGroups, FeatureSource, find_features, flatten, unflatten

Kind: TypeAlias = Literal["behaviour", "outcome", "prediction"]
WAYS_TO_ACT = ("greedy", "sample")
# A logit cannot say "never", and a loop that is left this rarely must count as endless.
IMPOSSIBLE = 1e-12


class Options(TypedDict, total=False):
    """What every method takes. `mechrl.shapley.exact` describes each."""

    features: FeatureSource
    env: EnvSource
    act: str | None
    epsilon: float
    gamma: float
    progress: bool


@dataclass(frozen=True, eq=False)
class Rows:
    """States as the user gave them. A `key` is a row's entries, then its action mask if it has one."""

    source: Rollout | Inputs
    keys: Float[Tensor, "row key"]
    episode: Int[Tensor, " row"] | None = None
    step: Int[Tensor, " row"] | None = None
    weights: Float[Tensor, " row"] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_steady_state(self) -> bool:
        """Whether the rows list states with their weights, and not steps of play."""
        return self.episode is None and self.weights is not None

    def __getitem__(self, rows: Tensor) -> "Rows":
        rest = (None if x is None else x[rows] for x in (self.episode, self.step, self.weights))
        return Rows(part_of(self.source, rows), self.keys[rows], *rest)


@dataclass(frozen=True, eq=False)
class Subject:
    """An agent, what about it is explained, and by which features.

    Its `quantity` in a state is the value estimate for prediction, and otherwise the policy: each
    action's probability, or the parts of a continuous action.
    """

    agent: Agent
    kind: Kind
    features: FeatureGroups
    act: str
    epsilon: float = 0.0
    gamma: float = 1.0
    env: EnvSource = None
    progress: bool = True

    @classmethod
    def of(
        cls,
        agent: Agent,
        states: Any,
        kind: Kind,
        *,
        features: FeatureSource | FeatureGroups = None,
        env: EnvSource = None,
        act: str | None = None,
        epsilon: float = 0.0,
        gamma: float = 1.0,
        progress: bool = True,
    ) -> "Subject":
        if not isinstance(agent, Agent):
            raise TypeError(
                f"Got a {type(agent).__name__} for the agent. Pass mechrl.wrap(policy)."
            )
        if kind not in get_args(Kind):
            raise UnknownNameError("kind", kind, get_args(Kind))
        _require_one_agent(agent, kind, features)
        if not (0 <= epsilon <= 1 and 0 <= gamma <= 1):
            raise ValueError(f"epsilon and gamma lie from 0 to 1, but got {epsilon} and {gamma}.")
        if kind == "outcome" and env is None and agent.env is None:
            raise ValueError("kind='outcome' explains the return, so it needs env=.")
        recorded = getattr(states, "settings", {}).get("act")
        way = act or (recorded if recorded in WAYS_TO_ACT else agent.act)
        if kind != "prediction" and way not in WAYS_TO_ACT:
            raise ValueError(
                f"The policy of act={getattr(way, '__name__', way)!r} cannot be read. Pass "
                "act='greedy' or act='sample', with epsilon= for a share of random actions."
            )
        if not isinstance(features, FeatureGroups):
            features = find_features(agent, states, env, features)
        act = way if way in WAYS_TO_ACT else "greedy"
        subject = cls(agent, kind, features, act, epsilon, gamma, env, progress)
        subject._require_fit()
        return subject

    def _require_fit(self) -> None:
        output = self._example
        if self.kind == "prediction" and output.value is None and output.q is None:
            raise NotApplicableError(
                f"{self.agent.name} returns neither a value nor Q-values, so it makes no prediction."
            )
        if self.kind != "prediction" and output.action is None:
            raise NotApplicableError(f"{self.agent.name} returns no action, logits or Q-values.")
        if self.kind == "outcome" and self.choices not in (0, self.width):
            raise NotApplicableError("Outcome values need one discrete action, or continuous ones.")
        if self.act == "sample" and self.choices and output.logits is None:
            raise ValueError(
                "act='sample' needs logits. For Q-values use act='greedy' and epsilon=."
            )

    @cached_property
    def _example(self) -> Output:
        return self.agent.unedited().run(self.agent.network.example)

    @cached_property
    def choices(self) -> int:
        """How many entries of the quantity make up one distribution; 0 if it is none."""
        scores, space = self._example.scores, self.agent.actions.space
        if self.kind == "prediction":
            return 0
        if scores is None and isinstance(space, spaces.Discrete):
            return int(space.n)
        return 0 if scores is None else scores.shape[-1]

    @cached_property
    def width(self) -> int:
        return self.quantity_of(self._example).shape[1]

    @property
    def complete(self) -> bool:
        """Whether the features are all that the agent sees."""
        return not self.features.concepts and not self.agent.recurrent

    @property
    def masked(self) -> bool:
        return self.agent.actions.masked and self.choices > 0

    @property
    def settings(self) -> dict[str, Any]:
        about: dict[str, Any] = {
            "agent": self.agent.name,
            "edits": list(map(repr, self.agent.edits)),
        }
        about |= {"kind": self.kind, "act": self.act, "epsilon": self.epsilon}
        return about | {"gamma": self.gamma, "choices": self.choices}

    def read(self, states: Any) -> Rows:
        """A rollout, a steady state or bare observations."""
        is_rollout = isinstance(states, Rollout)
        if is_rollout and isinstance(self.agent, TeamPart):
            states = self.agent.view(states)  # A teammate's steps are those at which it acts.
        if is_rollout and not len(states):
            raise ValueError("The rollout has no rows to explain.")
        source = states if is_rollout else self.agent.inputs(states)
        episode, step = (states.episode, states.step) if is_rollout else (None, None)
        if self.features.concepts:
            x = self.features.of_concepts(states)
        else:
            x = flatten(self.agent.inputs(source).obs)
        mask = source.mask if self.agent.actions.masked else None
        keys = x if mask is None else torch.cat([x, mask.cpu().flatten(1).float()], dim=1)
        return Rows(source, keys, episode, step, getattr(states, "weights", None))

    def entries(self, keys: Float[Tensor, "row key"]) -> Float[Tensor, "row entry"]:
        return keys[:, : len(self.features.owner)]

    def inputs_of(self, keys: Float[Tensor, "row key"]) -> Inputs:
        """The inverse of `read`, where the features are complete."""
        x = self.entries(keys)
        mask = keys[:, x.shape[1] :] > 0 if self.agent.actions.masked else None
        return Inputs(unflatten(x, self.agent.network.example.obs), mask=mask)

    def outputs(self, source: Rollout | Inputs) -> Iterator[Output]:
        if isinstance(source, Inputs):
            yield run_in_blocks(self.agent, self.agent.inputs(source))
        else:  # A block at a time, since the rollout may be on disk.
            for block in row_blocks(self.agent, len(source)):
                yield self.agent.run(self.agent.inputs(source[block]))

    @torch.no_grad()
    def quantity(self, source: Rollout | Inputs) -> Float[Tensor, "row value"]:
        found = torch.cat([self.quantity_of(output) for output in self.outputs(source)])
        if not found.isfinite().all():
            raise DivergedError(f"{self.agent.name}'s output is NaN or infinite in some states.")
        return found

    def quantity_of(self, output: Output) -> Float[Tensor, "row value"]:
        if self.kind == "prediction":
            found = targets.value(output).cpu().double()
        elif self.choices:
            found = self._probabilities(output)
        else:
            assert output.action is not None
            found = output.action.cpu().double()
        return found.detach().reshape(len(found), -1)

    def _probabilities(self, output: Output) -> Tensor:
        if output.scores is None:
            assert output.action is not None
            scores = functional.one_hot(output.action.cpu().long(), self.choices).double()
        else:
            scores = output.scores.cpu().double()
        if self.act == "sample":
            policy = functional.threshold(scores.softmax(-1), IMPOSSIBLE, 0.0)
        else:
            policy = _shares(scores == scores.amax(-1, keepdim=True))
        if not self.epsilon:
            return policy
        return policy.lerp(_shares(scores > ILLEGAL), self.epsilon)

    def legal(self, keys: Float[Tensor, "row key"]) -> Bool[Tensor, "row value"] | None:
        if not self.masked:
            return None
        mask = keys[:, len(self.features.owner) :] > 0
        laid_out = self.agent.actions.complete(Output(logits=torch.zeros(mask.shape)), mask).logits
        assert laid_out is not None
        return laid_out.flatten(1) > ILLEGAL

    def restrict(
        self, policy: Float[Tensor, "row *more value"], keys: Float[Tensor, "row key"]
    ) -> Float[Tensor, "row *more value"]:
        """A masked policy on the actions that are legal in the explained state."""
        legal = self.legal(keys)
        if legal is None:
            return policy
        legal = legal.view(len(legal), *[1] * (policy.ndim - 2), -1)
        kept = ((policy + 1e-30) * legal).unflatten(-1, (-1, self.choices))
        return (kept / kept.sum(-1, keepdim=True)).flatten(-2)


def _require_one_agent(agent: Agent, kind: Kind, features: object) -> None:
    """A team has no one action, and too many entries for any visited state to be near another."""
    roster = getattr(agent, "roster", None)
    if roster is not None and (kind != "prediction" or features is None):
        name = roster.names[0]
        raise NotApplicableError(
            f"{agent.name} is a team. Explain one teammate, as in team[{name!r}] or --teammate "
            f"{name}. To share the team's value among its teammates, use mechrl.teams.attribute or "
            "`mechrl credit`; among groups of features, pass those with kind='prediction'."
        )


def part_of(source: Rollout | Inputs, rows: Tensor) -> Rollout | Inputs:
    if isinstance(source, Inputs):
        return source[rows]
    # Indexing would take a list of rows that are all 0 or 1 for a mask.
    every = torch.arange(len(source)) if source.rows is None else source.rows
    return replace(source, rows=every[rows])


def _shares(flags: Tensor) -> Tensor:
    return flags.double() / flags.sum(-1, keepdim=True)
