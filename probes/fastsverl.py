"""Whether five findings of FastSVERL (Beechey and Şimşek, 2025) hold for mechrl's explainers.

Run it from the repository's root: python -m probes.fastsverl [FINDING ...]
Errors are mean squared errors against exact values, as a share of the error of answering zero.
"""

import math
import sys
from pathlib import Path

import altair as alt
import numpy as np
import pandas as pd
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps
from torch import nn

import mechrl
from mechrl import shapley
from mechrl.core.charts import CONTROL, FINDING
from mechrl.core.intervals import mean_estimate
from mechrl.zoo import gridworld, hypercube, mastermind

SEEDS = range(5)
SMALL = {"width": 64, "batch_size": 64, "progress": False}
BUDGETS = [10 * 2**doubling for doubling in range(8)]
CUBES = [(2, 2), (6, 2), (2, 5), (4, 3), (16, 2), (4, 4), (3, 5)]


def error(explainer, agent, states, truth):
    """Each state counts by its share of the steady state."""
    found = explainer(agent, states).values
    missed, zero = (x.square().flatten(1).mean(1) for x in (found - truth, truth))
    return float(states.weights @ missed / (states.weights @ zero))


def updates_to(target, agent, seed, kind="behaviour", **options):
    """The training budget of each network that reaches `target`, interpolated between doublings."""
    states, before = shapley.steady_state(agent), math.nan
    truth = shapley.exact(agent, states, kind=kind).values
    for budget in BUDGETS:
        fitted = shapley.fit(
            agent, states, kind=kind, updates=budget, seed=seed, **SMALL, **options
        )
        now = error(fitted, agent, states, truth)
        if now < target:
            return budget / 2 ** np.nan_to_num(math.log(target / now) / math.log(before / now))
        before = now
    return math.inf


class Quirky(nn.Module):
    """An optimal player whose taste among the best actions varies by state, like a trained one."""

    def __init__(self, length, dimensions, seed):
        super().__init__()
        self.best = hypercube.load(length, dimensions).module
        self.places = length ** torch.arange(dimensions)
        generator = torch.Generator().manual_seed(seed)
        self.tastes = torch.randn(length**dimensions, 2 * dimensions, generator=generator)

    def forward(self, obs):
        return self.best(obs)[0] + self.tastes[(obs.long() * self.places).sum(1)]


def cost(seed):
    for length, dimensions in CUBES:
        even = hypercube.load(length, dimensions)
        example, module = torch.zeros(1, dimensions), Quirky(length, dimensions, seed)
        quirky = mechrl.wrap(module, example, act="sample", env=even.env)
        for name, agent in (("even", even), ("quirky", quirky)):
            setting = f"{name}: {length**dimensions - 1} states, {dimensions} features"
            yield setting, 2 * updates_to(0.05, agent, seed, characteristic="model")


def samples(seed):
    for ties in ("first", "uniform"):
        agent = mastermind.load(ties=ties)
        yield f"{ties} ties: two models", 2 * updates_to(0.05, agent, seed, characteristic="model")
        yield f"{ties} ties: single sample", updates_to(0.05, agent, seed, characteristic="sample")


def replay_buffer(agent, seed):
    """8,000 steps in which the share of random actions falls from 0.9 to 0.1."""
    parts = []
    for number, epsilon in enumerate((0.9, 0.7, 0.5, 0.3, 0.1)):
        act = mechrl.epsilon_greedy(epsilon)
        played = mechrl.record(agent, steps=1600, act=act, seed=10 * seed + number)
        logged = epsilon / 4 + (1 - epsilon) * (played.actions == played.outputs.logits.argmax(1))
        parts.append((played.episode + 10_000 * number, played.obs, played.actions, logged))
    episode, obs, actions, logged = map(torch.cat, zip(*parts, strict=True))
    return mechrl.Rollout.from_tensors({}, episode, obs=obs, actions=actions), logged


def weights(seed):
    agent = mastermind.load(ties="first")
    states, (buffer, logged) = shapley.steady_state(agent), replay_buffer(agent, seed)
    truth, options = (
        shapley.exact(agent, states).values,
        {"characteristic": "model", "updates": 500, "seed": seed},
    )
    for way in ("none", "plain", "normalised", "clipped", "trajectory"):
        fitted = shapley.fit(agent, buffer, logged=logged, weights=way, **options, **SMALL)
        yield way, error(fitted, agent, states, truth)
    own = mechrl.record(agent, steps=len(buffer), seed=seed)
    yield "on-policy", error(shapley.fit(agent, own, **options, **SMALL), agent, states, truth)


class Scorer(BaseCallback):
    def __init__(self, trackers):
        super().__init__()
        self.errors = {tracker: [] for tracker in trackers}

    def _on_step(self):
        agent, epsilon = mechrl.wrap(self.model), self.model.exploration_rate
        states = shapley.steady_state(agent, epsilon=epsilon)
        truth = shapley.exact(agent, states, epsilon=epsilon).values
        for tracker, errors in self.errors.items():
            if tracker.updates:
                found = tracker.explainer(states)(agent, states).values
                squares = torch.stack([found - truth, truth]).square().flatten(2).mean(2)
                errors.append(squares @ states.weights)
        return True


def tracking(seed):
    options = {"learning_starts": 200, "target_update_interval": 50, "exploration_fraction": 0.5}
    model = DQN("MlpPolicy", mastermind.env()(), 1e-3, gamma=1, seed=seed, device="cpu", **options)
    trackers = [shapley.Tracker(ratio=ratio, window=200, seed=seed) for ratio in (1, 10)]
    scorer = Scorer(trackers)
    model.learn(2000, [*trackers, EveryNTimesteps(50, scorer)])
    for tracker, errors in scorer.errors.items():
        missed, zero = torch.stack(errors).mean(0).tolist()
        yield f"{tracker.ratio}:1", missed
    yield "answering zero", zero


def outcome(seed):
    for name, agent in (("Gridworld", gridworld.load()), ("Mastermind", mastermind.load())):
        for way in ("off-policy", "on-policy"):
            yield f"{name}: {way}", updates_to(0.1, agent, seed, "outcome", outcome=way, steps=8000)


FINDINGS = {
    cost: "Updates of both models to 5%",
    samples: "Updates of all models to 5%",
    weights: "Final error",
    tracking: "Mean squared error over training",
    outcome: "Updates of each model to 10%",
}


def chart(table, title):
    scale = alt.Scale(type="log", nice=False, padding=10)
    rows = alt.Chart(table).encode(alt.Y("setting:N", title=None, sort=None))
    points = rows.mark_point(color=CONTROL).encode(alt.X("value:Q", title=title, scale=scale))
    middle = rows.mark_tick(color=FINDING, thickness=3).encode(x="median(value):Q")
    return (points + middle).properties(width=420, height=alt.Step(22))


def main(names):
    for finding, title in FINDINGS.items():
        if names and finding.__name__ not in names:
            continue
        rows = [(setting, seed, value) for seed in SEEDS for setting, value in finding(seed)]
        table = pd.DataFrame(rows, columns=["setting", "seed", "value"])
        print(f"\n{title}")
        for setting, values in table.groupby("setting", sort=False)["value"]:
            each = " ".join(f"{value:.3g}" for value in values)
            print(f"{setting:34} {mean_estimate(torch.tensor(values.values))}: {each}", flush=True)
        if finding is cost:
            table = table.sort_values("setting", key=lambda x: x.str[0], kind="stable")
            explain_cost(table)
        path = Path(__file__).with_name(f"fastsverl_{finding.__name__}.png")
        chart(table[np.isfinite(table["value"])], title).save(path, scale_factor=1.5)


def explain_cost(table):
    """Fit log updates to log states and log features, for each player and seed."""
    parts = table["setting"].str.extract(r"(\w+): (\d+) states, (\d+) features")
    for player, rows in table[np.isfinite(table["value"])].groupby(parts[0]):
        powers = []
        for _, own in rows.groupby("seed"):
            sizes = np.log(parts.loc[own.index, [1, 2]].to_numpy(float))
            fit = np.linalg.lstsq(np.c_[sizes, np.ones(len(own))], np.log(own["value"]))[0]
            powers.append(fit[:2])
        states, features = (mean_estimate(torch.tensor(x)) for x in np.transpose(powers))
        print(f"{player}: the power of states is {states}, and of features {features}")


if __name__ == "__main__":
    main(sys.argv[1:])
