"""Teammates' shares of a critic's value, beside Captum and shapiq at equal error.

The critic is MADDPG's: an MLP on 18 observations and 5 actions from each teammate. The peers get the
joined tensor and the bare MLP.
"""

import math
from functools import cache, partial
from itertools import pairwise

import torch
from torch import nn

from benchmarks.job import Peer, Race, job
from mechrl import teams

OBS, ACTIONS, HIDDEN, STATES = 18, 5, 64, 1000
# Errors are measured on some states, against many samples where there are no exact values.
CHECKED, REFERENCE_SAMPLES, CAPTUM_TRIAL = 100, 512, 64
SHAPIQ_STATES, CAPTUM_SAMPLES = 10, 4


class Task:
    def __init__(self, teammates, scale):
        self.teammates, self.states = teammates, STATES * scale
        sizes = [teammates * (OBS + ACTIONS), HIDDEN, HIDDEN, 1]
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        for layer in layers:  # torch's default would make it nearly linear, and any sample exact.
            nn.init.kaiming_normal_(layer.weight)
        self.net = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()
        self.baseline, self.point = self.draw(1), self.draw(self.states)
        self.x, self.x0 = self.join(*self.point), self.join(*self.baseline)
        each = torch.arange(teammates)
        self.owner = torch.cat([each.repeat_interleave(OBS), each.repeat_interleave(ACTIONS)])

    def draw(self, rows):
        names = [f"agent_{i}" for i in range(self.teammates)]
        return tuple({name: torch.randn(rows, size) for name in names} for size in (OBS, ACTIONS))

    def join(self, obs, actions):
        return torch.cat([*obs.values(), *actions.values()], dim=1)

    def value(self, x):
        return self.net(x)[:, 0]

    def critic(self, obs, actions):
        return self.value(self.join(obs, actions))

    def ours(self, rows=None, **options):
        point = self.point
        if rows:
            point = [{name: x[:rows] for name, x in part.items()} for part in point]
        return teams.attribute(self.critic, *point, baseline=self.baseline, **options).values

    def captum(self, kind, rows=None, **options):
        mask = self.owner[None]
        found = kind(self.value).attribute(self.x[:rows], self.x0, feature_mask=mask, **options)
        return found[:, : self.teammates * OBS : OBS]

    @torch.no_grad()
    def shapiq(self, solve):
        """It takes one state at a time, so it is timed on a few."""

        def worths(x, present):
            kept = torch.from_numpy(present.reshape(-1, self.teammates))[:, self.owner]
            return self.value(torch.where(kept, x, self.x0)).numpy()

        found = [solve(partial(worths, x)).get_n_order_values(1) for x in self.x[:SHAPIQ_STATES]]
        return torch.stack(list(map(torch.tensor, found))).float()

    def race(self, peers, **options):
        return Race(f"{STATES:,} states", partial(self.ours, **options), peers)

    def shapiq_peer(self, solve, agree=None):
        return Peer("shapiq", partial(self.shapiq, solve), agree, SHAPIQ_STATES / self.states)


def agree(ours, theirs):
    torch.testing.assert_close(ours[: len(theirs)], theirs, atol=1e-4, rtol=1e-3)


def exact_shapiq(task):
    from shapiq import ExactComputer

    return task.shapiq_peer(
        lambda game: ExactComputer(game=game, n_players=task.teammates)("SV", 1), agree
    )


def kernel_shap(teammates, budget, game):
    from shapiq import KernelSHAP

    return KernelSHAP(teammates, pairing_trick=True, random_state=0).approximate(budget, game)


@cache
def budgets(teammates, **options):
    """The samples with which Captum is as accurate as mechrl, and the coalitions for shapiq."""
    from captum.attr import ShapleyValueSampling

    torch.manual_seed(0)
    task = Task(teammates, 1)
    method = "exact" if teammates <= 10 else "sampled"
    truth = task.ours(CHECKED, method=method, samples=REFERENCE_SAMPLES, seed=1)

    def error(values):
        return float((values - truth[: len(values)]).norm())

    ours, budget = task.ours(CHECKED, **options), 2 * teammates
    trial = task.captum(ShapleyValueSampling, CHECKED, n_samples=CAPTUM_TRIAL)
    while budget < 2**teammates:
        found = task.shapiq(partial(kernel_shap, teammates, budget))
        if error(found) <= error(ours[:SHAPIQ_STATES]):
            break
        budget = min(budget * 3 // 2, 2**teammates)
    # Captum's error falls as the root of its samples.
    return math.ceil(CAPTUM_TRIAL * (error(trial) / error(ours)) ** 2), budget


def sampled(teammates, scale, **options):
    from captum.attr import ShapleyValueSampling

    task = Task(teammates, scale)
    samples, budget = budgets(teammates, **options)
    run = partial(task.captum, ShapleyValueSampling, STATES, n_samples=CAPTUM_SAMPLES)
    peers = [
        Peer(
            "Captum", partial(run, perturbations_per_eval=k), None, CAPTUM_SAMPLES / samples / scale
        )
        for k in (1, 4)
    ]
    return task.race([*peers, task.shapiq_peer(partial(kernel_shap, teammates, budget))], **options)


@job("teams.attribute", "3 teammates, exact", target=3)
def three(scale):
    from captum.attr import ShapleyValues

    task = Task(3, scale)
    run = partial(task.captum, ShapleyValues)
    peers = [Peer("Captum", partial(run, perturbations_per_eval=k), agree) for k in (1, 3)]
    return task.race([*peers, exact_shapiq(task)])


@job("teams.attribute", "8 teammates, exact", target=10)
def eight(scale):
    """Captum's exact values would go through all 40,320 orders."""
    task = Task(8, scale)
    return task.race([exact_shapiq(task)])


@job("teams.attribute", "8 teammates, 8 samples, at equal error", target=10)
def eight_sampled(scale):
    return sampled(8, scale, method="sampled", samples=8)


@job("teams.attribute", "32 teammates, at equal error", target=10)
def thirty_two(scale):
    return sampled(32, scale)


@job("teams.attribute", "integrated gradients")
def integrated_gradients(scale):
    from captum.attr import IntegratedGradients

    task = Task(5, scale)

    def captum():
        options = {"n_steps": 32, "method": "riemann_middle", "internal_batch_size": 8 * STATES}
        found = IntegratedGradients(task.value).attribute(task.x[:STATES], task.x0, **options)
        return torch.zeros(STATES, task.teammates).index_add_(1, task.owner, found.float())

    def nearly(ours, theirs):  # A point that is next to a ReLU's kink may fall on either side.
        assert (ours[:STATES] - theirs).norm() < 1e-3 * theirs.norm()

    return task.race([Peer("Captum", captum, nearly, 1 / scale)], method="integrated_gradients")
