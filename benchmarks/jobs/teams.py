"""Making teams, asking their games, and finding their structure and messages."""

from functools import cache, partial
from itertools import permutations, product

import numpy as np
import torch
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.networks import unseen_mlp
from mechrl import teams
from mechrl.adapters.pettingzoo import make_game

SPREAD, STEPS, LENGTH = "mpe/simple_spread-v4", 250, 25
QUIET = {"progress": False}
NAMES = ["agent_0", "agent_1", "agent_2"]
# Each sees the others' positions in order, from entry 10 on.
SHOWS = {
    name: {
        other: [10 + 2 * [x for x in NAMES if x != other].index(name) + axis for axis in (0, 1)]
        for other in NAMES
        if other != name
    }
    for name in NAMES
}


def mlp(inputs, outputs):
    net = unseen_mlp(inputs, outputs)
    return net.body.append(net.actor)


def crowd(scale):
    """A game with 3 or 30 teammates, their number, and the entries that each sees."""
    count = 3 * scale
    return partial(make_game, SPREAD, N=count), count, 6 * count


@cache
def unseen_team():
    torch.manual_seed(0)
    return teams.from_maddpg(mlp(18, 5), mlp(69, 1), env=SPREAD, shows=SHOWS)


@cache
def recorded(name, scale):
    team = mechrl.load(name) if name else unseen_team()
    return team, mechrl.record(team, steps=STEPS * scale, sites=[], **QUIET)


def on_steps(method, name, scale, *arguments, peers=(), **options):
    run = partial(method, *recorded(name, scale), *arguments, **options)
    return Race(f"{STEPS} steps", run, list(peers))


@job("teams.wrap")
def wrap(scale):
    game, count, width = crowd(scale)
    actor, critic = mlp(width, 5), teams.Value(mlp(count * width, 1))
    return Race("3 teammates", partial(teams.wrap, actor, critic, env=game))


@job("teams.from_maddpg")
def from_maddpg(scale):
    game, count, width = crowd(scale)
    actors, critic = [mlp(width, 5) for _ in range(count)], mlp(count * (width + 5), 1)
    return Race("3 teammates", partial(teams.from_maddpg, actors, critic, env=game))


@job("teams.from_epymarl")
def from_epymarl(scale):
    game, count, width = crowd(scale)
    agent = mlp(width + count, 5)
    return Race("3 teammates", partial(teams.from_epymarl, agent, env=game, mixer="vdn"))


@job("teams.from_torchrl")
def from_torchrl(scale):
    from tensordict.nn import TensorDictModule
    from torchrl.modules import MultiAgentMLP, ProbabilisticActor

    game, count, width = crowd(scale)
    net = MultiAgentMLP(
        width, 5, count, centralized=False, share_params=True, depth=2, num_cells=48
    )
    policy = ProbabilisticActor(
        TensorDictModule(net, [("agents", "observation")], [("agents", "logits")]),
        in_keys={"logits": ("agents", "logits")},
        out_keys=[("agents", "action")],
        distribution_class=torch.distributions.Categorical,
    )
    return Race("3 teammates", partial(teams.from_torchrl, policy, env=game))


def by_every_order(worths):
    """Shapley values of three teammates, from the worth of each tuple of who is present."""
    values = [0, 0, 0]
    for order in permutations(range(3)):
        for place, teammate in enumerate(order):
            before, after = (tuple(x in order[:n] for x in range(3)) for n in (place, place + 1))
            values[teammate] += (worths[after] - worths[before]) / 6
    return torch.stack(values, dim=1)


@job("teams.attribute", "a team, against no-ops")
def against_no_ops(scale):
    team, rollout = recorded("", scale)
    critic = team.roster.critics["critic"].module

    @torch.no_grad()
    def loop():
        obs, worths = [rollout.obs[name] for name in NAMES], {}
        for present in product([False, True], repeat=3):
            actions = nn.functional.one_hot(rollout.actions * torch.tensor(present), 5)
            worths[present] = critic(torch.cat([*obs, actions.flatten(1)], dim=1))[:, 0]
        return by_every_order(worths)

    peer = Peer("loop", loop, lambda ours, theirs: torch.testing.assert_close(ours.values, theirs))
    return on_steps(teams.attribute, "", scale, peers=[peer], baseline="noop")


@job("teams.attribute", "a team, against its rollout")
def against_the_rollout(scale):
    return on_steps(teams.attribute, "", scale)


@job("teams.return_shares")
def return_shares(scale):
    from mpe2.simple_spread_v4 import parallel_env

    team, game = unseen_team(), parallel_env()
    actor = team["agent_0"].module

    @torch.no_grad()
    def play(present):
        obs, total = game.reset(seed=0)[0], 0.0
        while game.agents:
            chosen = actor(torch.from_numpy(np.stack(list(obs.values())))).argmax(1).numpy()
            obs, rewards, *_ = game.step(dict(zip(NAMES, chosen * present, strict=True)))
            total += sum(rewards.values())
        return torch.tensor([total])

    def loop():
        return by_every_order({x: play(x) for x in product([False, True], repeat=3)})

    run = partial(teams.return_shares, team, episodes=2 * scale, **QUIET)
    return Race("2 episodes", run, [Peer("loop", loop, share=1 / (2 * scale))])


@job("teams.importance")
def importance(scale):
    team, rollout = recorded("", scale)
    return Race("10 steps", partial(teams.importance, team, rollout[: 10 * scale], **QUIET))


@job("teams.agreement")
def agreement(scale):
    team, rollout = recorded("", scale)
    pair = [teams.attribute(team, rollout, baseline=each) for each in ("noop", "zeros")]
    return Race(f"{STEPS} steps", lambda: teams.agreement(*pair).to_frame())


@job("teams.interaction_map", "patching")
def interaction_map(scale):
    return on_steps(teams.interaction_map, "", scale)


@job("teams.latent_groups")
def latent_groups(scale):
    return on_steps(teams.latent_groups, "", scale, "hidden", window=LENGTH)


@job("teams.mixer_groups")
def mixer_groups(scale):
    planted = torch.arange(12)[:, None] % 3 == torch.arange(32) % 3
    weights = planted + 0.3 * torch.rand(STEPS * scale, 12, 32)
    run = partial(teams.mixer_groups, weights, window=2 * LENGTH)
    return Race(f"{STEPS} states, 12 teammates", run)


@job("teams.relevance_clusters")
def relevance_clusters(scale):
    team, rollout = recorded("", scale)
    return Race("50 steps", partial(teams.relevance_clusters, team, rollout[::5]))


def heard(scale):
    team, rollout = recorded("speaker-listener", scale)
    return partial(teams.messages, rollout, teams.Channel.between(team, "speaker_0", "listener_0"))


@job("teams.messages")
def messages(scale):
    return Race(f"{STEPS} steps", heard(scale))


@job("teams.align_messages")
def align_messages(scale):
    return Race(f"{STEPS} steps", partial(teams.align_messages, *[heard(scale)()] * 2))


def replaced(method, scale):
    team = recorded("speaker-listener", 1)[0]
    channel = teams.Channel.between(team, "speaker_0", "listener_0")
    return Race("2 episodes", partial(method, team, channel, episodes=2 * scale, **QUIET))


job("teams.swap_messages")(lambda scale: replaced(teams.swap_messages, scale))
job("teams.mute_messages")(lambda scale: replaced(teams.mute_messages, scale))


@job("teams.find_goals")
def find_goals(scale):
    rollout = recorded("", scale)[1]
    return Race(f"{STEPS} steps", partial(teams.find_goals, rollout, "act1", "landmark"))


@job("teams.redistribute")
def redistribute(scale):
    team, rollout = recorded("", 1)
    goals = teams.find_goals(rollout, "act1", "landmark")
    assignment = {"agent_0": goals.codes["agent_0"].goals[0]}
    run = partial(teams.redistribute, team, goals, assignment, episodes=2 * scale, **QUIET)
    return Race("2 episodes", run)
