"""Quantities to explain: functions from an Output to one number per row.

Any `fn(output)` or `fn(output, context)` is a target. Engines repeat and skip rows, so a target
must treat all rows alike or look them up through `context.rows`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL, advantages
from mechrl.core.direction import Direction
from mechrl.core.inputs import Context, wants_second_argument
from mechrl.core.output import Output
from mechrl.core.sites import Site, as_site

PerRow: TypeAlias = Float[Tensor, " batch"]
Target: TypeAlias = Callable[[Output], Tensor] | Callable[[Output, Context], Tensor]


def chosen_action(output: Output, context: Context) -> PerRow:
    """How strongly the agent still prefers the action that it takes without the intervention.

    That is its log-probability or Q-value, or for a continuous action the component along it.
    """
    chosen = _need(context.baseline.action, "an action")
    if output.scores is None:
        return _along(_need(output.action, "an action"), chosen)
    scores = output.scores if output.logits is None else _log_probabilities(output.logits)
    return _total(scores.gather(-1, chosen.long().unsqueeze(-1)))


def preference(output: Output, context: Context) -> PerRow:
    """`chosen_action`, but a Q-value is taken less the legal actions' mean.

    So a part that moves all Q-values alike, and no decision, has no effect on it.
    """
    if output.q is not None:
        output = replace(output, q=advantages(output.q, output.q > ILLEGAL))
    return chosen_action(output, context)


def toward(other: Output) -> Target:
    """Preference for the action in `other`, row by row, over the one taken without intervention.

    That is a difference of logits or Q-values, or for a continuous action the distance moved along
    the line between the two. Where both take the same action, it is the difference between the two
    actions whose scores `other` raises and lowers most.
    """

    def action_gap(output: Output, context: Context) -> PerRow:
        source, usual = other[context.rows], context.baseline
        if output.scores is not None:
            pair = output.scores.gather(-1, _contrasting_actions(source, usual))
            return _total(pair[..., 0] - pair[..., 1])
        heading = _need(source.action, "an action") - _need(usual.action, "an action")
        return _along(_need(output.action, "an action"), heading)

    return action_gap


def _contrasting_actions(source: Output, usual: Output) -> Tensor:
    theirs, ours = (_need(each.scores, "logits or Q-values") for each in (source, usual))
    legal, change = (theirs > ILLEGAL) & (ours > ILLEGAL), theirs - ours
    most_changed = [
        change.where(legal, -torch.inf).argmax(-1),
        change.where(legal, torch.inf).argmin(-1),
    ]
    chosen = torch.stack([theirs.argmax(-1), ours.argmax(-1)], dim=-1)
    differ = (chosen[..., :1] != chosen[..., 1:]) & legal.gather(-1, chosen).all(-1, keepdim=True)
    return chosen.where(differ, torch.stack(most_changed, dim=-1))


def action(index: int) -> Target:
    """One action's log-probability, or its Q-value less the mean, or one part of a continuous one."""

    def action(output: Output) -> PerRow:
        count = _need(output.action if output.scores is None else output.scores, "an action")[
            0
        ].numel()
        if not -count <= index < count:
            raise ValueError(f"The agent has {count} action(s), so there is none numbered {index}.")
        if output.logits is not None:
            return _log_probabilities(output.logits)[:, index]
        if output.q is not None:
            return advantages(output.q, output.q > ILLEGAL)[:, index]
        return _need(output.action, "an action").flatten(1)[:, index]

    return action


def logit_gap(output: Output, context: Context) -> PerRow:
    """The lead of the unedited agent's best action over its second best. Zero if it has no other."""
    best = _need(context.baseline.scores, "logits or Q-values").topk(2, dim=-1)
    pair = _need(output.scores, "logits or Q-values").gather(-1, best.indices)
    return _total((pair[..., 0] - pair[..., 1]) * (best.values[..., 1] > ILLEGAL))


def value(output: Output) -> PerRow:
    """The critic's estimate, or the best Q-value of an agent that has no critic."""
    if output.value is None and output.q is not None:
        return output.q.amax(-1)
    return _need(output.value, "a value or Q-values")


def q(action: int) -> Target:
    """One action's Q-value."""
    return lambda output: _need(output.q, "Q-values")[:, action]


def kl(output: Output, context: Context) -> PerRow:
    """KL(unedited policy || this policy), in nats."""
    before = context.baseline
    if output.logits is None:
        return _total(torch.distributions.kl_divergence(_gaussian(before), _gaussian(output)))
    was, now = _need(before.logits, "logits").log_softmax(-1), output.logits.log_softmax(-1)
    return _total(torch.where(was.exp() > 0, was.exp() * (was - now), 0.0))


def entropy(output: Output) -> PerRow:
    """The policy's entropy in nats; for a continuous policy, that of its Gaussian."""
    if output.logits is None:
        return _total(_gaussian(output).entropy())
    return _total(torch.special.entr(output.logits.softmax(-1)))


@dataclass(frozen=True, eq=False)
class SiteTarget:
    """A target that reads a site. Engines see `site` and put it in the output's cache."""

    site: str
    read: Callable[[Tensor], Tensor]

    def __call__(self, output: Output) -> PerRow:
        if output.cache is None or self.site not in output.cache:
            raise ValueError(f"This target reads {self.site!r}. Use run_with_cache to get it.")
        return self.read(output.cache[self.site])


def unit(site: str | Site, index: Any = None) -> SiteTarget:
    """One unit's activation, or the mean over a channel or any other part of a site."""
    part = as_site(site) if index is None else as_site(site)[index]
    return SiteTarget(part.name, lambda x: part.select(x).reshape(len(x), -1).float().mean(1))


def direction(along: Direction) -> SiteTarget:
    """The activations' coordinate along a direction, or their length within a subspace."""

    def read(rows: Tensor) -> PerRow:
        coordinates = along.coordinates(rows)
        return coordinates[:, 0] if len(along.basis) == 1 else coordinates.norm(dim=1)

    return SiteTarget(along.site, read)


def sites_read_by(target: Target | None) -> tuple[str, ...]:
    return (target.site,) if isinstance(target, SiteTarget) else ()


def checked(target: Callable[..., Tensor]) -> Callable[[Output, Context], PerRow]:
    """`target` as a function of both arguments that is sure to return one number per row."""
    if not callable(target):
        raise TypeError(
            f"A target is a function, such as mechrl.targets.value, but got {target!r}."
        )
    wants_context = wants_second_argument(target)

    def measure(output: Output, context: Context) -> PerRow:
        values = target(output, context) if wants_context else target(output)
        batch = len(context.rows)
        if not isinstance(values, Tensor) or values.shape not in ((batch,), (batch, 1)):
            got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise ValueError(
                f"A target must return one number per row, shape ({batch},), but returned {got}."
            )
        return values.reshape(batch).to(torch.promote_types(values.dtype, torch.float))

    return measure


def _log_probabilities(logits: Tensor) -> Tensor:
    """In float32 a confident action's chance rounds to 1, and its own logit's gradient to 0."""
    return logits.double().log_softmax(-1).to(logits.dtype)


def _along(action: Tensor, heading: Tensor) -> PerRow:
    unit_heading = torch.nn.functional.normalize(heading.reshape(len(heading), -1).float(), dim=1)
    return _total(action.reshape(unit_heading.shape) * unit_heading)


def _gaussian(output: Output) -> torch.distributions.Normal:
    mean = output.action if output.mean is None else output.mean
    needed = "logits, or a mean and a std"
    return torch.distributions.Normal(_need(mean, needed), _need(output.std, needed))


def _total(values: Tensor) -> PerRow:
    """The sum over the parts of a multi-part action."""
    return values.reshape(len(values), -1).sum(1)


def _need(part: Tensor | None, what: str) -> Tensor:
    if part is None:
        raise ValueError(f"This target needs {what}, which the agent does not return.")
    return part
