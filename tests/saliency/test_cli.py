import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

import mechrl
from mechrl.cli.saliency import saliency


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(saliency)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False).output


def test_the_command_saves_what_the_function_gives(run):
    printed = run(
        "maze --method integrated-gradients --target critic --set steps=5 --steps 12 --rows 3 "
        "--seed 2 -o maps.safetensors"
    )

    agent, saved = mechrl.load("maze"), mechrl.saliency.Saliency.load("maps.safetensors")
    rows = mechrl.record(agent, steps=12, max_steps=12, seed=2)[2::4]
    expected = mechrl.saliency.integrated_gradients(
        agent, rows, target=mechrl.targets.value, steps=5
    )
    torch.testing.assert_close(saved.values, expected.values)
    assert saved.screens.shape[::3] == (3, 3)
    assert "integrated_gradients of value" in printed


def test_the_command_explains_a_unit_and_makes_a_movie(run):
    assert "occlusion of hidden" in run("maze --target hidden:3 --steps 4")
    assert "3 steps of occlusion" in run("memory-gru --steps 3 -o memory.gif")
    with Image.open("memory.gif") as gif:
        assert gif.n_frames == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method gradcam", "Did you mean 'grad_cam'"),
        ("--method occlusion --set windw=2", "Did you mean 'window'"),
        ("--method occlusion --set window", "NAME=VALUE"),
        ("--method occlusion --set window=big --steps 2", "window"),
        ("--method blur --set radius=big --steps 2", "radius"),
        ("--set window=2", "--method"),
        ("--target value", "actor, critic"),
        ("--target action:9 --steps 2", "none numbered 9"),
        ("--target critic -o maze.gif", "both"),
        ("-o maze.avi", "must end in"),
        ("-o nowhere/maze.gif", "does not exist"),
    ],
)
def test_mistakes_are_named(run, line, message):
    with pytest.raises(ValueError, match=message):
        run(f"maze {line}")


def test_the_rows_span_the_whole_recording(run):
    run("maze --steps 11 --rows 6 -o maps.safetensors")

    saved = mechrl.saliency.Saliency.load("maps.safetensors")
    expected = mechrl.record(mechrl.load("maze"), steps=11, max_steps=11)[[0, 2, 4, 6, 8, 10]]
    assert torch.equal(saved.obs, expected.obs)
