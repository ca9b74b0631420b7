from functools import partial

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import shapley
from mechrl.shapley import importance
from mechrl.shapley.direct import prepared
from mechrl.shapley.experience import Transitions
from mechrl.shapley.front import cheapest
from mechrl.shapley.learners import kernel_coalitions
from mechrl.shapley.subject import Subject
from mechrl.shapley.training import Training
from mechrl.zoo import gridworld, mastermind
from tests.shapley.tasks import Guess, formula_agent, relative_error

QUICK = {"updates": 150, "width": 64, "batch_size": 64}


def error_of(explainer, agent, kind):
    states = shapley.steady_state(agent)
    return relative_error(explainer(agent, states).values, shapley.exact(agent, kind=kind).values)


@pytest.mark.parametrize("characteristic", ["model", "exact", "sample"])
@pytest.mark.parametrize("kind", ["behaviour", "prediction"])
def test_mastermind_is_learned_to_a_twentieth_of_the_error_of_zero(kind, characteristic):
    agent = mastermind.load()
    explainer = shapley.fit(agent, kind=kind, characteristic=characteristic, updates=150)
    assert error_of(explainer, agent, kind) < 0.05


@pytest.mark.parametrize(
    ("load", "options"),
    [
        (mastermind.load, {"updates": 300}),
        (partial(mastermind.load, ties="first"), {"outcome": "on-policy", "updates": 200}),
        (gridworld.load, {"characteristic": "sample", "updates": 500}),
    ],
)
def test_outcomes_are_learned(load, options):
    agent = load()
    explainer = shapley.fit(agent, kind="outcome", steps=6000, **options)
    assert error_of(explainer, agent, "outcome") < 0.05


def test_the_larger_board_is_learned():
    agent = mastermind.load(3, 3, 3, ties="first")
    assert error_of(shapley.fit(agent, updates=150), agent, "behaviour") < 0.1


def test_the_check_tells_a_poor_explainer_from_a_good_one():
    agent = mastermind.load()
    rollout = mechrl.record(agent, steps=1000)
    truth = shapley.exact(agent, rollout).values
    poor, good = (shapley.fit(agent, rollout, updates=updates) for updates in (2, 100))
    assert not good.check.failed
    assert repr(shapley.fit(agent, rollout, updates=1, learning_rate=0.5).check).startswith(
        "Do not rely"
    )
    assert good.check.relative.high < 0.05 < 0.2 < poor.check.relative.low
    for explainer in (poor, good):
        found = explainer(agent, rollout)
        assert 0.5 < explainer.check.relative.mean / relative_error(found.values, truth) < 2
        assert found.unexplained.abs().max() < 1e-12
        assert "The check relies on a steady state taken from 1,000 steps" in repr(found)


def test_continuous_states_are_learned_and_checked_on_unseen_ones():
    states, agent = torch.randn(3000, 3), formula_agent(lambda obs: obs[:, 0] * obs[:, 1] + 9, 3)
    explainer = shapley.fit(agent, states, kind="prediction", **QUICK | {"updates": 250})
    fresh = torch.randn(200, 3)
    truth = (fresh[:, :1] * fresh[:, 1:2]) * torch.tensor([0.5, 0.5, 0])
    assert relative_error(explainer(agent, fresh).values, truth) < 0.05
    assert explainer.check.unseen == 1
    assert "nearest neighbours" in repr(explainer)
    assert "extrapolation in 1 state" in repr(explainer(agent, torch.full((1, 3), 9.0)))


@pytest.mark.parametrize(
    ("continuous", "outcome"), [(False, "off-policy"), (False, "on-policy"), (True, "off-policy")]
)
def test_outcomes_of_continuous_states_are_learned(continuous, outcome):
    agent, env = formula_agent(lambda obs: obs[:, 0], 2), partial(Guess, continuous)
    if continuous:
        options = {"step": lambda obs: (obs[:, :1] > 0).float(), "outputs": "action"}
        agent = mechrl.wrap(nn.Identity(), torch.zeros(1, 2), **options)
    rollout = mechrl.record(agent, env, 600)
    options = {"env": env, "outcome": outcome, "steps": 2000, **QUICK}
    explainer = shapley.fit(agent, rollout, kind="outcome", **options)
    assert relative_error(explainer(agent, rollout).values, torch.tensor([0.5, 0])) < 0.15
    assert explainer.check.relative.mean < 0.15
    assert 0 < explainer.check.return_error < 1


def test_training_never_draws_a_held_out_state(monkeypatch):
    drawn, draw = [], Training.draw
    monkeypatch.setattr(Training, "draw", lambda *x: drawn.append(draw(*x)) or drawn[-1])
    shapley.fit(formula_agent(lambda obs: obs[:, 0], 2), torch.randn(200, 2), updates=2)
    assert len(torch.cat(drawn).unique()) == 180


def test_returns_run_through_the_agents_own_actions():
    # An episode of four steps with a random third action, then one that is cut short.
    row, after = torch.arange(6), torch.tensor([1, 2, 3, 0, 5, 6])
    played = Transitions(torch.zeros(7, 1), row, row, 4.0**row, after, ended=row == 3)
    leaps = played.leaps(is_own=row != 2, gamma=0.5)
    assert leaps.reward.tolist() == [1 + 2, 4, 16 + 32, 64, 256 + 512, 1024]
    assert leaps.discount.tolist() == [0.25, 0.5, 0, 0, 0.25, 0.5]
    assert leaps.after[leaps.discount > 0].tolist() == [2, 2, 6, 6]


def test_coalitions_follow_the_shapley_kernel():
    present = kernel_coalitions(4000, 5, torch.Generator().manual_seed(0)).flatten(0, 1)
    sizes = present.sum(1).bincount(minlength=6) / len(present)
    assert_close(sizes, torch.tensor([0, 0.3, 0.2, 0.2, 0.3, 0]), rtol=0, atol=0.015)
    assert_close(present.float().mean(0), torch.full((5,), 0.5), rtol=0, atol=0.015)


def test_trajectory_weights_undo_another_policys_visits():
    agent = gridworld.load()
    played = mechrl.record(agent, steps=5000, act=mechrl.epsilon_greedy(0.7))
    logged = 0.175 + 0.3 * (played.actions == played.outputs.logits.argmax(1))
    errors, checks = {}, {}
    for weights in ("trajectory", "none", "plain", "normalised", "clipped"):
        explainer = shapley.fit(agent, played, logged=logged, weights=weights, updates=80)
        errors[weights] = error_of(explainer, agent, "behaviour")
        checks[weights] = explainer.check.relative.mean
    for found in (errors, checks):  # The check is against the agent's own steady state too.
        assert found.pop("trajectory") < min(found.values()) / 3
    assert len(set(errors.values())) == 4


def test_the_papers_weights():
    weigh = partial(importance.batch_weights, torch.tensor([0.0, 2.0, 6.0, 8.0]), clip=0.9)
    assert weigh("none").tolist() == [0.25] * 4
    assert weigh("plain").tolist() == [0, 0.5, 1.5, 2]
    assert weigh("normalised").tolist() == [0, 0.125, 0.375, 0.5]
    assert weigh("clipped").tolist() == pytest.approx([0.1, 0.125, 0.375, 0.5])


def test_the_front_door_goes_by_cost():
    agent, smooth = formula_agent(lambda obs: obs[:, 0], 6), torch.randn(6000, 6)

    def method(states, **options):
        return shapley.explain(agent, states, updates=2, **options).settings["method"]

    rare = (smooth * 1.5).round()  # A few of these repeat, and most match only themselves.
    assert method(rare, at=rare[:1]) == "sampled"
    assert method(smooth.sign()) == "exact"
    assert method(smooth, at=smooth[:2]) == "sampled"
    assert method(smooth) == "amortised"
    wide = torch.randn(6000, 14)
    subject = Subject.of(formula_agent(lambda obs: obs[:, 0], 14), wide, "behaviour")
    assert cheapest(*prepared(subject, wide, wide[:800]), None) == "sampled"
    assert cheapest(*prepared(subject, wide, None), None) == "amortised"
    assert method(smooth.sign(), at=smooth[:2]) == "amortised"  # Those were never visited.
    assert method(smooth.sign(), at=smooth.sign()[:2], method="sampled") == "sampled"


def test_a_seed_fixes_the_fit_and_the_global_state_is_left_alone():
    agent, before = gridworld.load(), torch.get_rng_state()
    with torch.no_grad():
        fits = [shapley.fit(agent, characteristic="model", updates=5, seed=n) for n in (0, 0, 1)]
    first, again, other = (each(agent, torch.ones(1, 2)).values for each in fits)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"characteristic": "sample"}, "needs states that repeat"),
        ({"characteristic": "modle"}, "Did you mean 'model'"),
        ({"weights": "plain"}, "needs logged="),
        ({"logged": torch.ones(50)}, "goes with a rollout"),
        ({"updates": 0}, "at least 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        shapley.fit(formula_agent(lambda obs: obs[:, 0], 2), torch.rand(50, 2), **options)


def test_a_tracker_keeps_up_with_an_agent_and_leaves_its_training_alone():
    def trained(callback):
        options = {"learning_starts": 400, "train_freq": 40, "exploration_final_eps": 0.5}
        model = DQN("MlpPolicy", mastermind.env()(), seed=0, device="cpu", **options)
        return model.learn(1000, callback)

    tracker = shapley.Tracker(
        "prediction", ratio=20, window=600, weights="clipped", learning_rate=4e-3
    )
    model, alone = trained(tracker), trained(None)
    assert_close(model.policy.state_dict(), alone.policy.state_dict(), rtol=0, atol=0)
    assert tracker.updates == 20 * model._n_updates == 300
    agent = mechrl.wrap(model)
    states = shapley.steady_state(agent, epsilon=0.5)
    explainer, truth = tracker.explainer(), shapley.exact(agent, states, kind="prediction").values
    assert relative_error(explainer(agent, states).values, truth) < 0.2
    assert explainer.check.relative.mean < 0.2


def test_a_tracker_explains_raw_observations_under_normalisation():
    env = VecNormalize(DummyVecEnv([partial(gym.make, "CartPole-v1")] * 4))
    model = PPO("MlpPolicy", env, n_steps=128, batch_size=512, n_epochs=2, seed=0, device="cpu")
    tracker = shapley.Tracker(ratio=40)
    with pytest.raises(ValueError, match="not been updated"):
        tracker.explainer()
    fresh = mechrl.record(mechrl.wrap(model.learn(1024, tracker)), steps=1500, act="sample")
    assert tracker.explainer(fresh).check.relative.mean < 0.2
