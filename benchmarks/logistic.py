"""Logistic probes for 16 binary concepts in 512 correlated ReLU features, beside scikit-learn.

python -m benchmarks.logistic [rows]
"""

import sys
from itertools import product

import numpy as np
import torch
from joblib import cpu_count
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import GroupKFold
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

import mechrl
from benchmarks.timing import describe_machine, timed
from mechrl.probes import LogisticProbe, fit
from mechrl.probes.logistic import PATH_MARGIN, PENALTIES

CONCEPTS, EPISODE, C = 16, 200, 0.1
# scikit-learn tunes one concept at a time, for seconds each, so its time is scaled up from these.
TUNED_BY_PEER = [1, 6, 9, 14]


def make_data(rows):
    """Two random ReLU layers over a drifting state. The concepts vary in noise and in balance."""
    torch.manual_seed(0)
    first, second = torch.randn(64, 256) / 8, torch.randn(256, 512) / 11
    reads = torch.randn(64, CONCEPTS) / 8
    state = torch.randn(rows // EPISODE, EPISODE, 64)
    for step in range(1, EPISODE):
        state[:, step] = 0.9 * state[:, step - 1] + 0.19**0.5 * state[:, step]
    state = state.flatten(0, 1)
    noise = torch.linspace(0.1, 1, CONCEPTS) * torch.randn(len(state), CONCEPTS)
    y = state @ reads + noise > torch.linspace(-1, 1, CONCEPTS)
    x = ((state @ first).relu() @ second).relu()
    return x.numpy(), y.numpy(), np.arange(len(x)) // EPISODE


def peer(solver, **options):
    return LogisticRegression(solver=solver, class_weight="balanced", max_iter=2000, **options)


def fastest_peer(x, y):
    def seconds(setting):
        with threadpool_limits(setting[1]):
            return timed(lambda: peer(setting[0], C=C).fit(x, y), repeats=2)[1]

    threads = {min(2**power, cpu_count()) for power in range(5)}
    return min(product(["lbfgs", "newton-cg", "newton-cholesky"], threads), key=seconds)


def tuned_by_peer(solver, x, y, episode):
    """The held-out score on our grid, with our warm starts and our early end to the path."""
    folds = [(x[a], y[a], x[b], y[b]) for a, b in GroupKFold(5).split(x, y, episode)]
    models, path = [peer(solver, warm_start=True) for _ in folds], []
    for penalty in PENALTIES.numpy() * x.var(0).mean() * len(x):
        losses, guesses = [], []
        for model, (train, labels, test, truth) in zip(models, folds, strict=True):
            p = model.set_params(C=1 / penalty).fit(train, labels).predict_proba(test)[:, 1]
            losses.append(
                log_loss(truth, p, sample_weight=compute_sample_weight("balanced", truth))
            )
            guesses.append(p > 0.5)
        path.append((np.mean(losses), penalty, np.concatenate(guesses)))
        if path[-1][0] > min(step[0] for step in path) + PATH_MARGIN * np.log(2):
            break
    _, penalty, guess = min(path, key=lambda step: step[0])
    peer(solver, C=1 / penalty).fit(x, y)
    return balanced_accuracy_score(np.concatenate([f[3] for f in folds]), guess, adjusted=True)


def fixed(x, y, _):
    return LogisticProbe(C, class_weight="balanced").fit(x, y).coef_


def tuned(x, y, episode):
    rollout = mechrl.Rollout.from_tensors({"site": x}, episode)
    return fit(rollout, {"y": y}, progress=False).values[0].numpy()


def main(rows=20_000):
    describe_machine()
    x, y, episode = data = make_data(rows)
    coef, fixed_time = timed(lambda: fixed(*data), repeats=3)
    scores, tuned_time = timed(lambda: tuned(*data), repeats=3)
    solver, threads = fastest_peer(x, y[:, CONCEPTS // 2])
    with threadpool_limits(threads):
        models, peer_fixed = timed(lambda: [peer(solver, C=C).fit(x, each) for each in y.T])
        peer_scores, peer_tuned = timed(
            lambda: [tuned_by_peer(solver, x, y[:, each], episode) for each in TUNED_BY_PEER]
        )
    peer_tuned *= CONCEPTS / len(TUNED_BY_PEER)
    exact = peer("newton-cholesky", C=C, tol=1e-10).fit(x.astype(float), y[:, 0]).coef_[0]
    errors = [np.linalg.norm(w - exact) / np.linalg.norm(exact) for w in (coef[0], models[0].coef_)]
    print(f"{len(x):,} rows; scikit-learn is fastest with {solver} on {threads} thread(s)")
    for name, ours, theirs in [
        ("fixed", fixed_time, peer_fixed),
        ("tuned", tuned_time, peer_tuned),
    ]:
        print(f"{name}  scikit-learn {theirs:6.2f} s  mechrl {ours:5.2f} s  {theirs / ours:.1f}x")
    print(
        "fixed: distance from the exact weights, mechrl {:.0e}, scikit-learn {:.0e}".format(*errors)
    )
    print(f"tuned: scores differ by at most {abs(scores[TUNED_BY_PEER] - peer_scores).max():.4f}")
    print("tuned: only mechrl's time includes the shuffled control")
    more = make_data(10 * rows)
    for job, before in [(fixed, fixed_time), (tuned, tuned_time)]:
        seconds = timed(lambda job=job: job(*more))[1]
        print(f"{job.__name__}  10x the rows: {seconds:.2f} s, {seconds / before:.1f}x the time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
