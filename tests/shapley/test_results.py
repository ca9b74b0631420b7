import csv

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from torch import nn

import mechrl
from mechrl import shapley
from mechrl.core.charts import to_svg
from mechrl.zoo import gridworld, mastermind
from tests.test_cli import run  # noqa: F401

HOSTILE = "=1+1</script><b>"


@pytest.fixture(scope="module")
def fitted():
    agent = gridworld.load(name=HOSTILE)
    rollout = mechrl.record(agent, steps=200)
    return agent, rollout, shapley.fit(agent, rollout, features=[HOSTILE, "y"], updates=5)


def test_an_explainer_and_its_result_come_back_whole(fitted, tmp_path):
    agent, rollout, explainer = fitted
    result = explainer(agent, rollout)
    explainer.save(tmp_path / "explainer.safetensors")
    result.save(tmp_path / "result.safetensors")
    again = mechrl.load_result(tmp_path / "explainer.safetensors")(agent, rollout)
    for loaded in (again, mechrl.load_result(tmp_path / "result.safetensors")):
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert (loaded.settings, repr(loaded)) == (result.settings, repr(result))


def test_an_explainer_refuses_another_agent():
    agent, states = mechrl.wrap(nn.Linear(2, 2), torch.zeros(1, 2)), torch.randn(40, 2)
    explainer = shapley.fit(agent, states, updates=1)
    for other in (agent.untrained(1), agent.edited(mechrl.Edit("obs", torch.neg))):
        with pytest.raises(ValueError, match="other weights or edits"):
            explainer(other, states)


def test_a_users_names_stay_text(fitted, tmp_path):
    agent, rollout, explainer = fitted
    result = explainer(agent, rollout)
    for chart in (result.plot(), result.bars(1), result.waterfall(1, "east"), result.board()):
        assert "&lt;b&gt;" in to_svg(chart)
        assert "<b>" not in to_svg(chart)
    result.save(tmp_path / "result.csv")
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def test_tables_and_charts_show_the_right_cells():
    result = shapley.exact(mastermind.load(ties="first"), at=[[0, 1, 1, 0, -1, -1, -1, -1]])
    line = result.to_frame().set_index(["feature", "action"]).loc["guess1_exact", "2 2"]
    assert (line["feature_value"], line["value"]) == (0, pytest.approx(5 / 7))
    cells = result.board().data.set_index(["row", "column"])["value"]
    assert (cells[0, "exact"], cells[1, "exact"]) == (pytest.approx(5 / 7), 0)
    steps = result.waterfall().layer[0].data
    assert (steps["start"].iloc[0], steps["end"].iloc[-1]) == pytest.approx((1 / 7, 1))
    with pytest.raises(ValueError, match="No action is named"):
        result.bars(action=4)


def test_the_export_equals_shaps_own_values_for_independent_features():
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    grid = torch.cartesian_prod(*[torch.tensor([0.0, 2.0])] * 3).repeat(2, 1)
    ours = shapley.exact(mechrl.wrap(net, grid, act="sample"), grid).to_shap()

    def policy(x):
        return net(torch.as_tensor(x).float()).softmax(1).detach().numpy()

    theirs = shap.KernelExplainer(policy, grid.numpy())(grid.numpy()[:4], silent=True)
    assert isinstance(ours, shap.Explanation)
    for name in ("values", "base_values", "data"):
        np.testing.assert_allclose(getattr(ours[:4], name), getattr(theirs, name), atol=1e-6)
    assert ours[0, :, "action 1"].feature_names == ["obs[0]", "obs[1]", "obs[2]"]


def test_the_command_prints_and_saves(run, capsys, tmp_path):  # noqa: F811
    common = ["shapley", "mastermind", "--steps", 300]
    groups = ["--feature", "clue=guess1_exact,0", "--kind", "outcome"]
    assert not run(*common, *groups, "-o", "found.safetensors")
    assert "Exact Shapley values of outcome in 200 state(s)" in capsys.readouterr().out
    assert mechrl.load_result(tmp_path / "found.safetensors").features == ("clue", "other")
    assert not run(*common, "--explainer", "fitted.safetensors")
    assert mechrl.load_result(tmp_path / "fitted.safetensors").check.relative.mean < 0.1
    assert "Did you mean 'outcome'" in run(*common, "--kind", "outcom")
    assert "Did you mean 'guess1_exact'" in run(*common, "--feature", "guess1_exat")


def test_a_team_is_explained_by_teammate(run, capsys):  # noqa: F811
    refusal = run("shapley", "spread")
    assert "--teammate agent_0" in refusal
    assert "mechrl credit" in refusal
    assert not run("shapley", "spread", "--teammate", "agent_1", "--steps", 100, "--states", 2)
    assert "obs[17]" in capsys.readouterr().out
    assert "single agent" in run("shapley", "gridworld", "--teammate", "agent_1")
