"""Ridge probes for 16 concepts on 512 features, penalty tuned, beside scikit-learn's RidgeCV.

python -m benchmarks.ridge [steps]
"""

import sys

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from threadpoolctl import threadpool_limits

import mechrl
from benchmarks.timing import describe_machine, timed

FEATURES, CONCEPTS, EPISODE_LENGTH = 512, 16, 500


def activations_and_labels(steps):
    """Correlated ReLU features, and noisy labels from the same hidden causes."""
    torch.manual_seed(0)
    causes = torch.randn(steps, 64)
    x = (causes @ torch.randn(64, FEATURES) / 8 + 0.3 * torch.randn(steps, FEATURES)).relu()
    return x, causes[:, :CONCEPTS] + 0.5 * torch.randn(steps, CONCEPTS)


def ours(x, y):
    rollout = mechrl.Rollout.from_tensors({"x": x}, episode=torch.arange(len(x)) // EPISODE_LENGTH)
    return mechrl.probes.fit(rollout, {"y": y})


def fastest_peer(x, y):
    """RidgeCV's fit and seconds at its best number of threads. It runs no control."""
    model = RidgeCV(np.logspace(-3, 6, 10), alpha_per_target=True)
    runs = []
    for threads in {1, torch.get_num_threads()}:
        with threadpool_limits(threads):
            runs.append(timed(lambda: model.fit(x.numpy(), y.numpy()), repeats=3))
    return min(runs, key=lambda run: run[1])


def main(steps=20_000):
    describe_machine()
    x, y = activations_and_labels(steps)
    mechrl.probes.fit, mechrl.Rollout  # noqa: B018  Imports are not part of either side's time.
    _, cold = timed(lambda: ours(x, y))
    scores, warm = timed(lambda: ours(x, y), repeats=5)
    model, peer = fastest_peer(x, y)
    own = torch.stack([scores.probe("x", name)(x) for name in scores.concepts], dim=1)
    errors = [
        float((guess - y).square().mean())
        for guess in (own, torch.tensor(model.predict(x.numpy())))
    ]
    print(f"{steps:,} steps; squared error {errors[0]:.4f}, and {errors[1]:.4f} for RidgeCV")
    print(f"RidgeCV {peer:7.3f} s")
    print(
        f"mechrl  {warm:7.3f} s  {peer / warm:.1f}x   first call {cold:.3f} s  {peer / cold:.1f}x"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
