"""LRP beside Captum's, and what is built on it."""

import copy
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._maps import FORMATS, SHAPE, first_logit, pictures, same_values
from benchmarks.networks import unseen_cnn
from mechrl import saliency


def where_captum_is_right():
    """It has no rule for a leaky ReLU, takes the output to be positive, and leaves biases alone."""
    body = [nn.ReLU() if isinstance(x, nn.LeakyReLU) else x for x in unseen_cnn().body]
    net = nn.Sequential(*body, nn.Linear(300, 7)).eval()
    for name, weight in net.named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()
    net[-1].weight.data.abs_()
    return net


class WithoutFlatten(nn.Module):
    """Captum has no rule for that module."""

    def __init__(self, net):
        super().__init__()
        self.layers = nn.ModuleList(x for x in copy.deepcopy(net) if not isinstance(x, nn.Flatten))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
        return x


def lrp(rule, scale):
    from captum.attr import LRP
    from captum.attr._utils.lrp_rules import EpsilonRule, GammaRule

    net, frames = where_captum_is_right(), torch.rand(64 * scale, *SHAPE)

    def captum(model, form):
        for layer in model.modules():  # It takes its rules off after each call.
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.rule = GammaRule() if rule == "gamma" else EpsilonRule()
        rows = frames[:64].clone(memory_format=form).requires_grad_()
        return LRP(model).attribute(rows, target=0).detach()

    calls = [partial(captum, WithoutFlatten(net).to(memory_format=x), x) for x in FORMATS]
    ours = partial(
        saliency.lrp, mechrl.wrap(net, frames[:2]), frames, rule=rule, target=first_logit
    )
    return Race("64 frames", ours, [Peer("Captum", x, same_values, 1 / scale) for x in calls])


for rule in ("epsilon", "gamma"):
    job("saliency.lrp", rule)(partial(lrp, rule))


def inside(method, subject, scale):
    agent, _, frames = pictures(64 * scale)
    return Race("64 frames", partial(method, agent, frames, subject))


job("saliency.crp")(partial(inside, saliency.crp, mechrl.Site("body.act2")[3]))
job("saliency.unit_relevance")(partial(inside, saliency.unit_relevance, None))
job("saliency.decompose_value")(partial(inside, saliency.decompose_value, "body.act2"))


@job("saliency.spray")
def spray(scale):
    import sklearn.cluster  # noqa: F401

    agent, _, frames = pictures(100 * scale)
    return Race("100 maps", partial(saliency.spray, saliency.lrp(agent, frames)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(96, 4, 192, batch_first=True)
        self.embed, self.body = nn.Embedding(500, 96), nn.Sequential(layer, copy.deepcopy(layer))
        self.actor = nn.Linear(96, 4)

    def forward(self, ids):
        return self.actor(self.body(self.embed(ids))[:, -1])


@job("saliency.token_relevance")
def token_relevance(scale):
    ids = torch.randint(500, (16 * scale, 24))
    method = partial(saliency.token_relevance, tokenizer=SimpleNamespace(decode=str))
    return Race("16 messages of 24 tokens", partial(method, mechrl.wrap(Reader(), ids[:2]), ids))
