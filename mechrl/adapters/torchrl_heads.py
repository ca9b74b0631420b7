"""The last stage of a TorchRL actor, which turns scores or a distribution into an action."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from jaxtyping import Float
from tensordict import unravel_key
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from torch import Tensor, distributions
from torchrl import modules as rl

from mechrl.core.actions import ILLEGAL
from mechrl.core.output import Output, read_output

Key: TypeAlias = tuple[str, ...]
Stage: TypeAlias = Any  # A TensorDictModuleBase that is not a sequence of others.

# Other categoricals, such as Ordinal, make their logits out of the ones that they are given.
PLAIN_CATEGORICALS = (
    *(distributions.Categorical, distributions.OneHotCategorical, rl.OneHotCategorical),
    *(rl.MaskedCategorical, rl.MaskedOneHotCategorical),
)


def find_head(stages: Sequence[Stage]) -> Stage | None:
    """The stage that turns scores or a distribution into the action, if it has the last word."""
    heads = [s for s in stages if isinstance(s, ProbabilisticTensorDictModule | rl.QValueModule)]
    if not heads:
        return None
    if getattr(heads[-1], "distribution_class", None) is CompositeDistribution:
        raise unrecognised("draws several actions from a CompositeDistribution")
    later = stages[stages.index(heads[-1]) + 1 :]
    return None if any(heads[-1].out_keys[0] in stage.out_keys for stage in later) else heads[-1]


def reads_scores(head: Stage) -> bool:
    if isinstance(head, rl.QValueModule):
        return True
    return head.distribution_class in PLAIN_CATEGORICALS and "indices" not in head.dist_keys


def read_head(head: Stage, data: Any) -> Output:
    if not reads_scores(head):
        return _read_distribution(head, head.get_dist(data), data.get(head.out_keys[0], None))
    given = data[score_key(head)]
    if isinstance(head, rl.DistributionalQValueModule):
        scores = Output(q=(given.exp() * head.support.to(given)[:, None]).sum(-2))
    elif isinstance(head, rl.QValueModule):
        scores = Output(q=given)
    else:
        scores = read_output(given, ["probs" if "probs" in head.dist_keys else "logits"])
    if (mask := mask_key(head)) is None:
        return scores
    return scores.map(lambda part: part.masked_fill(~data[mask], ILLEGAL))


def _read_distribution(head: Stage, policy: Any, action: Any) -> Output:
    if _squash(head) is not None:
        return Output(action=action, mean=policy.root_dist.loc, std=policy.root_dist.scale)
    if type(policy) in (distributions.Normal, rl.IndependentNormal):
        return replace(read_output(policy, None), action=action)
    if isinstance(policy, rl.Ordinal | rl.OneHotOrdinal):
        return Output(logits=policy.logits)
    return Output(action=action)  # No Gaussian describes it, so it cannot be sampled.


def action_options(head: Stage | None) -> dict[str, Any]:
    if isinstance(head, rl.QValueModule) and head.action_space == "mult_one_hot":
        return {"action_space": spaces.MultiDiscrete(head.var_nums)}
    return {"squash": _squash(head)}


def _squash(head: Stage | None) -> partial[Tensor] | None:
    """TanhNormal's map from a draw to an action, where its bounds are fixed."""
    if getattr(head, "distribution_class", None) is not rl.TanhNormal or head is None:
        return None
    bounds = head.distribution_kwargs
    fixed = not {"low", "high"} & set(head.dist_keys)
    return partial(_bounded, bounds.get("low", -1.0), bounds.get("high", 1.0)) if fixed else None


def _bounded(low: Any, high: Any, draw: Float[Tensor, "batch *parts"]) -> Tensor:
    low, high = (torch.as_tensor(bound).to(draw) for bound in (low, high))
    return draw.tanh() * (high - low) / 2 + (high + low) / 2


def _parameter_keys(head: Stage | None) -> dict[str, Key]:
    if isinstance(head, rl.QValueModule):
        return dict(zip(("logits", "mask"), as_keys(head.in_keys), strict=False))
    if head is None:
        return {}
    return dict(
        zip((key[-1] for key in as_keys(head.dist_keys)), as_keys(head.in_keys), strict=True)
    )


def score_key(head: Stage) -> Key:
    keys = _parameter_keys(head)
    return keys.get("logits") or keys["probs"]


def mask_key(head: Stage | None) -> Key | None:
    return _parameter_keys(head).get("mask")


def as_keys(keys: Sequence[Any]) -> list[Key]:
    return [(key,) if isinstance(key, str) else key for key in map(unravel_key, keys)]


def unrecognised(fault: str) -> TypeError:
    return TypeError(
        f"The TorchRL module {fault}. Wrap the network inside it, and say how to call that with "
        "step= and outputs=."
    )
