from dataclasses import replace
from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals import Change, branch, grid, hypothesis, judge, pong
from mechrl.rollouts.replayable import InexactError
from tests.support.lamps import Lamps, lamp_agent

SMALL = {"episodes": 12, "per_episode": 2}


def mirror(name):
    return Change(f"mirror {name}", lambda game: game.place(name, (8 - game.at[name][0], 2)))


@cache
def mirrored(name):
    return branch(lamp_agent(), mirror(name), episodes=12, per_episode=5)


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


def test_an_effect_must_beat_the_sham_and_the_change_must_show_on_the_concept():
    options = {"change": mirror("coin"), "behaviour": "policy", **SMALL}
    matched = hypothesis(lamp_agent(), concept="coin", sham=mirror("coin"), **options)
    elsewhere = hypothesis(lamp_agent(), concept=lambda env: (1, 0, 2, 9), **options)
    assert "does not single it out" in elsewhere.reason
    insisted = hypothesis(
        lamp_agent(), concept=lambda env: (1, 0, 2, 9), expect_saliency="high", **options
    )
    assert (elsewhere.verdict, insisted.verdict) == ("inconclusive", "refuted")
    assert "no test of that" in elsewhere.reason
    few = hypothesis(lamp_agent(), concept="coin", **options | {"episodes": 3})
    for test, why in ((matched, "sham"), (few, "8 episodes")):
        assert test.verdict == "inconclusive"
        assert why in test.reason


def test_a_measure_that_reads_the_changed_game_is_not_put_down_to_the_agent():
    def lamps_column(each):
        return each.first.obs[:, 1].sum(1).argmax(1)

    moved = branch(lamp_agent(), grid.move("lamp", to=(8, 4)), steps=1, **SMALL)
    test = judge(moved, concept="lamp", behaviour=lamps_column)
    assert test.effect().low > 1
    assert "does not notice" in test.reason


def test_too_few_unmoved_states_or_a_change_not_yet_seen_refute_nothing():
    asked = {"agent": lamp_agent(), "concept": "lamp", "behaviour": "policy", **SMALL}
    for change, why in (mirror("lamp"), "59 states"), (lambda x: setattr(x, "slip", 1), "not seen"):
        test = hypothesis(change=change, **asked)
        assert test.verdict == "inconclusive"
        assert why in test.reason


class Fenced(Lamps):
    """The lamp says which action is legal."""

    def action_masks(self):
        return np.arange(2) == (self.at["lamp"][0] > 4)


def test_a_change_in_what_is_legal_is_no_change_of_policy():
    agent = mechrl.wrap(
        lamp_agent().module, torch.zeros(1, 2, 5, 9), outputs="q", env=Fenced, masked=True
    )
    branches = branch(agent, mirror("lamp"), steps=1, episodes=8, per_episode=1)
    assert (branches.changed.first.actions != branches.untouched.first.actions).all()
    assert not judge(branches, concept="lamp", behaviour="policy").values.any()


class Jackpot(Lamps):
    """After twelve right answers in a row, which random play does not give, it pays at random."""

    def reset(self, **options):
        answer = super().reset(**options)
        self.left, self.streak = 30, 0
        return answer

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.streak = (self.streak + 1) * reward
        return obs, np.random.default_rng().random() if self.streak > 12 else reward, *rest


class Walled(Lamps):
    def __init__(self):
        super().__init__()
        self.walls = set()


def test_branches_that_are_not_exact_are_an_error():
    options = {"episodes": 2, "when": range(1)}
    with pytest.raises(InexactError, match="with the same actions"):
        branch(lamp_agent(), mirror("lamp"), Jackpot, **options)
    assert len(branch(lamp_agent(), mirror("lamp"), Jackpot, verify=False, **options)) == 2
    with pytest.raises(InexactError, match="writes to walls"):
        branch(
            lamp_agent(),
            lambda game: game.walls.add(len(game.walls)),
            lambda: mechrl.Replayable(Walled()),
            **options,
        )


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


def test_a_game_whose_objects_cannot_be_placed_still_branches():
    def make():
        space = gym.spaces.Box(0, 255, (210, 160), np.uint8)
        game = mechrl.make_env("ALE/Pong-v5", obs_type="grayscale")
        return gym.wrappers.TransformObservation(game, lambda x: x[::-1].copy(), space)

    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(210 * 160, 6))
    agent = mechrl.wrap(net, torch.zeros(1, 210, 160), env=make)
    branches = branch(agent, pong.set_score(player=9), episodes=1, when=range(20, 21), steps=1)
    assert not torch.equal(*(rows.obs for rows in branches.pairs))
    with pytest.raises(NotApplicableError, match="No object can be placed"):
        judge(branches, concept="ball", behaviour="policy")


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
