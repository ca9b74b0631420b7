"""Pairs, circuits, knockouts, tracing and compression."""

from functools import partial

import torch
from sklearn.tree import DecisionTreeClassifier

import mechrl
from benchmarks import networks
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._maps import first_logit
from benchmarks.jobs._policies import (
    EPISODE,
    HIDDEN,
    MAP,
    QUIET,
    balancer,
    cached,
    close,
    hooked,
    play,
    play_hooked,
    played,
    same_first_arms,
    viewer,
    watched,
)
from mechrl import patching


@job("patching.pairs_by_action")
def pairs_by_action(scale):
    return Race("64 of 4,000 steps", partial(patching.pairs_by_action, played(4000 * scale)))


@job("patching.pairs_by_concept")
def pairs_by_concept(scale):
    ours = partial(patching.pairs_by_concept, played(4000 * scale), "pole_angle")
    return Race("64 of 4,000 steps", ours)


@job("patching.pairs_by_edit")
def pairs_by_edit(scale):
    return Race(
        "80 frames", partial(patching.pairs_by_edit, watched(80 * scale), torch.Tensor.neg_)
    )


@job("patching.episodes_by_concept")
def episodes_by_concept(scale):
    rollout = played(4000 * scale)
    start = rollout.concepts["pole_angle"].where(rollout.step == 0, torch.nan)
    return Race("40 episodes", partial(patching.episodes_by_concept, rollout, start))


@job("patching.attribute", "nodes")
def attribute_nodes(scale):
    (clean, corrupt), net = torch.rand(2, 64 * scale, 3, 60, 80), viewer().module
    sites = ["body.act1", MAP, HIDDEN]

    def hooks():
        with torch.no_grad():
            other = cached(net, sites, corrupt)[0]
        own, (logits, _) = cached(net, sites, clean)
        gradients = torch.autograd.grad(logits[:, 0].sum(), list(own.values()))
        return {
            site: ((other[site] - x.detach()) * slope).view(*x.shape[:2], -1).sum(2)
            for (site, x), slope in zip(own.items(), gradients, strict=True)
        }

    def agree(ours, theirs):
        for site in sites:
            close(ours.values[site], theirs[site])

    ours = partial(
        patching.attribute, viewer(), clean, corrupt, sites, by="node", target=first_logit
    )
    return Race("64 pairs", ours, [Peer("hooks", hooks, agree)])


@job("patching.path_patch")
def path_patch(scale):
    (clean, corrupt), net = torch.rand(2, 16 * scale, 3, 60, 80), viewer().module

    def take(source, part, out):
        out[:, part] = source[:, part]

    with torch.no_grad():
        other, before = cached(net, [MAP], corrupt)[0][MAP], net(clean)[0][:, 0]
        layer = net.get_submodule(MAP)
        with layer.register_forward_hook(lambda _, __, out: take(other, 0, out)):
            sent = cached(net, [HIDDEN], clean)[0][HIDDEN]

    @torch.no_grad()
    def hooks():
        runs = (hooked(net, HIDDEN, partial(take, sent, part), clean) for part in range(6))
        return torch.stack([logits[:, 0] - before for logits, _ in runs], dim=1)

    def agree(ours, theirs):
        close(ours.values[f"{MAP} -> {HIDDEN}"][:, 0, :6], theirs, 1e-6)

    options = {"senders": MAP, "receivers": HIDDEN, "target": first_logit}
    ours = partial(patching.path_patch, viewer(), clean, corrupt, [MAP, HIDDEN], **options)
    return Race("12,000 edges, 16 pairs", ours, [Peer("hooks", hooks, agree, 6 / 12_000)])


@job("patching.attribute", "edges")
def attribute_edges(scale):
    ours = partial(patching.attribute, balancer(), played(4000)[: 32 * scale])
    return Race("20,900 edges, 32 states", ours)


@job("patching.find_circuit")
def find_circuit(scale):
    ours = partial(patching.find_circuit, balancer(), played(4000)[:: 100 // scale + 1])
    return Race("20,900 edges, 40 states", ours)


@job("patching.find_circuit", "ACDC")
def acdc(scale):
    steps = played(4000)[:: 100 // scale + 1]
    ours = partial(patching.find_circuit, balancer(), steps, "mean", HIDDEN, method="acdc", **QUIET)
    return Race("500 edges, 40 states", ours)


def learned(updates):
    options = {"updates": updates, "play_steps": 25 * updates, "act": "sample", **QUIET}
    return patching.learn_circuit(balancer(), played(4000), HIDDEN, **options)


@job("patching.learn_circuit")
def learn_circuit(scale):
    return Race("100 units, 4 updates a round", partial(learned, 4 * scale))


@job("patching.play_circuit")
def play_circuit(scale):
    circuit, episodes = learned(4), 10 * scale
    kept, held = (x[HIDDEN][circuit.chosen] for x in (circuit.kept_nodes, circuit.held))
    control = torch.arange(episodes) % 3 + 1

    def hooks():
        arms = [
            lambda x, _: x,
            lambda x, _: x.where(kept[0], held[0]),
            lambda x, at: x.where(kept[control[at]], held[control[at]]),
        ]
        play("CartPole-v1", lambda obs, _: torch.randint(2, (len(obs),)), episodes, EPISODE)
        return play_hooked(arms, episodes)

    options = {"episodes": episodes, "max_steps": EPISODE, **QUIET}
    ours = partial(patching.play_circuit, balancer(), circuit, **options)
    return Race("4 x 10 episodes", ours, [Peer("hooks", hooks, same_first_arms)])


@job("patching.knockout")
def knockout(scale):
    rollout, episodes = played(4000), 10 * scale

    def hooks():
        mean, random = rollout[HIDDEN].mean(0), torch.rand(episodes, 100).argsort(1) < 20
        arms = [
            lambda x, _: x,
            lambda x, _: mean.where(torch.arange(100) < 20, x),
            lambda x, at: mean.where(random[at], x),
        ]
        return play_hooked(arms, episodes)

    options = {"episodes": episodes, "max_steps": EPISODE, **QUIET}
    ours = partial(patching.knockout, balancer(), rollout, HIDDEN, range(20), **options)
    return Race("3 x 10 episodes", ours, [Peer("hooks", hooks, same_first_arms)])


@job("patching.trace")
def trace(scale):
    net, pairs, steps = networks.Gru(), 16 * scale, 16
    agent = mechrl.wrap(net, torch.rand(1, 64), outputs=("logits", "state"), state=torch.zeros(256))
    obs, episode = torch.rand(2, pairs, steps, 64), torch.arange(pairs).repeat_interleave(steps)
    both = [mechrl.Rollout.from_tensors({}, episode, obs=side.flatten(0, 1)) for side in obs]

    def run(side, start, state):
        states = [state]
        for step in range(start, steps):
            states.append(net(side[:, step], states[-1])[1])
        return states[1:] or states

    @torch.no_grad()
    def loop():
        """Only the steps after each patch are run."""
        clean, corrupt = (run(side, 0, torch.zeros(pairs, 256)) for side in obs)
        ends = torch.stack([run(obs[1], at + 1, x)[-1] for at, x in enumerate(clean)], dim=1)
        return net.actor(ends)[..., 0] - net.actor(corrupt[-1])[:, :1]

    peer = Peer("loop", loop, lambda ours, theirs: close(ours.values["gru"], theirs))
    ours = partial(patching.trace, agent, *both, "gru", target=first_logit)
    return Race("16 pairs of 16 steps", ours, [peer])


@job("patching.decompose")
def decompose(scale):
    ours = partial(patching.decompose, balancer(), played(4000), HIDDEN, states=200 * scale)
    return Race("100 units, 2 x 200 states", ours)


@job("patching.prune")
def prune(scale):
    keep = {"body.act1": range(12), MAP: range(10), HIDDEN: range(75)}
    return Race("80 frames", partial(patching.prune, viewer(), keep, watched(80 * scale)))


@job("patching.distil", "into a tree")
def distil(scale):
    options = {"rounds": 2, "steps": 400 * scale, "episodes": 4 * scale, "max_steps": EPISODE}
    student = DecisionTreeClassifier(max_leaf_nodes=16)
    ours = partial(patching.distil, balancer(), student, **options, **QUIET)
    return Race("2 rounds of 400 steps", ours)
