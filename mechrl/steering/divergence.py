"""How far an edit moves a policy: the KL divergence, or what stands in for it."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL, Act
from mechrl.core.agent import Agent
from mechrl.core.output import Output
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.recording import record

STEPS_FOR_TEMPERATURE = 256


@dataclass(frozen=True)
class Divergence:
    """KL(original || edited) for each row, in nats.

    Q-values have no scale of their own, so they become a softmax whose `temperature` is the best
    action's mean lead. A deterministic continuous action becomes a Gaussian of standard deviation 1.
    """

    description: str
    temperature: float = 1.0

    @classmethod
    def of(cls, typical: Output) -> Self:
        if typical.logits is not None:
            return cls("between the policies")
        if typical.q is not None:
            best, second = typical.q.topk(2, dim=-1).values.unbind(-1)
            temperature = float((best - second)[second > ILLEGAL].mean().nan_to_num()) or 1.0
            return cls(f"between softmaxes of Q / {temperature:.3g}", temperature)
        if typical.std is not None:
            return cls("between the Gaussians, before clipping or squashing")
        if typical.action is not None and not typical.action.is_floating_point():
            return cls("replaced by the share of actions that change")
        return cls("replaced by half the squared change in the action")

    @classmethod
    def in_play(
        cls, agent: Agent, env: EnvSource, seed: int, max_steps: int | None, act: Act | None
    ) -> Self:
        """Only an agent with Q-values has to play a little first, to find its temperature."""
        typical = agent(agent.network.example)
        if typical.logits is None and typical.q is not None:
            steps = STEPS_FOR_TEMPERATURE
            typical = record(
                agent, env, steps, sites=[], seed=seed, max_steps=max_steps, act=act, progress=False
            ).outputs
        return cls.of(typical)

    def __call__(self, original: Output, edited: Output) -> Float[Tensor, " batch"]:
        terms = self._terms(original, edited)
        return terms.reshape(len(terms), -1).sum(1)

    def _terms(self, original: Output, edited: Output) -> Tensor:
        if original.scores is not None and edited.scores is not None:
            was, now = (
                (x.double().nan_to_num(torch.nan, neginf=ILLEGAL) / self.temperature).log_softmax(
                    -1
                )
                for x in (original.scores, edited.scores)
            )
            return was.exp() * (was - now)
        before, after = (x.action if x.mean is None else x.mean for x in (original, edited))
        if before is None or after is None:
            raise ValueError("The agent returns no action, logits or Q-values to compare.")
        if original.std is not None and edited.std is not None:
            was_normal, now_normal = (
                torch.distributions.Normal(mean.double(), std.double(), validate_args=False)
                for mean, std in ((before, original.std), (after, edited.std))
            )
            return torch.distributions.kl_divergence(was_normal, now_normal)
        if not before.is_floating_point():
            return (before != after).reshape(len(before), -1).any(1).double()
        return (after.double() - before.double()).square() / 2
