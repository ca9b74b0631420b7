"""Linear probes beside scikit-learn's, and the methods that test whether a concept is used."""

from functools import cache, lru_cache, partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import GroupKFold
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._policies import (
    EPISODE,
    HIDDEN,
    MAP,
    QUIET,
    balancer,
    cached,
    close,
    play_hooked,
    played,
    same_first_arms,
    viewer,
    watched,
)
from benchmarks.timing import timed
from mechrl import probes
from mechrl.probes.logistic import PATH_MARGIN, PENALTIES

ROWS, CONCEPTS, STEPS, C = 20_000, 16, 200, 0.1
INPUT = "20,000 x 512, 16 concepts"


@lru_cache(maxsize=2)
def drifting(rows):
    """Two random ReLU layers over a drifting state, and concepts that vary in their noise."""
    torch.manual_seed(0)
    first, second = torch.randn(64, 256) / 8, torch.randn(256, 512) / 11
    reads, state = torch.randn(64, CONCEPTS) / 8, torch.randn(rows // STEPS, STEPS, 64)
    for step in range(1, STEPS):
        state[:, step] = 0.9 * state[:, step - 1] + 0.19**0.5 * state[:, step]
    state = state.flatten(0, 1)
    y = state @ reads + torch.linspace(0.1, 1, CONCEPTS) * torch.randn(rows, CONCEPTS)
    x = ((state @ first).relu() @ second).relu_()
    return mechrl.Rollout.from_tensors({"x": x}, torch.arange(rows) // STEPS), x, y


def as_classes(y):
    return (y > torch.linspace(-1, 1, CONCEPTS)).numpy()


def on_threads(threads, run):
    with threadpool_limits(threads):
        return run()


def thread_counts():
    return sorted({1, torch.get_num_threads()})


@job("probes.fit", "ridge, penalty tuned, controls included", target=8)
def tuned_ridge(scale):
    rollout, x, y = drifting(ROWS * scale)
    model = RidgeCV(np.logspace(-3, 6, 10), alpha_per_target=True)
    # RidgeCV's time is linear in the rows, so it fits the small input's number.
    fit = partial(model.fit, x[:ROWS].numpy(), y[:ROWS].numpy())

    def as_good(scores, model):
        ours = torch.stack([scores.probe("x", name)(x) for name in scores.concepts], dim=1)
        theirs = torch.from_numpy(model.predict(x.numpy()))
        assert (ours - y).square().mean() < 1.01 * (theirs - y).square().mean()

    peers = [
        Peer("scikit-learn", partial(on_threads, threads, fit), as_good, 1 / scale)
        for threads in thread_counts()
    ]
    return Race(INPUT, partial(probes.fit, rollout, {"y": y}, **QUIET), peers)


@job("probes.RidgeProbe", "fixed penalty")
def fixed_ridge(scale):
    _, x, y = drifting(ROWS * scale)
    fit = partial(Ridge(100.0).fit, x.numpy(), y.numpy())
    peer = Peer("scikit-learn", fit, lambda ours, theirs: close(ours.coef_, theirs.coef_, 1e-2))
    return Race(INPUT, partial(probes.RidgeProbe(100.0).fit, x, y), [peer])


def logistic(solver, **options):
    return LogisticRegression(solver=solver, class_weight="balanced", max_iter=2000, **options)


@cache
def best_logistic():
    """scikit-learn's fastest solver and number of threads."""
    _, x, y = drifting(ROWS)

    def seconds(setting):
        fit = partial(logistic(setting[0], C=C).fit, x.numpy(), as_classes(y)[:, CONCEPTS // 2])
        return timed(partial(on_threads, setting[1], fit))[1]

    return min(product(["lbfgs", "newton-cg", "newton-cholesky"], thread_counts()), key=seconds)


@job("probes.LogisticProbe", "fixed penalty", target=5)
def fixed_logistic(scale):
    (_, x, y), (solver, threads) = drifting(ROWS * scale), best_logistic()
    labels, some = as_classes(y), [8] if scale > 1 else [3, 12]

    def fit():
        return [logistic(solver, C=C).fit(x.numpy(), y) for y in labels.T[some]]

    def objective(weights, bias, y):
        losses = np.logaddexp(0, (x.numpy() @ weights.astype("f") + bias) * (1 - 2.0 * y))
        return C * losses @ compute_sample_weight("balanced", y) + weights @ weights / 2

    def agree(ours, theirs):
        """scikit-learn stops sooner, so the weights differ, and ours must be as near the minimum."""
        for at, model in zip(some, theirs, strict=True):
            own = objective(ours.coef_[at], ours.intercept_[at], labels[:, at])
            assert own < 1.0001 * objective(model.coef_[0], model.intercept_[0], labels[:, at])

    peer = Peer("scikit-learn", partial(on_threads, threads, fit), agree, len(some) / CONCEPTS)
    ours = probes.LogisticProbe(C, class_weight="balanced")
    return Race(INPUT, partial(ours.fit, x, labels), [peer])


def tuned_by_peer(solver, x, y, episode):
    """The held-out score on our grid, with our warm starts and our early end to the path."""
    folds = [(x[a], y[a], x[b], y[b]) for a, b in GroupKFold(5).split(x, y, episode)]
    models, path = [logistic(solver, warm_start=True) for _ in folds], []
    for penalty in PENALTIES.numpy() * x.var(0).mean() * len(x):
        losses, guesses = [], []
        for model, (train, labels, test, truth) in zip(models, folds, strict=True):
            p = model.set_params(C=1 / penalty).fit(train, labels).predict_proba(test)[:, 1]
            weights = compute_sample_weight("balanced", truth)
            losses.append(log_loss(truth, p, sample_weight=weights))
            guesses.append(p > 0.5)
        path.append((np.mean(losses), penalty, np.concatenate(guesses)))
        if path[-1][0] > min(step[0] for step in path) + PATH_MARGIN * np.log(2):
            break
    _, penalty, guess = min(path, key=lambda step: step[0])
    logistic(solver, C=1 / penalty).fit(x, y)
    return balanced_accuracy_score(np.concatenate([f[3] for f in folds]), guess, adjusted=True)


@job("probes.fit", "logistic, penalty tuned, controls included", target=5)
def tuned_logistic(scale):
    (rollout, x, y), (solver, threads) = drifting(ROWS * scale), best_logistic()
    labels = as_classes(y)
    fit = partial(tuned_by_peer, solver, x.numpy(), labels[:, 8], rollout.episode.numpy())
    peer = Peer(
        "scikit-learn",
        partial(on_threads, threads, fit),
        lambda ours, theirs: close(ours.values[0, 8], theirs, 0.01),
        1 / CONCEPTS,
    )
    # On the large input, one concept alone would take the peer most of a minute.
    return Race(INPUT, partial(probes.fit, rollout, {"y": labels}, **QUIET), [peer] * (scale == 1))


@job("probes.fit", "an agent, with three untrained copies")
def with_every_control(scale):
    rollout = played(4000 * scale)
    return Race("4,000 steps, 2 sites", partial(probes.fit, rollout, "pole_angle", **QUIET))


@job("probes.sparse")
def sparse(scale):
    rollout = played(4000 * scale)
    return Race("4,000 x 200", partial(probes.sparse, rollout, "body.act1", "pole_angle"))


@job("probes.cav")
def cav(scale):
    rollout, x, y = drifting(ROWS * scale)

    def loop():
        centred = x - x.mean(0)
        vector = (y[:, 0] - y[:, 0].mean()) @ centred
        return vector / vector.norm(), centred.square().sum(1).mean().sqrt()

    def agree(ours, theirs):
        close([*ours.vector, ours.spread], [*theirs[0], theirs[1]])

    ours = partial(probes.cav, rollout, "x", y[:, 0])
    return Race("20,000 x 512", ours, [Peer("loop", loop, agree)])


@job("probes.leace")
def leace(scale):
    from concept_erasure import LeaceEraser

    rollout, x, y = drifting(ROWS * scale)

    def agree(ours, theirs):
        close(ours(x[:100]), theirs(x[:100]), 0.02)

    peer = Peer("concept-erasure", partial(LeaceEraser.fit, x, y[:, :4]), agree)
    return Race("20,000 x 512, 4 concepts", partial(probes.leace, rollout, "x", y[:, :4]), [peer])


@job("probes.amnesic")
def amnesic(scale):
    rollout, episodes = played(4000), 10 * scale

    def hooks():
        from concept_erasure import LeaceEraser

        erase = LeaceEraser.fit(rollout[HIDDEN], rollout.concepts["cart_position"])
        random = torch.nn.functional.normalize(torch.randn(episodes, 100))
        arms = [
            lambda x, _: x,
            lambda x, _: erase(x),
            lambda x, at: x - ((x - erase.bias) * random[at]).sum(1, keepdim=True) * random[at],
            lambda x, at: x - (x - erase(x)).norm(dim=1, keepdim=True) * random[at],
        ]
        return play_hooked(arms, episodes)

    options = {"episodes": episodes, "max_steps": EPISODE, **QUIET}
    ours = partial(probes.amnesic, balancer(), rollout, HIDDEN, "cart_position", **options)
    return Race("4 x 10 episodes", ours, [Peer("hooks", hooks, same_first_arms)])


@job("probes.tcav")
def tcav(scale):
    rollout, net = watched(80 * scale), viewer().module
    label = rollout[MAP][:, 0].mean((1, 2))

    def hooks():
        x, y, found = rollout[MAP].flatten(1), (label - label.mean()) / label.std(), []
        x, shuffled = x - x.mean(0), y.roll(8)
        for group in torch.arange(len(x)).chunk(10):
            kept, (_, value) = cached(net, [MAP], rollout.obs[group])
            gradient = torch.autograd.grad(value.sum(), kept[MAP])[0].flatten(1)
            vectors = torch.stack([y[group], shuffled[group]]) @ x[group] / len(group)
            found.append((gradient @ vectors.T).mean(0))
        return torch.stack(found, dim=1)

    def agree(ours, theirs):
        close(ours.values[0].mean() / theirs[0].mean(), 1.0, 0.1)

    ours = partial(probes.tcav, viewer(), rollout, MAP, label, mechrl.targets.value)
    return Race("80 frames", ours, [Peer("hooks", hooks, agree)])
