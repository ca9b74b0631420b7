"""An explainer that trains beside a Stable-Baselines3 agent."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from mechrl.adapters import sb3
from mechrl.core import tree
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Inputs
from mechrl.shapley import importance
from mechrl.shapley.direct import STEPS, visited
from mechrl.shapley.explainer import Explainer
from mechrl.shapley.features import FeatureSource
from mechrl.shapley.learners import CharacteristicLearner, Layout, ShapleyLearner
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Kind, Subject

# The agent is asked about at least this many states after each of its updates, for their mean.
FEWEST_ASKED = 512
# How quickly the networks' units follow a value estimate that grows.
RESCALING = 0.02


class Tracker(BaseCallback):
    """A callback for `model.learn`, which keeps an explainer up to date and leaves training as it is.

    `kind` is "behaviour" or "prediction". Each of the explainer's two networks gets `ratio`
    updates, which may be a fraction, for each of the agent's as SB3 counts those: gradient steps,
    or epochs for PPO. The latest `window` steps stand for the steady state, with the paper's
    importance `weights` and `clip` as in `fit`. `act` and `epsilon` are the policy to explain: by
    default the one that explores, as it is now.
    """

    def __init__(
        self,
        kind: Kind = "behaviour",
        ratio: float = 10,
        *,
        features: FeatureSource = None,
        window: int = 2000,
        weights: str = "none",
        clip: float = importance.CLIP,
        act: str | None = None,
        epsilon: float | None = None,
        batch_size: int = 64,
        width: int = 64,
        learning_rate: float = 2e-3,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if kind == "outcome":
            raise ValueError(
                "Outcomes need play of their own. Use mechrl.shapley.fit at checkpoints."
            )
        if not (ratio > 0 and learning_rate > 0):
            raise ValueError(
                f"ratio and learning_rate must be above 0, but got {ratio} and {learning_rate}."
            )
        require_positive(window=window, batch_size=batch_size, width=width)
        importance.require_weighting(weights, ("none", "plain", "normalised", "clipped"))
        self.kind, self.ratio, self.features, self.window = kind, ratio, features, window
        self.weights, self.clip, self.act, self.epsilon = weights, clip, act, epsilon
        self.batch_size, self.width, self.rate, self.seed = batch_size, width, learning_rate, seed
        self.updates, self._stored, self._owed = 0, 0, 0.0
        self._generator = torch.Generator().manual_seed(seed)

    def _init_callback(self) -> None:
        self._seen = self.model._n_updates
        if self._stored:  # A second call of learn() goes on from the first.
            return
        agent = sb3.wrap(self.model, vecnormalize=False)
        if agent.recurrent or agent.actions.masked:
            raise NotApplicableError("A Tracker follows agents without memory or action masks.")
        explores = "greedy" if agent.run(agent.network.example).logits is None else "sample"
        options: dict[str, Any] = {"act": self.act or explores, "features": self.features}
        self._subject = Subject.of(agent, None, self.kind, **options)
        if self.weights != "none":
            self._explorer = importance.policy_of(replace(self._subject, act=explores))
        self._x = torch.zeros(self.window, len(self._subject.features.owner))
        self._actions = torch.zeros(self.window, dtype=torch.long)
        self._logged = torch.ones(self.window, dtype=torch.double)

    def _on_step(self) -> bool:
        # SB3 has not yet replaced the observation on which this step's actions were chosen.
        obs, normaliser = self.model._last_obs, self.model.get_vec_normalize_env()
        raw = obs if normaliser is None else normaliser.unnormalize_obs(obs)  # type: ignore[arg-type]
        x = self._subject.read(raw).keys
        places = torch.arange(self._stored, self._stored + len(x)) % self.window
        self._x[places], self._stored = x, self._stored + len(x)
        if self.weights != "none":
            self._actions[places] = actions = (
                torch.as_tensor(self.locals["actions"]).long().flatten()
            )
            own = importance.chance_of(actions, self._explorer.quantity(Inputs(obs)))
            random = 1.0 if self._is_warming_up(len(x)) else self._exploration
            self._logged[places] = (1 - random) * own + random / self._explorer.choices
        return True

    def _is_warming_up(self, envs: int) -> bool:
        model = self.model
        return (
            isinstance(model, OffPolicyAlgorithm)
            and self.num_timesteps - envs < model.learning_starts
        )

    @property
    def _exploration(self) -> float:
        return getattr(self.model, "exploration_rate", 0.0)

    @property
    def _epsilon(self) -> float:
        return self._exploration if self.epsilon is None else self.epsilon

    def _on_rollout_start(self) -> None:
        self._owed += self.ratio * (self.model._n_updates - self._seen)
        self._seen, count = self.model._n_updates, int(self._owed)
        if count:
            with torch.enable_grad():
                self._train(count)
            self.updates, self._owed = self.updates + count, self._owed - count

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _train(self, count: int) -> None:
        x, quantity, ratios = self._ask(max(count * self.batch_size, FEWEST_ASKED))
        shares = importance.batch_weights(ratios, self.weights, self.clip)
        mean = shares @ quantity / shares.sum().clamp_min(1e-30)
        ends = torch.stack([quantity, mean.expand_as(quantity)], dim=1)
        if not self.updates:
            self._begin()
        share = 1 - (1 - RESCALING) ** count if self.updates else 1.0
        if not self._subject.choices:  # Probabilities have a unit of their own.
            self._characteristic.rescale(quantity, share)
            self._values.rescale(ends, share)
        batches = torch.randint(len(x), (2, count, self.batch_size), generator=self._generator)
        for rows in batches[0]:
            weights = importance.batch_weights(ratios[rows], self.weights, self.clip)
            self._characteristic.update(x[rows], quantity[rows], weights, self.rate)
        for rows in batches[1]:
            worths = partial(self._characteristic, x[rows])
            self._values.update(x[rows], ends[rows], worths, self.rate)

    def _begin(self) -> None:
        subject, every = self._subject, torch.arange(len(self._subject.features))
        layout = Layout.of(subject, self._x[: self._stored], every, self.width)
        self._characteristic = CharacteristicLearner(subject, layout, self._generator)
        self._values = ShapleyLearner(subject, layout, self._generator)

    def _ask(self, count: int) -> tuple[Tensor, Float[Tensor, "row value"], Float[Tensor, " row"]]:
        """Some stored states, with the agent's present quantity and importance ratio in each."""
        rows = torch.randperm(min(self._stored, self.window), generator=self._generator)[:count]
        subject, x = replace(self._subject, epsilon=self._epsilon), self._x[rows]
        obs, normaliser = subject.inputs_of(x).obs, self.model.get_vec_normalize_env()
        if normaliser is not None:
            obs = normaliser.normalize_obs(tree.map_leaves(lambda leaf: leaf.cpu().numpy(), obs))
        ratios = torch.ones(len(x))
        if self.weights != "none":
            policy = importance.policy_of(subject).quantity(Inputs(obs))
            ratios = importance.chance_of(self._actions[rows], policy) / self._logged[rows]
        return x, subject.quantity(Inputs(obs)).float(), ratios.float()

    def explainer(self, states: Any = None) -> Explainer:
        """The explainer as it is now, checked on `states`: fresh play of the agent as it is now.

        None solves the steady state from the environment's model. Call the result with
        `mechrl.wrap(model)`.
        """
        if not self.updates:
            raise ValueError("The agent has not been updated yet, so neither has its explainer.")
        subject = replace(self._subject, agent=sb3.wrap(self.model), epsilon=self._epsilon)
        population = Population.of(subject, visited(subject, states))
        stored = min(self._stored, self.window)
        relies_on = [f"a network that followed training, on its last {stored:,} steps"]
        settings = {"ratio": self.ratio, "updates": self.updates, "weights": self.weights}
        explainer = Explainer.of(
            self._values.model, population, settings | {"relies_on": relies_on, "seed": self.seed}
        )
        is_trained = torch.isin(torch.arange(len(population)), population.locate(self._x[:stored]))
        return explainer.checked(population, torch.arange(len(population.rows)), is_trained, STEPS)
