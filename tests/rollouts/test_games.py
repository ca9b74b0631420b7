"""Each ready-made label against the screen, the rewards or the game's own report."""

from functools import cache

import numpy as np
import pytest
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.world_object import Goal
from minigrid.wrappers import FullyObsWrapper
from numpy.testing import assert_array_equal
from torch import nn

import mechrl
from mechrl.rollouts.games import ready_made_labels


def corner(pixels, left=0, top=0):
    """The first column and row that are lit, or NaN."""
    if not pixels.any():
        return np.nan, np.nan
    return left + pixels.any(0).argmax(), top + pixels.any(1).argmax()


def see_pong(screen):
    court = screen[34:194, :, 0]
    ball_x, ball_y = corner(court == 236, top=34)
    player, enemy = (np.flatnonzero((court == red).any(1)) + 34 for red in (92, 213))
    # A paddle is 16 pixels tall, and may be partly behind the top wall.
    player_y, enemy_y = (
        np.nan if not len(rows) else rows[0] if rows[0] > 34 else rows[-1] - 15
        for rows in (player, enemy)
    )
    return {"ball_x": ball_x, "ball_y": ball_y, "player_y": player_y, "enemy_y": enemy_y}


def see_breakout(screen):
    red = screen[:, 8:152, 0] == 200
    ball_x, ball_y = corner(red[93:189], 8, 93)
    whole_paddle = np.lib.stride_tricks.sliding_window_view(red[190], 8).all(1)
    bricks = screen[57:93, 8:152].any(2).reshape(6, 6, 18, 8).all((1, 3)).sum()
    return {
        "ball_x": ball_x,
        "ball_y": ball_y,
        "player_x": 8 + whole_paddle.argmax(),
        "bricks_left": bricks,
    }


def see_invaders(screen):
    red = screen[..., 0]
    invaders = red[25:195] == 134
    invaders_x, invaders_y = corner(invaders, top=25)
    shots = red[:195] == 142
    return {
        "player_x": corner(red[185:195] == 50)[0],
        "invaders_x": invaders_x,
        "invaders_y": invaders_y,
        "shots": np.argwhere(shots)[:, ::-1].tolist() or [[np.nan, np.nan]],
    }


def follow_pong(seen):
    return 2 if seen["player_y"] + 6 > seen["ball_y"] else 3


def follow_breakout(seen):
    return 1 if np.isnan(seen["ball_x"]) else 2 if seen["player_x"] + 6 < seen["ball_x"] else 3


def fire_from_the_middle(seen):
    return 5 if seen["player_x"] > 70 else 4


GAMES = {
    "Pong": (see_pong, follow_pong),
    "Breakout": (see_breakout, follow_breakout),
    "SpaceInvaders": (see_invaders, fire_from_the_middle),
}


@cache
def play(game, frames=4000):
    """The labels at each frame of one game, and what could be seen and earned. Play uses pixels."""
    see, choose = GAMES[game]
    env = mechrl.make_env(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    label, generator = ready_made_labels(env), np.random.default_rng(0)
    env.reset(seed=0)
    labels, seen, action, ended = [], [], 0, False
    while len(labels) < frames and not ended:
        screen, reward, ended, _, info = env.step(action)
        labels.append(label(env))
        seen.append(see(screen) | {"reward": reward, "lives": info["lives"]})
        explores = generator.random() < 0.2
        action = generator.integers(env.action_space.n) if explores else choose(seen[-1])
    return columns(labels), columns(seen)


def columns(rows):
    found = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: x if name == "shots" else np.array(x, float) for name, x in found.items()}


def assert_tracks(label, seen, pixels, share=1.0):
    """Where both exist, they are within `pixels`, and the label moves enough for that to matter."""
    both = ~np.isnan(label + seen)
    assert both.sum() > 200
    assert np.ptp(label[both]) > 5 * pixels
    assert (np.abs(label - seen)[both] <= pixels).mean() >= share


def test_pong_positions_match_the_screen():
    # The first second is drawn in other colours.
    labels, seen = ({name: x[70:] for name, x in part.items()} for part in play("Pong"))
    clear_of_the_wall = np.where(seen["ball_y"] > 34, seen["ball_y"], np.nan)

    assert_tracks(labels["ball_x"], seen["ball_x"], pixels=0)
    assert_tracks(labels["ball_y"], clear_of_the_wall, pixels=1)
    assert_tracks(labels["player_y"], seen["player_y"], pixels=1)
    assert_tracks(labels["enemy_y"], seen["enemy_y"], pixels=0)
    assert_array_equal(np.isnan(labels["enemy_y"]), np.isnan(seen["enemy_y"]))


def test_pongs_ball_has_labels_only_while_it_is_in_play():
    labels, seen = play("Pong")
    absent, unseen = np.isnan(labels["ball_x"])[70:], np.isnan(seen["ball_x"])[70:]

    assert absent.sum() > 100
    assert unseen[absent].all()
    assert unseen[~absent].mean() < 0.005  # It can be hidden in a wall for a frame.
    for name in ("ball_y", "ball_vx", "ball_vy"):
        assert_array_equal(np.isnan(labels[name])[70:], absent)


@pytest.mark.parametrize("axis", "xy")
def test_pongs_velocity_is_the_change_of_position(axis):
    labels, _ = play("Pong")
    velocity, moved = labels[f"ball_v{axis}"][1:], np.diff(labels[f"ball_{axis}"])
    # The ball moves every frame, give or take a pixel carried over to the next.
    assert_tracks(velocity[1:], (moved[1:] + moved[:-1]) / 2, pixels=0, share=0.95)


def test_pongs_scores_count_the_rewards():
    labels, seen = play("Pong")
    assert_array_equal(labels["player_score"], (seen["reward"] > 0).cumsum())
    assert_array_equal(labels["enemy_score"], (seen["reward"] < 0).cumsum())
    assert labels["enemy_score"][-1] > 0


def test_breakout_matches_the_screen():
    labels, seen = play("Breakout")
    in_the_open = (labels["ball_y"] > 93) & (labels["ball_y"] < 186)
    clear = np.where(in_the_open, 0, np.nan)

    assert_tracks(labels["ball_x"], seen["ball_x"] + clear, pixels=1)
    assert_tracks(labels["ball_y"], seen["ball_y"] + clear, pixels=0)
    assert np.isnan(seen["ball_x"][in_the_open]).mean() < 0.01
    assert np.isnan(labels["ball_x"]).any()
    assert np.isnan(seen["ball_x"][np.isnan(labels["ball_x"])]).all()
    assert np.nanmax(labels["ball_y"]) < 195
    # A ball that touches the paddle makes it look wider.
    assert_tracks(labels["player_x"], seen["player_x"] + clear, pixels=0)
    assert_tracks(labels["bricks_left"], seen["bricks_left"], pixels=0, share=0.99)


def test_space_invaders_match_the_screen():
    labels, seen = play("SpaceInvaders")

    assert_tracks(labels["player_x"], seen["player_x"], pixels=1)
    # An invader that is hit leaves the memory a frame before it leaves the screen.
    settled = np.where(seen["reward"] == 0, seen["invaders_x"], np.nan)
    assert_tracks(labels["invaders_x"], settled, pixels=0)
    assert_tracks(labels["invaders_y"], seen["invaders_y"], pixels=0)
    # Each hit on an invader earns from 5 to 30 points.
    hits = (seen["reward"] > 0) & (seen["reward"] <= 30)
    assert_tracks(labels["invaders_left"], 36.0 - hits.cumsum(), pixels=1)
    assert labels["invaders_left"][-1] == 36 - hits.sum()


@pytest.mark.parametrize(("columns", "rows"), [(0b111100, 6), (0b111111, 4), (0b100000, 1)])
def test_the_invaders_corner_follows_those_that_are_left(columns, rows):
    env = mechrl.make_env("ALE/SpaceInvaders-v5", frameskip=1)
    env.reset(seed=0)
    for row in range(6):
        env.unwrapped.ale.setRAM(18 + row, columns if row < rows else 0)
    screen = [env.step(0)[0] for _ in range(200)][-1]
    labels, seen = ready_made_labels(env)(env), see_invaders(screen)

    for name in ("invaders_x", "invaders_y"):
        assert abs(labels[name] - seen[name]) <= 1  # Some kinds of invader are a pixel smaller.


def test_the_players_shot_is_on_the_screen_where_its_label_says():
    labels, seen = play("SpaceInvaders")
    shots = np.stack([labels["shot_x"], labels["shot_y"]], axis=1)
    misses = np.array(
        [np.abs(lit - at).max(1).min() for lit, at in zip(seen["shots"], shots, strict=True)]
    )
    # The game draws its own shots and the player's on alternate frames.
    found = (misses[1:] <= 1) | (misses[:-1] <= 1)
    flying = ~np.isnan(shots[1:, 0] + shots[:-1, 0])
    assert 0.2 < flying.mean() < 1
    assert found[flying].mean() > 0.95


@pytest.mark.parametrize("game", ["Breakout", "SpaceInvaders"])
def test_score_and_lives_match_the_emulators_report(game):
    labels, seen = play(game)
    assert_array_equal(labels["score"], seen["reward"].cumsum())
    assert_array_equal(labels["lives"], seen["lives"])
    assert labels["score"][-1] > 10
    assert np.ptp(labels["lives"]) > 0


def wander(env_id, steps):
    """Random play, recorded with the whole 5 by 5 grid as the observation."""
    net = nn.Linear(1, 7)
    agent = mechrl.wrap(
        net,
        {"image": torch.zeros(1, 5, 5, 3, dtype=torch.uint8)},
        step=lambda obs: 0 * net(obs["image"][:, 0, 0, :1].float()),
    )
    return mechrl.record(
        agent,
        lambda: FullyObsWrapper(mechrl.make_env(env_id)),
        steps,
        act="sample",
        max_steps=40,
        envs=3,
    )


def cells(rollout, kind):
    """The row, x and y of each cell of this kind."""
    return (rollout.obs["image"][..., 0] == OBJECT_TO_IDX[kind]).nonzero(as_tuple=True)


def test_minigrid_labels_match_the_full_grid():
    rollout = wander("MiniGrid-DoorKey-5x5-v0", 400)
    labels, (rows, x, y) = rollout.concepts, cells(rollout, "agent")
    _, goal_x, goal_y = cells(rollout, "goal")
    has_key = ~torch.isin(rows, cells(rollout, "key")[0])

    assert_array_equal(labels["agent_x"], x)
    assert_array_equal(labels["agent_y"], y)
    assert_array_equal(labels["direction"], rollout.obs["image"][rows, x, y, 2])
    assert_array_equal(labels["goal_dx"], goal_x - x)
    assert_array_equal(labels["goal_dy"], goal_y - y)
    assert_array_equal(labels["carrying"], has_key)
    assert has_key.any()

    moved = (rollout.future("agent_x", 1) - x).abs() + (rollout.future("agent_y", 1) - y).abs()
    went_forward = (rollout.actions == 2) & ~moved.isnan()
    assert_array_equal(labels["blocked"][went_forward], 1 - moved[went_forward])
    assert len(moved[went_forward].unique()) == 2


def test_the_goal_is_found_again_when_it_moves_or_the_maze_is_new():
    env = mechrl.make_env("MiniGrid-Empty-5x5-v0")
    label, world = ready_made_labels(env), env.unwrapped
    env.reset(seed=0)
    assert (label(env)["goal_dx"], label(env)["goal_dy"]) == (2, 2)
    world.grid.set(3, 3, None)
    world.grid.set(2, 1, Goal())
    assert (label(env)["goal_dx"], label(env)["goal_dy"]) == (1, 0)
    world.grid.set(2, 1, None)
    assert np.isnan(label(env)["goal_dx"])
    env.reset(seed=0)
    assert label(env)["goal_dx"] == 2


@pytest.mark.parametrize("env_id", ["MiniGrid-MemoryS7-v0", "MiniGrid-MemoryS13Random-v0"])
def test_walking_to_the_labelled_side_of_a_memory_task_is_rewarded(env_id):
    env, cases = FullyObsWrapper(mechrl.make_env(env_id)), set()
    for seed in range(24):
        objects = env.reset(seed=seed)[0]["image"][..., 0]
        labels = ready_made_labels(env)(env)
        keys = np.argwhere(objects == OBJECT_TO_IDX["key"])
        fork, key_y = keys[-1]
        assert labels["cue_is_key"] == (len(keys) == 2)
        assert labels["key_is_up"] == (key_y < labels["agent_y"])

        for action in [2] * (fork - labels["agent_x"]) + [0 if labels["correct_is_up"] else 1]:
            env.step(action)
        assert env.step(2)[1] > 0
        cases.add((labels["cue_is_key"], labels["correct_is_up"]))
    assert len(cases) == 4
