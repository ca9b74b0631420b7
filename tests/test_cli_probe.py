import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import mechrl
from tests.test_cli import run  # noqa: F401

PLAY = "--env CartPole-v1 --steps 400 --max-steps 50"


@pytest.fixture
def probe(run, agents):  # noqa: F811
    """Run `mechrl probe` beside a checkpoint, its recording and some weights."""
    shutil.copyfile(agents / "sb3-ppo-CartPole-v1" / "CartPole-v1.zip", "agent.zip")
    mechrl.record(mechrl.load("agent.zip"), "CartPole-v1", 400, max_steps=50, seed=3, path="rec")
    save_file({"weight": torch.ones(2)}, "weights.safetensors")
    return lambda words: run("probe", *words.split())


def test_an_agent_and_its_recording_give_the_librarys_table(probe, capsys):
    rollout = mechrl.open_rollout("rec")
    sites, concepts = list(rollout.sites)[:2], ["pole_angle", "cart_position"]
    expected = mechrl.probes.fit(rollout, concepts, sites, agent=mechrl.load("agent.zip"), seed=3)
    chosen = " ".join([*(f"--site {s}" for s in sites), *(f"--concept {c}" for c in concepts)])
    for source in (f"agent.zip {PLAY}", "rec --agent agent.zip"):
        assert probe(f"{source} {chosen} --seed 3 -o scores.safetensors") == 0
        found = mechrl.load_result("scores.safetensors").to_frame()
        pd.testing.assert_frame_equal(found, expected.to_frame(), atol=1e-4)
        assert re.search(rf"pole_angle +{found['score'][0]:.2f}", capsys.readouterr().out)


def test_each_format_is_written_and_a_missing_control_is_mentioned(probe, capsys):
    starts = {"csv": b"site,", "png": b"\x89PNG", "svg": b"<svg", "pdf": b"%PDF", "html": b"<!doc"}
    for suffix, start in starts.items():
        assert probe(f"rec --concept pole_angle -o scores.{suffix}") == 0
        assert Path(f"scores.{suffix}").read_bytes().startswith(start)
    printed = capsys.readouterr().out
    assert "No untrained copy was probed" in printed
    assert "learned" not in printed


def test_pooling_a_bundled_agent_beside_a_folder_of_its_name(run):  # noqa: F811
    Path("pong").mkdir()
    words = "pong --read pooled --steps 200 --max-steps 50 --untrained 1 -o s.csv"
    assert run("probe", *words.split()) == 0
    frame = pd.read_csv("s.csv")
    assert "ball_y" in set(frame["concept"])
    assert frame["read"][0] == "pooled"


def test_a_failure_is_one_message_and_changes_no_file(probe):
    Path("earlier.csv").write_text("earlier")
    Path("empty").mkdir()
    shutil.copyfile("agent.zip", "zipped.csv")
    Path("link.csv").symlink_to("agent.zip")
    Path("linked.csv").symlink_to("weights.safetensors")
    shard = next(Path("rec").glob("shard*"))
    failures = {
        "rec --concept pole_angel -o earlier.csv": "Did you mean 'pole_angle'",
        "rec --site nowhere -o earlier.csv": "No recorded site is named 'nowhere'",
        "rec --env CartPole-v1": "already recorded",
        "rec --steps 20": "one episode only",
        "empty": "holds no mechrl recording",
        "agent.zip": "--env",
        f"agent.zip {PLAY} --agent agent.zip": "goes with a recording",
        f"agent.zip {PLAY} -o agent.zip": "must end in .csv",
        f"agent.zip {PLAY} -o link.csv": "could damage agent.zip",
        f"zipped.csv {PLAY} -o ./zipped.csv": "could damage zipped.csv",
        "rec --agent zipped.csv -o zipped.csv": "could damage zipped.csv",
        f"rec -o {shard}": "could damage rec",
        "rec -o rec/shard-000009.safetensors": "could damage rec",
        f"agent.zip {PLAY} -o {shard}": "other than a result",
        f"agent.zip {PLAY} -o weights.safetensors": "other than a result",
        f"agent.zip {PLAY} -o linked.csv": "other than a result",
    }

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    for words, message in failures.items():
        said = probe(words)
        assert message in said, words
        assert "\n" not in said
        assert not re.match(r"Error: \w+Error", said)
    assert files() == before
