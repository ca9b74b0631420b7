import errno
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.rollouts import storage
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, Mlp, agent_of

LONG_RUN = """
import sys, torch, mechrl
from tests.rollouts.test_storage import long_episodes, lstm_agent, storage
storage.SHARD_ROWS = 50
mechrl.record(lstm_agent(), long_episodes, steps=10**6, path=sys.argv[1])
"""


def lstm_agent():
    torch.manual_seed(0)
    return agent_of(NETWORKS["lstm"](), act="sample", env=Countdown)


def long_episodes():
    return Countdown((5, 60))


def assert_same(rollout, expected):
    read = lambda each: {name: each.read(name) for name in each.columns}  # noqa: E731
    assert_close(read(rollout), read(expected), equal_nan=True)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(storage, "SHARD_ROWS", 40)


def test_a_recording_on_disk_equals_one_in_memory(tmp_path):
    agent, options = lstm_agent(), {"steps": 300, "dtype": torch.bfloat16}
    expected = mechrl.record(agent, **options)
    mechrl.record(agent, path=tmp_path / "run", **options)
    rollout = mechrl.open_rollout(tmp_path / "run")
    assert_same(rollout, expected)
    assert_same(rollout[[250, 3, 3, 120]], expected[[250, 3, 3, 120]])
    assert_close(dict(rollout.concepts), dict(expected.concepts), equal_nan=True)
    assert_close(agent(rollout[5:9]).logits, expected[5:9].outputs.logits)
    assert len(list((tmp_path / "run").glob("shard-*"))) > 4


def test_changing_what_was_read_does_not_change_the_recording(tmp_path):
    rollout = mechrl.record(lstm_agent(), steps=30, path=tmp_path)
    before = rollout["memory"].clone()
    rollout["memory"].zero_()
    assert torch.equal(rollout["memory"], before)


def test_a_killed_run_reads_and_resumes(tmp_path):
    root, moments = Path(__file__).parents[2], random.Random(0)
    for shards in (3, 30):
        run = subprocess.Popen([sys.executable, "-c", LONG_RUN, str(tmp_path)], cwd=root)
        try:
            while len(list(tmp_path.glob("shard-*"))) < shards:
                assert run.poll() is None
                time.sleep(0.01)
            time.sleep(moments.random() / 20)
        finally:
            run.kill()
            run.wait()
    partial = mechrl.open_rollout(tmp_path)
    assert not partial.settings["complete"]
    assert len(partial["memory"]) >= 30 * 50

    steps = len(partial) + 2000
    resumed = mechrl.record(lstm_agent(), long_episodes, steps=steps, path=tmp_path)
    assert_same(resumed, mechrl.record(lstm_agent(), long_episodes, steps=steps))
    assert resumed.settings["complete"]


def test_a_finished_recording_is_extended_and_never_shortened(tmp_path):
    agent = lstm_agent()
    for steps in (100, 250, 50):
        options = {"steps": steps, "max_steps": 9}
        assert_same(mechrl.record(agent, path=tmp_path, **options), mechrl.record(agent, **options))
    assert len(mechrl.open_rollout(tmp_path)) == 250


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"agent": lambda: lstm_agent().edited(mechrl.Ablate("fc"))}, "edits was"),
        ({"sites": "fc"}, "sites was"),
        ({"env": lambda: Countdown((20, 30))}, "differs at step"),
        ({"concepts": {"x": lambda env: 1}}, "only one of them has concepts/x"),
        (
            {"agent": lambda: agent_of(NETWORKS["lstm"](), act="sample", env=Countdown)},
            "weights was",
        ),
    ],
)
def test_another_run_cannot_be_mixed_into_a_recording(tmp_path, change, message):
    mechrl.record(lstm_agent(), steps=100, path=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    agent = change.get("agent", lstm_agent)()
    options = {name: value for name, value in change.items() if name != "agent"}
    with pytest.raises(ValueError, match=message):
        mechrl.record(agent, steps=200, path=tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_of_other_files_or_another_writer_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already holds other files"):
        mechrl.record(lstm_agent(), steps=10, path=tmp_path)
    with (
        storage.writing(tmp_path / "busy", resume=True),
        pytest.raises(RuntimeError, match="Another run"),
    ):
        mechrl.record(lstm_agent(), steps=10, path=tmp_path / "busy")


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_shard_is_reported_by_name(tmp_path, damage):
    mechrl.record(lstm_agent(), steps=200, path=tmp_path)
    shard = tmp_path / "shard-000001.safetensors"
    content = bytearray(shard.read_bytes())
    content[-1000] ^= 1
    shard.write_bytes(content if damage == "flipped" else content[:-10])
    if damage == "missing":
        shard.unlink()
    with pytest.raises(ValueError, match=r"shard-000001\.safetensors"):
        mechrl.save_rollout(mechrl.open_rollout(tmp_path), tmp_path / "copy")


def test_a_full_disk_is_reported_by_name_and_the_run_resumes(tmp_path, monkeypatch):
    def fill_up(path, content, write=Path.write_bytes):
        if len(list(tmp_path.glob("shard-*"))) < 2:
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(OSError, match=r"shard-000002\.safetensors: No space left"):
            mechrl.record(lstm_agent(), steps=300, path=tmp_path)
    assert_same(
        mechrl.record(lstm_agent(), steps=300, path=tmp_path),
        mechrl.record(lstm_agent(), steps=300),
    )
    with pytest.raises(OSError, match="GB free"):
        mechrl.record(lstm_agent(), steps=10**13, path=tmp_path / "huge")


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "gru", "stacked_lstm"])
def test_replay_gives_another_agents_activations_for_the_same_steps(tmp_path, kind, on_disk):
    other = agent_of(NETWORKS[kind]())
    rollout = mechrl.record(agent_of(Mlp()), Countdown, 150, act="sample", path=tmp_path / "old")
    state, expected = None, []
    for obs, step in zip(rollout.obs, rollout.step, strict=True):
        out = other(obs[None], state if step else None)
        state = out.state
        expected.append(out.logits[0])
    rows = [149, 7, 60, 7, 61]
    part = mechrl.replay(
        other, rollout[rows], sites="actor", path=tmp_path / "new" if on_disk else None
    )
    assert_close(part["actor"], torch.stack(expected)[rows])
    assert_close(other(part).logits, part["actor"])
    assert torch.equal(part.actions, rollout.actions[rows])
    assert_close(mechrl.replay(other, rollout, sites="actor")["actor"], torch.stack(expected))


def test_a_recording_of_format_version_1_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "recording-v1", tmp_path / "copy")
    rollout = mechrl.open_rollout(folder)
    assert len(rollout) == 30
    assert torch.equal(rollout.obs[:, 0].long(), rollout.step)
    assert_close(
        rollout["memory"][:-1][~rollout.terminated[:-1]], rollout[rollout.step > 0].state[0][:, 0]
    )
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(ValueError, match="format version 99"):
        mechrl.open_rollout(folder)
