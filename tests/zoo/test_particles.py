import numpy as np
import pytest
import torch

import mechrl
from mechrl.adapters.pettingzoo import make_game, team_env
from mechrl.rollouts.team_env import Rules
from mechrl.zoo.particles.dynamics import STEPS, SpeakerListener, Spread


def positions(entities):
    return torch.tensor(np.array([entity.state.p_pos for entity in entities]))[None]


@pytest.mark.parametrize(
    ("game_id", "batched"),
    [("mpe/simple_spread-v4", Spread), ("mpe/simple_speaker_listener-v4", SpeakerListener)],
)
def test_the_games_that_the_teams_train_in_are_mpes(game_id, batched):
    env, collided = team_env(make_game(game_id), Rules()), False
    for seed in range(6):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        world, copy = env.unwrapped.world, batched(1)
        movers = [agent for agent in world.agents if agent.movable]
        copy.positions, copy.landmarks = positions(movers), positions(world.landmarks)
        if batched is SpeakerListener:
            copy.goal = torch.tensor([world.landmarks.index(world.agents[0].goal_b)])
        for _ in range(STEPS):
            action = env.action_space.sample()
            obs, reward, _, truncated, info = env.step(action)
            earned = copy.step(torch.from_numpy(action)[None])
            collided |= len(set(info["teammate_rewards"])) > 1
            seen = np.concatenate([obs[name] for name in env.names])
            np.testing.assert_allclose(copy.observe()[0], seen, atol=1e-4)
            assert float(earned) == pytest.approx(reward / len(env.names), abs=1e-4)
        assert truncated
    assert collided == (batched is Spread)


@pytest.mark.parametrize("name", ["spread", "speaker-listener"])
def test_a_bundled_team_beats_random_play_and_its_critic_knows_the_return(name):
    team = mechrl.load(name)
    trained = mechrl.record(team, steps=20 * STEPS, sites=[])
    random = mechrl.evaluate(team, episodes=20, act=mechrl.epsilon_greedy(1.0))
    rewards = trained.rewards.view(20, STEPS)
    assert rewards.sum(1).mean() > random.returns.mean() / 2.5
    discounted = rewards @ 0.95 ** torch.arange(STEPS).double()
    assert torch.stack([discounted, trained.outputs.value[::STEPS]]).corrcoef()[0, 1] > 0.5
