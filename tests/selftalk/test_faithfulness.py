import csv

import pandas as pd
import pytest
import torch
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
