"""From a network's output to actions: masks, the greedy choice and seeded sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Shaped
from torch import Tensor
from torch.nn import functional

from mechrl.core.output import Output

# Finite, so that a difference or a KL divergence over masked actions is zero and never NaN.
ILLEGAL = -1e8

Generators: TypeAlias = Sequence[np.random.Generator]
Act: TypeAlias = Literal["greedy", "sample"] | Callable[..., Any]


@dataclass(frozen=True)
class Actions:
    """How an agent's output becomes an action.

    Multi-discrete and multi-binary logits are laid out as [batch, part, choice], so that a softmax
    or argmax over the last axis is right for every discrete space.
    """

    space: spaces.Space[Any] | None = None
    squash: Callable[[Tensor], Tensor] | None = None
    masked: bool = False

    def complete(self, output: Output, mask: Bool[Tensor, "batch choice"] | None) -> Output:
        """Lay out and mask the scores, and add the greedy action."""
        logits, q = self._arrange(output.logits, mask), self._arrange(output.q, mask)
        scores, action = q if logits is None else logits, output.action
        if scores is not None and (action is None or mask is not None):
            action = scores.argmax(-1)
        elif action is None and output.mean is not None:
            action = self._executable(output.mean)
        return output.with_parts(logits=logits, q=q, action=action)

    def sample(self, output: Output, generators: Generators) -> Shaped[Tensor, "batch *parts"]:
        """Draw each row from its own generator, so that the batch does not affect the draw."""
        if output.logits is not None:
            shape = output.logits.shape[1:]
            noise = np.stack([generator.gumbel(size=shape) for generator in generators])
            return (output.logits.cpu() + torch.from_numpy(noise)).argmax(-1)
        mean = output.action if output.mean is None else output.mean
        if mean is None or output.std is None:
            raise ValueError(
                "act='sample' needs logits, or a mean and a std, and this agent returns neither. "
                "Use act='greedy' or act=mechrl.epsilon_greedy(0.05)."
            )
        noise = np.stack([generator.standard_normal(mean.shape[1:]) for generator in generators])
        return self._executable(mean + output.std * torch.from_numpy(noise).to(mean))

    def _executable(self, raw: Float[Tensor, "batch *parts"]) -> Float[Tensor, "batch *parts"]:
        if self.squash is not None:
            return self.squash(raw)
        if isinstance(self.space, spaces.Box):
            low, high = (raw.new_tensor(bound) for bound in (self.space.low, self.space.high))
            return raw.reshape(-1, *self.space.shape).clamp(low, high)
        return raw

    def _arrange(self, scores: Tensor | None, mask: Tensor | None) -> Tensor | None:
        if scores is None:
            return None
        if isinstance(self.space, spaces.MultiBinary) and scores[0].numel() == np.prod(
            self.space.n
        ):
            scores = torch.stack([torch.zeros_like(scores), scores], dim=-1)
        scores = self.by_part(scores, padding=ILLEGAL)
        if mask is None:
            return scores
        legal = self.by_part(mask, padding=False)
        if legal.shape != scores.shape:
            raise ValueError(
                f"The action mask has shape {tuple(mask.shape)}, which does not fit the agent's "
                f"action scores of shape {tuple(scores.shape)}."
            )
        if not legal.any(-1).all():
            raise ValueError("An action mask leaves no legal action. Each row needs at least one.")
        return scores.masked_fill(~legal, ILLEGAL)

    def by_part(self, flat: Tensor, padding: float) -> Tensor:
        if isinstance(self.space, spaces.MultiBinary):
            return flat.reshape(len(flat), *self.space.shape, 2)
        if not isinstance(self.space, spaces.MultiDiscrete) or flat.ndim > 2:
            return flat
        sizes = self.space.nvec.ravel().tolist()
        if flat.shape[1] != sum(sizes):
            raise ValueError(f"{self.space} has {sum(sizes)} choices, but got {flat.shape[1]}.")
        parts = flat.split(sizes, dim=1)
        padded = [functional.pad(p, (0, max(sizes) - p.shape[1]), value=padding) for p in parts]
        return torch.stack(padded, dim=1).unflatten(1, self.space.shape)


def advantages(q: Tensor, legal: Bool[Tensor, "*batch action"]) -> Float[Tensor, "*batch action"]:
    """Q-values less their mean over the legal actions, which is the state's worth and no choice."""
    return q - q.where(legal, 0.0).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True)


def epsilon_greedy(epsilon: float) -> Callable[[Output, Generators], Tensor]:
    """An `act=` that takes a uniformly random legal action with probability `epsilon`."""
    if not 0 <= epsilon <= 1:
        raise ValueError(f"epsilon is a probability, but got {epsilon}.")

    def act(output: Output, generators: Generators) -> Tensor:
        if output.scores is None or output.action is None:
            raise ValueError("epsilon_greedy needs an agent with discrete actions.")
        uniform = Output(logits=torch.where(output.scores > ILLEGAL, 0.0, ILLEGAL))
        random_action = Actions().sample(uniform, generators)
        explores = torch.tensor([generator.random() < epsilon for generator in generators])
        action = output.action.cpu().clone()
        action[explores] = random_action[explores]
        return action

    return act
