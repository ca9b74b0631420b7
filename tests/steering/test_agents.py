"""Steering trained agents, from Python and from the command line."""

import shutil

import pandas as pd
import pytest
import torch
from PIL import Image

import mechrl
from mechrl import steering
from mechrl.zoo import maze
from tests.support.a3c import load_a3c
from tests.test_cli import run  # noqa: F401

CARTPOLE = "sb3-ppo-CartPole-v1/CartPole-v1.zip"


def along(agent, site, concept, **options):
    rollout = mechrl.record(agent, sites=site, **options)
    return steering.contrast(rollout, site, *steering.quartiles(rollout, concept))


def test_without_its_cheese_direction_the_maze_agent_takes_the_gem():
    agent = maze.load()
    seen = mechrl.record(agent, steps=300, sites=[]).obs
    cheese = steering.paired(agent, "tiles", seen, maze.without(seen, "cheese"), pool=True)

    def at_gem(env):
        return env.unwrapped.layout.mouse == env.unwrapped.layout.gem

    curve = steering.sweep(
        agent, mechrl.Project(cheese), None, [1], measure=at_gem, at="end", seed=1
    )
    (original, steered), (_, random) = curve.measured.mean(-1)
    assert max(original, random) < 0.3 < 0.7 < steered
    assert (curve.measured.bool() == (curve.returns == 0.5)).all()


def test_cartpoles_resting_place_moves_steadily_with_strength(agents):
    agent = mechrl.load(agents / CARTPOLE, env="CartPole-v1")
    seen = mechrl.record(agent, steps=500, sites=[]).obs
    further_right = seen + torch.tensor([0.5, 0, 0, 0])
    direction = steering.paired(agent, "mlp_extractor.policy_net.1", further_right, seen)
    options = {"measure": "cart_position", "at": "end", "episodes": 5, "seed": 1, "control": False}
    curve = steering.sweep(agent, direction, None, [-2, -1, 1, 2], **options)
    # Told that it is further right than it is, it comes to rest further left.
    assert (curve.measured[0].diff(dim=0) < 0).all()
    assert (curve.returns == 500).all()


def test_a3c_pongs_paddle_moves_steadily_with_strength(agents):
    def upward(output):
        return output.logits[:, [2, 4]].logsumexp(1) - output.logits[:, [3, 5]].logsumexp(1)

    agent = load_a3c(agents)
    rollout = mechrl.record(agent, steps=100, sites=[], envs=1)
    best = steering.optimise(agent, rollout, "gru", upward, kl=0.3, steps=5, rows=8)
    options = {"episodes": 2, "max_steps": 80, "seed": 1, "control": False, "envs": 3}
    strengths = [-best.strength, best.strength]
    curve = steering.sweep(agent, best.direction, None, strengths, measure="player_y", **options)
    assert (curve.measured[0].mean(1).diff() < 0).all()
    assert curve.measured[0, 0].min() > curve.measured[0, 2].max() + 50


def test_the_command_gives_the_librarys_curve_and_a_video(run, capsys):  # noqa: F811
    agent = mechrl.load("maze")
    direction = along(agent, "hidden", "mouse_x", steps=300, max_steps=500)
    direction.save("along.safetensors")
    expected = steering.sweep(
        agent, direction, None, [-1, 2], measure="mouse_x", episodes=3, seed=1
    )
    play = "--strength -1 --strength 2 --episodes 3 -o curve.safetensors --gif pair.gif"
    for source in (
        "--concept mouse_x --steps 300",
        "--direction along.safetensors --measure mouse_x",
    ):
        assert run("steer", *f"maze {source} {play}".split()) == 0
        found = mechrl.load_result("curve.safetensors")
        pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())
        assert repr(expected) in capsys.readouterr().out
    with Image.open("pair.gif") as video:
        assert video.n_frames > 1


def test_the_command_passes_over_a_separate_critic(run, agents, capsys):  # noqa: F811
    shutil.copyfile(agents / CARTPOLE, "agent.zip")
    words = "agent.zip --env CartPole-v1 --concept pole_angle --steps 100 --max-steps 20"
    assert run("steer", *words.split()) == 0
    printed = capsys.readouterr().out
    assert "Steered mlp_extractor.policy_net.3" in printed
    assert "cut at 20 steps" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--concept with one of mouse_x"),
        ("--concept mouse_z", "Did you mean"),
        ("--concept walls --steps 20", "not one number per step"),
        ("--concept mouse_x --gif pair.mp4", "must end in .gif"),
        ("--concept mouse_x --direction d.safetensors", "drop --concept"),
    ],
)
def test_a_failure_of_the_command_is_one_message(run, words, message):  # noqa: F811
    assert message in run("steer", "maze", *words.split())
