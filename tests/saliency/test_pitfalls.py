"""Maps that would look right and be wrong."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import mechrl
from mechrl import saliency, targets
from mechrl.core.errors import NotApplicableError
from mechrl.saliency.drawing import movies
from mechrl.saliency.faithfulness.maps import explain
from tests.saliency.support import Valued, assert_agrees, picture_agent
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of, situations


@pytest.mark.parametrize("target", [targets.chosen_action, targets.action(0)])
def test_a_confident_policys_gradient_keeps_the_chosen_logits_part(target):
    agent = mechrl.wrap(nn.Identity(), example=torch.zeros(1, 2))

    found = saliency.gradient(agent, torch.tensor([[20.0, 0.0]]), target=target)

    assert_agrees(found.values, torch.tensor([[1.0, -1.0]]) * torch.tensor(-20.0).sigmoid())


def test_integrated_gradients_take_more_steps_in_the_rows_that_need_them():
    net = Valued(lambda x: (x[:, 0] - 0.5 * x[:, 1]).sin())
    agent = mechrl.wrap(net, example=torch.zeros(1, 2), outputs=("logits", "value"))
    obs = torch.tensor([[1.0, 0.5], [300.0, 100.0], [0.0, 0.0], [900.0, 300.0]])
    angle = obs[:, :1] - 0.5 * obs[:, 1:]
    exact = (obs * torch.tensor([1, -0.5]) * angle.sin() / angle).nan_to_num()

    def by_row(output, context):
        return output.value * (1 + context.rows)

    found, fixed = (
        saliency.integrated_gradients(agent, obs, target=by_row, steps=n) for n in (None, 50)
    )

    assert found.checks["steps"].tolist() == [50, 800, 50, 800]
    assert_agrees(found.values, exact * torch.arange(1, 5)[:, None], 0.05)
    assert fixed.relative_error > 1


def test_occlusion_by_default_finds_nothing_on_an_empty_grey_court():
    agent = picture_agent(lambda x: x.flatten(1).sum(1))
    obs = torch.full((1, 1, 32, 32), 0.5)
    obs[0, 0, 3, 7] = 1

    found = saliency.occlusion(agent, obs, target=targets.value)

    assert_agrees(found.values, obs - 0.5)
    assert found.settings["baseline"] == "background"


def test_occlusion_leaves_out_a_part_that_makes_the_action_illegal():
    team = mechrl.load("spread")

    found = saliency.occlusion(team, mechrl.record(team, steps=2, sites=[]))

    assert list(found.parts) == ["obs.agent_0", "obs.agent_1", "obs.agent_2"]


@pytest.mark.parametrize("game", ["delete", "keep"])
def test_a_minimal_mask_says_which_way_the_fill_moves_the_target(game):
    agent = mechrl.wrap(Valued(lambda x: x[:, 0]), torch.zeros(1, 2), outputs=("logits", "value"))
    obs = torch.tensor([[2.0, 1.0], [-3.0, 1.0]])

    found = saliency.minimal_mask(agent, obs, target=targets.value, game=game, steps=2)

    assert found.checks["fill_effect"].tolist() == [-2, 3]


def test_maps_are_not_drawn_over_other_rows():
    agent = mechrl.load("maze")
    rollout = mechrl.record(agent, steps=4, sites=[])

    with pytest.raises(ValueError, match="not the rows that were explained"):
        saliency.gradient(agent, rollout[:2]).over(rollout[2:])


def test_a_movies_mean_fill_is_that_of_the_whole_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(movies, "STEPS_AT_ONCE", 3)
    agent = agent_of(NETWORKS["mlp"]())

    made = saliency.movie(
        agent, tmp_path / "a.gif", "CartPole-v1", max_steps=7, options={"fill": "mean"}
    )

    rows = mechrl.record(agent, "CartPole-v1", steps=7, max_steps=7, sites=[])
    expected = saliency.occlusion(agent, rows, fill="mean").limits()[0]
    assert made.limits["actor"] == pytest.approx(float(expected), rel=1e-3)


class Towers(nn.Module):
    """The actor and the critic each have their own layers, and their own picture."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, n))
            for n in (2, 1)
        )

    def forward(self, obs):
        left, right = obs.values() if isinstance(obs, dict) else (obs, obs)
        return self.actor(left), self.critic(right)


@pytest.mark.parametrize("method", [saliency.grad_cam, saliency.score_cam])
def test_a_cam_takes_the_last_map_that_its_target_reads(method):
    obs = noise(2, 1, 8, 8)
    agent = mechrl.wrap(Towers(), obs, outputs=("logits", "value"))
    layers = {targets.chosen_action: "actor.1", targets.value: "critic.1"}

    for target, layer in (layers | {targets.unit("actor.0", 1): "actor.0"}).items():
        found = method(agent, obs, target=target, signed=True)
        assert found.settings["layer"] == layer
        assert found.values.any()


def test_a_map_of_one_picture_is_not_laid_over_another():
    obs = {"left": noise(2, 1, 8, 8), "right": noise(2, 1, 8, 8, seed=1)}
    agent = mechrl.wrap(Towers(), obs, outputs=("logits", "value"))
    of_right = partial(saliency.occlusion, target=targets.value, part="right")

    with pytest.raises(NotApplicableError, match=r"without obs\.left"):
        saliency.grad_cam(agent, obs, target=targets.value, site="critic.1")
    with pytest.raises(NotApplicableError, match=r"explains obs\.right"):
        explain(of_right, agent, obs)
    assert saliency.sanity_check(agent, obs, of_right, cascade=False).passes


def test_a_nan_does_not_make_later_pixels_pass_for_codes():
    agent = picture_agent(lambda x: x.flatten(1).sum(1))
    obs = torch.full((1, 1, 32, 32), 87.0)
    with pytest.raises(ValueError, match="NaN"):
        saliency.occlusion(agent, obs * torch.nan, fill=0.0)

    assert saliency.occlusion(agent, obs).settings["baseline"] == "background"


def test_what_an_agent_reads_as_codes_is_found_out_once(monkeypatch):
    agent, obs = agent_of(NETWORKS["mlp"]()), noise(2, 4)
    methods = saliency.gradient, saliency.occlusion
    expected = [method(agent, obs).values for method in methods]
    monkeypatch.setattr("mechrl.saliency.continuous._some_rows", None)

    found = [method(agent.with_weights({}), obs).values for method in methods]

    torch.testing.assert_close(found, expected)


def test_a_hidden_site_that_is_named_like_the_observation_has_no_score():
    net = nn.Sequential()
    net.add_module("obs_encoder", nn.Conv2d(1, 2, 3, stride=2))
    net.extend([nn.Flatten(), nn.Linear(18, 2)])
    obs = noise(2, 1, 8, 8)
    found = saliency.gradient(mechrl.wrap(net, obs), obs, site="obs_encoder")

    with pytest.raises(ValueError, match="Only a map of the observation"):
        saliency.pointing_game(found, (0, 0, 2, 2))


def test_the_state_alone_can_be_explained():
    agent = agent_of(NETWORKS["gru_cell"]())
    inputs = situations(agent, 2)

    found = saliency.input_x_gradient(agent, inputs, site="state")

    expected = saliency.input_x_gradient(agent, inputs).state
    assert_agrees(found.values, expected)
    assert found.to_frame()["total"].tolist() == pytest.approx(expected.sum(1).tolist())


def test_masked_play_takes_an_agent_with_an_action_mask():
    def taxi():
        space = gym.spaces.Box(0, 4, (4,))
        env = gym.make("Taxi-v4")
        return gym.wrappers.TransformObservation(
            env, lambda x: np.array([*env.unwrapped.decode(x)], "f"), space
        )

    agent = mechrl.wrap(nn.Linear(4, 6), torch.zeros(1, 4), masked=True, env=taxi)

    trial = saliency.masked_play(agent, fill=None, episodes=2, max_steps=5)

    assert (trial.returns == -5).all()  # An illegal move would cost 10.


def test_a_bare_network_is_told_to_be_wrapped():
    with pytest.raises(TypeError, match=r"mechrl\.wrap"):
        saliency.gradient(nn.Linear(2, 2), torch.zeros(1, 2))
