from dataclasses import replace
from functools import cache

import gymnasium as gym
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals import Change, branch, grid, hypothesis, judge, pong
from tests.support.lamps import Lamps, lamp_agent

SMALL = {"episodes": 12, "per_episode": 2}


def mirror(name):
    return Change(f"mirror {name}", lambda game: game.place(name, (8 - game.at[name][0], 2)))


@cache
def mirrored(name):
    return branch(lamp_agent(), mirror(name), **SMALL)


@pytest.mark.parametrize("method", ["gradient", "occlusion", "object_masking"])
def test_the_distractor_is_refuted_and_the_cause_supported(method):
    lamp, coin = (
        judge(mirrored(name), concept=name, behaviour="policy", method=method)
        for name in ("lamp", "coin")
    )
    assert lamp.saliency["untouched"].mean() > 2 * coin.saliency["untouched"].mean()
    assert (lamp.verdict, coin.verdict) == ("refuted", "supported")
    assert coin.values.eq(1).all()


def test_predictions_have_a_direction():
    branches = branch(lamp_agent(), grid.move("coin", to=(8, 0)), **SMALL)

    def verdict(**predictions):
        def rightward(each):
            return each.actions.nanmean(1)

        return judge(branches, concept="coin", behaviour=rightward, **predictions).verdict

    assert verdict(expect="rises", expect_saliency="follows") == "supported"
    assert verdict(expect="falls") == "refuted"
    assert verdict(margin=2.0) == "refuted"
    gone = branch(lamp_agent(), grid.remove("lamp"), **SMALL)
    for predicted, expected in (
        ("falls", "supported"),
        ("rises", "refuted"),
        ("follows", "refuted"),
    ):
        test = judge(gone, concept="lamp", behaviour="value", expect_saliency=predicted)
        assert test.verdict == expected


def test_what_a_change_does_by_itself_is_not_put_down_to_the_agent():
    options = {"concept": "coin", "behaviour": "return", **SMALL}
    test = hypothesis(lamp_agent(), change=grid.remove("coin"), **options)
    assert test.effect().high < -1
    assert test.verdict == "inconclusive"
    assert "does not notice" in test.reason


def test_an_effect_must_beat_the_sham_and_a_map_that_misses_the_concept_is_noted():
    options = {"change": mirror("coin"), "behaviour": "policy", **SMALL}
    matched = hypothesis(lamp_agent(), concept="coin", sham=mirror("coin"), **options)
    elsewhere = hypothesis(lamp_agent(), concept=lambda env: (1, 0, 2, 9), **options)
    assert "does not single it out" in elsewhere.reason
    insisted = hypothesis(
        lamp_agent(), concept=lambda env: (1, 0, 2, 9), expect_saliency="high", **options
    )
    assert (elsewhere.verdict, insisted.verdict) == ("supported", "refuted")
    few = hypothesis(lamp_agent(), concept="coin", **options | {"episodes": 3})
    for test, why in ((matched, "sham"), (few, "8 episodes")):
        assert test.verdict == "inconclusive"
        assert why in test.reason


def test_a_change_with_no_expected_effect_is_seldom_supported():
    """The coin goes to a random place, as it began in one. Each test has ten episodes."""
    branches = branch(
        lamp_agent(slip=0.3), grid.move("coin"), episodes=400, per_episode=1, when=range(1), steps=3
    )
    whole = judge(branches, concept="coin", behaviour=lambda x: x.actions.mean(1), margin=0)
    assert whole.values.ne(0).float().mean() > 0.3
    parts = (
        replace(
            whole,
            behaviour=tree.take(whole.behaviour, rows),
            saliency=tree.take(whole.saliency, rows),
            episode=whole.episode[rows],
        )
        for rows in torch.arange(400).split(10)
    )
    assert [part.verdict for part in parts].count("supported") <= 2


def test_untouched_branches_are_the_recorded_episodes_with_their_memory():
    agent = mechrl.load("memory-gru", act="sample")
    options = {"episodes": 6, "per_episode": 2, "when": range(4), "steps": 3}
    branches = branch(agent, grid.remove((1, 2)), **options)
    rollout, first = mechrl.record(agent, steps=200, sites=[]), branches.untouched.first
    for row, key in enumerate(zip(first.episode, first.step, strict=True)):
        later = rollout[(rollout.episode == key[0]) & (rollout.step >= key[1])][:3]
        assert_close(first.state[row], later.state[0])
        assert branches.untouched.actions[row, : len(later)].tolist() == later.actions.tolist()
    assert first.state.any()
    # The cue is seen at step 0 alone.
    differs = (branches.changed.first.obs != first.obs).flatten(1).any(1)
    assert torch.equal(differs, first.step == 0)


def test_pongs_pairs_differ_in_the_score_alone_and_in_every_stacked_frame():
    agent = mechrl.load("pong")
    options = {"episodes": 2, "per_episode": 3, "when": range(20, 60), "steps": 2}
    branches = branch(agent, pong.set_score(player=18), **options)
    clean, corrupt = branches.pairs
    differs = clean.obs != corrupt.obs
    top, left, bottom, right = branches.changed.boxes["player_score"][0].long()
    assert differs[..., top:bottom, left:right].flatten(2).any(2).all()
    differs[..., top:bottom, left:right] = False
    assert not differs.any()
    assert corrupt.concepts["player_score"].eq(18).all()
    assert not branches.changed.returns.any()
    assert not torch.equal(branches.sham.first.obs, clean.obs)


def test_branches_give_pairs_for_patching_and_a_contrast_for_steering():
    agent, branches = mirrored("coin").agent, mirrored("coin")
    effects = mechrl.patching.sweep(agent, *branches.pairs, sites=["features"]).values["features"]
    assert_close(effects, torch.tensor([4.0, 0]).expand(len(branches), 2))

    toward_right = branch(agent, grid.move("coin", to=(8, 0)), **SMALL).contrast("features")
    steered = agent.edited(mechrl.Steer(toward_right, strength=5))
    assert steered(branches.untouched.first).action.eq(1).all()


class Forgetful(Lamps):
    def step(self, action):
        self.mood = "calm"
        return super().step(action)


def test_bad_questions_say_what_is_wrong():
    agent, asked = (
        lamp_agent(),
        {"concept": "coin", "change": mirror("coin"), "behaviour": "policy"},
    )
    for wrong, message in [
        ({"concept": "coins"}, "Did you mean 'coin'"),
        ({"behaviour": "returns"}, "Did you mean 'return'"),
        ({"behaviour": lambda each: each.rewards}, "one finite number"),
        ({"method": "gradients"}, "Did you mean 'gradient'"),
        ({"expect": "up"}, "rises, falls"),
        ({"when": range(50, 60)}, "No step passed"),
        ({"change": grid.move("coin", by=(9, 0))}, "Off the board"),
    ]:
        with pytest.raises(ValueError, match=message):
            hypothesis(agent, **asked | {"episodes": 2} | wrong)
    with pytest.raises(NotApplicableError, match="undid"):
        branch(agent, lambda game: setattr(game, "mood", "wild"), Forgetful, episodes=2)


def test_a_frame_stack_is_refilled_before_the_first_decision():
    def make():
        return gym.wrappers.FrameStackObservation(mechrl.make_env("CartPole-v1"), 3)

    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
    agent = mechrl.wrap(net, torch.zeros(1, 3, 4), env=make)
    pushed = Change("push", lambda game: game.state.put(0, game.state[0] + 1))
    clean, corrupt = branch(agent, pushed, episodes=3, when=range(3)).pairs
    assert_close(corrupt.obs - clean.obs, torch.tensor([1.0, 0, 0, 0]).expand_as(clean.obs))
    with pytest.raises(ValueError, match="settle=3"):
        branch(agent, pushed, settle=1)


def test_a_test_comes_back_from_its_file_and_its_names_stay_text(tmp_path):
    hostile = replace(mirror("coin"), name="=1+1</script><b>")
    test = hypothesis(lamp_agent(), concept="coin", change=hostile, behaviour="policy", **SMALL)
    test.save(tmp_path / "test.safetensors")
    loaded = mechrl.load_result(tmp_path / "test.safetensors")
    pd.testing.assert_frame_equal(loaded.to_frame(), test.to_frame())
    assert (repr(loaded), loaded.settings) == (repr(test), test.settings)
    page = test._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
