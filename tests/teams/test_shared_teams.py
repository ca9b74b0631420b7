"""Teams that other people trained give their authors' outputs and returns."""

from itertools import count

import gymnasium as gym
import pytest
import torch
from safetensors.torch import load_file

import mechrl
from tests.support import teams as shared

close = torch.testing.assert_close
# On the cards, where the last episode ended moved a few of the next ones' starts.
SPAWN_LUCK = 0.03


class Counted(gym.Wrapper):
    """Resets with the next of the seeds 0, 1, 2 and so on, as the cards' episodes were."""

    def __init__(self, env, seeds):
        super().__init__(env)
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=next(self.seeds))


def as_on_the_card(team, **options):
    seeds = count()
    return mechrl.evaluate(team, lambda: Counted(team.env(), seeds), 100, **options)


@pytest.mark.parametrize(
    ("make", "returns"),
    [
        (shared.maddpg_spread, [-10.46, -10.56, -10.45]),
        (shared.maddpg_tag, [13.6, 13.6, 13.6, -19.95]),
    ],
)
def test_maddpg(agents, make, returns):
    team = make()
    golden = load_file(agents / team.name / "golden.safetensors")
    output = team({name: golden[f"obs.{index}"] for index, name in enumerate(team.names)})
    obs, actions = (
        {name: golden[f"{part}.{index}"] for index, name in enumerate(team.names)}
        for part in ("obs", "action")
    )
    close(team.split(output.action), actions)
    values = {name: golden[f"q.{index}"].flatten() for index, name in enumerate(team.names)}
    for name in team.names:
        critic = team.critic(name)
        close(critic.value(critic.tree(obs, actions)), values[name], atol=2e-5, rtol=1e-5)
    mean = torch.stack([values[name] for name in team.scored]).mean(0)
    close(output.value, mean, atol=1e-4, rtol=1e-5)
    played = as_on_the_card(team)
    assert played.by_teammate.mean(0).tolist() == pytest.approx(returns, abs=0.01)
    close(played.returns, played.by_teammate[:, :3].sum(1))


def foraging(agents, folder):
    golden = load_file(agents / folder / "golden.safetensors")
    return golden, {"agent_0": golden["obs"][:, 0], "agent_1": golden["obs"][:, 1]}


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_mappo(agents, seed):
    team, (golden, obs) = shared.mappo_lbf(seed), foraging(agents, "mappo-lbf")
    close(team(obs).logits, golden[f"seed{seed}.logits"])
    for index, name in enumerate(team.names):
        critic = team.critic(name)
        close(critic(critic.tree(obs)).value, golden[f"seed{seed}.value"][:, index])


def test_mappo_samples_and_so_collects_all_the_food(agents):
    team = shared.mappo_lbf(4)
    assert as_on_the_card(team).returns.mean() > 0.98
    assert as_on_the_card(team, act="greedy").returns.mean() == pytest.approx(0.79, abs=SPAWN_LUCK)


def test_a_foraging_episode_does_not_depend_on_the_one_before(agents):
    team = shared.qmix_lbf()
    assert torch.equal(*(mechrl.evaluate(team, episodes=30, envs=n).lengths for n in (1, 30)))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_qmix(agents, seed):
    team, (golden, obs) = shared.qmix_lbf(seed), foraging(agents, "qmix-lbf")
    close(team(obs).q, golden[f"seed{seed}.q"])
    close(team(obs).value, golden[f"seed{seed}.q_tot"])
    assert as_on_the_card(team).returns.mean() == pytest.approx(0.98, abs=SPAWN_LUCK)
