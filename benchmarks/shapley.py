"""Amortised Shapley values beside the FastSVERL recipe of Beechey and Şimşek (2025).

python -m benchmarks.shapley speed [seeds]   Mastermind-222 behaviour: time to the recipe's final error
python -m benchmarks.shapley accuracy        errors on Mastermind-222 and -333 against exact values
python -m benchmarks.shapley memory [steps [updates]]   Mastermind-463

Errors are mean squares over distinct visited states, features and actions, as the authors report them.
"""

import resource
import statistics
import sys
import time
from functools import partial

import torch
from torch import nn

import mechrl
from benchmarks.timing import describe_machine, timed
from mechrl import shapley
from mechrl.zoo import mastermind

# The published settings for Mastermind-222.
STATES, TRAINED_ON, BATCH, EPOCHS, WIDTH, RATE, HIDDEN = 10_000, 8000, 128, 50, 64, 2.5e-4, -2.0
BUDGETS = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320)


def network(inputs, outputs, *last):
    layers = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs), *last)


def train(model, loss_of, after_epoch=lambda: None):
    optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINED_ON).split(BATCH)[: TRAINED_ON // BATCH]:
            optimiser.zero_grad()
            loss_of(rows).backward()
            optimiser.step()
        after_epoch()


def recipe(agent, obs, at, truth):
    """The seconds so far and the error after each epoch of the Shapley model, scoring excluded.

    It is spared the authors' call of the agent in each batch, and has torch's fused optimiser.
    """
    start, history = time.perf_counter(), []
    policy, (features, actions) = agent(obs).logits.softmax(1), truth.shape[1:]
    worth, values = network(features, actions, nn.Softmax(1)), network(features, features * actions)
    sizes = torch.arange(1, features)

    def worth_loss(rows):
        present = torch.rand(len(rows), features) < 0.5
        return nn.functional.mse_loss(worth(obs[rows].where(present, HIDDEN)), policy[rows])

    def values_loss(rows):
        present = torch.randperm(features) <= torch.multinomial(1 / (sizes * (features - sizes)), 1)
        with torch.no_grad():
            gain = worth(obs[rows].where(present, HIDDEN)) - empty
        found = values(obs[rows]).view(-1, features, actions)[:, present].sum(1)
        return nn.functional.mse_loss(found, gain)

    @torch.no_grad()
    def score():
        nonlocal start
        paused, found = time.perf_counter(), values(at).view(truth.shape)
        found += ((worth(at) - empty - found.sum(1)) / features)[:, None]
        history.append((paused - start, float((found - truth).square().mean())))
        start += time.perf_counter() - paused

    train(worth, worth_loss)
    empty = worth(torch.full((1, features), HIDDEN)).detach()
    train(values, values_loss, score)
    return history


def error(explainer, agent, at, truth):
    return float((explainer(agent, at).values - truth).square().mean())


def ours(agent, rollout, at, truth, target, **options):
    """The seconds of the whole of `fit`, its check included, on the first budget that is enough."""
    for updates in BUDGETS:
        job = partial(shapley.fit, agent, rollout, updates=updates, **options)
        explainer, seconds = timed(job, repeats=2)
        if error(explainer, agent, at, truth) <= target:
            return seconds
    return float("inf")


def speed(seeds=3):
    torch.optim.Adam(nn.Linear(1, 1).parameters())  # Its imports are no part of the recipe's time.
    for ties in ("first", "uniform"):
        agent, runs = mastermind.load(ties=ties), []
        for seed in range(seeds):
            torch.manual_seed(seed)
            rollout = mechrl.record(agent, steps=STATES, seed=seed)
            at = rollout.obs.unique(dim=0)
            truth = shapley.exact(agent, rollout, at=at).values
            history = recipe(agent, rollout.obs, at, truth)
            whole, final = history[-1]
            first = next(seconds for seconds, found in history if found <= final)
            own = partial(ours, agent, rollout, at, truth, final, seed=seed)
            share = final / float(truth.square().mean())
            runs.append((share, whole, first, own(characteristic="model"), own()))
        share, whole, first, model, usual = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{ties} ties, medians of {seeds} seeds: the recipe ends at {share:.0%} of zero's error"
        )
        print(f"  recipe             {whole:6.3f} s, and first reaches that at {first:.3f} s")
        print(f"  mechrl, two models {model:6.3f} s  {first / model:.0f}x")
        print(f"  mechrl, default    {usual:6.3f} s  {first / usual:.0f}x")


def accuracy(*sizes):
    for size in sizes or (222, 333):
        kinds = ["behaviour", "prediction", "outcome"] if size == 222 else ["behaviour"]
        for ties in ("first", "uniform"):
            agent = mastermind.load(*map(int, str(size)), ties=ties)
            states = shapley.steady_state(agent)
            for kind in kinds:
                truth, found = shapley.exact(agent, states, kind=kind).values, []
                for characteristic in ("auto", "model"):
                    start = time.process_time()
                    explainer = shapley.fit(agent, states, kind=kind, characteristic=characteristic)
                    seconds = time.process_time() - start
                    missed = error(explainer, agent, states, truth)
                    share = missed / truth.square().mean()
                    found.append(
                        f"{characteristic} {missed:.1e} = {share:.2%} in {seconds:.1f} CPU s"
                    )
                print(
                    f"{size}, {ties} ties, {len(states)} states, {kind}:",
                    "; ".join(found),
                    flush=True,
                )


def memory(steps=20_000, updates=None):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    agent = mastermind.consistent(4, 6, 3)
    rollout, before = mechrl.record(agent, steps=steps), peak()
    start = time.perf_counter()
    try:
        shapley.exact(agent, rollout)
    except ValueError as refusal:
        print(f"After {time.perf_counter() - start:.3f} s: {refusal}")
    start = time.process_time()
    print(shapley.fit(agent, rollout, updates=updates))
    print(
        f"{time.process_time() - start:.0f} CPU s; the peak grew from {before:.0f} to {peak():.0f} MB"
    )


if __name__ == "__main__":
    describe_machine()
    job, *numbers = sys.argv[1:] or ["speed"]
    {"speed": speed, "accuracy": accuracy, "memory": memory}[job](*map(int, numbers))
