from functools import partial

import pytest
import torch
from torch import nn

import mechrl
from mechrl import teams
from tests.support.data import noise
from tests.support.games import Patrol
from tests.teams.test_team import THREE

ASKED = {"meaning": "speaker_0.goal", "outcome": "listener_0.landmark"}
CHANNEL = teams.Channel("listener_0", mechrl.Site("obs")[8:11])


@pytest.fixture(scope="module")
def team():
    return mechrl.load("speaker-listener")


@pytest.fixture(scope="module")
def heard(team):
    return teams.messages(mechrl.record(team, steps=400, max_steps=4, sites=[]), CHANNEL)


@pytest.fixture(scope="module")
def swapped(team):
    return teams.swap_messages(team, teams.Channel.between(team, *team.names), **ASKED)


def test_swapping_the_message_redirects_the_listener(swapped):
    shares = swapped.to_frame().set_index("arm")["as swapped in"]
    assert swapped.redirected.mean >= 0.9
    assert (swapped.meant != swapped.swapped_in).all()
    assert shares["intact"] < 0.1
    assert shares["same meaning"] < 0.1
    assert shares["muted"] < 0.5
    assert swapped.change("swapped").high < swapped.change("muted").high < 0
    assert not swapped.kl[0].any()


def test_the_intact_arm_is_the_team_as_it_plays(team, swapped):
    assert torch.equal(swapped.returns[0, :5], mechrl.evaluate(team, episodes=5).returns)


def test_muting_is_hearing_zeros(team):
    muted = teams.mute_messages(team, CHANNEL, episodes=8)
    deaf = team.edited(mechrl.Ablate(CHANNEL.site_in(team)))
    torch.testing.assert_close(muted.returns[1], mechrl.evaluate(deaf, episodes=8).returns)
    assert muted.change("scrambled").mean < 0


def test_a_listener_who_ignores_the_message_shows_no_effect(team):
    weights = team.module.listener_0.fc1.weight.clone()
    weights[:, 8:] = 0
    deaf = team.with_weights({"listener_0.fc1.weight": weights})
    effect = teams.swap_messages(deaf, CHANNEL, episodes=6, max_steps=6, **ASKED)
    assert not effect.kl.any()
    assert (effect.returns == effect.returns[0]).all()


def test_a_message_holds_the_goal_and_nothing_else_that_the_listener_sees_does(heard):
    concepts = {
        "goal": heard.concepts["speaker_0.goal"].long(),
        "x": heard.concepts["listener_0.x"],
    }
    scores = mechrl.probes.fit(heard, concepts).to_frame().set_index("concept")
    assert heard["message"].sum(1).eq(1).all()
    assert scores.score["goal"] == pytest.approx(1)
    assert scores.observation["goal"] < 0.5
    assert not scores.decodable["x"]


def test_a_translator_lets_a_listener_follow_a_stranger(team, heard):
    relabel = mechrl.Edit("head", lambda logits: logits.roll(1, 1))
    speaker = team["speaker_0"].edited(relabel)
    strangers = teams.wrap([speaker, team["listener_0"]], env=team.env)
    record = partial(mechrl.record, strangers, steps=200, max_steps=4, sites=[])
    by_step = teams.align_messages(teams.messages(record(), CHANNEL), heard)
    by_goal = teams.align_messages(
        teams.messages(record(seed=1), CHANNEL), heard, by=ASKED["meaning"]
    )
    for alignment in (by_step, by_goal):
        assert torch.equal(alignment.translate(torch.eye(3)), torch.eye(3).roll(-1, 1))
        assert alignment.score().mean == 1
        assert alignment.score("as they are").mean == 0
        assert alignment.score("shuffled").mean < 0.55
    translated = strangers.edited(by_step.translator(strangers, CHANNEL))
    usual, lost, found = (
        mechrl.evaluate(x, episodes=4).returns for x in (team, strangers, translated)
    )
    assert torch.equal(found, usual)
    assert lost.mean() < usual.mean()
    with pytest.raises(ValueError, match="one seed"):
        teams.align_messages(teams.messages(record(seed=1, steps=40), CHANNEL), heard)


def test_continuous_messages_align_only_if_they_are_related():
    def said(x):
        return mechrl.Rollout.from_tensors({"message": x}, torch.arange(400) // 10)

    ours, mixing = noise(400, 4), noise(4, 6, seed=1)
    related = teams.align_messages(said(ours), said(ours @ mixing + 2))
    torch.testing.assert_close(related.weights, mixing, atol=1e-3, rtol=1e-3)
    assert related.score().mean > 0.999
    assert related.score("shuffled").mean < 0.02
    assert teams.align_messages(said(ours), said(noise(400, 6, seed=2))).score().mean < 0.02


def test_a_message_inside_a_network_can_be_swapped():
    net = nn.ModuleDict({"say": nn.Linear(4, 2), "head": nn.Linear(2, 3, bias=False)})
    listener = mechrl.wrap(
        net, {"a": torch.zeros(1, 4)}, step=lambda obs: net.head(net.say(obs["a"]))
    )
    team = teams.wrap([nn.Linear(4, 3), listener, nn.Linear(4, 3)], env=partial(Patrol, THREE))
    channel = teams.Channel("b", "say")
    rollout = mechrl.record(team, steps=12, sites=[])
    torch.testing.assert_close(
        teams.messages(rollout, channel)["message"], net.say(rollout.obs["a"])
    )
    # With two episodes, each hears the other's messages, and so takes the other's actions.
    own = rollout.actions[:, 1].view(2, 6).flip(0) * rollout.obs["b"][:, 0].view(2, 6)
    others = rollout.teammate_rewards[:, [0, 2]].view(2, -1).sum(1)
    torch.testing.assert_close(
        teams.swap_messages(team, channel, episodes=2).returns[1],
        own.sum(1) + others,
        atol=1e-5,
        rtol=1e-5,
    )


def test_the_same_meaning_comes_from_another_episode():
    team = teams.wrap(nn.Linear(4, 3), env=partial(Patrol, THREE))
    effect = teams.swap_messages(
        team,
        teams.Channel("b", "obs"),
        meaning=lambda env: env.unwrapped.seen["a"][0] > 0,
        episodes=12,
    )
    assert effect.kl[effect.arms.index("same meaning")].min() > 0


def test_results_round_trip_and_draw(swapped, heard, tmp_path):
    for result in (swapped, teams.align_messages(heard, heard)):
        result.save(tmp_path / "result.safetensors")
        assert (
            mechrl.load_result(tmp_path / "result.safetensors").to_frame().equals(result.to_frame())
        )
        assert result.plot().to_dict()


def test_bad_channels_and_meanings_are_refused(team):
    swap = partial(teams.swap_messages, team, episodes=3, max_steps=2)
    with pytest.raises(ValueError, match="does not say where speaker_0 hears"):
        teams.Channel.between(team, "listener_0", "speaker_0")
    with pytest.raises(ValueError, match="Did you mean 'listener_0'"):
        swap(teams.Channel("listener", "obs"))
    with pytest.raises(ValueError, match="holds no entries"):
        swap(teams.Channel("listener_0", mechrl.Site("obs")[11:14]))
    with pytest.raises(ValueError, match="no episode with another meaning"):
        swap(CHANNEL, meaning=lambda env: 1)
    with pytest.raises(ValueError, match="both meaning= and outcome="):
        _ = swap(CHANNEL).redirected
