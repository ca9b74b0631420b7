"""Priority sampling, experience sharing and the concept curriculum."""

import numpy as np
import torch

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.networks import unseen_cnn, unseen_mlp
from mechrl import training

OUTPUTS = ("logits", "value")


def priorities_race(net, obs, what):
    from captum.attr import InputXGradient

    priorities = training.Priorities(mechrl.wrap(net, obs[:2], outputs=OUTPUTS))
    peer = InputXGradient(lambda x: net(x)[1].flatten())

    def captum(rows):
        found = (peer.attribute(x.detach().requires_grad_()) for x in obs.split(rows))
        return torch.cat([x.detach().abs().flatten(1).sum(1) for x in found])

    def agree(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-5)

    sizes = {min(len(obs), 64), len(obs)}
    peers = [Peer("Captum", lambda rows=rows: captum(rows), agree) for rows in sizes]
    return Race(what, lambda: priorities.sizes(obs), peers)


@job("training.Priorities", "frames")
def frame_priorities(scale):
    return priorities_race(unseen_cnn(), torch.rand(32 * scale, 3, 60, 80), "32 frames")


@job("training.Priorities", "vectors")
def vector_priorities(scale):
    return priorities_race(unseen_mlp(), torch.randn(256 * scale, 4), "256 states")


@job("training.PortableSampler")
def sampler(scale):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    size, generator = 100_000 * scale, np.random.default_rng(0)
    own = training.PortableSampler(size, alpha=0.6, beta=0.4)
    buffer = ReplayBuffer(storage=LazyTensorStorage(size), sampler=own)
    buffer.extend(torch.zeros(size))
    mass, new = np.ones(size), torch.rand(256) + 0.1

    def ours():
        buffer.update_priority(buffer.sample(256, return_info=True)[1]["index"], new)

    def loop():
        ends = mass.cumsum()
        index = ends.searchsorted(generator.random(256) * ends[-1])
        weights, mass[index] = (mass[index] / mass.min()) ** -0.4, new.numpy() ** 0.6
        return weights

    return Race("256 of 100,000 rows drawn and updated", ours, [Peer("loop", loop)])


@job("training.sharing_groups")
def sharing(scale):
    def transitions(sign):
        obs, actions = torch.randn(rows, 4), torch.randint(2, (rows,))
        after, never = obs + actions[:, None], torch.zeros(rows, dtype=torch.bool)
        episode = torch.arange(rows) // 25
        return training.Transitions(obs, actions, sign * obs[:, 0], after, never, episode)

    rows, signs = 800 * scale, {"a": 1, "b": -1, "c": 1, "d": -1}
    agents = {name: mechrl.wrap(unseen_mlp(), torch.zeros(1, 4), outputs=OUTPUTS) for name in signs}
    experience = {name: transitions(sign) for name, sign in signs.items()}
    return Race(
        "4 agents with 800 transitions each",
        lambda: training.sharing_groups(agents, experience, "body.hidden"),
    )


@job("training.concept_gaps")
def gaps(scale):
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import GroupKFold, cross_val_predict

    causes = torch.randn(2000 * scale, 16)
    x, episode = (causes @ torch.randn(16, 128)).relu(), torch.arange(len(causes)) // 25
    task = episode % 8
    labels = causes[:, :4] + task[:, None] / 8 * torch.randn(len(x), 4)
    rollout = mechrl.Rollout.from_tensors({"x": x}, episode)

    def scikit_learn():
        model = RidgeCV(np.logspace(-3, 6, 10), alpha_per_target=True)
        guess = cross_val_predict(model, x.numpy(), labels.numpy(), groups=episode, cv=GroupKFold())
        errors = (labels - torch.from_numpy(guess)).square() / labels.var(0)
        return torch.stack([1 - errors[task == number].mean(0) for number in range(8)])

    def agree(ours, theirs):
        torch.testing.assert_close(ours.values, theirs.double(), atol=0.06, rtol=0)

    return Race(
        "2,000 steps, 8 tasks, 4 concepts",
        lambda: training.concept_gaps(rollout, "x", {"y": labels}, task),
        [Peer("scikit-learn", scikit_learn, agree)],
    )


@job("training.Curriculum", "an update")
def curriculum(scale):
    agent = mechrl.wrap(unseen_mlp(), torch.zeros(1, 4), outputs=OUTPUTS, act="sample")
    tasks = [{"low": -reach, "high": reach} for reach in (0.02, 0.05, 0.1, 0.15)]
    own = training.Curriculum(
        tasks, "body.hidden", ["pole_angle"], "CartPole-v1", steps=250 * scale
    )
    return Race("4 tasks of 250 steps", lambda: own.update(agent))
