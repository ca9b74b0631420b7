"""Layer-wise relevance propagation for an agent: to its input, to a site, and through a concept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import run_rows
from mechrl.engine.relevance import Propagated, Rules, propagate
from mechrl.engine.relevance.layers import Attention, RuleName, identity
from mechrl.saliency.continuous import continuous_parts
from mechrl.saliency.question import Points, Question, as_float, require_room
from mechrl.saliency.result import Saliency

if TYPE_CHECKING:
    import pandas as pd


class RuleOptions(TypedDict, total=False):
    """The options of `lrp` that choose its rules."""

    rule: RuleName | Mapping[str, RuleName]
    epsilon: float
    gamma: float
    attention: Attention
    box: tuple[Any, Any] | None


def chosen_lead(output: Output, context: Context) -> Float[Tensor, " batch"]:
    """The chosen action's logit or Q-value, less the mean over legal actions.

    Unlike a log-probability it is linear in the last layer, and does not vanish when the agent is
    sure. For a continuous action it is `chosen_action`.
    """
    scores, action = output.scores, context.baseline.action
    if scores is None or action is None:
        return targets.chosen_action(output, context)
    legal = scores > ILLEGAL
    mean = scores.where(legal, 0.0).sum(-1) / legal.sum(-1)
    lead = scores.gather(-1, action.long().unsqueeze(-1)).squeeze(-1) - mean
    return lead.reshape(len(lead), -1).sum(1)


@dataclass(frozen=True, eq=False, repr=False)
class Relevance(Saliency):
    """A `Saliency` with an account of the rest: `explained` is `total + absorbed + leaked`.

    `leaked` is what softmaxes did not pass on, as AttnLRP's rule for them does by design.
    """

    leaked: Float[Tensor, " batch"] = field(kw_only=True)

    @property
    def absorbed(self) -> Float[Tensor, " batch"]:
        """What biases, other constants and epsilon kept; at a hidden site, also what went around it."""
        assert self.explained is not None
        return self.explained - self.total - self.leaked

    def to_frame(self) -> "pd.DataFrame":
        """One line per row: the target, and how much of it arrived, was absorbed and leaked."""
        return super().to_frame().assign(absorbed=self.absorbed.numpy(), leaked=self.leaked.numpy())


def lrp(
    agent: Agent,
    obs: Any,
    *,
    target: Target = chosen_lead,
    state: Tree = None,
    site: str | None = None,
    rule: RuleName | Mapping[str, RuleName] = "epsilon",
    epsilon: float = 0.0,
    gamma: float = 0.25,
    attention: Attention = "attnlrp",
    box: tuple[Any, Any] | None = None,
) -> Relevance:
    """Share the target out among the observation and the state, layer by layer (Bach et al. 2015).

    Gates get no relevance, so neither does an input that only opens or closes them.

    `rule` is for layers with weights: "epsilon", "gamma", "z+", or "composite", which is gamma in
    convolutions and epsilon elsewhere. A dict names modules, and the rest use epsilon. `epsilon`
    damps units whose activation is about that small; with 0, a ReLU network's relevance is its
    gradient times its input. `gamma` is how much more a contribution counts if it has the sign of
    its sum. `box`, the observation's lowest and highest values, gives the first layer the box rule.

    With `attention="attnlrp"` relevance also follows what steers attention, and leaks. "cp-lrp"
    conserves it. `site` is a hidden site to stop at.
    """
    question = Question(agent, obs, state, target)
    rules = RuleOptions(rule=rule, epsilon=epsilon, gamma=gamma, attention=attention, box=box)
    return relevance_at(question, "lrp", site, **rules)


def relevance_at(
    question: Question, method: str, site: str | None, **options: Unpack[RuleOptions]
) -> Relevance:
    """Relevance at the input or at `site`, as a result."""
    sites = [] if site is None else [question.agent.sites.info(site).name]
    size = 8 * len(question) * sum(question.agent.sites[name].numel() for name in sites)
    require_room(size, f"A result at {site!r}")
    blocks = []
    for at, block in propagate_blocks(question, sites, **options):
        found = {x: at[x] * block.multipliers[x] for x in sites if x not in question.leaves}
        blocks.append((found or block.relevance, block.value, block.leaked))
    found, question.value, leaked = blocks[0] if len(blocks) == 1 else tree.concatenate(blocks)
    settings: dict[str, Any] = {**options, "box": options.get("box") is not None}
    plain = question.result(method, found, explained=question.value, **settings)
    parts = {part.name: getattr(plain, part.name) for part in fields(plain)}
    return Relevance(**parts, leaked=leaked.cpu())


def propagate_blocks(
    question: Question,
    sites: Sequence[str] = (),
    *,
    rule: RuleName | Mapping[str, RuleName] = "epsilon",
    box: tuple[Any, Any] | None = None,
    **options: Any,
) -> Iterator[tuple[Points, Propagated]]:
    """For each block of rows, the activations at `sites`, and what propagation found."""
    agent = question.agent
    by_layer = rule if isinstance(rule, Mapping) else {}
    named = _weights_by_layer(agent, by_layer)
    by_weight = {weight: by_layer[name] for name in named for weight in named[name]}
    rules = Rules("epsilon" if isinstance(rule, Mapping) else rule, by_weight=by_weight, **options)
    if rules.gamma != Rules.gamma and {"gamma", "composite"}.isdisjoint(
        [rules.rule, *by_weight.values()]
    ):
        raise ValueError('gamma= has no effect under this rule. Add rule="gamma" or "composite".')
    names, hidden = _sources(question, sites)
    bounds = None if box is None else _bounds(question, names, box)
    for span in question.spans():
        rows = question.rows[span]
        points = {name: as_float(question.leaves[name][span]) for name in names}
        zeros = {x: torch.zeros(len(rows), *agent.sites[x], device=agent.device) for x in hidden}
        ends = bounds and tuple(points | tree.take(bound, rows) for bound in bounds)
        seen: dict[str, Tensor] = {}
        run = partial(_target, question, rows, seen)
        block = propagate(run, points, rules, offsets=zeros, box=ends)  # type: ignore[arg-type]
        for name in named:
            if block.weights_met.isdisjoint(named[name]):
                raise ValueError(f"rule= names {name!r}, which has no weights that a rule meets.")
        # An input has its relevance and no multipliers, so it is given as that relevance times ones.
        multipliers = block.multipliers | {x: block.relevance[x] for x in sites if x in names}
        seen |= {x: torch.ones_like(points[x]) for x in sites if x in names}
        for site in sites:
            if not multipliers[site].sum().isfinite():
                raise DivergedError(f"The relevance at {site!r} is NaN or infinite.")
        # A masked attention score is infinite, and has no relevance.
        activations = {x: seen[x].detach().nan_to_num(torch.nan, 0, 0) for x in sites}
        yield activations, replace(block, multipliers=multipliers)


def _sources(question: Question, sites: Sequence[str]) -> tuple[list[str], list[str]]:
    """The parts of the input that relevance can reach, and the hidden sites to read it at."""
    hidden = [site for site in sites if site not in question.leaves]
    try:
        names = continuous_parts(
            question, "Pass site= a later site, or use token_relevance for text."
        )
    except NotApplicableError:
        if not hidden:
            raise
        # All that codes lead to must count as signal, or products would be shared out wrongly.
        names, hidden = [], list(dict.fromkeys([*hidden, *embedding_sites(question.agent)]))
    example = run_rows(question.agent, question.inputs, slice(1), hidden).cache if hidden else {}
    floats = [site for site, x in (example or {}).items() if x.is_floating_point()]
    for site in set(sites) - {*names, *floats}:
        raise NotApplicableError(
            f"{site!r} holds codes, which have no relevance. Use a later site."
        )
    return names, hidden


def embedding_sites(agent: Agent) -> list[str]:
    """The sites at which codes have just been looked up."""
    infos = map(agent.sites.info, agent.sites)
    return [x.name for x in infos if x.kind == "Embedding" or x.name.endswith("hook_embed")]


def _target(
    question: Question, rows: Tensor, seen: dict[str, Any], points: Points, offsets: Points
) -> Float[Tensor, " row"]:
    """The target with `offsets` added to their sites, whose activations are left in `seen`."""
    output = question.run({**points, **offsets}, rows, added=bool(offsets))
    seen |= output.cache or {}
    return question.measure_real(output, rows)


def _weights_by_layer(agent: Agent, rule: Mapping[str, str]) -> dict[str, list[int]]:
    """The weights that each named module runs on. An inner name overrides an outer."""
    step = agent.network.step
    paths = {id(weight): path for path, weight in step.module.named_parameters()}
    found = {}
    for name in sorted(rule, key=len):
        if step.aliases.get(name) not in step.modules:
            raise UnknownNameError("module", name, step.modules)
        own = step.modules[step.aliases[name]].parameters()
        found[name] = [identity((step.weights or {}).get(paths[id(x)], x)) for x in own]
    return found


def _bounds(question: Question, names: Sequence[str], box: Any) -> list[dict[str, Tensor]]:
    """The box for each part of the observation, and for its past in a window."""
    if not isinstance(box, tuple | list) or len(box) != 2:
        raise TypeError(
            f"box= is the observation's (low, high), such as (0, 255), but got {box!r}."
        )
    low: dict[str, Tensor] = {}
    high: dict[str, Tensor] = {}
    for name in names:
        own = name.removeprefix("state.") if question.agent.window else name
        if own.startswith("obs"):
            values = question.leaves[name]
            ends = [question.like(own, end, "box") for end in box]
            if name == own and ((values < ends[0]) | (values > ends[1])).any():
                raise ValueError(
                    f"{own} runs from {values.min():g} to {values.max():g}, and leaves box=. Give "
                    "the bounds in the observation's own units, before any normalisation."
                )
            ends = [end if name == own else end[:, None].expand(values.shape) for end in ends]
            low[name], high[name] = ends
    return [low, high]
