"""One contract for every kind of result."""

import csv
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching, probes, steering
from tests.support.environments import Countdown
from tests.support.networks import Mlp

HOSTILE = "=1+1</script><b>"
DATA = Path(__file__).parent / "data"


def make_results():
    torch.manual_seed(0)
    net = nn.ModuleDict({HOSTILE: Mlp()})
    agent = mechrl.wrap(
        net,
        torch.zeros(1, 4),
        step=net[HOSTILE],
        outputs=("logits", "value"),
        act="sample",
        env=Countdown,
        name=HOSTILE,
    )
    rollout, site = mechrl.record(agent, steps=200), f"{HOSTILE}.act2"
    direction = steering.contrast(rollout, site, rollout.step > 3)
    return {
        "evaluation": mechrl.evaluate(agent, episodes=3),
        "comparison": mechrl.compare(agent, agent.untrained(), episodes=3),
        "probes": probes.fit(rollout, {HOSTILE: rollout.obs[:, 2], "late": rollout.step > 3}),
        "effects": patching.sweep(agent, rollout[:4], rollout[50:54], target=mechrl.targets.value),
        "sensitivity": probes.tcav(agent, rollout, site, "obs[2]", mechrl.targets.action(1)),
        "sparse": probes.sparse(rollout, site, {HOSTILE: rollout.obs[:, 2]}),
        "changes": steering.changes(agent, agent.untrained(), rollout),
        "trial": patching.knockout(agent, rollout, site, [0], episodes=3),
        "curve": steering.sweep(agent, direction, episodes=3, measure="obs[3]"),
    }


RESULTS = make_results()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_comes_back_whole_from_its_file(name, tmp_path):
    result = RESULTS[name]
    result.save(tmp_path / "result.safetensors")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert type(loaded) is type(result)
    assert_close(loaded.values, result.values, rtol=0, atol=0, equal_nan=True)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert loaded.settings == result.settings


@pytest.mark.parametrize("name", RESULTS)
def test_a_users_names_stay_text_in_pages_and_spreadsheets(name, tmp_path):
    result = RESULTS[name]
    for suffix in ("html", "csv", "png"):
        result.save(tmp_path / f"result.{suffix}")
    for page in ((tmp_path / "result.html").read_text(), result._repr_html_()):
        assert "<svg" in page
        assert "<b>" not in page
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "path", sorted((DATA / "results-v1").glob("*.safetensors")), ids=lambda p: p.stem
)
def test_results_of_format_version_1_open(path):
    expected = pd.read_csv(path.with_suffix(".csv")).select_dtypes("number")
    frame = mechrl.load_result(path).to_frame()
    pd.testing.assert_frame_equal(frame[expected.columns], expected, check_dtype=False)


def test_a_file_that_is_not_a_result_says_so(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(
        (DATA / "results-v1/curve.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(ValueError, match=r"cut\.safetensors is damaged"):
        mechrl.load_result(tmp_path / "cut.safetensors")
    with pytest.raises(ValueError, match="holds a SteeringCurve, not a Direction"):
        mechrl.Direction.load(DATA / "results-v1/curve.safetensors")
