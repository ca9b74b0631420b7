"""Patching sweeps beside one forward pass per part with torch hooks, TransformerLens and nnsight.

python -m benchmarks.patching [pairs] [network ...]
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import nnsight
import torch
from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge.sources.native import NativeModel

import mechrl
from benchmarks import networks
from benchmarks.timing import describe_machine, timed


@dataclass
class Job:
    """`axis` holds the parts, and `score` reads the target from what the network returns."""

    net: nn.Module
    shapes: list
    sites: list
    axis: int = 1
    score: Callable = lambda logits: logits[:, 0]


JOBS = {
    "atari": lambda: Job(networks.atari_cnn(), [(4, 84, 84)], ["conv1", "conv2", "conv3", "fc"]),
    "impala": lambda: Job(
        networks.impala(), [(3, 64, 64)], ["second0", "second1", "second2", "fc"]
    ),
    "mlp": lambda: Job(networks.mlp(), [(17,)], ["act1", "act2"]),
    "gru": lambda: Job(
        networks.Gru(), [(64,), (256,)], ["fc", "gru"], score=lambda out: out[0][:, 0]
    ),
    "transformer": lambda: Job(
        networks.transformer(),
        [(16, 128)],
        [f"blocks.{layer}.attn.hook_z" for layer in range(4)],
        axis=2,
        score=lambda logits: logits[:, -1, 0],
    ),
}


def ours(job, clean, corrupt):
    options = {}
    if len(clean) > 1:
        options = {"outputs": ("logits", "state"), "state": torch.zeros(job.shapes[1])}
    elif job.axis == 2:
        options = {"step": lambda tokens: job.net(tokens)[:, -1]}
    agent = mechrl.wrap(job.net, example=clean[0], **options)
    pair = mechrl.Inputs(*clean), mechrl.Inputs(*corrupt)
    return lambda: (
        mechrl.patching.sweep(agent, *pair, job.sites, target=lambda o: o.logits[:, 0]).values
    )


def take(job, source, part, out, *_, **__):
    out.select(job.axis, part).copy_(source.select(job.axis, part))
    return out


def each_part(job, cache, corrupt, patched):
    before = job.score(job.net(*corrupt))
    return {
        site: torch.stack(
            [job.score(patched(site, part)) - before for part in range(x.shape[job.axis])], 1
        )
        for site, x in cache.items()
    }


def with_hooks(job, clean, corrupt):
    def run(site, hook, inputs):
        with job.net.get_submodule(site).register_forward_hook(lambda _, __, out: hook(out)):
            return job.net(*inputs)

    cache = {}
    for site in job.sites:
        run(site, partial(cache.__setitem__, site), clean)
    return each_part(
        job, cache, corrupt, lambda s, part: run(s, partial(take, job, cache[s], part), corrupt)
    )


class Pointed(HookedRootModule):
    """TransformerLens sees only HookPoints, so each site's output is routed through one."""

    def __init__(self, job):
        super().__init__()
        self.net, self.points = (
            copy.deepcopy(job.net),
            nn.ModuleDict({s: HookPoint() for s in job.sites}),
        )
        for site, point in self.points.items():
            self.net.get_submodule(site).register_forward_hook(lambda _, __, out, p=point: p(out))
        self.setup()

    def forward(self, *inputs):
        return self.net(*inputs)


def with_transformer_lens(job, clean, corrupt):
    model, prefix = (job.net, "") if job.axis == 2 else (Pointed(job), "points.")
    cache = model.run_with_cache(*clean, names_filter=[prefix + site for site in job.sites])[1]
    cache = {site: cache[prefix + site] for site in job.sites}

    def patched(site, part):
        hooks = [(prefix + site, partial(take, job, cache[site], part))]
        return model.run_with_hooks(*corrupt, fwd_hooks=hooks)

    return each_part(job, cache, corrupt, patched)


def plain_weights(bridge):
    weights = bridge.original_model.state_dict()
    return {name.replace("._original_component", ""): x for name, x in weights.items()}


def with_nnsight(job, clean, corrupt):
    net, paths = copy.deepcopy(job.net), {site: site for site in job.sites}
    if (
        job.axis == 2
    ):  # The plain model inside the bridge; heads are blocks of the projection's input.
        net = NativeModel(job.net.cfg).eval()
        net.load_state_dict(plain_weights(job.net), strict=False)
        paths = {site: f"layers.{layer}.attn.o" for layer, site in enumerate(job.sites)}
    model = nnsight.NNsight(net)

    def read(site):
        envoy = model.get(paths[site])
        return envoy.input.unflatten(-1, (8, -1)) if job.axis == 2 else envoy.output

    def arguments(inputs):
        return ((), {"inputs_embeds": inputs[0]}) if job.axis == 2 else (inputs, {})

    def cached(site):
        args, kwargs = arguments(clean)
        with model.trace(*args, **kwargs):
            value = nnsight.save(read(site).clone())
        return value  # noqa: RET504  nnsight skips a return inside its block.

    def patched(site, part):
        args, kwargs = arguments(corrupt)
        with model.trace(*args, **kwargs):
            take(job, cache[site], part, read(site))
            output = nnsight.save(model.output)
        return output  # noqa: RET504

    cache = {site: cached(site) for site in job.sites}
    return each_part(job, cache, corrupt, patched)


PEERS = {
    "torch hooks": with_hooks,
    "TransformerLens": with_transformer_lens,
    "nnsight": with_nnsight,
}


@torch.no_grad()
def compare(name, pairs):
    torch.manual_seed(0)
    job = JOBS[name]()
    clean, corrupt = ([torch.rand(pairs, *shape) for shape in job.shapes] for _ in range(2))
    _, cold = timed(lambda: ours(job, clean, corrupt)())
    values, warm = timed(ours(job, clean, corrupt), repeats=5)
    print(f"{name}, {pairs} pairs: mechrl {warm:.3f} s, and {cold:.3f} s with wrap on a first call")
    if clean[0].ndim == 4:  # The peers get whichever memory format is faster here.
        last = {"memory_format": torch.channels_last}
        options = [
            (job.net, clean, corrupt),
            (copy.deepcopy(job.net).to(**last), *([x[0].to(**last)] for x in (clean, corrupt))),
        ]
        job.net, clean, corrupt = min(
            options, key=lambda o: timed(lambda: o[0](*o[1]), repeats=9)[1]
        )
    for peer, run in PEERS.items():
        if peer != "torch hooks" or job.axis != 2:
            expected, seconds = timed(
                partial(run, job, clean, corrupt), repeats=1 if name == "impala" else 2
            )
            error = max((values[site] - expected[site]).abs().max() for site in job.sites)
            ratios = f"{seconds / warm:5.1f}x, cold {seconds / cold:4.1f}x"
            print(f"  {peer:16}{seconds:7.3f} s {ratios}; differs by {error:.0e}")


if __name__ == "__main__":
    describe_machine()
    mechrl.wrap, mechrl.patching  # noqa: B018  Imports are not part of either side's time.
    for network in sys.argv[2:] or JOBS:
        compare(network, int(sys.argv[1]) if sys.argv[1:] else 64)
