"""Agents that other people trained, against their authors' outputs and their cards' returns."""

import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import load_file
from torch.testing import assert_close

import mechrl
from tests.support import a3c, dueling_dqn
from tests.support.lstm_cartpole import load_lstm_cartpole

CLOSE = {"atol": 2e-5, "rtol": 1e-5}


def golden(agents, name):
    return load_file(agents / name / "golden.safetensors")


def sampling_error(deviation, episodes, card_episodes):
    """Three standard errors of the difference between our mean and the card's."""
    return 3 * deviation * (1 / episodes + 1 / card_episodes) ** 0.5


@pytest.mark.parametrize("game", ["pong", "breakout"])
@pytest.mark.parametrize("checkpoint", ["40M", "80M"])
def test_a3c_matches_its_authors_outputs(agents, game, checkpoint):
    agent, expected = a3c.load_a3c(agents, game, checkpoint), golden(agents, f"a3c-{game}")
    state = None
    for step, frame in enumerate(expected["frames"]):
        output = agent(frame[None] / 255, state)
        state = output.state
        for name, found in {
            "logits": output.logits[0],
            "value": output.value,
            "hidden": state[0],
        }.items():
            assert_close(found, expected[f"{checkpoint}.{name}"][step], **CLOSE)


@pytest.mark.parametrize("game", ["pong", "breakout"])
def test_a3c_preprocessing_gives_the_golden_frame(agents, game):
    expected = golden(agents, f"a3c-{game}")
    assert_array_equal(a3c.preprocess(expected["rgb"].numpy()), expected["frames"][0] / 255)


def test_a3c_wins_at_pong(agents):
    mean = mechrl.evaluate(a3c.load_a3c(agents), episodes=3).returns.mean()
    assert mean >= 15
    assert abs(mean - 17.70) < sampling_error(1.95, 3, 10)


def test_a3c_scores_at_breakout(agents):
    # Three games of the 80M checkpoint vary too much to be told from random play, which scores 1.4.
    mean = mechrl.evaluate(a3c.load_a3c(agents, "breakout", "40M"), episodes=3).returns.mean()
    assert abs(mean - 106.15) < sampling_error(48.49, 3, 20)


def test_a_dueling_network_that_mixes_rows_runs_one_at_a_time(agents):
    agent, expected = dueling_dqn.load_dueling_dqn(agents), golden(agents, "dueling-dqn-pong")
    frames = expected["frames"] / 255

    assert_close(agent(frames).q, expected["q_eval"], **CLOSE)
    assert not torch.allclose(agent.module.eval()(frames), expected["q_eval"], **CLOSE)
    assert_array_equal(dueling_dqn.preprocess(expected["rgb"].numpy()), frames[0, 0])


def test_dueling_dqn_plays_its_cards_greedy_game(agents):
    agent = dueling_dqn.load_dueling_dqn(agents)
    assert mechrl.evaluate(agent, episodes=1, act="greedy").returns.tolist() == [8]


def test_lstm_matches_its_authors_outputs(agents):
    agent, expected = load_lstm_cartpole(agents), golden(agents, "lstm-cartpole-masked")
    state = None
    for step, obs in enumerate(expected["obs"]):
        output = agent(obs, state)
        state = output.state
        assert_close(output.logits.log_softmax(-1), expected["log_probs"][step], **CLOSE)
        assert_close(output.value, expected["value"][step], **CLOSE)
        assert_close(state[0][:, 0], expected["hidden"][step], **CLOSE)


def test_lstm_balances_only_with_its_memory(agents):
    agent = load_lstm_cartpole(agents)
    forgetful = agent.edited(*(mechrl.Edit(f"state[{n}]", torch.zeros_like) for n in range(2)))

    assert mechrl.evaluate(agent, episodes=30).returns.mean() == 200
    for player, mean, deviation in ((agent, 192.39, 24.53), (forgetful, 42.77, 17.94)):
        returns = mechrl.evaluate(player, episodes=30, act="sample").returns
        assert abs(returns.mean() - mean) < sampling_error(deviation, 30, 100)
