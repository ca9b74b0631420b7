"""Layer-wise relevance propagation for an agent: to its input, to a site, and through a concept."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import Context
from mechrl.core.output import Output
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.relevance import Propagated, Rules, propagate
from mechrl.engine.relevance.layers import Attention, RuleName, identity
from mechrl.saliency.continuous import continuous_parts
from mechrl.saliency.question import Points, Question, as_float
from mechrl.saliency.result import Saliency

if TYPE_CHECKING:
    import pandas as pd


def chosen_lead(output: Output, context: Context) -> Float[Tensor, " batch"]:
    """The chosen action's logit or Q-value, less the mean over legal actions.

    Unlike a log-probability it is linear in the last layer, and does not vanish when the agent is
    sure. For a continuous action it is `chosen_action`.
    """
    if output.scores is None:
        return targets.chosen_action(output, context)
    return _lead(output, context.baseline)


def _lead(output: Output, chosen_in: Output) -> Float[Tensor, " batch"]:
    scores, action = output.scores, chosen_in.action
    assert scores is not None
    assert action is not None
    legal = scores > ILLEGAL
    mean = scores.where(legal, 0.0).sum(-1) / legal.sum(-1)
    lead = scores.gather(-1, action.long().unsqueeze(-1)).squeeze(-1) - mean
    return lead.reshape(len(lead), -1).sum(1)


@dataclass(frozen=True, eq=False, repr=False)
class Relevance(Saliency):
    """A `Saliency` with an account of the rest: `explained` is `total + absorbed + leaked`.

    Attributes:
        leaked: What softmaxes did not pass on, as AttnLRP's rule for them does by design.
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

    Args:
        site: A hidden site to stop at.
        rule: For layers with weights: "epsilon", "gamma", "z+", or "composite", which is gamma in
            convolutions and epsilon elsewhere. A dict names modules, and the rest use epsilon.
        epsilon: Damps units whose activation is about this small. With 0, a ReLU network's
            relevance is its gradient times its input.
        gamma: How much more a contribution counts if it has the sign of its sum.
        attention: "attnlrp" also follows what steers attention, and leaks. "cp-lrp" conserves.
        box: The observation's lowest and highest values, for the box rule in the first layer.
    """
    question = Question(agent, obs, state, target)
    options = {"rule": rule, "epsilon": epsilon, "gamma": gamma, "attention": attention}
    return explain(question, "lrp", site, box=box, **options)


def explain(question: Question, method: str, site: str | None, **options: Any) -> Relevance:
    """Relevance at the input or at `site`, as a result. `options` are `lrp`'s rules."""
    whole = site is None or site in question.leaves
    if site is not None and whole and site not in input_parts(question):
        raise NotApplicableError(f"{site!r} is read as codes. Pass site= a later site.")
    sites = [] if site is None or whole else [question.agent.sites.info(site).name]
    blocks = [block for _, block in propagate_blocks(question, sites, **options)]
    found = tree.concatenate([block.multipliers if sites else block.relevance for block in blocks])
    if sites:
        found = {sites[0]: found[sites[0]] * question.activations(sites[0])}
    question.value, leaked = tree.concatenate([(x.value, x.leaked) for x in blocks])
    settings = options | {"box": options.get("box") is not None}
    plain = question.result(method, found, explained=question.value, **settings)
    parts = {part.name: getattr(plain, part.name) for part in fields(plain)}
    return Relevance(**parts, leaked=leaked.cpu())


def input_parts(question: Question) -> list[str]:
    return continuous_parts(question, "Pass site= a later site, or use token_relevance for text.")


def propagate_blocks(
    question: Question,
    sites: Sequence[str] = (),
    *,
    rule: RuleName | Mapping[str, RuleName] = "epsilon",
    box: tuple[Any, Any] | None = None,
    **options: Any,
) -> Iterator[tuple[Int[Tensor, " row"], Propagated]]:
    """Each block of rows, with its relevance at the inputs and its multipliers at `sites`."""
    agent = question.agent
    named = _weights_by_layer(agent, rule) if isinstance(rule, Mapping) else {}
    by_weight = {weight: rule[name] for name in named for weight in named[name]}  # type: ignore[index]
    rules = Rules("epsilon" if isinstance(rule, Mapping) else rule, by_weight=by_weight, **options)
    try:
        names = input_parts(question)
    except NotApplicableError:
        if not sites:
            raise
        # All that codes lead to must count as signal, or products would be shared out wrongly.
        names, sites = [], list(dict.fromkeys([*sites, *embedding_sites(agent)]))
    bounds = None if box is None else _bounds(question, names, box)
    for rows in question.blocks():
        points = {name: as_float(question.leaves[name][rows]) for name in names}
        zeros = {x: torch.zeros(len(rows), *agent.sites[x], device=agent.device) for x in sites}
        block = propagate(
            partial(_target, question, rows),
            points,
            rules,
            offsets=zeros,
            box=bounds and tuple(points | tree.take(bound, rows) for bound in bounds),  # type: ignore[arg-type]
        )
        for name in named:
            if block.weights_met.isdisjoint(named[name]):
                raise ValueError(f"rule= names {name!r}, which has no weights that a rule meets.")
        yield rows, block


def embedding_sites(agent: Agent) -> list[str]:
    """The sites at which codes have just been looked up."""
    infos = map(agent.sites.info, agent.sites)
    return [x.name for x in infos if x.kind == "Embedding" or x.name.endswith("hook_embed")]


def _target(question: Question, rows: Tensor, points: Points, offsets: Points) -> Tensor:
    def add(offset: Tensor, activations: Tensor, context: Context) -> Tensor:
        return activations + offset[context.rows - rows[0]]

    agent, probed = question.agent, copy.copy(question)
    edits = [Edit(site, partial(add, x), carry=not agent.window) for site, x in offsets.items()]
    probed.agent = agent.edited(*edits) if edits else agent
    output = probed.run(points, rows)
    if question.target is chosen_lead and output.scores is not None:
        return _lead(output, output)  # The input is the real one, which spares a second pass.
    return question.measure(output, rows)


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
            if not all(end.isfinite().all() for end in ends):
                raise ValueError(f"box= needs finite bounds, and those of {own} are not.")
            if name == own and ((values < ends[0]) | (values > ends[1])).any():
                raise ValueError(
                    f"{own} runs from {values.min():g} to {values.max():g}, and leaves box=. Give "
                    "the bounds in the observation's own units, before any normalisation."
                )
            ends = [end if name == own else end[:, None].expand(values.shape) for end in ends]
            low[name], high[name] = ends
    return [low, high]
