"""Short versions of the studies, in which every arm runs in its library's training loop."""

import json
import re

import pandas as pd
import pytest

from patching import concept_curriculum, experience_sharing, priority_sampling
from patching.training_arms import run_arms, summary


def test_priorities_change_what_dqn_learns():
    curves = run_arms(priority_sampling.train, priority_sampling.ARMS, [0], rounds=4)
    by_arm = curves.groupby("arm")["score"].agg(tuple)
    assert len({curve[0] for curve in by_arm}) == 1
    assert len(set(by_arm)) == 4


def test_dqn_learns_from_the_groups_that_were_found(capsys):
    curve = list(experience_sharing.train("found groups", 0, rounds=5).values())
    goals, groups = map(json.loads, re.findall(r"\[[\d, ]+\]", capsys.readouterr().out)[-2:])
    assert groups == [goal ^ goals[0] for goal in goals]
    assert curve[-1] > curve[0] + 0.2


def test_ppo_learns_under_the_curriculum():
    curve = list(concept_curriculum.train("curriculum", 0, rounds=3).values())
    assert curve[-1] > curve[0] + 0.15


def test_the_lead_is_paired_by_seed():
    curves = pd.DataFrame(
        {"arm": arm, "seed": seed, "step": step, "score": 10.0 * seed + lead * step}
        for arm, lead in (("tested", 1.0), ("uniform", 0.0))
        for seed in range(5)
        for step in range(3)
    )
    assert tuple(summary(curves)["lead"][1]) == pytest.approx((1.5, 1.5, 1.5))
