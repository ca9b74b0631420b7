"""Deletion curves on the bundled Pong agent beside Quantus's pixel flipping, and their agreement.

python -m benchmarks.faithfulness [frames] [steps]
"""

import sys

import numpy as np
import quantus
import torch
from torch import nn

import mechrl
from benchmarks.timing import describe_machine, timed
from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.curves import deletion, insertion
from mechrl.saliency.pointing import covered, pointing_game

QUIET = {"normalise": False, "disable_warnings": True}


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, frames):
        return self.net(frames)[0]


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
    model = Logits(agent.module).eval()
    given = (model, rows.obs.float().numpy(), agent(rows).action.numpy())
    options = {"fill": 0.0, "steps": steps, "spacing": "even", "control": False}

    _, cold = timed(lambda: deletion(agent, rows, maps, **options))
    ours, warm = timed(lambda: deletion(agent, rows, maps, **options), 3)
    _, both = timed(lambda: deletion(agent, rows, maps, **options | {"control": True}))
    peer = {
        size: timed(lambda size=size: pixel_flipping(*given, maps.numpy(), steps, size))
        for size in (16, 32, 64, 128)
    }
    size = min(peer, key=lambda size: peer[size][1])
    theirs, seconds = peer[size]
    print(f"{count} frames, {steps} steps. Quantus at its best batch size, {size}: {seconds:.2f} s")
    print(
        f"mechrl: {warm:.2f} s ({seconds / warm:.1f}x), cold {cold:.2f} s ({seconds / cold:.1f}x)"
    )
    print(f"mechrl with its random control as well: {both:.2f} s")

    # Deleting in the reverse order leaves just what insertion has brought back.
    reverse = pixel_flipping(*given, -maps.numpy(), steps, size)[:, ::-1]
    inserted = insertion(agent, rows, maps, **options).values[:, :-1]
    boxes = {"ball": object_boxes(rows)["ball"]}
    inside = covered(boxes, maps)
    seen = inside.any((1, 2))
    hits = quantus.PointingGame(**QUIET)(
        model,
        *(x[seen] for x in given[1:]),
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
