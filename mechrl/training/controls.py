"""Untrained copies that a few arbitrary updates would not beat."""

from itertools import pairwise

import torch

from mechrl.core.agent import Agent

BIAS_SPREAD = 0.1


def control_copy(agent: Agent, seed: int) -> Agent:
    """`agent.untrained(seed)`, with small random biases in each layer that feeds a tanh.

    Without biases a tanh network is an odd function, and hides every even concept, such as a distance.
    Any update at all then reveals those, and would pass for learning.
    """
    copy, generator = agent.untrained(seed), torch.Generator().manual_seed(seed)
    step = copy.network.step
    weights, names = dict(step.weights or {}), {id(x): n for n, x in step.module.named_parameters()}
    for layer, following in pairwise(map(agent.sites.info, agent.sites)):
        module = step.modules.get(layer.module or "")
        if following.kind.lower() == "tanh" and module is not None:
            for name, bias in module.named_parameters():
                if name.endswith("bias") and id(bias) in names:
                    drawn = BIAS_SPREAD * torch.randn(bias.shape, generator=generator)
                    weights[names[id(bias)]] = drawn.to(bias)
    return copy.with_weights(weights)
