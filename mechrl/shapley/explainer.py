"""A fitted explainer, which gives Shapley values in one pass of a network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import require_memory
from mechrl.core.files import Stored
from mechrl.engine.coalitions import CHEAP_PLAYERS
from mechrl.shapley.conditional import episodes_or_stretches
from mechrl.shapley.direct import sampled_without_control
from mechrl.shapley.explanation import Explanation, HeldOutCheck, explanation
from mechrl.shapley.features import FeatureGroups
from mechrl.shapley.learners import ShapleyModel
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Rows, Subject

ROWS_AT_ONCE = 4096
STATES_CHECKED, ORDERS = 64, 16


@dataclass(frozen=True, eq=False, repr=False)
class Explainer(Stored):
    """Call it with the agent that it was fitted to, and any states. `check` has its held-out error.

    It holds no part of the agent. `mean` is the quantity's mean over the steady state, and `bounds`
    the lowest and highest value of each entry there.
    """

    model: ShapleyModel
    features: FeatureGroups
    mean: Float[Tensor, " value"]
    bounds: Float[Tensor, "2 entry"]
    settings: Mapping[str, Any]
    check: HeldOutCheck | None = None

    @classmethod
    def of(
        cls, model: ShapleyModel, population: Population, settings: Mapping[str, Any]
    ) -> "Explainer":
        """A copy of the model as it is now, not yet checked."""
        subject, network = population.subject, model.network.copy("cpu")
        model = ShapleyModel(model.layout, network, model.centre.clone(), model.scale.clone())
        about = {"weights_of_agent": subject.agent.network.step.fingerprint(), **subject.settings}
        bounds = torch.stack(population.x.aminmax(dim=0))
        return cls(model, subject.features, population.mean, bounds, about | dict(settings))

    def __call__(self, agent: Agent, states: Any) -> Explanation:
        """Values that add up to the agent's own output, less its mean over the steady state."""
        options = {name: self.settings[name] for name in ("act", "epsilon", "gamma")}
        kind = self.settings["kind"]
        # The returns have been learned, so no environment is opened.
        subject = Subject.of(agent, None, kind, features=self.features, env="", **options)
        same_weights = agent.network.step.fingerprint() == self.settings["weights_of_agent"]
        if not same_weights or subject.settings["edits"] != self.settings["edits"]:
            raise ValueError(
                f"This explainer was fitted to {self.settings['agent']} with other weights or edits "
                f"than {agent.name} has now. Fit another."
            )
        return self.explain(subject, subject.read(states))

    @torch.no_grad()
    def explain(self, subject: Subject, rows: Rows) -> Explanation:
        """What a call gives, for rows that have been read already."""
        shape = (len(rows), len(self.features), len(self.model.centre))
        require_memory(8 * shape[0] * shape[1] * shape[2], "This result", "Explain fewer states.")
        x, values = subject.entries(rows.keys), torch.zeros(shape, dtype=torch.double)
        ends = values.new_zeros(len(rows), 2, shape[2])
        actual = None if subject.kind == "outcome" else subject.quantity(rows.source)
        model = replace(self.model, network=self.model.network.copy(subject.agent.device))
        for block in torch.arange(len(rows)).split(ROWS_AT_ONCE):
            raw, own = model.raw(x[block])
            worths = model.ends(own).double()
            if actual is not None:
                worths[:, 1] = subject.restrict(self.mean.expand(len(block), -1), rows.keys[block])
            if actual is not None and subject.complete:
                worths[:, 0] = actual[block]
            values[block[:, None], model.layout.live] = model.values(raw.double(), worths)
            ends[block] = worths
        relies_on = list(self.settings["relies_on"])
        if outside := int(((x < self.bounds[0]) | (x > self.bounds[1])).any(1).sum()):
            relies_on.append(f"extrapolation in {outside:,} state(s) beyond the range of training")
        settings = {**self.settings, "method": "amortised", "relies_on": relies_on}
        parts = (values, ends[:, 0], ends[:, 1], None)
        return explanation(subject, rows, *parts, settings, actual, self.check)

    def checked(
        self,
        population: Population,
        held_out: Int[Tensor, " row"],
        trained: Bool[Tensor, " state"],
        steps: int,
    ) -> "Explainer":
        """With its error against sampled values, on some of the population's `held_out` rows."""
        seed, shares = self.settings["seed"], population.rows.weights
        chances = torch.ones(len(held_out)) if shares is None else shares[held_out]
        generator = torch.Generator().manual_seed(seed)
        # A steady state lists each state once, so it is drawn from as play would.
        is_listed = population.rows.is_steady_state
        count = STATES_CHECKED if is_listed else min(STATES_CHECKED, int((chances > 0).sum()))
        drawn = torch.multinomial(chances, count, shares is not None, generator=generator)
        rows = held_out[drawn]
        asked = population.rows[rows]
        orders = None if len(population.live) <= CHEAP_PLAYERS else ORDERS
        truth = sampled_without_control(population, asked, orders, steps, seed + 2)
        noise = truth.values * 0 if truth.errors is None else truth.errors
        own = self.explain(population.subject, asked)
        found = (own.values - truth.values, truth.values, noise)
        return_error = float((own.full - truth.full).square().mean().sqrt())
        errors, zeros, noises = (each.square().flatten(1).mean(1) for each in found)
        check = HeldOutCheck(
            errors,
            zeros,
            noises,
            torch.arange(count) if is_listed else episodes_or_stretches(population.rows)[rows],
            1 - float(trained[population.state_of[rows]].float().mean()),
            tuple(truth.settings["relies_on"]),
            return_error if population.subject.kind == "outcome" else None,
        )
        return replace(self, check=check)

    def __repr__(self) -> str:
        about = (
            f"{self.settings['kind']} of {self.settings['agent']}, {len(self.features)} features"
        )
        return f"Explainer({about})\n{self.check!r}"
