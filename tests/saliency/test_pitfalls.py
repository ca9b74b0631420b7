"""Maps that would look right and be wrong."""

import pytest
import torch
from torch import nn

import mechrl
from mechrl import saliency, targets
from mechrl.saliency.drawing import movies
from tests.saliency.support import Valued, assert_agrees, picture_agent
from tests.support.networks import NETWORKS, agent_of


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
        agent, tmp_path / "a.gif", "CartPole-v1", steps=7, options={"fill": "mean"}
    )

    rows = mechrl.record(agent, "CartPole-v1", steps=7, max_steps=7, sites=[])
    expected = saliency.occlusion(agent, rows, fill="mean").limits()[0]
    assert made.limits["actor"] == pytest.approx(float(expected), rel=1e-3)


def test_a_bare_network_is_told_to_be_wrapped():
    with pytest.raises(TypeError, match=r"mechrl\.wrap"):
        saliency.gradient(nn.Linear(2, 2), torch.zeros(1, 2))
