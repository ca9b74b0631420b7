"""Training an explainer on a fixed set of states: up to three networks, one after the other."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.experience import Transitions, explore
from mechrl.shapley.importance import CLIP, batch_weights
from mechrl.shapley.index import Index
from mechrl.shapley.learners import (
    CharacteristicLearner,
    Coalitions,
    Layout,
    ShapleyLearner,
    any_coalitions,
)
from mechrl.shapley.outcome_learners import (
    Masked,
    OffPolicyOutcome,
    OnPolicyOutcome,
    OutcomeLearner,
)
from mechrl.shapley.population import Population

Characteristic: TypeAlias = Literal["auto", "model", "exact", "sample"]
Outcome: TypeAlias = Literal["off-policy", "on-policy"]
States = Int[Tensor, " row"]

# Up to this many states, averaging the matches costs no more than a network's pass.
MOST_STATES_MATCHED = 3000
HIGHEST_RATE = 8e-3
FEW_STATES, CONTINUOUS_UPDATES = 100, 1500
FEWEST_UPDATES, MOST_UPDATES, WARM_UP, ROWS_AT_ONCE = 300, 4000, 10, 4096


@dataclass(frozen=True)
class Recipe:
    """How to train. `mechrl.shapley.fit` describes each option."""

    characteristic: Characteristic = "auto"
    outcome: Outcome = "off-policy"
    updates: int | None = None
    batch_size: int | None = None
    width: int | None = None
    learning_rate: float | None = None
    steps: int = 20_000
    weights: str = "trajectory"
    clip: float = CLIP
    seed: int = 0

    def __post_init__(self) -> None:
        for name, known in (("characteristic", Characteristic), ("outcome", Outcome)):
            if getattr(self, name) not in get_args(known):
                raise UnknownNameError(f"kind of {name}", getattr(self, name), get_args(known))
        require_positive(
            updates=self.updates, batch_size=self.batch_size, width=self.width, steps=self.steps
        )
        if not ((self.learning_rate is None or self.learning_rate > 0) and 0 <= self.clip <= 1):
            raise ValueError(
                f"Need learning_rate > 0 and clip from 0 to 1, but got {self.learning_rate} and "
                f"{self.clip}."
            )


class Training:
    """The networks of one explainer, with a method for one update of each.

    `shares` is the steady state with the held-out states at zero. `ratios` has the paper's importance
    ratio for each row, and is NaN in those that are held out.
    """

    def __init__(
        self,
        population: Population,
        recipe: Recipe,
        shares: Float[Tensor, " state"] | None = None,
        ratios: Float[Tensor, " row"] | None = None,
        experience: Rollout | None = None,
    ) -> None:
        self.population, self.subject, self.recipe = population, population.subject, recipe
        self.shares = population.weights if shares is None else shares
        self.ratios, self.experience = ratios, experience
        self.method = self._method()
        self.generator = torch.Generator().manual_seed(recipe.seed)
        self.x, self.quantity = population.x.contiguous(), population.quantity.float()
        outputs = len(population.live) * (
            1 if self.subject.kind == "outcome" else self.subject.width
        )
        usual = 64 if len(population) <= FEW_STATES else 128 if outputs <= 128 else 256
        self.batch_size, self.width = recipe.batch_size or usual, recipe.width or usual
        self.rate = recipe.learning_rate or min(0.7 / self.width, HIGHEST_RATE)
        self.layout = Layout.of(self.subject, self.x, population.live, self.width)
        # Rare states are drawn more often than they occur, and weighted back where that matters.
        tempered = self.shares.sqrt()
        self._running, self._flatter = tempered.cumsum(0), tempered.sqrt().cumsum(0)
        self._loss_weights = (tempered * self._running[-1] / self.shares.sum()).float()

    def _method(self) -> str:
        population, method = self.population, self.recipe.characteristic
        can_match = population.repeats and self.ratios is None
        if method == "auto":
            return "exact" if can_match and len(population) <= MOST_STATES_MATCHED else "model"
        if method != "model" and not can_match:
            raise ValueError(
                f"characteristic={method!r} needs states that repeat, and no weights but "
                "'trajectory'. Use characteristic='model'."
            )
        needs_mean = self.subject.masked or (
            self.subject.kind == "outcome" and not self.subject.choices
        )
        if method == "sample" and needs_mean:
            raise ValueError(
                "Action masks, and the outcomes of continuous actions, need the mean policy, which a "
                "single sample does not give. Use characteristic='exact'."
            )
        return method

    @property
    def phases(self) -> dict[str, Callable[[float], None]]:
        """What to update, in order. Each function takes the learning rate."""
        phases: dict[str, Callable[[float], None]] = {}
        if self.method == "model":
            phases["characteristic"] = self.update_characteristic
        if self.subject.kind == "outcome":
            phases["outcome"] = lambda rate: self.outcome.update(4 * self.batch_size, rate)
        return phases | {"values": self.update_values}

    @property
    def updates(self) -> int:
        """For each network. The default grows with the number of states."""
        usual = int(120 * math.sqrt(len(self.population)))
        most = MOST_UPDATES if self.population.repeats else CONTINUOUS_UPDATES
        fewest = FEWEST_UPDATES * (3 if self.subject.kind == "outcome" else 1)
        return self.recipe.updates or min(max(usual, fewest), most)

    def run(self) -> Iterator[str]:
        """Train, and yield the phase after each update. The rate warms up, then falls to zero."""
        count = self.updates
        for name, update in self.phases.items():
            for done in range(count):
                update(self.rate * min((done + 1) / WARM_UP, 1) * (1 - done / count))
                yield name

    def draw(self, count: int, running: Float[Tensor, " state"] | None = None) -> States:
        running = self._running if running is None else running
        uniform = 1 - torch.rand(count, generator=self.generator, dtype=torch.double)
        return torch.searchsorted(running, uniform * running[-1])

    @cached_property
    def characteristic(self) -> CharacteristicLearner:
        learner = CharacteristicLearner(self.subject, self.layout, self.generator)
        learner.rescale(self.quantity[self.draw(ROWS_AT_ONCE)])
        return learner

    @cached_property
    def _index(self) -> Index:
        return Index(self.population)

    @cached_property
    def _trained_rows(self) -> Int[Tensor, " row"]:
        assert self.ratios is not None
        return self.ratios.isfinite().nonzero()[:, 0]

    def update_characteristic(self, rate: float) -> None:
        count = 4 * self.batch_size
        if self.ratios is None:
            states = self.draw(count)
            weights = self._loss_weights[states] / count
        else:
            rows = self._trained_rows
            rows = rows[torch.randint(len(rows), (count,), generator=self.generator)]
            states = self.population.state_of[rows]
            weights = batch_weights(
                self.ratios[rows].float(), self.recipe.weights, self.recipe.clip
            )
        self.characteristic.update(self.x[states], self.quantity[states], weights, rate)

    def conditional(
        self, states: States, present: Coalitions
    ) -> Float[Tensor, "row coalition value"]:
        """The quantity's mean given some features, or for a single sample one draw of it."""
        if self.method == "model":
            found = self.characteristic(self.x[states], present)
        elif self.method == "exact":
            found = self._index.mean(states, present)
        else:
            found = self.quantity[self._index.draw(states, present, self.generator)]
        return self._restricted(found, states)

    def _restricted(self, policy: Tensor, states: States) -> Tensor:
        masked = self.subject.masked
        return self.subject.restrict(policy, self.population.keys[states]) if masked else policy

    @cached_property
    def outcome(self) -> OutcomeLearner:
        population, recipe = self.population, self.recipe
        common = (self.width, self.generator)
        if recipe.outcome == "on-policy":
            return OnPolicyOutcome(population, self._masking, recipe.steps, *common)
        rollout = self.experience or explore(self.subject, recipe.steps, recipe.seed + 1)
        played = Transitions.of(self.subject, rollout)
        return OffPolicyOutcome(population, played, self._masking, *common)

    def _masking(self, states: States) -> tuple[States, Masked]:
        states = states.where(states >= 0, self.draw(len(states)))
        present = any_coalitions(len(states), len(self.layout.live), self.generator)
        masked = self._tagged(self.conditional(states, present), present)
        return states, Masked(*(part[:, 0] for part in masked))

    def _tagged(self, policy: Tensor, present: Coalitions) -> Masked:
        is_drawn = self.method == "sample"
        return Masked(policy, present.expand(len(policy), -1, -1).float() if is_drawn else policy)

    def worths(self, states: States, present: Coalitions) -> Float[Tensor, "row coalition value"]:
        return self._worths_of(self.conditional(states, present), states, present)

    def _worths_of(self, found: Tensor, states: States, present: Coalitions) -> Tensor:
        is_outcome = self.subject.kind == "outcome"
        return self.outcome(states, self._tagged(found, present)) if is_outcome else found

    @cached_property
    def ends(self) -> Float[Tensor, "state 2 value"]:
        """The worths of every feature and of none. Where they are known, no network is asked."""
        everyone = torch.ones(1, 1, len(self.layout.live), dtype=torch.bool)
        parts = []
        for states in torch.arange(len(self.x)).split(ROWS_AT_ONCE):
            is_known = self.subject.complete or self.method != "model"
            full = self.quantity[states] if is_known else self.conditional(states, everyone)[:, 0]
            ends = torch.stack([full, self.population.mean.float().expand_as(full)], dim=1)
            present = torch.cat([everyone, ~everyone], dim=1)
            parts.append(self._worths_of(self._restricted(ends, states), states, present))
        return torch.cat(parts)

    @cached_property
    def values(self) -> ShapleyLearner:
        learner = ShapleyLearner(self.subject, self.layout, self.generator)
        learner.rescale(self.ends[self.draw(ROWS_AT_ONCE)])
        return learner

    def update_values(self, rate: float) -> None:
        states = self.draw(self.batch_size, self._flatter)
        self.values.update(
            self.x[states], self.ends[states], lambda present: self.worths(states, present), rate
        )
