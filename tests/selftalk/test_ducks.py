import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import mechrl
from mechrl import selftalk
from mechrl.zoo import ducks
from mechrl.zoo.ducks import train as script
from mechrl.zoo.ducks.environment import FEATURES, HALL, ROOMS, Ducks, Houses


def test_the_rules_of_a_trial():
    check_env(ducks.env(render_mode="rgb_array")().unwrapped)
    env = Ducks(reshuffle=0)
    env.reset(seed=0)
    env.house.tags[0], env.house.wanted[0] = [2, 0, 3, 1], 0
    for action, shown, reward in [
        ("north", {"in_hall"}, 0),  # The doors were shut.
        ("north", {"in_north", "sees_blue"}, 0),
        ("north", {"in_north", "sees_blue"}, 0),
        ("east", {"in_north", "sees_blue"}, 0),
        ("south", {"in_hall"}, 0),
        ("east", {"in_east", "sees_red"}, 0),
        ("east", {"in_hall", "doors_shut"}, 1),
    ]:
        obs, earned, *_ = env.step(ROOMS.index(action))
        assert {FEATURES[at] for at in obs.nonzero()[0] if "wants" not in FEATURES[at]} == shown
        assert earned == reward


def test_tags_move_only_between_trials_and_at_the_stated_rate():
    rng = np.random.default_rng(0)
    houses = Houses(20_000, rng)
    before, room = houses.tags.copy(), houses.room
    for _ in range(2):
        assert not houses.step(room, rng).any()
    assert (houses.tags == before).all()
    assert houses.step(room, rng).all()
    assert (houses.place == HALL).all()
    assert (houses.tags != before).any(1).mean() == pytest.approx(0.1 * 23 / 24, abs=0.01)
    assert (np.sort(houses.tags) == range(4)).all()


@pytest.mark.parametrize("sentences", [False, True])
def test_the_bundled_agents_remember_and_obey(sentences):
    agent = mechrl.load("ducks", sentences=sentences)
    result = selftalk.faithfulness(agent, episodes=30, seed=0)
    assert result.estimate("causal").low > 0.8
    assert result.control("causal").mean == pytest.approx(0.25, abs=0.08)
    assert result.correctness > 0.7
    assert torch.equal(result.returns, mechrl.evaluate(agent, episodes=30).returns)
    # A search that remembers nothing between trials takes six steps a duck, for a return of 8.
    assert result.returns.mean() > 12
    assert mechrl.evaluate(agent, ducks.env(reshuffle=1), 30).returns.mean() < 8.5


def test_an_injected_message_sends_the_bundled_agent_to_each_room():
    agent = mechrl.load("ducks")
    for number, room in enumerate(ROOMS):
        told = agent.edited(selftalk.Inject(room, when=range(1, 2)))
        rollout = mechrl.record(told, steps=24, max_steps=2, sites=[])
        assert (rollout.actions[rollout.step == 1] == number).all()
    untrained = selftalk.faithfulness(agent.untrained(), episodes=40, max_steps=3)
    assert untrained.gain().low <= 0


def test_training_follows_the_policy_gradient_of_the_rewards_that_were_earned():
    talk = mechrl.load("ducks").module
    run, played = script.play(talk, selftalk.Variant("pd"), np.random.default_rng(0))
    logits, values, rewards = run.output.logits, run.output.value.detach(), played["reward"]
    assert rewards[:-1].sum(0).mean() > 12
    assert (
        talk.vocabulary.words(run.output.state["message"])[..., 0] == played["room"]
    ).float().mean() > 0.7
    advantages = torch.zeros_like(values)
    for step in reversed(range(len(values) - 1)):
        future = values[step + 1] + script.LAMBDA * advantages[step + 1]
        advantages[step] = rewards[step] + script.DISCOUNT * future - values[step]
    policy = torch.distributions.Categorical(logits=logits)
    gain = policy.log_prob(played["action"]) * advantages + script.ENTROPY * policy.entropy()
    losses = (script.reinforce(script.a2c_loss(), run, played), -gain[:-1].mean())
    ours, expected = (torch.autograd.grad(loss, logits)[0] for loss in losses)
    torch.testing.assert_close(ours, expected, atol=1e-8, rtol=1e-3)


def test_training_repeats_from_its_seed_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    one, same, other = (
        script.train("pd", seed=seed, updates=3).policy.head.weight for seed in (0, 0, 1)
    )
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(one, same)
    assert not torch.equal(one, other)
