"""Patch every channel and unit of the Atari CNN, beside one hooked forward pass for each.

python -m benchmarks.patching [pairs]
"""

import copy
import sys

import torch

import mechrl
from benchmarks.networks import atari_cnn
from benchmarks.timing import describe_machine, timed

SITES = ["conv1", "conv2", "conv3", "fc"]


@torch.inference_mode()
def hooked_sweep(net, clean, corrupt, sites):
    effects, before = {}, net(corrupt)[:, 0]
    for site in sites:
        module, seen = net.get_submodule(site), []
        with module.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.clone())):
            net(clean)
        columns = []
        for channel in range(seen[0].shape[1]):

            def patch(_, __, out, source=seen[0], channel=channel):
                out[:, channel] = source[:, channel]

            with module.register_forward_hook(patch):
                columns.append(net(corrupt)[:, 0] - before)
        effects[site] = torch.stack(columns, dim=1)
    return effects


def fastest_format(net, clean, corrupt):
    """The peer gets whichever memory format is faster here."""
    last = {"memory_format": torch.channels_last}
    options = [(net, clean, corrupt), [x.to(**last) for x in (copy.deepcopy(net), clean, corrupt)]]
    with torch.inference_mode():
        return min(options, key=lambda option: timed(lambda: option[0](option[1]), repeats=20)[1])


def main(pairs=64):
    describe_machine()
    torch.manual_seed(0)
    net, (clean, corrupt) = atari_cnn(), torch.rand(2, pairs, 4, 84, 84)

    def ours():
        agent = mechrl.wrap(net, example=clean)
        return mechrl.patching.sweep(agent, clean, corrupt, SITES, target=lambda o: o.logits[:, 0])

    mechrl.wrap, mechrl.patching  # noqa: B018  Imports are not part of either side's time.
    _, cold = timed(ours)
    result, warm = timed(ours, repeats=5)
    best = fastest_format(net, clean, corrupt)
    expected, peer = timed(lambda: hooked_sweep(*best, SITES), repeats=2)
    error = max((result.values[site] - expected[site]).abs().max() for site in SITES)
    print(f"{pairs} pairs, largest difference {error:.1e}")
    print(f"hooks  {peer:7.3f} s")
    print(f"mechrl {warm:7.3f} s  {peer / warm:.1f}x   first call {cold:.3f} s  {peer / cold:.1f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
