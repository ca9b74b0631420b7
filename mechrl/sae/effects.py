"""What features do to the policy at the steps where they fire."""

from collections.abc import Sequence
from itertools import product

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.output import Output
from mechrl.probes.states import input_blocks
from mechrl.rollouts.rollout import Rollout
from mechrl.sae.dictionary import Dictionary


def feature_effects(
    agent: Agent, sae: Dictionary, steps: Rollout, features: Int[Tensor, " step"], seed: int
) -> Float[Tensor, "step 2 output"]:
    """Each step's outputs, minus those without its feature, and then the same for a control.

    The control takes away as much, at the same positions, along a random direction for each feature.
    """
    source, target = str(sae.source.site), str(sae.target.site)
    sae = sae.between(agent.sites.info(source), agent.sites.info(target)).to(agent.device)
    noise = torch.randn(sae.W_dec.shape, generator=torch.Generator().manual_seed(seed))
    random = normalize(noise).to(sae.W_dec) * sae.W_dec.norm(dim=1, keepdim=True)
    blocks = []
    for rows, inputs in input_blocks(agent, steps):
        whole, own = agent.run(inputs, [source]), features[rows].to(agent.device)
        every = sae.encode_vectors(sae.source.vectors((whole.cache or {})[source]))
        along = (len(own), *[1] * len(sae.source.positions), -1)
        strength = every.take_along_dim(own.view(along), dim=-1)
        changes = []
        for vectors in (sae.W_dec, random):
            written = sae.target.rows(strength * vectors[own].view(along))
            without = agent.edited(Edit(target, lambda x, at, y=written: x - y[at.rows]))
            changes.append(_outputs(whole) - _outputs(without.run(inputs)))
        blocks.append(torch.stack(changes, dim=1).cpu())
    return torch.cat(blocks)


def describe_outputs(agent: Agent, actions: Sequence[str] | None) -> tuple[str, list[str]]:
    """What an effect on an action is a change in, and the actions' names."""
    output = agent.run(agent.network.example)
    if output.action is None:
        return "value", ["value"]
    shape = (output.action if output.scores is None else output.scores).shape[1:] or (1,)
    names = [f"action {list(at) if at[1:] else at[0]}" for at in product(*map(range, shape))]
    if actions is not None and len(actions) != len(names):
        raise ValueError(f"The agent has {len(names)} actions, but got {len(actions)} names.")
    measure = "action" if output.scores is None else "advantage"
    return measure if output.logits is None else "probability", list(actions or names)


def _outputs(output: Output) -> Float[Tensor, "batch output"]:
    """The actions and then the value, or NaN. A critic's value takes the actions' place."""
    if output.action is None:
        worth = torch.as_tensor(output.value)
        worth = worth.reshape(len(worth), -1).mean(1)
        return torch.stack([worth, worth * torch.nan], dim=1)
    actions = _actions(output)
    value = output.q.amax(-1) if output.value is None and output.q is not None else output.value
    value = actions[:, 0] * torch.nan if value is None else value
    return torch.cat([actions, value.reshape(len(actions), -1).mean(1, keepdim=True)], dim=1)


def _actions(output: Output) -> Float[Tensor, "batch action"]:
    if output.logits is not None:
        found = output.logits.softmax(-1)
    elif output.q is not None:
        legal = output.q > ILLEGAL
        found = (output.q - (output.q * legal).sum(-1, True) / legal.sum(-1, True)) * legal
    else:
        found = torch.as_tensor(output.action)
    return found.reshape(len(found), -1).float()
