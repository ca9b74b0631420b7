"""Patching sweeps beside one forward pass per part with torch hooks, TransformerLens and nnsight."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

import mechrl
from benchmarks import networks
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._policies import HIDDEN, MAP, cached, close, hooked, viewer
from benchmarks.timing import timed

PARTS_AT_EACH_SITE = 4


@dataclass
class Subject:
    """`axis` holds the parts, and `logits` reads them from what the network returns."""

    net: nn.Module
    shapes: list
    sites: list
    logits: Callable = lambda returned: returned
    wrap: dict = field(default_factory=dict)
    axis: int = 1


def with_hooks(subject):
    return partial(hooked, subject.net)


def with_transformer_lens(subject):
    """It sees only HookPoints, so each site of a plain network is routed through one."""
    from transformer_lens import HookedRootModule
    from transformer_lens.hook_points import HookPoint

    class Pointed(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.net = copy.deepcopy(subject.net)
            self.points = nn.ModuleDict({site: HookPoint() for site in subject.sites})
            for site, point in self.points.items():
                self.net.get_submodule(site).register_forward_hook(lambda *x, p=point: p(x[2]))
            self.setup()

        def forward(self, *inputs):
            return self.net(*inputs)

    model, prefix = (subject.net, "") if subject.axis == 2 else (Pointed(), "points.")
    return lambda site, patch, *inputs: model.run_with_hooks(
        *inputs, fwd_hooks=[(prefix + site, lambda x, hook: patch(x))]
    )


def with_nnsight(subject):
    import nnsight

    model = nnsight.NNsight(copy.deepcopy(subject.net))

    def run(site, patch, *inputs):
        with model.trace(*inputs):
            patch(model.get(site).output)
            output = nnsight.save(model.output)
        return output  # noqa: RET504  nnsight skips a return inside its block.

    return run


def with_nnsight_heads(subject):
    """On the plain model inside the bridge, where heads are blocks of the projection's input."""
    import nnsight
    from transformer_lens.model_bridge.sources.native import NativeModel

    net, weights = NativeModel(subject.net.cfg).eval(), subject.net.original_model.state_dict()
    plain = {name.replace("._original_component", ""): x for name, x in weights.items()}
    net.load_state_dict(plain, strict=False)
    model = nnsight.NNsight(net)

    def run(site, patch, tokens):
        path = f"layers.{subject.sites.index(site)}.attn.o"
        with model.trace(inputs_embeds=tokens):
            patch(model.get(path).input.unflatten(-1, (8, -1)))
            output = nnsight.save(model.output)
        return output  # noqa: RET504

    return run


def in_faster_format(subject, inputs):
    if inputs[0].ndim != 4:
        return subject, inputs
    last = {"memory_format": torch.channels_last}
    other = replace(subject, net=copy.deepcopy(subject.net).to(**last)), [inputs[0].to(**last)]
    return min([(subject, inputs), other], key=lambda x: timed(partial(x[0].net, *x[1]), 3)[1])


@torch.no_grad()
def race(subject, pairs, scale, runners):
    """Each pass of a peer costs the same, so it makes a few, and on the small input's pairs."""
    clean, corrupt = ([torch.rand(pairs * scale, *s) for s in subject.shapes] for _ in range(2))
    agent = mechrl.wrap(subject.net, example=clean[0][:1], **subject.wrap)
    both = mechrl.Inputs(*clean), mechrl.Inputs(*corrupt)
    sources = agent.run_with_cache(both[0][:pairs], sites=subject.sites)[1]
    subject, inputs = in_faster_format(subject, [x[:pairs] for x in corrupt])
    before, axis = subject.logits(subject.net(*inputs))[:, 0], subject.axis

    def take(site, part, out):
        out.select(axis, part).copy_(sources[site].select(axis, part))
        return out

    @torch.no_grad()
    def each_part(run):
        return {
            (site, part): subject.logits(run(site, partial(take, site, part), *inputs))[:, 0]
            for site in subject.sites
            for part in range(PARTS_AT_EACH_SITE)
        }

    def agree(ours, theirs):
        for (site, part), after in theirs.items():
            close(ours.values[site][:pairs, part], after - before, 1e-5)

    parts = sum(x.shape[axis] for x in sources.values())
    share = PARTS_AT_EACH_SITE * len(sources) / parts / scale
    return Race(
        f"{parts} parts, {pairs} pairs",
        partial(
            mechrl.patching.sweep, agent, *both, subject.sites, target=lambda o: o.logits[:, 0]
        ),
        [Peer(name, partial(each_part, x(subject)), agree, share) for name, x in runners.items()],
    )


HOOKS = {"hooks": with_hooks}


@job("patching.sweep", "Atari CNN", target=30)
def atari(scale):
    subject = Subject(networks.atari_cnn(), [(4, 84, 84)], ["conv1", "conv2", "conv3", "fc"])
    others = {"TransformerLens": with_transformer_lens, "nnsight": with_nnsight}
    return race(subject, 64, scale, HOOKS | others)


@job("patching.sweep", "another CNN")
def unseen(scale):
    sites, wrap = ["body.act1", MAP, HIDDEN], {"outputs": ("logits", "value")}
    subject = Subject(networks.unseen_cnn(), [(3, 60, 80)], sites, lambda x: x[0], wrap)
    return race(subject, 32, scale, HOOKS)


@job("patching.sweep", "IMPALA")
def impala(scale):
    sites = ["second0", "second1", "second2", "fc"]
    return race(Subject(networks.impala(), [(3, 64, 64)], sites), 16, scale, HOOKS)


@job("patching.sweep", "MLP")
def mlp(scale):
    return race(Subject(networks.mlp(), [(17,)], ["act1", "act2"]), 64, scale, HOOKS)


@job("patching.sweep", "GRU")
def gru(scale):
    wrap = {"outputs": ("logits", "state"), "state": torch.zeros(256)}
    subject = Subject(networks.Gru(), [(64,), (256,)], ["fc", "gru"], lambda x: x[0], wrap)
    return race(subject, 64, scale, HOOKS)


@job("patching.sweep", "a transformer's heads")
def transformer(scale):
    net, sites = networks.transformer(), [f"blocks.{layer}.attn.hook_z" for layer in range(4)]
    wrap = {"step": lambda tokens: net(tokens)[:, -1]}
    subject = Subject(net, [(16, 128)], sites, lambda x: x[:, -1], wrap, axis=2)
    peers = {"TransformerLens": with_transformer_lens, "nnsight": with_nnsight_heads}
    return race(subject, 64, scale, peers)


@job("patching.ablate")
def ablate(scale):
    obs, net = torch.rand(32 * scale, 3, 60, 80), viewer().module
    with torch.no_grad():
        kept, (logits, _) = cached(net, [MAP], obs)
    mean, (before, chosen) = kept[MAP].mean(0), logits[:32].log_softmax(1).max(1, keepdim=True)

    def hold(part, out):
        out[:, part] = mean[part]

    @torch.no_grad()
    def hooks():
        runs = (hooked(net, MAP, partial(hold, part), obs[:32])[0] for part in range(8))
        return torch.cat([x.log_softmax(1).gather(1, chosen) - before for x in runs], dim=1)

    peer = Peer("hooks", hooks, lambda a, b: close(a.values[MAP][:32, :8], b, 1e-5), 0.2 / scale)
    return Race(
        "40 channels, 32 frames", partial(mechrl.patching.ablate, viewer(), obs, MAP), [peer]
    )
