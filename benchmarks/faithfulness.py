"""Deletion curves on the bundled Pong agent beside Quantus's pixel flipping, and their agreement.

python -m benchmarks.faithfulness [frames] [steps]
"""

import copy
import sys
from functools import partial
from itertools import product

import numpy as np
import quantus
import torch
from torch import nn

import mechrl
from benchmarks.timing import describe_machine, timed
from mechrl.saliency import deletion, insertion, object_boxes, pointing_game
from mechrl.saliency.faithfulness.pointing import covered

QUIET = {"normalise": False, "disable_warnings": True}


class Logits(nn.Module):
    def __init__(self, net, memory_format):
        super().__init__()
        self.net, self.format = copy.deepcopy(net).to(memory_format=memory_format), memory_format

    def forward(self, frames):
        return self.net(frames.contiguous(memory_format=self.format))[0]


def without_ties(maps):
    """The same order as whole numbers, since the two tools break ties differently."""
    return maps.flatten(1).argsort(stable=True).argsort().view(maps.shape).float()


def pixel_flipping(model, frames, actions, maps, steps, batch_size):
    metric = quantus.PixelFlipping(frames[0].size // steps, perturb_baseline=0.0, **QUIET)
    curves = metric(
        model, frames, actions, maps[:, None], softmax=True, device="cpu", batch_size=batch_size
    )
    return np.array(curves)


def main(count=100, steps=48):
    describe_machine()
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=5 * count, max_steps=250, sites=[])
    rows = rollout[np.random.default_rng(0).permutation(len(rollout))[:count]]
    maps = without_ties(mechrl.saliency.lrp(agent, rows).maps())
    models = {
        x: Logits(agent.module, x).eval() for x in (torch.contiguous_format, torch.channels_last)
    }
    given = (rows.obs.float().numpy(), agent(rows).action.numpy())
    options = {"fill": 0.0, "steps": steps, "spacing": "even", "control": False}

    _, cold = timed(lambda: deletion(agent, rows, maps, **options))
    ours, warm = timed(lambda: deletion(agent, rows, maps, **options), 8)
    _, both = timed(lambda: deletion(agent, rows, maps, **options | {"control": True}))
    peer = {
        (form, size): timed(
            partial(pixel_flipping, models[form], *given, maps.numpy(), steps, size), 2
        )
        for form, size in product(models, (25, 50, 100))
    }
    form, size = min(peer, key=lambda setting: peer[setting][1])
    model, (theirs, seconds) = models[form], peer[form, size]
    print(
        f"{count} frames, {steps} steps. Quantus at its best ({form}, batch {size}): {seconds:.2f} s"
    )
    print(
        f"mechrl: {warm:.2f} s ({seconds / warm:.1f}x), cold {cold:.2f} s ({seconds / cold:.1f}x)"
    )
    print(f"mechrl with its random control as well: {both:.2f} s")

    # Deleting in the reverse order leaves just what insertion has brought back.
    reverse = pixel_flipping(model, *given, -maps.numpy(), steps, size)[:, ::-1]
    inserted = insertion(agent, rows, maps, **options).values[:, :-1]
    boxes = {"ball": object_boxes(rows)["ball"]}
    inside = covered(boxes, maps)
    seen = inside.any((1, 2))
    hits = quantus.PointingGame(**QUIET)(
        model,
        *(x[seen] for x in given),
        maps[seen, None].numpy(),
        inside[seen, None].numpy(),
        device="cpu",
    )
    gaps = {
        "deletion": ours.values[:, 1:].numpy() - theirs,
        "insertion": inserted.numpy() - reverse,
        "the pointing game": pointing_game(maps, boxes).values[seen].numpy() - np.array(hits),
    }
    for name, gap in gaps.items():
        print(f"Largest difference from Quantus in {name}: {np.abs(gap).max():.1e}")
        torch.testing.assert_close(gap, np.zeros_like(gap), atol=1e-4, rtol=0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
