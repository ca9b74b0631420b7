"""Play, concepts and cards, on agents whose mechanism is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.core.errors import NotApplicableError
from mechrl.probes.exemplars import Leaf
from mechrl.sae import cards, evaluate, match, pictures
from mechrl.sae.layout import SiteLayout
from tests.sae.support import exact, in_episodes, with_weights
from tests.sae.test_splicing import mixed_pointer
from tests.support.data import noise, walks
from tests.support.environments import Countdown, Pointer
from tests.support.networks import Mlp, agent_of
from tests.support.planted import pointer_agent

HOSTILE = "=1+1</script><b>"


def test_play_tells_apart_two_dictionaries_that_explain_as_much_variance():
    agent, whole = pointer_agent(), exact("0", 8)
    rollout = mechrl.record(agent, steps=2000, sites=["0"])

    def lacking(entry):
        encoder = whole.W_enc.index_fill(0, torch.tensor(entry), 0)
        return evaluate(with_weights("0", encoder), rollout, episodes=12)

    harmless, blind = lacking(5), lacking(0)
    for found in (harmless, blind):
        assert found.reconstruction.variance_explained.mean == pytest.approx(7 / 8, abs=0.02)
        assert found.reconstruction.dead == 2 / 16
    assert harmless.kept().mean == pytest.approx(1)
    assert harmless.matters
    assert harmless.reconstruction.kl.mean == 0
    assert not blind.matters
    assert blind.change("spliced").high < 0
    assert blind.reconstruction.kl.mean == pytest.approx(0.5, abs=0.05)
    # Flipping the sign of an error leaves its square, and so this reward, as it is.
    assert_close(blind.returns[2], blind.returns[1])
    assert_close(blind.kl[1], -blind.returns[1] / 20)
    assert torch.equal(blind.returns[0], mechrl.evaluate(agent, episodes=12).returns)


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.Identity()

    def forward(self, obs, state):
        state = self.memory(obs + state / 2)
        return state[:, :1].tanh(), state


def test_a_dictionary_that_blows_up_in_memory_is_reported_and_not_averaged_away():
    agent = mechrl.wrap(
        Leaky(), torch.zeros(1, 8), outputs=("action", "state"), state=torch.zeros(8), env=Pointer
    )
    sae = exact("memory", 8)
    loud = with_weights("memory", sae.W_enc, sae.W_dec * 1e6)
    found = evaluate(loud, mechrl.record(agent, steps=50, sites=["memory"]), episodes=3)
    assert found.diverged["spliced"] == 0
    assert found.diverged["spliced, carried"] == 3
    assert np.isnan(found.kept("spliced, carried").mean)
    assert "NaN in 3" in found._repr_html_()


def test_a_feature_is_matched_with_the_range_that_it_fires_in_and_beats_the_units():
    place = torch.arange(8).repeat(250)[torch.randperm(2000)]
    mixing = torch.linalg.qr(noise(8, 8)).Q
    x = (torch.eye(8)[place] + 0.05 * noise(2000, 8)) @ mixing.T
    labels = {"place": place.double().masked_fill(torch.arange(2000) % 7 == 0, torch.nan)}
    found = match(with_weights("x", mixing), in_episodes(x, 100), labels, features=[3]).to_frame()
    assert found["label"].tolist() == ["place at 3"]
    assert found["r"][0] > 0.98
    assert found["lead_low"][0] > 0
    units = max(abs(np.corrcoef(unit, place == 3)[0, 1]) for unit in x.T)
    assert found["unit_r"][0] == pytest.approx(units, abs=0.06)


def test_no_feature_matches_an_unrelated_random_walk():
    x, label = walks(40, 50, 32, seed=0), walks(40, 50, 1, seed=1)[:, 0]
    rollout = in_episodes(x, 50, concepts={"walk": label, "own": -x[:, 4]})
    found = match(exact("x", 32), rollout).to_frame().set_index("concept")
    assert found["low"]["walk"] < 0
    assert found["any_unit_r"]["own"] == pytest.approx(1)
    assert (found["lead_low"] < 0).all()
    with pytest.raises(NotApplicableError, match="No concept varies"):
        match(exact("x", 32), rollout, {"flat": label * 0})


def test_a_card_shows_what_a_planted_feature_responds_to_and_does():
    agent, sae = mixed_pointer()
    sae.W_enc[:, 15] = 0
    rollout = mechrl.record(agent, steps=600, sites=["0"])
    found = cards(sae, rollout, [8, 1, 15], states=600)
    card, activation = found[8], (-rollout.obs[:, 0]).relu()
    assert found.dead == [15]
    assert card.counts.sum() == (activation > 0).sum() == round(card.frequency * 600)
    assert torch.isclose(card.values.mean(), -activation[activation > 0].mean(), rtol=1e-4)
    assert found[1].values.abs().max() < 1e-5 < found[1].effects[:, 1, 0].abs().max()
    assert (card.match["concept"], found[1].match["concept"]) == ("obs[0]", "obs[1]")
    shown = pd.DataFrame(card.examples)
    assert shown["row"][0] == activation.argmax()
    assert shown["episode"][:6].is_unique
    middles = activation[activation > 0].quantile(torch.linspace(11, 1, 6) / 12)
    assert_close(torch.tensor(card.examples["activation"][6:]), middles, rtol=0, atol=0.05)
    assert torch.equal(card.obs["obs"], rollout.obs[card.examples["row"]])


def test_the_receptive_field_is_the_one_that_kernels_and_strides_give():
    layers = [nn.Conv2d(2, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten()]
    agent = mechrl.wrap(nn.Sequential(*layers, nn.Linear(280, 2)), torch.zeros(1, 2, 15, 19))
    obs = noise(40, 2, 15, 19) / 10
    obs[:, 1, 6:9, 12:15] += 20
    rollout = mechrl.replay(agent, in_episodes(obs, 5, obs=obs), sites=["2"])
    layout, leaf = SiteLayout("2", (8, 5, 7), 0), Leaf.of(rollout, "obs")
    expected = torch.zeros(1, 15, 19, dtype=torch.bool)
    expected[0, 2:9, 6:13] = True
    fields = pictures.receptive_fields(agent, layout, torch.tensor([1 * 7 + 3]), "obs", leaf)
    assert torch.equal(fields, expected)
    (card,) = cards(exact("2", 8), rollout, 1)
    box = (card.obs["obs"][0] == torch.tensor(pictures.OUTLINE)).all(-1).nonzero()
    assert (box.amin(0) <= torch.tensor([8, 14])).all()
    assert (box.amax(0) >= torch.tensor([6, 12])).all()
    assert (box.amax(0) - box.amin(0) <= 8).all()


@pytest.fixture(scope="module")
def results():
    torch.manual_seed(0)
    agent = agent_of(Mlp(), env=Countdown, act="sample", name=HOSTILE)
    rollout = mechrl.record(agent, steps=200)
    sae, labels = mechrl.sae.train(rollout, "act2", samples=5000), {HOSTILE: rollout.obs[:, 2]}
    fidelity = evaluate(sae, rollout, episodes=3)
    made = cards(sae, rollout, 3, concepts=labels, actions=[HOSTILE, "other"])
    return [fidelity, fidelity.reconstruction, match(sae, rollout, labels), made, made.cards[0]]


@pytest.mark.parametrize("at", range(5))
def test_a_result_comes_back_from_its_file_and_keeps_names_as_text(results, at, tmp_path):
    for suffix in ("safetensors", "csv", "html"):
        results[at].save(tmp_path / f"result.{suffix}")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert_close(loaded.values, results[at].values, rtol=0, atol=0, equal_nan=True)
    pd.testing.assert_frame_equal(loaded.to_frame(), results[at].to_frame())
    assert "<b>" not in (tmp_path / "result.html").read_text()
    assert ",=" not in (tmp_path / "result.csv").read_text()


def test_a_units_own_negative_side_does_not_beat_the_units():
    x, present = 0.1 * noise(1000, 9, 4), noise(1000, seed=1) > 0
    x[torch.arange(1000), torch.arange(1000) % 9, 2] -= 3.0 * present
    found = match(exact("x", 4), in_episodes(x, 50), {"present": present}).to_frame()
    assert found["r"][0] > 0.99
    assert found["unit_r"][0] > 0.99


def test_a_card_names_an_action_only_if_it_is_surely_moved(results):
    def card(effects, measure):
        names = {"measure": measure, "actions": [str(n) for n in range(effects.shape[1] - 1)]}
        both = effects[:, None].expand(-1, 2, -1)
        return replace(results[4], effects=both, episode=torch.arange(20), settings=names)

    chance = [card(noise(20, 19, seed=seed), "probability").favours for seed in range(100)]
    assert sum(x is not None for x in chance) <= 7
    assert card(1e-8 * (1 + noise(20, 3).abs()), "advantage").favours is None
    lowered = card(0.01 * noise(20, 3) + torch.tensor([0.1, -1, 0]), "action")
    assert lowered.favours == "lower 1"
    assert lowered.largest[0] == pytest.approx(-1, abs=0.02)


def test_a_critics_features_are_scored_and_have_effects_on_its_value():
    team = mechrl.load("spread")
    rollout = mechrl.replay(team.critic(), mechrl.record(team, steps=100), sites=["critic.act2"])
    sae = mechrl.sae.train(rollout, features=16, k=4, samples=2000)
    assert "action KL" not in mechrl.sae.score(sae, rollout).sums
    (card,) = cards(sae, rollout, 1, states=100)
    fires = rollout[sae.encode(rollout["critic.act2"])[..., card.feature].any(1)]
    without = team.critic().edited(sae.splice(error=True), mechrl.Ablate(sae.feature(card.feature)))
    expected = (team.critic()(fires).value - without(fires).value).mean()
    assert card.to_frame()["effect"].tolist() == pytest.approx([float(expected)], abs=1e-4)


def test_intervals_stay_within_what_a_measure_can_be(results):
    sums = torch.tensor([[10.0, 10], [7, 10]])
    found = replace(results[1], sums={"same action": sums, "variance explained": sums})
    assert found.agreement == pytest.approx((0.85, 0, 1))
    assert found.variance_explained.high == 1


def test_usual_mistakes_are_refused_before_the_work():
    agent = agent_of(Mlp(), env=Countdown)
    rollout = mechrl.record(agent, steps=50)
    with pytest.raises(TypeError, match="not the agent"):
        mechrl.sae.train(agent, "act1")
    with pytest.raises(TypeError, match="dictionary comes first"):
        mechrl.sae.score(rollout, exact("act1", 8))
    with pytest.raises(ValueError, match="not Adam's own"):
        mechrl.sae.train(rollout, "act1", learning_rate=3e-4)
    with pytest.raises(ValueError, match="comes after"):
        mechrl.sae.train(rollout, "act2", target="act1")
