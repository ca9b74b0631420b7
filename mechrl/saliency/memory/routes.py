"""Reading from an agent's attention or gates how earlier steps reach the present."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import log

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.engine.blocks import run_rows, site_means
from mechrl.engine.gradients import gradients
from mechrl.rollouts.rollout import Rollout
from mechrl.saliency.memory.horizon import Horizon
from mechrl.saliency.memory.past import Inquiry, Remembered
from mechrl.saliency.question import Question
from mechrl.saliency.relevance.layerwise import chosen_lead

# The gate that says how much of a cell's memory is kept, and that memory.
KEPT_BY = {"update_gate": "h", "forget_gate": "c"}


def attention_rollout(
    agent: Agent, rollout: Rollout, *, target: Target = chosen_lead, seed: int = 0
) -> Horizon:
    """Follow attention from the tokens that the target reads down to the steps (Abnar & Zuidema 2020).

    Heads are averaged, and half of each layer's flow takes the residual path. It shows where the
    agent looks, and not whether what it finds there matters.
    """
    window = agent.window
    if window is None:
        raise NotApplicableError(
            "Attention rollout is for an agent that attends over a Window. Use drop_frames."
        )
    most = window.steps * window.tokens_per_step
    fits = [(tokens, tokens) for tokens in range(most, most - window.tokens_per_step, -1)]
    sites = [x for x in agent.sites if _part(x) in ("pattern", "hook_pattern")]
    inquiry = Inquiry(agent, rollout, target, seed)
    slopes = _used(inquiry.question, [x for x in sites if tuple(agent.sites[x][-2:]) in fits])
    if not slopes:
        raise NotApplicableError(
            "The target depends on no attention pattern that runs over the window's tokens. Set "
            "tokens_per_step= in Window, or use drop_frames."
        )
    *_, last = slopes.values()
    read = last.movedim(-2, 0).flatten(1).any(1)

    @torch.no_grad()
    def sizes(past: Remembered) -> Float[Tensor, "row lag"]:
        patterns = run_rows(past.agent, past.question.inputs, past.rows, list(slopes)).cache or {}
        flow = (read / read.sum()).to(last).expand(len(past.rows), 1, -1)
        for site in reversed(slopes):
            heads = patterns[site].nan_to_num().reshape(len(flow), -1, len(read), len(read))
            flow = (flow + flow @ heads.mean(1)) / 2
        by_step = functional.pad(flow, (0, most - len(read))).view(len(flow), window.steps, -1)
        return by_step.sum(-1).flip(1)[:, : past.lags + 1]

    return inquiry.horizon("attention_rollout", sizes, sites=list(slopes))


def gate_analysis(
    agent: Agent,
    rollout: Rollout,
    *,
    target: Target = chosen_lead,
    lags: int | None = None,
    fill: float | None = None,
    draws: int = 4,
    seed: int = 0,
) -> Horizon:
    """What each earlier observation wrote into a GRU or LSTM, times what the gates kept of it since.

    A write is the change in memory from that of a stand-in frame, as in `drop_frames`. The target
    only picks the layers. It shows what is stored, used or not, and misses what the network keeps
    by writing it again at each step.
    """
    gates = {
        gate: gate.replace(_part(gate), KEPT_BY[_part(gate)])
        for gate in agent.sites
        if agent.sites.info(gate).kind == "gate" and _part(gate) in KEPT_BY
    }
    if not gates or not agent.recurrent or agent.window:
        raise NotApplicableError(
            "Gate analysis is for an agent whose state is that of a torch GRU or LSTM. Use drop_frames."
        )
    inquiry = Inquiry(agent, rollout, target, seed, lags, fill, draws)
    used = _used(inquiry.question, list(gates.values()))
    gates = {gate: memory for gate, memory in gates.items() if memory in used}
    if not gates:
        raise NotApplicableError("The target does not depend on the agent's GRU or LSTM.")

    @torch.no_grad()
    def sizes(past: Remembered) -> Float[Tensor, "row lag"]:
        memories = past.memories(past.frames)

        def run(frames: list[Tree], lag: int) -> Mapping[str, Tensor]:
            inputs = past.inputs(memories[lag], frames[lag], lag, past.every)
            return past.agent.run(inputs, [*gates, *gates.values()]).cache or {}

        real, found = [run(past.frames, lag) for lag in range(past.lags + 1)], []
        for stand_ins in inquiry.stand_ins(past):
            kept, by_lag = dict.fromkeys(gates, torch.ones(())), []
            for lag, own in enumerate(real):
                other = run(stand_ins, lag)
                left = [kept[gate] * (own[x] - other[x]) for gate, x in gates.items()]
                by_lag.append(torch.cat([x.flatten(1) for x in left], 1).norm(dim=1))
                kept = {gate: kept[gate] * own[gate] for gate in gates}
            found.append(torch.stack(by_lag, 1))
        return torch.stack(found).mean(0)

    means = site_means(agent, inquiry.question.inputs, list(gates))
    half_lives = {gate: (log(2) / mean.log().abs()).cpu() for gate, mean in means.items()}
    horizon = inquiry.horizon("gate_analysis", sizes, fill=fill, draws=draws)
    return replace(horizon, half_lives=half_lives)


def _part(site: str) -> str:
    return site.partition("@")[0].rpartition(".")[2]


def _used(question: Question, sites: Sequence[str]) -> dict[str, Float[Tensor, "row *site"]]:
    """The target's gradient in a first block of rows, at those sites where it has one."""
    if not sites:
        return {}
    _, found = next(gradients(question.agent, question.inputs, sites, question.target))
    return {site: gradient for site, gradient in found.items() if gradient.any()}
