"""Credit's results as files and pages, and `mechrl credit`."""

import csv
from functools import partial

import pandas as pd
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import teams
from mechrl.rollouts.video import pictures_of
from tests.support import teams as trained
from tests.support.games import Patrol
from tests.test_cli import run  # noqa: F401

HOSTILE = "=1+1</script><b>"


@pytest.fixture(scope="module")
def team():
    torch.manual_seed(0)
    game = partial(Patrol, dict.fromkeys([HOSTILE, "b", "c"], spaces.Discrete(3)))
    mixer, shows = teams.Mixer(trained.QMixer(3, 12)), {HOSTILE: {"b": [0]}}
    return teams.wrap(nn.Linear(4, 3), mixer, env=game, outputs="q", shows=shows)


@pytest.fixture(scope="module")
def results(team):
    rollout = mechrl.record(team, steps=36, sites=[])
    credit = teams.attribute(team, rollout, parts="apart", interactions=True, draws=4)
    return {
        "credit": credit,
        "interactions": credit.interactions,
        "agreement": teams.agreement(credit, teams.return_shares(team, episodes=6)),
        "groups": teams.mixer_groups(team, rollout, count=2, window=3),
        "strategies": teams.relevance_clusters(team, rollout, clusters=2),
    }


@pytest.mark.parametrize("name", ["credit", "interactions", "agreement", "groups", "strategies"])
def test_a_result_comes_back_whole_and_keeps_names_as_text(results, name, tmp_path):
    result = results[name]
    for suffix in ("safetensors", "html", "csv"):
        result.save(tmp_path / f"result.{suffix}")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert_close(loaded.values, result.values, rtol=0, atol=0)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert loaded.settings == result.settings
    page = (tmp_path / "result.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def test_a_picture_of_foragers_has_each_one_where_it_sees_itself(agents):
    team = trained.qmix_lbf()
    rows = mechrl.record(team, steps=6, sites=[])
    for step, picture in enumerate(pictures_of(team, None, rows, side=241)):
        for name, colour in zip(team.names, [(0, 114, 178), (230, 159, 0)], strict=True):
            row, column = rows.obs[name][step, 9:11].int().tolist()
            assert picture.getpixel((40 * column + 8, 40 * row + 20)) == colour


def test_the_command_compares_actions_with_no_ops_by_default(run, capsys, agents):  # noqa: F811
    factory = f"{trained.__file__}:qmix_lbf"
    assert run("credit", factory, "--steps", 20) == 0
    assert "against no-op actions" in capsys.readouterr().out
    assert run("credit", factory, "--steps", 20, "--parts", "obs") == 0
    assert "averages zero" in capsys.readouterr().out


def test_the_command_prints_and_saves_credit(run, capsys):  # noqa: F811
    options = ["--steps", 50, "--episodes", 2, "--check", "--interactions", "-o", "c.safetensors"]
    assert run("credit", "spread", *options) == 0
    printed = capsys.readouterr().out
    assert "of the return, against idle teammates" in printed
    team = mechrl.load("spread")
    expected = teams.attribute(team, mechrl.record(team, steps=50, sites=[]))
    assert_close(mechrl.load_result("c.safetensors").values, expected.values)
    assert "single agent" in run("credit", "memory-gru")
    assert "reads none" in run("credit", "spread", "--baseline", "noop", "--steps", 5)
