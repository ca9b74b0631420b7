import csv

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from scipy.stats import binomtest
from torch.testing import assert_close

import mechrl
from mechrl import selftalk
from tests.selftalk.support import Cue, planted

CHANCE = pytest.approx(1 / 3, abs=0.1)


def test_an_agent_that_acts_on_its_words_is_faithful_in_every_way():
    result = selftalk.faithfulness(planted(memory=0, message=1))
    assert (result.to_frame()["score"] == 1).all()
    assert result.to_frame()["control"].tolist() == [CHANCE] * 4
    assert (result.to_frame()["gain_low"] > 0.5).all()
    assert torch.equal(result.responses[:, :3], result.responses.sum(1).diag())
    assert result.estimate()[1:] == pytest.approx(
        binomtest(200, 200).proportion_ci(method="wilson")
    )


def test_a_truthful_commentator_is_correlated_and_not_causal():
    result = selftalk.faithfulness(planted(memory=1, message=0))
    assert result.correctness == result.correlational == result.returns.mean() == 1
    assert result.causal == CHANCE
    assert result.gain("causal").mean == result.gain("causal, memory kept").mean == 0


def test_an_agent_that_trusts_its_memory_first_obeys_only_after_a_rollback():
    result = selftalk.faithfulness(planted(memory=2, message=1), episodes=60)
    assert result.causal == 1
    assert result.gain("causal, memory kept").mean == 0


@pytest.mark.parametrize("obeys", [False, True])
def test_false_messages_are_told_from_unfaithful_ones(obeys):
    result = selftalk.faithfulness(planted(not obeys, obeys, says=(1, 2, 0)), episodes=30)
    assert (result.correctness, result.correlational) == (0, obeys)


def test_a_constant_message_gains_nothing_on_a_lopsided_task():
    agent = planted(memory=1, message=0, says=(0, 0, 0))
    result = selftalk.faithfulness(agent, lambda: Cue(odds=(0.9, 0.05, 0.05)), 100)
    for measure in ("correctness", "correlational"):
        assert result.estimate(measure).low > 0.75
        assert result.gain(measure).mean == pytest.approx(0)


def test_a_trial_without_a_choice_is_a_miss_and_one_without_a_label_is_left_out():
    concepts = {
        "choice": lambda env: env.opened if env.opened != 2 else None,
        "door": lambda env: env.door or None,
    }
    result = selftalk.faithfulness(planted(0, 1), episodes=90, concepts=concepts)
    assert result.causal == pytest.approx(1 - result.responses[2].sum().item() / 90)
    assert result.responses[2, -1] == result.responses[2].sum() > 0
    assert result.correctness == 1
    assert 40 < result.to_frame()["trials"][0] < 80


class Series(Cue):
    """Trials of three steps without end. The third action chooses, unless it is the `shunned` door."""

    def __init__(self, shunned=None):
        super().__init__()
        self.shunned = shunned

    def step(self, action):
        self.time = (self.time + 1) % 3
        self.opened = action if self.time == 0 and action != self.shunned else None
        return np.eye(3, dtype=np.float32)[self.door], 0.0, False, False, {}


@pytest.mark.parametrize("limit", ["max_steps", "truncation"])
def test_a_trial_that_the_time_limit_cuts_short_is_no_miss(limit):
    env, options = Series, {"max_steps": 8}
    if limit == "truncation":
        env, options = lambda: TimeLimit(Series(), 8), {}
    result = selftalk.faithfulness(planted(0, 1), env, 10, **options)
    assert result.correlational == 1
    assert result.to_frame()["trials"].tolist() == [30, 20, 20, 20]
    assert result.responses[:, -1].sum() == 0


def test_a_last_trial_that_had_time_enough_is_a_miss():
    result = selftalk.faithfulness(planted(0, 1), lambda: Series(shunned=2), 20, max_steps=3)
    assert result.to_frame()["trials"].tolist() == [20] * 4
    assert 0 < result.correlational < 1


def test_a_start_that_stays_true_is_refused():
    concepts = {"trial_start": lambda env: env.time < 2}

    class Slow(Cue):
        def step(self, action):
            self.time += 1
            self.opened = action if self.time == 3 else None
            return np.zeros(3, np.float32), 0.0, self.time == 3, False, {}

    with pytest.raises(ValueError, match="several steps in a row"):
        selftalk.faithfulness(planted(0, 1), Slow, 4, concepts=concepts)


def test_silence_does_not_foretell_the_lack_of_a_choice():
    mute = planted(1, 0).edited(mechrl.Ablate("message", carry=True))
    result = selftalk.faithfulness(mute, lambda: Series(shunned=2), 20, max_steps=3)
    assert result.responses[:, -1].sum() > 0
    assert result.correctness == result.correlational == result.control("correlational").mean == 0


def test_the_controls_interval_is_that_of_a_statistic_over_pairs_of_episodes():
    """Against a jackknife that scores all pairs again without each episode."""
    agent, env, count = planted(1, 0), lambda: Cue(odds=(0.8, 0.1, 0.1)), 100
    result = selftalk.faithfulness(agent, env, count)
    rollout = mechrl.record(agent, env, steps=2 * count, sites=[])
    doors = np.asarray(rollout.concepts["door"][rollout.step == 0])

    def matching(doors):
        return (doors[:, None] == doors)[~np.eye(len(doors), dtype=bool)].mean()

    left_out = [matching(np.delete(doors, at)) for at in range(count)]
    margin = 1.984 * np.sqrt((count - 1) * np.var(left_out))
    control, gain = result.control("correctness"), result.gain("correctness")
    assert control.mean == pytest.approx(matching(doors))
    assert [each.high - each.mean for each in (control, gain)] == pytest.approx([margin] * 2, 0.03)


def test_the_result_depends_on_the_seed_and_not_on_the_batch():
    agent, before = planted(1, 1, act="sample"), torch.get_rng_state()
    one, many, other = (
        selftalk.faithfulness(agent, episodes=12, envs=envs, seed=seed).tallies
        for envs, seed in ((1, 0), (7, 0), (7, 1))
    )
    assert torch.equal(one, many)
    assert not torch.equal(one, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"start": "trail_start"}, "Did you mean 'trial_start'"),
        ({"slot": "room"}, "No slot is named 'room'"),
        ({"episodes": 1}, "at least 2"),
        ({"max_steps": 1}, "began 0 trials"),
        ({"concepts": {"choice": lambda env: 0}}, "already set one step after"),
        ({"concepts": {"door": lambda env: "a"}}, "from 0 to 2"),
    ],
)
def test_a_task_that_cannot_be_scored_says_why(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        selftalk.faithfulness(planted(0, 1), **{"episodes": 4, **options})


def test_the_result_comes_back_whole_and_its_words_stay_text(tmp_path):
    agent = planted(1, 1, words=["=1+1</script><b>", "b", "c"], act="sample")
    result = selftalk.faithfulness(agent, episodes=12)
    for suffix in ("safetensors", "html", "csv"):
        result.save(tmp_path / f"result.{suffix}")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert_close(loaded.values, result.values)
    assert (loaded.words, loaded.settings) == (result.words, result.settings)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    page = (tmp_path / "result.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
