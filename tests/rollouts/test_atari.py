import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import mechrl


@pytest.mark.parametrize(
    ("game", "padding"), [("Pong", "zero"), ("Breakout", "reset"), ("SpaceInvaders", "zero")]
)
def test_frames_rewards_and_endings_are_gymnasiums(game, padding, monkeypatch):
    monkeypatch.setattr("mechrl.rollouts.atari.MOST_NOOPS", 1)
    name = f"{game}NoFrameskip-v4"
    ours = mechrl.make_atari(name, pad_with_first=padding == "reset")
    theirs = FrameStackObservation(
        AtariPreprocessing(mechrl.make_env(name), noop_max=1), 4, padding_type=padding
    )
    actions = np.random.default_rng(0)
    for seed in range(2):
        assert np.array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        ended = False
        while not ended:
            action = actions.integers(ours.action_space.n)
            (frames, *rest, _), (expected, *expected_rest, _) = (
                ours.step(action),
                theirs.step(action),
            )
            assert np.array_equal(frames, expected)
            assert rest == expected_rest
            ended = rest[1]


def test_sticky_actions_repeat_a_quarter_of_frames_and_follow_the_seed():
    env, sent = mechrl.make_atari("ALE/Pong-v5"), []

    def play(seed):
        env.reset(seed=seed)
        return np.stack([env.step(2 + step % 2)[0] for step in range(300)])

    first, other, again = play(1), play(2), play(1)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)

    class Spy:
        def __getattr__(self, name, ale=env.unwrapped.ale):
            return (
                (lambda action: sent.append(action) or ale.act(action))
                if name == "act"
                else getattr(ale, name)
            )

    env._ale = Spy()
    for step in range(400):
        env.step(2 + step % 2)
    late = np.mean(np.array(sent[::4]) != np.array(sent[3::4]))
    assert late == pytest.approx(0.25, abs=0.06)
