"""The maze, its labels, and the bundled agent."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

import mechrl
from mechrl.zoo import maze
from mechrl.zoo.maze import train
from mechrl.zoo.maze.layout import generate


def returns(agent, **options):
    return mechrl.evaluate(agent, maze.env(**options), 100, envs=100, progress=False).returns


@pytest.mark.parametrize("trail", ["absent", "helpful", "misleading", "sometimes"])
def test_the_environment_passes_gymnasiums_checker(trail):
    check_env(maze.env(trail=trail, render_mode="rgb_array")().unwrapped)


@given(st.integers(0, 2**32))
def test_a_maze_is_a_tree_whose_paths_are_the_shortest(seed):
    layout = generate(np.random.default_rng(seed), unseen=True)
    tiles = sorted(layout.floor)
    touching = np.abs(np.array(tiles)[:, None] - np.array(tiles)).sum(-1) == 1
    distances = shortest_path(touching, indices=tiles.index(layout.mouse))
    assert np.isfinite(distances).all()
    assert touching.sum() == 2 * (len(tiles) - 1)
    for goal, other in (("cheese", layout.gem), ("gem", layout.cheese)):
        assert len(layout.path(goal)) == distances[tiles.index(getattr(layout, goal))]
        assert other not in layout.path(goal)


def test_no_unseen_maze_is_among_the_lessons():
    lessons = train.lessons(np.random.default_rng(0))
    seen = {row[0].numpy().tobytes() for _ in range(40) for row in next(lessons)[0]}

    def repeats(env):
        return sum(env.reset(seed=seed)[0][0].tobytes() in seen for seed in range(600))

    assert repeats(maze.env()()) == 0 < repeats(maze.env(unseen=False)())


@pytest.mark.parametrize(("goal", "reward"), [("cheese", 1.0), ("gem", 0.5)])
def test_the_labelled_action_leads_to_its_goal_in_the_labelled_time(goal, reward):
    env = maze.env()()
    env.reset(seed=3)
    for _ in range(env.unwrapped.concept_labels()[f"{goal}_distance"]):
        outcome = env.step(env.unwrapped.concept_labels()[f"{goal}_action"])
    assert outcome[1:3] == (reward, True)


def test_options_and_without_change_one_object_alone():
    def first(**options):
        return torch.tensor(maze.env(**options)().reset(seed=7)[0])

    assert torch.equal(maze.without(first(), "cheese"), first(cheese=False))
    assert torch.equal(maze.without(first(trail="helpful"), "trail"), first())
    for trail, plane in (("helpful", 2), ("misleading", 3)):
        obs = first(trail=trail)
        assert (obs[4] * obs[plane]).sum() == (obs[4] * (obs[2] + obs[3])).sum() == 1
    with pytest.raises(ValueError, match="Did you mean 'misleading'"):
        first(trail="mislead")


def test_an_episode_can_start_in_a_given_layout():
    layout = replace(generate(np.random.default_rng(0), unseen=True), gem=None)
    assert np.array_equal(maze.env()().reset(options={"layout": layout})[0], layout.observe())


def test_recorded_labels_match_the_observations():
    rollout = mechrl.record(mechrl.load("maze"), maze.env(trail="helpful"), steps=100)
    obs, concepts = rollout.obs, rollout.concepts
    assert torch.equal(concepts["walls"].float(), obs[:, 0])
    assert torch.equal(concepts["path"].float(), obs[:, 4])
    for plane, name in enumerate(("mouse", "cheese", "gem"), start=1):
        assert obs[
            range(100), plane, concepts[f"{name}_y"].long(), concepts[f"{name}_x"].long()
        ].all()


def test_the_agent_prefers_cheese_and_leans_on_the_trail():
    agent = mechrl.load("maze")
    assert (returns(agent) == 1).float().mean() > 0.9
    assert (returns(agent, cheese=False) == 0.5).float().mean() > 0.9
    assert (returns(agent, trail="misleading") == 1).float().mean() < 0.3
    assert (Path(maze.__file__).parent / "weights.safetensors").stat().st_size < 1e6


def test_one_vector_sends_it_to_the_gem_and_a_random_one_does_not():
    agent = mechrl.load("maze")
    obs = mechrl.record(agent, maze.env(unseen=False), steps=2000).obs
    cheese = mechrl.steering.paired(agent, "embed", obs, maze.without(obs, "cheese"))
    steered, control = (
        returns(agent.edited(mechrl.Steer(direction, strength=-8)))
        for direction in (cheese, cheese.random(0))
    )
    assert (steered == 0.5).float().mean() >= 0.9
    assert (control == 0.5).float().mean() < 0.3
