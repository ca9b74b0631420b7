import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import mechrl
from mechrl.zoo import hypercube, mastermind


@pytest.mark.parametrize("name", ["Gridworld", "Hypercube", "Mastermind", "Mastermind-463"])
@pytest.mark.filterwarnings("error")
def test_a_task_is_registered_and_passes_the_checker(name):
    check_env(mechrl.make_env(f"mechrl/{name}-v0").unwrapped)


@pytest.mark.parametrize(
    ("size", "features", "actions"), [("222", 8, 4), ("333", 15, 27), ("463", 36, 81)]
)
def test_boards_have_the_published_sizes(size, features, actions):
    env = mechrl.make_env(f"mechrl/Mastermind-{size}-v0")
    assert (env.observation_space.shape, env.action_space.n) == ((features,), actions)


def test_mastermind_counts_a_repeated_colour_once():
    game = mastermind.Mastermind(pegs=4, guesses=2, colours=3)
    game.reset(seed=0)
    game.code = game.codes.tolist().index([1, 2, 2, 3])
    obs, reward, ended, *_ = game.step(game.codes.tolist().index([2, 2, 1, 1]))
    assert (obs.tolist(), reward, ended) == ([2, 2, 2, 1, 1, 1] + [-1] * 6, -1, False)
    assert game.step(game.code)[1:3] == (1, True)
    with pytest.raises(ValueError, match="not in Discrete"):
        game.step(81)


def test_masterminds_model_is_the_average_over_its_codes():
    game, seen = mastermind.Mastermind(3, 3, 3), {}
    for code in range(27):
        game.reset()
        game.code = code
        obs, reward, ended, *_ = game.step(5)
        outcome = (tuple(obs.tolist()), reward, ended)
        seen[outcome] = seen.get(outcome, 0) + 1 / 27
    modelled = {tuple(rest): chance for chance, *rest in game.transitions(game.starts()[0][1], 5)}
    assert modelled == pytest.approx(seen)


@pytest.mark.parametrize(("length", "dimensions"), [(2, 2), (5, 3)])
def test_the_best_return_in_a_cube_is_its_dimension(length, dimensions):
    agent = hypercube.load(length, dimensions)
    assert mechrl.evaluate(agent, episodes=5).returns.tolist() == [dimensions] * 5
    assert agent(torch.zeros(1, dimensions)).value == dimensions


def test_the_mastermind_player_earns_what_it_predicts_and_can_explore():
    agent = mechrl.load("mastermind", pegs=3, guesses=3, colours=3)
    estimate = mechrl.evaluate(agent, episodes=300).estimate
    assert estimate.low < agent(-np.ones((1, 15))).value < estimate.high
    assert mechrl.evaluate(agent, episodes=300, act=mechrl.epsilon_greedy(1)).estimate.high < -1
