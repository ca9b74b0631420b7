"""LRP against Captum's, at equal results.

Captum has no rule for nn.Flatten, residual sums or gates, so the networks are plain stacks.
"""

import copy
from functools import partial

import torch
from captum.attr import LRP
from captum.attr._utils.lrp_rules import Alpha1_Beta0_Rule, EpsilonRule, GammaRule
from torch import nn

import mechrl
from benchmarks.networks import atari_cnn, mlp
from benchmarks.timing import describe_machine, timed
from mechrl.saliency import lrp

RULES = {"epsilon": EpsilonRule, "gamma": GammaRule, "z+": Alpha1_Beta0_Rule}


class ForCaptum(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.layers = nn.ModuleList(x for x in copy.deepcopy(net) if not isinstance(x, nn.Flatten))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
        return x


def captum(net, obs, rule, batch, layout):
    """Captum takes its rules off after each call."""
    found = []
    for rows in obs.split(batch):
        for layer in net.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.rule = RULES[rule]()
        rows = rows.clone(memory_format=layout).requires_grad_()
        found.append(LRP(net).attribute(rows, target=0).detach())
    return torch.cat(found)


def where_captum_is_right(net):
    """Its gamma and z+ rules take the output to be positive, and leave biases as they are."""
    with torch.no_grad():
        for name, weight in net.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
        net[-1].weight.abs_()
    return net


def compare(name, net, obs, rules, batches):
    layouts = [torch.contiguous_format, *[torch.channels_last] * (obs.ndim == 4)]
    peers = {x: ForCaptum(net).to(memory_format=x) for x in layouts}
    for rule in rules:

        def ours(agent, rule=rule):
            return lrp(agent, obs, rule=rule, target=lambda out: out.logits[:, 0]).values

        _, cold = timed(lambda: ours(mechrl.wrap(net, obs)))
        found, warm = timed(partial(ours, mechrl.wrap(net, obs)), repeats=4)
        jobs = [
            partial(captum, peers[x], obs, rule, batch, x) for x in layouts for batch in batches
        ]
        expected, peer = min((timed(job, repeats=2) for job in jobs), key=lambda run: run[1])
        error = (found - expected).norm() / expected.norm()
        print(
            f"{name}, {len(obs):,} rows, {rule}: mechrl {warm:.4f} s, Captum {peer:.4f} s, "
            f"{peer / warm:.1f}x ({peer / cold:.1f}x with wrap), error {error:.0e}"
        )


def main():
    describe_machine()
    torch.manual_seed(0)
    cnn, small = where_captum_is_right(atari_cnn()), mlp()
    compare("Atari CNN", cnn, torch.rand(64, 4, 84, 84), RULES, [32, 64])
    compare("Atari CNN", cnn, torch.rand(640, 4, 84, 84), ["epsilon", "gamma"], [64, 160])
    for rows in (256, 25_600):
        compare("MLP", small, torch.randn(rows, 17), ["epsilon"], {min(rows, 2048), rows})


if __name__ == "__main__":
    main()
