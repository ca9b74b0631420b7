from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import shapley
from mechrl.shapley.direct import prepared
from mechrl.shapley.index import Index
from mechrl.shapley.outcome import played_game
from mechrl.shapley.subject import Subject
from mechrl.zoo import gridworld, mastermind
from tests.shapley.tasks import Guess, formula_agent, relative_error


def test_sampled_orders_cover_the_exact_values():
    agent = mastermind.load(3, 3, 3)
    states = shapley.steady_state(agent)
    options = {"kind": "prediction", "at": states.obs[::40]}
    truth, found = (
        shapley.exact(agent, states, **options),
        shapley.sampled(agent, states, samples=32, **options),
    )
    assert found.settings["samples"] == 32
    assert 0.85 < ((found.values - truth.values).abs() <= found.margins + 1e-6).float().mean() < 1
    assert not found.values[:, 10:].any()  # The last row of the board is always empty.


def test_the_index_finds_what_a_scan_finds():
    states = torch.randint(3, (500, 5)).float()
    agent = formula_agent(lambda obs: obs.square().sum(1), 5)
    population, _ = prepared(Subject.of(agent, states, "prediction"), states, None)
    index, asked, present = Index(population), torch.arange(0, 200, 10), torch.rand(20, 1, 5) < 0.5
    matches = ((states == population.x[asked, None]) | ~present).all(2).float()
    means = matches @ states.square().sum(1) / matches.sum(1)
    assert_close(index.mean(asked, present)[:, 0, 0], means)
    drawn = index.draw(asked, present.expand(-1, 2000, -1), torch.Generator().manual_seed(0))
    assert ((population.x[drawn] == population.x[asked, None]) | ~present).all()
    assert_close(population.quantity[drawn].mean(1)[:, 0].float(), means, rtol=0, atol=0.35)


def test_neighbours_find_the_closed_form_for_correlated_gaussians():
    noise = torch.randn(8000, 3)
    states = torch.stack([noise[:, 0], 0.8 * noise[:, 0] + 0.6 * noise[:, 1], 50 * noise[:, 2]], 1)
    at, agent = states[:40], formula_agent(lambda obs: obs[:, 0], 3)
    found = shapley.sampled(agent, states, kind="prediction", at=at)
    told = 0.4 * at[:, 1]  # Half of E[x0 | x1], in the orders where x1 comes first.
    truth = torch.stack([at[:, 0] - told, told, 0 * told], dim=1)
    assert relative_error(found.values, truth) < 0.01
    assert "nearest neighbours" in repr(found)
    table = found.importance()
    *told_much, unrelated = table["importance"] / table["control"]
    assert 0.5 < unrelated < 2 < 4 < min(told_much)
    assert 0.2 < found.values[:, 2].abs().mean() / found.errors[:, 2].mean() < 5


def test_a_feature_that_only_names_the_episode_tells_nothing():
    episode = torch.arange(6000) // 200
    obs = torch.randn(30, 2)[episode] + 1e-3 * torch.randn(6000, 2)
    rollout = mechrl.Rollout.from_tensors({}, episode, obs=obs)
    agent = formula_agent(lambda obs: obs[:, 1], 2)
    found = shapley.sampled(agent, rollout, kind="prediction", at=rollout[::200])
    gap = found.full - found.empty
    assert found.values[:, 0] @ gap / gap.square().sum() < 0.25  # Its own steps would give it half.


def test_the_control_is_what_unrelated_features_get_among_many(tmp_path):
    states, agent = torch.randn(500, 12), formula_agent(lambda obs: obs[:, 0], 12)
    shapley.sampled(agent, states, at=states[:70], samples=8).save(tmp_path / "found.safetensors")
    found = mechrl.load_result(tmp_path / "found.safetensors")
    table = found.importance()
    told, *unrelated = table["importance"] / table["control"]
    assert 0.6 < min(unrelated) < max(unrelated) < 1.6 < 4 < told
    assert "a feature of noise" in found.plot().title.subtitle[0]


@pytest.mark.parametrize("continuous", [False, True])
def test_played_outcomes_credit_the_feature_that_earns_the_reward(continuous):
    agent = formula_agent(lambda obs: obs[:, 0], 2)
    if continuous:
        options = {"step": lambda obs: (obs[:, :1] > 0).float(), "outputs": "action"}
        agent = mechrl.wrap(nn.Identity(), torch.zeros(1, 2), **options)
    env = partial(Guess, continuous)
    rollout = mechrl.record(agent, env, 1500)
    at = rollout[rollout.obs[:, 0].abs() > 0.3][:12]
    found = shapley.sampled(agent, rollout, kind="outcome", env=env, at=at)
    assert_close(found.values, torch.tensor([[0.5, 0]] * 12).double(), rtol=0, atol=0.1)
    assert_close(found.full.float(), at.concepts["return_to_go"])


def test_played_outcomes_mask_every_visit():
    agent = gridworld.load()
    rollout = mechrl.record(agent, steps=200)
    at = rollout[(rollout.obs == 0).all(1)][:1]
    population, rows = prepared(Subject.of(agent, rollout, "outcome"), rollout, at)
    policy = torch.tensor([6 / 7, 1 / 7, 0, 0]).double().view(1, 1, 1, 4)
    game, _ = played_game(lambda *_: policy, population, rows, 0)
    # Six bumps into the wall, on average, use up the 6 that the state is worth.
    assert abs(game(slice(0, 1), None)[0, 0, 0, 0]) < 1e-5


def test_play_that_only_a_time_limit_ends_needs_a_discount(agents):
    agent = mechrl.load(agents / "sb3-ppo-Pendulum-v1/Pendulum-v1.zip", env="Pendulum-v1")
    rollout = mechrl.record(agent, steps=400, sites=[])
    outcome = partial(shapley.sampled, agent, rollout, kind="outcome", at=rollout[2:3])
    with pytest.raises(shapley.NeverEndsError, match="time limit"):
        outcome()
    with pytest.raises(shapley.NeverEndsError, match="time limit"):
        shapley.fit(agent, rollout, kind="outcome")
    with pytest.raises(ValueError, match="does not lead to its recorded step"):
        outcome(env=partial(mechrl.make_env, "Pendulum-v1", g=3.0), gamma=0.5)
    assert outcome(gamma=0.5).features == ("cos_angle", "sin_angle", "angular_velocity")


def test_outcomes_are_zero_where_no_action_matters(agents):
    agent = mechrl.load(agents / "sb3-dqn-CartPole-v1/CartPole-v1.zip", env="CartPole-v1")
    rollout = mechrl.record(agent, steps=200, max_steps=20, sites=[])
    found = shapley.sampled(
        agent, rollout, kind="outcome", gamma=0.6, at=rollout[rollout.step == 3]
    )
    assert found.full.min() > 2
    assert not found.values.any()
    assert "Every value is zero" in repr(found)


def test_an_action_of_several_parts_is_shown_by_its_first():
    def step(obs):  # The second part is always the surer, and reads the other feature.
        return torch.stack([obs[:, 0], -obs[:, 0], 9 * obs[:, 1], -9 * obs[:, 1]], dim=1)

    grid = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 2).repeat(2, 1)
    space = spaces.MultiDiscrete([2, 2])
    agent = mechrl.wrap(nn.Identity(), grid, step=step, action_space=space, act="sample")
    found = shapley.exact(agent, grid)
    assert found.actions[2] == "part 1, action 0"
    assert found.importance()["feature"][0] == "obs[0]"
    assert found.importance("part 1, action 0")["feature"][0] == "obs[1]"


def test_removal_shares_a_product_equally_and_ignores_what_is_not_read():
    def step(obs):
        value = obs[:, 0, 2, 2] * obs[:, 0, 2, 20] + obs[:, 0, 20, 2]
        return torch.stack([value, -value], dim=1), value

    frames = torch.zeros(3, 1, 24, 24)
    frames[:, 0, [2, 2, 20, 20], [2, 20, 2, 20]] = torch.tensor([2.0, 3.0, 1.0, 9.0])
    agent = mechrl.wrap(nn.Identity(), frames, step=step, outputs=("logits", "value"))
    corners = {"a": (0, 0), "b": (0, 18), "c": (18, 0), "unread": (18, 18)}
    objects = {name: (y, x, y + 6, x + 6) for name, (y, x) in corners.items()}
    found = shapley.removal(agent, frames, kind="prediction", objects=objects, fill=0.0)
    assert_close(found.values, torch.tensor([[3, 3, 1, 0]] * 3).double())
    with pytest.raises(ValueError, match="removal"):
        shapley.exact(agent, frames)


def test_pongs_objects_are_features_both_ways():
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=160, sites=[], envs=1)
    at = rollout[100::10]
    painted = shapley.removal(agent, at, act="sample")
    sizes = painted.importance().set_index("feature")["importance"]
    assert sizes["ball"] > sizes["player_score"]
    assert painted.actions[:2] == ("NOOP", "FIRE")
    assert_close(painted.full, agent(at).logits.double().softmax(1), rtol=0, atol=1e-4)
    described = shapley.explain(agent, rollout, features="objects", at=at)
    assert described.features == ("ball", "player", "enemy", "other")
    assert_close(described.values.sum(1), described.full - described.empty)
