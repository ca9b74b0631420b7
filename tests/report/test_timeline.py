"""What the timeline holds for each frame."""

import base64
import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.report.decisions import first_episodes, timeline_of
from mechrl.report.timeline import PICTURE_BYTES, Film, Series, Timeline, View
from mechrl.rollouts.action_names import action_names
from tests.report.support import HOSTILE, full_report, hostile_agent, hostile_team
from tests.support.environments import Echo


def test_every_frame_shows_its_own_row_of_the_recording():
    agent, timeline = hostile_agent(), full_report("agent").timeline
    rollout = mechrl.record(agent, steps=96)
    rows = rollout[timeline.rows]
    assert len(rows.episode.unique()) > 4  # Examples come from beyond the episodes that are shown.
    assert (timeline.episode, timeline.step) == (rows.episode.tolist(), rows.step.tolist())
    levels = [each.getpixel((0, 0))[0] for each in timeline.always.films["Environment"].pictures]
    assert levels == rows.concepts[HOSTILE].tolist()
    chances = timeline.always.bars["Probabilities"]
    assert (chances.names, chances.marked.tolist()) == ([HOSTILE, "up"], rows.actions.tolist())
    assert_close(chances.values, agent(rows).logits.softmax(1))
    assert_close(timeline.lines["Value"].values, agent(rows).value)
    method, view = next(iter(timeline.views.items()))
    critic = mechrl.saliency.METHODS[method](agent, rows, target=mechrl.targets.value)
    assert_close(view.bars["Critic's saliency"].values, critic.values)


def test_the_advantage_is_the_error_of_the_value_over_one_step():
    rollout, timeline = mechrl.record(hostile_agent(), steps=8), full_report("agent").timeline
    value = rollout.outputs.value
    expected = rollout.rewards + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
    assert_close(timeline.lines["Advantage over one step"].values[:8], expected)
    assert timeline.bookmarks["Lowest advantage"] == expected.argmin()


def test_a_team_has_each_teammates_choices_and_none_for_the_dead():
    team, timeline = hostile_team(), full_report("team").timeline
    rows = mechrl.record(team, steps=36)[timeline.rows]
    q = team.output_of("b", team(rows)).q
    assert_close(timeline.always.bars["Q-values less their mean: b"].values, q - q.mean(1, True))
    saliency = next(iter(timeline.views.values())).bars["Saliency: c"]
    for series in (timeline.always.bars["Q-values less their mean: c"], saliency):
        assert series.values.isnan().all(1).tolist() == (rows.step >= 4).tolist()


def test_each_part_of_an_action_has_its_own_probabilities():
    space, seen = gym.spaces.MultiDiscrete([2, 3]), gym.spaces.Box(-1, 1, (4,))
    agent = mechrl.wrap(nn.Linear(4, 5), torch.zeros(1, 4), action_space=space)
    env = partial(Echo, seen, space, [])
    rollout = mechrl.record(agent, env, 12, sites=[])
    clips = first_episodes(rollout, 11)
    assert clips == {"Episode 0": [0, 1, 2, 3, 4], "Episode 1": [5, 6, 7, 8, 9]}
    first, second = timeline_of(agent, env, rollout, clips).always.bars.values()
    assert first.values[:, 2].isnan().all()
    assert_close(second.values, agent.module(rollout.obs[:10])[:, 2:].softmax(1))


@pytest.mark.parametrize(("name", "push"), [("push left", -1), ("push right", 1)])
def test_an_actions_name_says_what_it_does_unless_a_wrapper_changes_it(name, push):
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    assert np.sign(env.step(action_names(env).index(name))[0][1]) == push
    assert not action_names(gym.wrappers.TransformAction(env, lambda x: 1 - x, env.action_space))


def test_a_wide_series_keeps_its_largest_columns_in_order():
    values = torch.tensor([[9.0, 0, 0, *range(-17, 0)]])
    shown = Series([str(n) for n in range(20)], values, torch.tensor([3])).to_json()
    assert (shown["names"][:2], shown["omitted"], shown["marked"]) == (["0", "3"], 2, [1])


def test_pictures_that_would_not_fit_are_scaled_down():
    noise = np.random.default_rng(0).integers(256, size=(320, 320, 3), dtype=np.uint8)
    film, rows = Film([Image.fromarray(noise)] * 6), range(6)
    views = {"noise": View(films={"Noise": film})}
    views |= {
        f"empty {n}": View(films={"Blank": Film([Image.new("RGB", (1, 1))])}) for n in range(39)
    }
    shown = Timeline(rows, rows, rows, {"All": rows}, views=views).to_json()
    ((_, sources, _),) = shown["views"][0][1]["films"]
    assert PICTURE_BYTES / 160 < sum(map(len, sources)) <= PICTURE_BYTES / 40
    assert Image.open(io.BytesIO(base64.b64decode(sources[0].partition(",")[2]))).width < 320
