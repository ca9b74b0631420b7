"""The outcome characteristic, learned by temporal differences, off-policy or on-policy.

The paper's networks take the present state x, the explained state e and a coalition. A coalition acts
only through the masked policy at e, so these take that policy in its place, with a flag for x = e.
Where states never repeat, e cannot come again and they leave it out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL, Generators
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.play import Player
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.experience import LONGEST_EPISODE, Leaps, NeverEndsError, Transitions, draw
from mechrl.shapley.learners import Layout
from mechrl.shapley.network import Adam, Perceptron
from mechrl.shapley.outcome import REMEDY
from mechrl.shapley.population import Population, distinct

Policies = Float[Tensor, "row action"]


class Masked(NamedTuple):
    """A masked policy, and the `tag` by which a network knows it.

    That is the policy itself, unless it is a single sample: each visit draws another, so there the
    tag is the coalition.
    """

    policy: Float[Tensor, "*row action"]
    tag: Float[Tensor, "*row tag"]


# Visited states, drawn afresh wherever the argument is -1, and a masked policy for each.
Masking = Callable[[Int[Tensor, " row"]], tuple[Int[Tensor, " row"], Masked]]

TARGET_RATE, SAME_ACTION = 0.1, 1e-4
# How often the explained state is the one at hand, and the next. Elsewhere little is at stake.
AT_HAND, NEXT = 0.5, 0.25


class OutcomeLearner(ABC):
    """States are numbered with the visited ones first, so that a number means the same in both."""

    def __init__(
        self,
        population: Population,
        played: Transitions,
        masking: Masking,
        width: int,
        generator: torch.Generator,
    ) -> None:
        self.masking, self.tag_size = masking, masking(torch.tensor([-1]))[1].tag.shape[1]
        self.subject, self.played, self.generator = population.subject, played, generator
        self.visited, self.revisits = (
            len(population),
            population.repeats and self.subject.choices > 0,
        )
        keys = torch.cat([population.keys, played.keys])
        first, place = distinct(keys)
        first, order = first.sort()
        self.state_of, self.keys = order.argsort()[place[self.visited :]], keys[first]
        x, features = self.subject.entries(self.keys), torch.arange(len(self.subject.features))
        self.layout = Layout.of(self.subject, x, features, width)
        self.encoded = self.layout.encoding(x)
        self.centre, self.scale = _units(played, self.subject.gamma)
        self.network = self.layout.network(*self._sizes(), self.subject, generator)
        self.target, self.optimiser = self.network.copy(), Adam(self.network)

    @abstractmethod
    def _sizes(self) -> tuple[int, int]: ...

    @abstractmethod
    def _worth(self, network: Perceptron, x: Tensor, e: Tensor, masked: Masked) -> Tensor:
        """The standardised return from x, for the policy that plays `masked` in e."""

    @abstractmethod
    def _estimate(self, picked: Tensor, x: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Masked]:
        """For some transitions, the estimate to improve, and the e and masked policy that it is for."""

    @cached_property
    def leaps(self) -> Leaps:
        return self.played.leaps(self._is_own(), self.subject.gamma)

    def _is_own(self) -> Bool[Tensor, " transition"]:
        """The steps that every explained policy is sure to take, so that a return may run through."""
        return torch.zeros_like(self.played.ended)

    @torch.no_grad()
    def __call__(
        self, states: Int[Tensor, " row"], masked: Masked
    ) -> Float[Tensor, "row coalition 1"]:
        each = states.repeat_interleave(masked.policy.shape[1])
        found = self._worth(self.target, each, each, Masked(*(x.flatten(0, 1) for x in masked)))
        return (self.centre + self.scale * found).view(len(states), -1, 1)

    def update(self, batch_size: int, rate: float) -> None:
        played, leaps = self.played, self.leaps
        picked = torch.randint(len(played.row), (batch_size,), generator=self.generator)
        x, after = self.state_of[played.row[picked]], self.state_of[leaps.after[picked]]
        estimate, e, masked = self._estimate(picked, x, after)
        with torch.no_grad():
            later = self._worth(self.target, after, e if self.revisits else e * 0 - 1, masked)
            later = (self.centre + self.scale * later) * leaps.discount[picked]
            wanted = (leaps.reward[picked] + later - self.centre) / self.scale
        self.optimiser.step(functional.mse_loss(estimate, wanted), rate)
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters, self.network.parameters, strict=True):
                slow.lerp_(fast, TARGET_RATE)


class OffPolicyOutcome(OutcomeLearner):
    """Q(x, a | e, masked policy), from any transitions: each serves every e and every coalition."""

    def __init__(
        self,
        population: Population,
        played: Transitions,
        masking: Masking,
        width: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__(population, played, masking, width, generator)
        self.policy = self.subject.quantity(self.subject.inputs_of(self.keys)).float()
        self.action_scale = played.action.float().reshape(len(played.row), -1).std(0) + 1e-8

    def _sizes(self) -> tuple[int, int]:
        columns, actions = len(self.layout.encoding), self.subject.width
        if not self.subject.choices:
            return columns, 1 + 2 * actions
        return 2 * columns + 1 + self.tag_size if self.revisits else columns, 1 + actions

    def _is_own(self) -> Bool[Tensor, " transition"]:
        if self.revisits:
            return super()._is_own()
        own, taken = (
            self.policy[self.state_of[self.played.row]],
            self._as_policy(self.played.action),
        )
        return (own - taken).abs().amax(1) < SAME_ACTION

    def _as_policy(self, action: Tensor) -> Policies:
        taken = functional.one_hot(action, self.subject.choices) if self.subject.choices else action
        return taken.float().view(len(action), -1)

    def _q(
        self, network: Perceptron, x: Tensor, e: Tensor, masked: Masked, now: Policies
    ) -> Tensor:
        """The return after acting by `now` in x."""
        inputs = [self.encoded[x]]
        if self.revisits:
            inputs += [self.encoded[e], (x == e)[:, None], masked.tag]
        found, change = network(torch.cat(inputs, dim=1)), now - self.policy[x]
        if not self.subject.choices:
            change = change / self.action_scale
            change = torch.cat([change, change.square() / 2], dim=1) / 2
        # A value and advantages, since the differences between actions are what is explained. Those
        # of a continuous action are quadratic about the agent's own.
        return found[:, 0] + (found[:, 1:] * change).sum(1)

    def _worth(self, network: Perceptron, x: Tensor, e: Tensor, masked: Masked) -> Tensor:
        return self._q(
            network, x, e, masked, masked.policy.where((x == e)[:, None], self.policy[x])
        )

    def _estimate(self, picked: Tensor, x: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Masked]:
        e, masked, action = x, Masked(*[self.policy[x]] * 2), self.played.action[picked]
        if self.revisits:
            chance = torch.rand(len(x), generator=self.generator)
            e = torch.where(chance < AT_HAND, x, after.where(chance < AT_HAND + NEXT, -1))
            e, masked = self.masking(e.where(e < self.visited, -1))
        return self._q(self.network, x, e, masked, self._as_policy(action)), e, masked


class OnPolicyOutcome(OutcomeLearner):
    """V(x | e, masked policy), from play with a new e and coalition at each step."""

    def __init__(
        self,
        population: Population,
        masking: Masking,
        steps: int,
        width: int,
        generator: torch.Generator,
    ) -> None:
        rollout = _masked_play(population, masking, steps, generator)
        played = Transitions.of(population.subject, rollout)
        super().__init__(population, played, masking, width, generator)
        e, self.tags, here = (rollout[name][played.row] for name in ("e", "tag", "here"))
        self.explained = self.state_of[self.played.row].where(here, e if self.revisits else -1)

    def _sizes(self) -> tuple[int, int]:
        return (1 + self.revisits) * len(self.layout.encoding) + 1 + 2 * self.tag_size, 1

    def _worth(self, network: Perceptron, x: Tensor, e: Tensor, masked: Masked) -> Tensor:
        here = (x == e)[:, None]
        inputs = [self.encoded[x], here, masked.tag * here, masked.tag * self.revisits]
        return network(torch.cat([*inputs, self.encoded[e]] if self.revisits else inputs, dim=1))[
            :, 0
        ]

    def _estimate(self, picked: Tensor, x: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Masked]:
        e, masked = self.explained[picked], Masked(*[self.tags[picked]] * 2)
        return self._worth(self.network, x, e, masked), e, masked


def _masked_play(
    population: Population, masking: Masking, steps: int, generator: torch.Generator
) -> Rollout:
    """Each step's explained state `e`, its masked policy's `tag`, and whether the agent was `here`."""
    subject, ticks, started = population.subject, [], 0
    number = {key.tobytes(): state for state, key in enumerate((population.keys + 0.0).numpy())}
    tags: dict[str, Tensor] = {}
    example = subject.agent.network.example.obs

    def act(output: Output, generators: Generators) -> Tensor:
        cache = output.cache or {}
        obs = tree.map_named(lambda name, _: cache[name], "obs", example)
        mask = output.scores > ILLEGAL if subject.masked and output.scores is not None else None
        keys = subject.read(Inputs(obs, mask=mask)).keys + 0.0
        states = torch.tensor([number.get(key.tobytes(), -1) for key in keys.numpy()])
        at_hand = torch.rand(len(keys), generator=generator) < AT_HAND
        e, masked = masking(states.where(at_hand, -1))
        # A state that will not come again may borrow another's masked policy, since that is an input.
        here = e == states if population.repeats and subject.choices else at_hand
        policy = subject.restrict(masked.policy, keys).where(here[:, None], masked.policy)
        tags.update(e=e, tag=policy if subject.masked else masked.tag, here=here)
        policy = policy.double().where(here[:, None], subject.quantity_of(output))
        return draw(subject, policy, generators)

    with EnvPool(subject.agent, subject.env, None) as pool:
        sites = list(tree.named_leaves("obs", example))
        player = Player(subject.agent, pool, generator.initial_seed() + 1, act, sites)
        while steps > 0:
            while player.has_room:
                player.start(started := started + 1)
            tick = player.advance(list(player.running))
            given = tick.inputs
            columns = {"obs": given.obs, "mask": given.mask, "step": given.step}
            ending = {"rewards": tick.rewards, "terminated": tick.terminated}
            columns |= tree.map_leaves(torch.from_numpy, ending)
            ticks.append({"activations": dict(tags), "episode": given.episode} | columns)
            ticks[-1]["actions"], steps = tick.actions, steps - len(tick.episodes)
            for episode in tick.episodes:
                if episode.ended or episode.step == LONGEST_EPISODE:
                    player.stop(episode)
    joined = tree.concatenate(ticks)
    return Rollout.from_tensors(**{name: x for name, x in joined.items() if x is not None})


def _units(played: Transitions, gamma: float) -> tuple[float, float]:
    """A rough centre and spread of the returns."""
    ending = float(played.ended.float().mean())
    if gamma == 1 and not ending:
        raise NeverEndsError(f"No episode ended in {len(played.row):,} steps of play. {REMEDY}")
    horizon = 1 / (1 - gamma * (1 - ending))
    centre = horizon * float(played.reward.mean())
    return centre, horizon**0.5 * float(played.reward.std(correction=0)) + 0.1 * abs(centre) + 1e-8
