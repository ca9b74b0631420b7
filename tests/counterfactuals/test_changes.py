"""Each named change against the screen or the observation that follows it."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper
from numpy.testing import assert_array_equal

import mechrl
from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals import (
    Change,
    UndoneError,
    atari,
    breakout,
    grid,
    observe,
    pong,
    variant,
)
from mechrl.zoo import maze
from tests.rollouts.test_games import see_breakout, see_pong
from tests.support.lamps import Lamps

SEE = {"Pong": see_pong, "Breakout": see_breakout}


@cache
def in_play(game):
    """A game with sticky actions and the ball under way, and a snapshot of it."""
    env = mechrl.make_env(f"ALE/{game}-v5", frameskip=1)
    env.reset(seed=0)
    for action in [0] * 70 + [1] * 4 + [0] * 10:
        env.step(action)
    return env, mechrl.snapshot(env)


def after(game, change=None, frames=3):
    """The screen some frames later, and the rewards on the way."""
    env, saved = in_play(game)
    mechrl.restore(env, saved)
    if change is not None:
        change(env)
    steps = [env.step(0) for _ in range(frames)]
    return steps[-1][0], [step[1] for step in steps]


def wall(screen):
    return screen[57:93, 8:152].any(2).reshape(6, 6, 18, 8).all((1, 3))


@pytest.mark.parametrize(
    ("game", "change", "moves", "frames"),
    [
        ("Pong", pong.move_ball(dx=12, dy=-30), {"ball_x": 12, "ball_y": -30}, 3),
        ("Pong", pong.move_paddle(40), {"player_y": 40}, 3),
        ("Pong", pong.move_paddle(-40), {"player_y": -40}, 20),
        ("Pong", pong.move_enemy(-30), {"enemy_y": -30}, 3),
        ("Breakout", breakout.move_ball(dx=-20, dy=9), {"ball_x": -20, "ball_y": 9}, 3),
        ("Breakout", breakout.move_paddle(-50), {"player_x": -50}, 2),
        ("Breakout", breakout.move_paddle(25), {"player_x": 25}, 30),
    ],
    ids=str,
)
def test_a_move_shows_on_the_screen_and_lasts(game, change, moves, frames):
    usual, changed = (SEE[game](after(game, each, frames)[0]) for each in (None, change))
    # Pong's opponent follows the ball.
    for name in usual.keys() - ({"enemy_y"} if "ball_y" in moves else set()):
        assert changed[name] - usual[name] == pytest.approx(moves.get(name, 0), abs=2), name


def test_bricks_are_drawn_as_they_were_laid():
    pattern = np.random.default_rng(0).random((6, 18)) < 0.6
    laid = breakout.set_bricks(pattern)
    gap = np.ones((6, 18), dtype=bool)
    gap[4:, 2] = False
    for change, expected in [
        (laid, pattern),
        (laid + breakout.shift_bricks(-4), np.roll(pattern, -4, axis=1)),
        (laid + breakout.mirror_bricks(), pattern[:, ::-1]),
        (breakout.remove_bricks(rows=[4, 5], columns=2), gap),
    ]:
        screen, rewards = after("Breakout", change)
        assert_array_equal(wall(screen), expected)
        assert_array_equal(breakout.bricks(in_play("Breakout")[0]), expected)
        assert not any(rewards)


@pytest.mark.parametrize(
    ("game", "change", "top"),
    [
        ("Pong", pong.set_score(player=17, enemy=3), 21),
        ("Pong", atari.set_ram({13: 1}), 21),
        ("Breakout", breakout.set_score(132), 15),
    ],
    ids=str,
)
def test_a_score_is_drawn_and_not_paid(game, change, top):
    (usual, earned), (changed, paid) = (after(game, each, 400) for each in (None, change))
    assert (usual[:top] != changed[:top]).any()
    assert paid == earned
    assert game != "Pong" or any(earned)  # A real point is still paid.


def test_a_bare_score_write_would_be_paid():
    assert sum(after("Pong", lambda env: env.unwrapped.ale.setRAM(14, 5))[1]) == 5


@pytest.mark.parametrize(
    ("game", "address"), [("Pong", 51), ("Pong", 50), ("Pong", 60), ("Breakout", 72)]
)
def test_a_write_that_the_game_undoes_is_an_error_and_leaves_no_trace(game, address):
    def refused(env):
        with pytest.raises(UndoneError, match=f"byte {address}"):
            (atari.set_ram({address: 70}))(env)

    assert_array_equal(after(game, refused)[0], after(game)[0])


@pytest.mark.parametrize(
    ("game", "change", "error", "message"),
    [
        ("Pong", pong.move_ball(dy=150), NotApplicableError, "no room"),
        ("Pong", pong.set_score(21), ValueError, "0 to 20"),
        ("Pong", pong.move_ball(dy=0.5), TypeError, "whole number"),
        ("Pong", breakout.move_ball(3), ValueError, "for breakout, but the game is pong"),
        ("Pong", grid.remove("key"), ValueError, "not a grid"),
        ("Breakout", breakout.mirror_bricks(), NotApplicableError, "changes nothing"),
    ],
    ids=str,
)
def test_a_change_that_cannot_be_made_says_why(game, change, error, message):
    with pytest.raises(error, match=message):
        after(game, change)


def test_minigrid_objects_move_come_and_go():
    env = ImgObsWrapper(FullyObsWrapper(mechrl.make_env("MiniGrid-DoorKey-8x8-v0")))
    first, _ = env.reset(seed=0)

    def where(kind):
        return np.argwhere(observe(env)[..., 0] == OBJECT_TO_IDX[kind]).tolist()

    assert_array_equal(observe(env), first)
    (grid.move("goal", to=(6, 1)) + grid.remove("key") + grid.add("red ball", at=(6, 5)))(env)
    grid.move("agent", to=(6, 2))(env)
    assert list(map(where, ["goal", "key", "ball", "agent"])) == [[[6, 1]], [], [[6, 5]], [[6, 2]]]
    env.unwrapped.agent_dir = 3
    assert env.step(2)[1] > 0

    grid.add("blue ball")(env)
    with pytest.raises(NotApplicableError, match="Add its colour"):
        grid.remove("ball")(env)
    grid.remove("blue ball")(env)
    grid.move((6, 5), by=(0, 1))(env)
    assert where("ball") == [[6, 6]]
    with pytest.raises(NotApplicableError, match="not free"):
        grid.move("ball", to=(0, 0))(env)
    with pytest.raises(ValueError, match="Did you mean 'key'"):
        grid.remove("keys")(env)


def test_maze_objects_move_come_and_go():
    env = maze.env()()
    env.reset(seed=0)
    x, y = env.unwrapped.free_tiles()[1]
    (grid.move("cheese", to=(x, y)) + grid.add("trail", at="cheese") + grid.remove("gem"))(env)
    _, _, cheese, gem, trail = observe(env)
    assert np.argwhere(cheese).tolist() == [[y, x]]
    assert trail[y, x]
    assert not gem.any()
    with pytest.raises(NotApplicableError, match="no gem"):
        grid.move("gem")(env)


def test_a_users_change_shows_in_classic_control():
    env = gym.wrappers.TransformObservation(mechrl.make_env("CartPole-v1"), np.negative, None)
    env.reset(seed=0)
    Change("tilt", lambda game: game.state.put(2, 0.1))(env)
    assert observe(env)[2] == pytest.approx(-0.1)
    with pytest.raises(NotApplicableError, match="changes nothing"):
        Change("forget to write", lambda game: game.state + 1)(env)
    with pytest.raises(NotApplicableError, match="only by stepping"):
        observe(gym.wrappers.FrameStackObservation(env, 2))


def test_a_variant_is_the_same_game_but_for_its_change():
    agent = mechrl.load("maze")
    usual, changed = (
        mechrl.record(agent, env, steps=20, max_steps=1, sites=[]).obs
        for env in (None, variant(agent, change=grid.remove("cheese")))
    )
    assert torch.equal(changed, maze.without(usual, "cheese"))
    with pytest.raises(NotApplicableError, match="never made"):
        mechrl.evaluate(agent, variant(agent, change=grid.remove("trail")), episodes=2)


def test_a_variant_repeats_its_change_and_sets_a_games_switches():
    agent = mechrl.load("pong")
    scrambled = variant(agent, change=pong.set_score(enemy=range(1, 20)), every=10, difficulty=1)
    rollout = mechrl.record(agent, scrambled, steps=45, sites=[], envs=1)
    assert len(rollout.concepts["enemy_score"].unique_consecutive()) >= 4
    assert not rollout.rewards.any()
    env = scrambled()
    env.reset(seed=0)
    assert env.unwrapped.ale.cloneState().getDifficulty() == 1
    with pytest.raises(ValueError, match="no mode 7"):
        variant(agent, mode=7)()
    with pytest.raises(UndoneError):
        mechrl.evaluate(agent, variant(agent, change=atari.set_ram({51: 20})), 1, envs=1)


def test_a_sum_whose_second_change_is_refused_leaves_the_game_as_it_was():
    env = Lamps()
    obs, _ = env.reset(seed=0)

    with pytest.raises(NotApplicableError, match="Off the board"):
        (grid.move("coin") + grid.move("lamp", by=(20, 0)))(env)

    assert_array_equal(env.observe(), obs)
