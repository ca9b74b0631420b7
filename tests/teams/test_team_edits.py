"""The usual methods work on a team, a teammate and a critic, and an edit stays with its teammate."""

from functools import partial

import pytest
import torch
from torch import nn

import mechrl
from mechrl import targets, teams
from tests.support.games import Patrol
from tests.support.teams import Mlp
from tests.teams.test_team import THREE, Gru, recurrent

PUSH = torch.linspace(-3, 3, 8)


@pytest.fixture
def net():
    return Mlp(4, 8, 3)


@pytest.fixture
def team(net):
    """The step holds on to the shared module, as an adapter's does."""
    actor = mechrl.wrap(
        net, torch.zeros(1, 4), step=lambda obs: net.fc3(net.fc2(net.fc1(obs).relu()))
    )
    return teams.wrap(actor, teams.Value(Mlp(12, 8, 1)), env=partial(Patrol, THREE))


@pytest.fixture
def rollout(team):
    return mechrl.record(team, steps=60)


def who_changed(team, edited, rollout):
    return (edited(rollout).logits != team(rollout).logits).any(2).any(0).tolist()


def test_an_edit_to_one_teammate_leaves_those_who_share_its_weights_alone(team, net, rollout):
    before = {name: x.clone() for name, x in net.state_dict().items()}
    for edit in (mechrl.Steer("b.fc1", PUSH), team.on("b", mechrl.Steer("fc1", PUSH))):
        edited = team.edited(edit)
        assert who_changed(team, edited, rollout) == [False, True, False]
        wanted = net.fc3(net.fc2((net.fc1(rollout.obs["b"]) + PUSH).relu()))
        torch.testing.assert_close(edited(rollout).logits[:, 1], wanted)
        torch.testing.assert_close(edited["b"](rollout).logits, wanted)
        assert edited["a"].edits == ()
    heavier = team.with_weights({"b.fc3.weight": 2 * net.fc3.weight})
    assert who_changed(team, heavier, rollout) == [False, True, False]
    torch.testing.assert_close(heavier["b"](rollout).logits, heavier(rollout).logits[:, 1])
    torch.testing.assert_close(net.state_dict(), before)
    assert net.training
    assert not any(layer._forward_hooks for layer in net.modules())


def test_a_team_follows_its_modules_weights(team, net, rollout):
    with torch.no_grad():
        net.fc3.bias += 1
    torch.testing.assert_close(team(rollout).logits, rollout.outputs.logits + 1)


def test_an_edit_plays_alike_on_a_teammate_and_in_its_team(team):
    edit = mechrl.Steer("fc1", PUSH, when=lambda obs: obs[:, 0] > 0)
    alone, actors = team["b"].edited(edit), {name: team[name] for name in team.names}
    played = mechrl.evaluate(team.edited(team.on("b", edit)), episodes=5).by_teammate
    rebuilt = teams.wrap(actors | {"b": alone}, env=team.env)
    assert torch.equal(mechrl.evaluate(alone, episodes=5).returns, played[:, 1])
    assert torch.equal(mechrl.evaluate(rebuilt, episodes=5).by_teammate, played)
    changed = played != mechrl.evaluate(team, episodes=5).by_teammate
    assert changed.any(0).tolist() == [False, True, False]


def test_a_condition_reads_the_teammates_own_site(team, rollout):
    when = mechrl.Condition("fc1", lambda x: x[:, 0] > x[:, 1])
    edit = mechrl.Ablate("fc2", when=when)
    in_team = team.edited(team.on("c", edit))(rollout).logits[:, 2]
    assert torch.equal(in_team, team["c"].edited(edit)(rollout).logits)
    assert 0 < (in_team != rollout.outputs.logits[:, 2]).any(1).sum() < len(rollout)


def test_an_edit_that_needs_the_team_is_not_dropped_from_a_part(team):
    edited = team.edited(mechrl.Ablate("a.fc1", when=lambda obs: obs["b"][:, 0] > 0))
    with pytest.raises(ValueError, match="needs the whole team"):
        edited["a"]


def test_an_edit_reaches_memory_only_if_it_is_carried():
    team = teams.wrap(recurrent(Gru()), env=partial(Patrol, THREE))
    rollout = mechrl.record(team, steps=6)
    for carry in (False, True):
        after = team.edited(mechrl.Steer("b.gru", PUSH, carry=carry))(rollout).state
        changed = [not torch.equal(after[name], team(rollout).state[name]) for name in "abc"]
        assert changed == [False, carry, False]


def test_what_an_actor_sees_is_apart_from_what_the_critic_does(team, rollout):
    for site, critic_sees_it in (("a.obs", False), ("obs.a", True)):
        edited = team.edited(mechrl.Ablate(site))
        assert who_changed(team, edited, rollout) == [True, False, False]
        assert torch.equal(edited(rollout).value, team(rollout).value) != critic_sees_it
        torch.testing.assert_close(edited.critic()(rollout).value, edited(rollout).value)


def test_patching_agrees_between_the_team_and_its_parts(team, rollout):
    sweep, clean, corrupt = mechrl.patching.sweep, rollout[:20], rollout[20:40]
    target = team.target("b", targets.chosen_action)
    whole = sweep(team, clean, corrupt, ["a.relu", "b.relu"], target=target).values
    own = sweep(team["b"], clean, corrupt, ["relu"], target=targets.chosen_action).values
    torch.testing.assert_close(whole["b.relu"], own["relu"])
    assert own["relu"].any()
    assert not whole["a.relu"].any()
    values = [
        sweep(agent, clean, corrupt, ["critic.fc2"], target=targets.value).values["critic.fc2"]
        for agent in (team, team.critic())
    ]
    torch.testing.assert_close(*values)
    assert values[0].any()


def test_a_probe_finds_a_teammates_secret_only_in_it_and_the_critic(team):
    rollout = mechrl.record(team, steps=360, sites=["a.fc1", "b.fc1", "critic.fc1"])
    concepts = {"secret": rollout.obs["a"][:, 0]}
    scores = mechrl.probes.fit(rollout, concepts, untrained=1).to_frame().set_index("site").score
    assert scores["a.fc1"] > 0.99
    assert scores["critic.fc1"] > 0.3
    assert scores["b.fc1"] < 0.05
    own = mechrl.probes.fit(team["a"].view(rollout), concepts, untrained=1).to_frame()
    assert own.score.tolist() == pytest.approx([scores["a.fc1"]])


@pytest.mark.parametrize("site", ["b.relu", "critic.fc2"])
def test_an_autoencoder_is_spliced_into_one_part_of_the_team(team, site):
    rollout = mechrl.record(team, steps=60, sites=[site])
    dictionary = mechrl.sae.train(rollout, site=site, features=16, k=2, samples=2000)
    spliced = team.edited(dictionary.splice())
    wanted = dictionary.decode(dictionary.encode(rollout[site]))
    torch.testing.assert_close(spliced.run_with_cache(rollout, sites=site)[1][site], wanted)
    assert who_changed(team, spliced, rollout) == [False, site == "b.relu", False]


def test_a_splice_and_its_features_move_between_a_team_and_its_parts(team, rollout):
    dictionary = mechrl.sae.train(
        team["b"].view(rollout), site="relu", features=16, k=4, samples=2000
    )
    busiest = int(dictionary.encode(rollout["b.relu"]).sum(0).argmax())
    edits = [dictionary.splice(), mechrl.Ablate(dictionary.feature(busiest))]
    alone = team["b"].edited(*edits)
    named = [
        dictionary.splice("b.relu", name="code"),
        mechrl.Ablate(mechrl.Site("code.features")[busiest]),
    ]
    for edited in (
        team.edited(*(team.on("b", edit) for edit in edits)),
        team.edited(*named),
        teams.wrap([team["a"], alone, team["c"]], env=team.env),
    ):
        assert who_changed(team, edited, rollout) == [False, True, False]
        torch.testing.assert_close(edited(rollout).logits[:, 1], alone(rollout).logits)
        torch.testing.assert_close(edited["b"](rollout).logits, alone(rollout).logits)
    assert not torch.equal(alone(rollout).logits, team["b"].edited(edits[0])(rollout).logits)


def test_a_mixers_critic_takes_its_teammates_edits_along(net):
    team = teams.wrap(net, teams.Mixer.additive(), env=partial(Patrol, THREE), outputs="q")
    edited = team.edited(team.on("b", mechrl.Steer("fc1", PUSH)), mechrl.Ablate("obs.c"))
    rollout = mechrl.record(edited, steps=12, sites=[])
    torch.testing.assert_close(edited.critic()(rollout).value, rollout.outputs.q.amax(2).sum(1))


def test_an_untrained_teams_parts_are_untrained_too(team, rollout):
    fresh = team.untrained()
    assert who_changed(team, fresh, rollout) == [True] * 3
    torch.testing.assert_close(fresh["b"](rollout).logits, fresh(rollout).logits[:, 1])
    torch.testing.assert_close(fresh.critic()(rollout).value, fresh(rollout).value)


def test_steering_sweeps_agree_between_the_team_and_a_teammate(team, rollout):
    positive, options = rollout.obs["b"][:, 0] > 0, {"strengths": [6.0], "episodes": 4}
    curves = [
        mechrl.steering.sweep(agent, mechrl.steering.contrast(rows, site, positive), **options)
        for agent, rows, site in (
            (team, rollout, "b.relu"),
            (team["b"], team["b"].view(rollout), "relu"),
        )
    ]
    whole, own = (curve.returns[:, 1] - curve.returns[:, 0] for curve in curves)
    torch.testing.assert_close(whole, own)
    assert own.any()


def test_an_actor_with_a_window_plays_in_a_team():
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    team = teams.wrap(
        mechrl.wrap(net, torch.zeros(1, 4), window=mechrl.Window(3)), env=partial(Patrol, THREE)
    )
    rollout = mechrl.record(team, steps=6, sites=[])
    wanted = net(rollout.obs["c"][None, 2:5])
    torch.testing.assert_close(rollout.outputs.logits[4:5, 2], wanted)
    with pytest.raises(ValueError, match="cannot carry"):
        team.edited(mechrl.Ablate("a.1", carry=True))
