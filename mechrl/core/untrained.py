"""Fresh weights for a network: the control for what training put there."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.sites import Sites
from mechrl.core.step import CPU, Step, forked_random_state, swapped_weights

TANH_BIAS_SPREAD = 0.1


def fresh_weights(step: Step, sites: Sites, seed: int) -> dict[str, Tensor]:
    """They are drawn on the CPU, so that a seed gives the same ones on any device."""
    module, weights = step.module, tree.to(step.copy_of_weights(), CPU)
    with forked_random_state(seed=seed), torch.no_grad():
        # A bare parameter has no initialiser to call; shuffling keeps only its scale.
        for name, _ in module.named_parameters():
            flat = weights[name].flatten()
            weights[name] = flat[torch.randperm(len(flat))].view_as(weights[name])
        with swapped_weights(module, weights):
            for layer in module.modules():
                for initialiser in ("reset_parameters", "_reset_parameters"):
                    getattr(layer, initialiser, lambda: None)()
            _reset_biases(step, sites)
    return tree.to(weights, step.device)


def _reset_biases(step: Step, sites: Sites) -> None:
    """Torch's random biases switch deep ReLUs off, which makes the control too easy to beat.

    But without any, a tanh network is an odd function and hides every even concept, such as a
    distance. Any update at all reveals those, and would pass for learning.
    """
    ahead_of_tanh = {
        part
        for layer, following in pairwise(map(sites.info, sites))
        if following.kind.lower() == "tanh" and layer.module in step.modules
        for part in step.modules[layer.module].modules()
    }
    for layer in step.module.modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) and layer.bias is not None:
            layer.bias.normal_(std=TANH_BIAS_SPREAD if layer in ahead_of_tanh else 0.0)
