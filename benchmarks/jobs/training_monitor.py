"""One measurement of the monitor, and world models. benchmarks/monitor.py has a run's overhead."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.networks import unseen_mlp
from mechrl import training
from mechrl.zoo import fog
from mechrl.zoo.fog.network import WIDTH, FogModel

SITES = ["body.act1", "body.hidden"]


@job("training.Monitor", "one measurement")
def measurement(scale):
    net = unseen_mlp()
    agent = mechrl.wrap(net, torch.zeros(1, 4), outputs=("logits", "value"), act="sample")
    rollout = mechrl.record(agent, "CartPole-v1", 1000 * scale, sites=SITES)
    obs, episode = rollout.obs, rollout.episode.numpy()
    labels = obs.abs().numpy()
    monitor = training.Monitor(agent, rollout, concepts={"size": labels}, sites=SITES, every=1)
    steps = iter(range(1, 10**9))

    @torch.no_grad()
    def by_hand():
        """Tuned probes with a shuffled control, CKA and dead units, without any intervals."""
        both, found = np.hstack([labels, np.roll(labels, len(labels) // 2, axis=0)]), []
        for site, x in agent.run_with_cache(obs, sites=SITES)[1].items():
            probe = RidgeCV(np.logspace(-6, 3, 10), alpha_per_target=True)
            guess = cross_val_predict(probe, x.numpy(), both, groups=episode, cv=GroupKFold(5))
            a, b = (each - each.mean(0) for each in (x, rollout[site]))
            cka = (a.T @ b).square().sum() / (a.T @ a).norm() / (b.T @ b).norm()
            found.append((1 - (guess - both).var(0) / both.var(0), cka, (x.std(0) == 0).sum()))
        return found

    ours = lambda: monitor.update(next(steps))  # noqa: E731
    return Race("1,000 states, 2 sites, 4 concepts", ours, [Peer("scikit-learn", by_hand)])


@job("training.wrap_world_model")
def wrapping(scale):
    net = FogModel()
    example, state = (
        torch.zeros(scale, 3, 3),
        {"memory": torch.zeros(WIDTH), "action": torch.zeros(4)},
    )
    options = {"action_space": fog.env()().action_space, "outputs": ("next_binary", "state")}
    return Race(
        "a GRU model", lambda: training.wrap_world_model(net, example, state=state, **options)
    )


@job("training.prediction_errors")
def errors(scale):
    model = mechrl.load("maze-world-model")
    walks = mechrl.record(model, steps=2048 * scale, sites=[])
    return Race("2,048 steps", lambda: training.prediction_errors(model, walks))
