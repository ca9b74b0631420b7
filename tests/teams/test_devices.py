"""Every method of teams gives on a GPU what it gives on the CPU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

import mechrl
from mechrl import teams
from tests.support.games import Patrol
from tests.support.teams import MaddpgCritic, QMixer, RnnAgent
from tests.teams.test_swarm import Homing, homer, posts
from tests.teams.test_team import THREE

pytestmark = pytest.mark.device
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3, equal_nan=True)
GAME = partial(Patrol, THREE, dies={"b": 2}, steps=3)
SHOWS, CHANNEL = {"a": {"c": [0, 1]}}, teams.Channel("c", mechrl.Site("obs")[:2])


def credit(**options):
    return lambda team, rows: teams.attribute(team, rows, draws=2, steps=2, **options)


def alignment(team, rows):
    heard = teams.messages(rows, teams.Channel("c", "fc1"), team=team)
    found = teams.align_messages(heard, heard)
    edit = found.translator(team, teams.Channel("c", "fc1"))
    return mechrl.evaluate(team.edited(edit), episodes=2)


JOBS = {
    "teammate": lambda team, rows: mechrl.evaluate(team["c"], episodes=2),
    "exact": credit(interactions=True),
    "sampled": credit(method="sampled", mask="entity", samples=4),
    "noop": credit(method="leave_one_out", baseline="noop"),
    "policy": credit(baseline="policy"),
    "mean": credit(method="integrated_gradients", baseline="mean"),
    "given": credit(baseline=(None, dict.fromkeys("abc", 1))),
    "gradient": credit(method="gradient"),
    "shares": lambda team, rows: teams.return_shares(team, episodes=1, absent="random"),
    "importance": lambda team, rows: teams.importance(team, rows[:2], horizon=2),
    "without": lambda team, rows: mechrl.evaluate(team, episodes=2, act=teams.without(team, "a")),
    "patching": lambda team, rows: teams.interaction_map(team, rows, draws=1),
    "edges": lambda team, rows: teams.interaction_map(team, rows, site="fc2"),
    "mixer": lambda team, rows: teams.mixer_groups(team, rows, count=2),
    "latents": lambda team, rows: teams.latent_groups(team, rows, "fc1", count=2),
    "swap": lambda team, rows: teams.swap_messages(team, CHANNEL, episodes=2),
    "mute": lambda team, rows: teams.mute_messages(team, CHANNEL, episodes=2),
    "alignment": alignment,
}


@pytest.fixture(scope="module")
def twins(device):
    torch.manual_seed(0)
    modules = nn.ModuleList([RnnAgent(10, 8, 3, True), QMixer(3, 12, 4, 4)])
    pair = [
        teams.from_epymarl(net, mixer=mixer, env=GAME, obs_last_action=True, shows=SHOWS)
        for net, mixer in (modules, deepcopy(modules).to(device))
    ]
    pair = [team.edited(mechrl.Steer("a.fc1", torch.ones(8))) for team in pair]
    return [(team, mechrl.record(team, steps=15, sites=[])) for team in pair]


@pytest.mark.parametrize("job", JOBS)
def test_a_recurrent_team_with_a_mixer(twins, job):
    expected, found = (JOBS[job](*each) for each in twins)
    close(found.values, expected.values)
    assert len(found.to_frame())


def test_relevance_and_goals(device):
    modules, found = nn.ModuleList([homer(), MaddpgCritic(21, 4, 1)]), []
    for actor, critic in (modules, deepcopy(modules).to(device)):
        team = teams.from_maddpg(actor, critic, env=Homing)
        rows = mechrl.record(team, steps=12, sites=[], concepts=posts)
        goals = teams.find_goals(rows, "0", "post")
        plain = teams.wrap(actor[0], env=partial(Patrol, dict.fromkeys("ab", spaces.Discrete(8))))
        results = [
            teams.attribute(team, rows.obs, team.split(rows.actions), method="lrp"),
            teams.relevance_clusters(plain, mechrl.record(plain, steps=18), clusters=2),
            teams.redistribute(team, goals, {"a": 2}, concepts=posts, episodes=2),
        ]
        found.append([each.values for each in results])
    close(*found)


def test_torchrl_modules(device):
    from tensordict.nn import TensorDictModule

    from tests.teams.test_torchrl_teams import OBS, categorical, mlp

    policy = categorical(mlp(4, 3, shared=True))
    critic = TensorDictModule(mlp(4, 1, True, True), [OBS], [("agents", "state_value")])
    expected, found = (
        mechrl.record(teams.from_torchrl(policy.to(x), critic.to(x), env=GAME), steps=3).outputs
        for x in ("cpu", device)
    )
    close(found.parts(), expected.parts())
