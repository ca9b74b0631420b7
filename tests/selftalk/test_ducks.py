import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import mechrl
from mechrl import selftalk
from mechrl.zoo import ducks
from mechrl.zoo.ducks.environment import FEATURES, HALL, ROOMS, Ducks, Houses
from mechrl.zoo.ducks.train import train


def test_the_rules_of_a_trial():
    check_env(ducks.env(render_mode="rgb_array")().unwrapped)
    env = Ducks(reshuffle=0)
    env.reset(seed=0)
    env.house.tags[0], env.house.wanted[0] = [2, 0, 3, 1], 0
    for action, shown, reward in [
        ("north", {"in hall"}, 0),  # The doors were shut.
        ("north", {"in north", "sees blue"}, 0),
        ("north", {"in north", "sees blue"}, 0),
        ("east", {"in north", "sees blue"}, 0),
        ("south", {"in hall"}, 0),
        ("east", {"in east", "sees red"}, 0),
        ("east", {"in hall", "doors shut"}, 1),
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


def test_the_training_script_learns_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    short, longer = (ducks.wrap(train("pd", updates=count), act="sample") for count in (2, 120))
    assert torch.equal(before, torch.get_rng_state())
    assert mechrl.compare(short, longer, episodes=30).estimate.low > 0
