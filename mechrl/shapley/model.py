"""A task's transitions as a Markov chain: the exact steady state, and exact returns.

An environment knows its model if it has `starts()`, which lists (probability, state), and
`transitions(state, action)`, which lists (probability, next state, reward, terminated). A state is its
observation as a flat tuple.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.environments import EnvPool, EnvSource, env_name, plain_name
from mechrl.rollouts.play import Player
from mechrl.shapley.conditional import REPLICATES
from mechrl.shapley.experience import NeverEndsError, Transitions, explore, require_markov
from mechrl.shapley.features import FeatureGroups
from mechrl.shapley.population import Population, SteadyState
from mechrl.shapley.subject import Subject

State = tuple[float, ...]
# Each outcome has a weight: its probability, or how often it was seen.
Model = Callable[[State, int], Sequence[tuple[float, State, float, bool]]]

MOST_STATES, SOLVED_AT_ONCE, END = 100_000, 256, -1


class TooManyStatesError(NotApplicableError):
    """The states that a policy can reach are too many to list."""


class Returns(NamedTuple):
    """What follows each action in a state, until the episode ends or that state comes again.

    `again` is the discounted chance that it does. `endless` marks actions after which the agent's own
    policy may never end the episode.
    """

    reward: Float[Tensor, "game replicate action"]
    again: Float[Tensor, "game replicate action"]
    endless: Bool[Tensor, "game action"]


@dataclass(frozen=True, eq=False)
class Chain:
    """The states that a policy reaches, and an edge for each outcome of each action that is taken."""

    states: list[State]
    policy: Float[np.ndarray, "state action"]
    source: Int[np.ndarray, " edge"]
    action: Int[np.ndarray, " edge"]
    target: Int[np.ndarray, " edge"]
    weight: Float[np.ndarray, " edge"]
    reward: Float[np.ndarray, " edge"]

    @classmethod
    def reach(
        cls, subject: Subject, model: Model, roots: Sequence[State], tried: np.ndarray | None = None
    ) -> "Chain":
        """Follow the policy from `roots`, and in those also take the actions that `tried` marks."""
        number = {state: place for place, state in enumerate(roots)}
        policies: list[np.ndarray] = []
        edges, frontier = [], list(roots)
        while frontier:
            policy = subject.quantity(subject.inputs_of(torch.tensor(frontier).float())).numpy()
            taken = policy > 0 if policies or tried is None else (policy > 0) | tried
            policies.append(policy)
            known = len(number)
            for place, action in np.argwhere(taken).tolist():
                for weight, after, reward, ended in model(frontier[place], action):
                    target = END if ended else number.setdefault(tuple(after), len(number))
                    edges.append((number[frontier[place]], action, target, weight, reward))
                if len(number) > MOST_STATES:
                    raise TooManyStatesError(
                        f"The policy reaches more than {MOST_STATES:,} states. Record its play with "
                        "mechrl.record, and use mechrl.shapley.sampled or mechrl.shapley.fit."
                    )
            frontier = list(number)[known:]
        return cls(list(number), np.concatenate(policies), *map(np.array, zip(*edges, strict=True)))

    @property
    def pair(self) -> Int[np.ndarray, " edge"]:
        return self.source * self.policy.shape[1] + self.action

    def chances(self, weight: np.ndarray) -> Float[np.ndarray, " edge"]:
        return weight / np.bincount(self.pair, weight)[self.pair]

    def moves(self, chance: np.ndarray) -> Any:
        """The policy's chance of going from each state to each, as a sparse matrix."""
        from scipy.sparse import csc_array

        flow = chance * self.policy[self.source, self.action]
        kept = (self.target != END) & (flow > 0)
        places = self.source[kept], self.target[kept]
        return csc_array((flow[kept], places), shape=(len(self.states),) * 2)

    def endless(self) -> Bool[np.ndarray, " state"]:
        """The states from which the policy can reach one that never leads to an end."""
        from scipy.sparse.csgraph import dijkstra

        backwards = self.moves(self.weight).T

        def leading_to(states: np.ndarray) -> np.ndarray:
            return np.isfinite(dijkstra(backwards, indices=states, unweighted=True, min_only=True))

        ends = (self.target == END) & (self.policy[self.source, self.action] * self.weight > 0)
        return leading_to(np.flatnonzero(~leading_to(np.unique(self.source[ends]))))

    def solver(self, chance: np.ndarray, discount: Any) -> Any:
        """A factorisation of (I - discount P)."""
        from scipy.sparse import eye_array
        from scipy.sparse.linalg import splu

        return splu((eye_array(len(self.states)) - self.moves(chance * discount)).tocsc())

    def returns(self, roots: int, gamma: float, weight: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the first states, each action's reward before the next visit, and that one's chance."""
        chance, goes_on = self.chances(weight), self.target != END
        # Endless states are reported elsewhere. Here they must only not make the system singular.
        discount = gamma * (goes_on & ~(self.endless()[self.target] & (gamma == 1)))
        solver, count = self.solver(chance, discount), len(self.states)
        paid = chance * self.policy[self.source, self.action] * self.reward
        value = solver.solve(np.bincount(self.source, paid, count))
        reaches = np.zeros(len(chance))
        for start in range(0, roots, SOLVED_AT_ONCE):
            size = min(SOLVED_AT_ONCE, roots - start)
            visits = solver.solve(np.eye(count, size, -start))
            edges = np.flatnonzero((self.source >= start) & (self.source < start + size))
            root = self.source[edges]
            reaches[edges] = visits[self.target[edges], root - start] / visits[root, root - start]
        q, again = (
            self.by_action(chance * x, roots)
            for x in (self.reward + discount * value[self.target], discount * reaches)
        )
        return q - again * torch.from_numpy(value[:roots, None]), again

    def by_action(self, values: Float[np.ndarray, " edge"], roots: int) -> Tensor:
        sums = np.bincount(self.pair, values, self.policy.size).reshape(self.policy.shape)
        return torch.from_numpy(sums[:roots])


def steady_state(
    agent: Agent, env: EnvSource = None, *, act: str | None = None, epsilon: float = 0.0
) -> SteadyState:
    """The exact share of its time that the agent spends in each state, from the task's model.

    A time limit is no part of the model. For `act` and `epsilon`, see `exact`.
    """
    entries = torch.arange(sum(map(torch.numel, tree.leaves(agent.network.example.obs))))
    whole = FeatureGroups(("obs",), entries * 0)
    subject = Subject.of(agent, None, "outcome", features=whole, env=env, act=act, epsilon=epsilon)
    world, name = _known_world(subject)
    if world is None:
        raise NotApplicableError(
            f"The steady state of {agent.name} in {name} cannot be solved: that takes discrete "
            "actions, an agent without memory or masks, and an environment with starts() and "
            "transitions(state, action). Pass states=mechrl.record(agent, env) instead."
        )
    start: dict[State, float] = defaultdict(float)
    for chance, state in world.starts():
        start[tuple(state)] += chance
    chain = Chain.reach(subject, world.transitions, list(start))
    if chain.endless().any():
        raise NeverEndsError(
            f"{agent.name} may never end its episode in {name}, so it has no steady state over "
            "episodes. Pass states=mechrl.record(agent, env), in which the time limit ends them."
        )
    first = np.pad(list(start.values()), (0, len(chain.states) - len(start)))
    visits = torch.from_numpy(chain.solver(chain.chances(chain.weight), 1).solve(first, trans="T"))
    obs = subject.inputs_of(torch.tensor(chain.states).float()[visits > 0]).obs
    return SteadyState(obs, visits[visits > 0])


def modelled_returns(
    population: Population, states: Int[Tensor, " game"], steps: int, seed: int
) -> tuple[Returns, str]:
    """The returns in some states, and the model that they rely on: known, or counted in play."""
    subject, keys = population.subject, population.keys[states]
    require_markov(subject, "A model of the task")
    world, name = _known_world(subject)
    model = _counted(subject, steps, seed) if world is None else world.transitions
    tried = subject.restrict(population.mean.expand(len(keys), -1), keys).numpy() > 1e-20
    chain = Chain.reach(subject, model, list(map(tuple, keys.tolist())), tried)
    weights, relies_on = [chain.weight], f"the known model of {name}"
    if world is None:
        relies_on = (
            f"a model counted from {steps:,} steps, which takes the observation for the state"
        )
        generator = np.random.default_rng(seed)
        if np.bincount(chain.pair).max() > 1:
            weights += [generator.gamma(chain.weight) for _ in range(REPLICATES)]
    found = [chain.returns(len(keys), subject.gamma, weight) for weight in weights]
    reward, again = (torch.stack(part, dim=1) for part in zip(*found, strict=True))
    is_lost = (chain.target != END) & chain.endless()[chain.target] & (subject.gamma == 1)
    return Returns(reward, again, chain.by_action(is_lost * chain.weight, len(keys)) > 0), relies_on


def _known_world(subject: Subject) -> tuple[Any, str]:
    """The environment if its model holds for this agent: a wrapper may alter states or rewards."""
    with EnvPool(subject.agent, subject.env, 1) as pool:
        world, name = pool.first.unwrapped, env_name(pool.first)
        has_model = all(callable(getattr(world, x, None)) for x in ("starts", "transitions"))
        suits = subject.complete and subject.choices and not subject.masked
        if not (has_model and suits and plain_name(pool.first)):
            return None, name
        Player(subject.agent, pool, 0).start(0)  # This refuses an agent that does not fit.
        return world, name


def _counted(subject: Subject, steps: int, seed: int) -> Model:
    played = Transitions.of(subject, explore(subject, steps, seed))
    states = list(map(tuple, played.keys.tolist()))
    seen: dict[tuple[State, int], Counter[Any]] = defaultdict(Counter)
    columns = (played.row, played.action, played.after, played.reward, played.ended)
    for row, action, after, reward, ended in zip(*map(Tensor.tolist, columns), strict=True):
        seen[states[row], action][() if ended else states[after], reward, ended] += 1

    def model(state: State, action: int) -> list[Any]:
        if (state, action) not in seen:
            raise TooManyStatesError(
                f"In {steps:,} steps of exploring, action {action} was never taken in the state "
                f"{list(state)}. Raise steps=, give the environment starts() and "
                "transitions(state, action), or use mechrl.shapley.sampled on a rollout."
            )
        return [(count, *outcome) for outcome, count in seen[state, action].items()]

    return model
