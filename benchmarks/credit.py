"""Teammates' Shapley values for 1,000 states, beside Captum and shapiq at equal error.

python -m benchmarks.credit [states] [hidden] [teammates...]

The critic is MADDPG's: an MLP on 18 observations and 5 actions from each teammate. The peers get the
joined tensor and the bare MLP. shapiq takes one state at a time, so it is timed on a few.
"""

import math
import sys
import warnings
from itertools import pairwise

import shapiq
import torch
from captum.attr import ShapleyValues, ShapleyValueSampling
from torch import nn

from benchmarks.timing import describe_machine, timed
from mechrl import teams

OBS, ACTIONS, SAMPLES, REFERENCE_SAMPLES = 18, 5, 8, 512
CHECKED, SHAPIQ_STATES, CAPTUM_TRIAL, REPEATS = 100, 10, 64, 100


class Job:
    def __init__(self, states, teammates, hidden):
        torch.manual_seed(0)
        self.states, self.teammates = states, teammates
        sizes = [teammates * (OBS + ACTIONS), hidden, hidden, 1]
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        for layer in layers:  # torch's default would make it nearly linear, and any sample exact.
            nn.init.kaiming_normal_(layer.weight)
        self.net = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()
        self.point, self.baseline = self.draw(states), self.draw(1)
        self.x, self.x0 = self.join(*self.point), self.join(*self.baseline)
        each = torch.arange(teammates)
        self.owner = torch.cat([each.repeat_interleave(OBS), each.repeat_interleave(ACTIONS)])
        checked = [{name: x[:CHECKED] for name, x in part.items()} for part in self.point]
        method = "exact" if teammates <= 10 else "sampled"
        self.truth = self.ours(checked, method=method, samples=REFERENCE_SAMPLES, seed=1)

    def draw(self, rows):
        names = [f"agent_{i}" for i in range(self.teammates)]
        return tuple({name: torch.randn(rows, size) for name in names} for size in (OBS, ACTIONS))

    def join(self, obs, actions):
        return torch.cat([*obs.values(), *actions.values()], dim=1)

    def critic(self, obs, actions):
        return self.net(self.join(obs, actions))[:, 0]

    def error(self, values):
        """The root of the mean squared error, over that of answering zero."""
        truth = self.truth[: len(values)]
        return float((values[: len(truth)] - truth).norm() / truth.norm())

    def ours(self, point=None, **options):
        point = point or self.point
        return teams.attribute(self.critic, *point, baseline=self.baseline, **options).values

    def captum(self, kind, rows=None, **options):
        found = kind(lambda x: self.net(x)[:, 0]).attribute(
            self.x[:rows], self.x0, feature_mask=self.owner[None], **options
        )
        return found[:, : self.teammates * OBS : OBS]

    def shapiq(self, solve):
        """The values of a few states, and the time that all would take."""

        @torch.no_grad()
        def one(x):
            def worths(present):
                kept = torch.from_numpy(present.reshape(-1, self.teammates))[:, self.owner]
                return self.net(torch.where(kept, x, self.x0))[:, 0].numpy()

            return torch.tensor(solve(worths).get_n_order_values(1))

        values, seconds = timed(lambda: torch.stack([*map(one, self.x[:SHAPIQ_STATES])]), repeats=2)
        return values, seconds * self.states / SHAPIQ_STATES


def captum_seconds(job, error):
    """Its time at its best batching. Its error falls as the root of its samples, and is checked."""
    batchings = sorted({1, min(4, job.teammates), job.teammates})
    if not error:
        runs = [
            timed(lambda k=k: job.captum(ShapleyValues, perturbations_per_eval=k), repeats=REPEATS)
            for k in batchings
        ]
        return min(seconds for _, seconds in runs), job.error(runs[0][0])

    def sampled(samples, rows=None, k=1):
        return job.captum(ShapleyValueSampling, rows, n_samples=samples, perturbations_per_eval=k)

    trial = job.error(sampled(CAPTUM_TRIAL, CHECKED))
    needed = math.ceil(CAPTUM_TRIAL * (trial / error) ** 2)
    best = min(batchings, key=lambda k: timed(lambda: sampled(2, k=k), repeats=2)[1])
    values, seconds = timed(lambda: sampled(needed, k=best))
    return seconds, job.error(values)


def shapiq_seconds(job, found):
    """Paired KernelSHAP at the least budget that is as accurate on its states, or enumeration."""
    players, runs = job.teammates, []
    if players <= 10:
        runs.append(
            job.shapiq(lambda game: shapiq.ExactComputer(game=game, n_players=players)("SV", 1))
        )
    error, budget = job.error(found[:SHAPIQ_STATES]), 2 * players
    while True:
        solver = shapiq.KernelSHAP(players, pairing_trick=True, random_state=0)
        run = job.shapiq(lambda game, s=solver, budget=budget: s.approximate(budget, game))
        if job.error(run[0]) <= error or budget >= 2**players:
            values, seconds = min([*runs, run], key=lambda run: run[1])
            return seconds, job.error(values)
        budget = min(budget * 3 // 2, 2**players)


def compare(job, label, **options):
    found, seconds = timed(lambda: job.ours(**options), repeats=REPEATS if job.teammates < 6 else 5)
    error = job.error(found) if options or job.teammates > 10 else 0
    print(f"  mechrl {seconds:8.4f} s          error {error:.3f}  {label}")
    peers = {"shapiq": shapiq_seconds(job, found)}
    if error or job.teammates < 6:  # Captum's exact values go through every order of the teammates.
        peers["Captum"] = captum_seconds(job, error)
    for name, (peer, reached) in peers.items():
        print(f"  {name} {peer:8.4f} s {peer / seconds:7.1f}x error {reached:.3f}")


def main(states=1000, hidden=64, *sizes):
    describe_machine()
    warnings.simplefilter("ignore")
    for teammates in sizes or (3, 8, 32):
        job = Job(states, teammates, hidden)
        print(f"{teammates} teammates, {states:,} states, {hidden} units")
        compare(job, "by default")
        if teammates >= 6:
            compare(job, f"with {SAMPLES} samples", method="sampled", samples=SAMPLES)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
