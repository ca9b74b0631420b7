"""Teams that other people trained give their authors' outputs and returns."""

import pytest
import torch
from safetensors.torch import load_file

import mechrl
from tests.support import teams as shared

close = torch.testing.assert_close
EPISODES = 64


def assert_near(returns, mean, deviation):
    """Within three standard errors of the difference from the card's 100 episodes."""
    error = (deviation**2 / 100 + max(deviation, returns.std()) ** 2 / len(returns)) ** 0.5
    assert abs(returns.mean() - mean) <= 3 * error + 1e-6


@pytest.mark.parametrize(
    ("make", "returns"),
    [
        (shared.maddpg_spread, [(-10.46, 3.54), (-10.56, 3.72), (-10.45, 3.61)]),
        (shared.maddpg_tag, [(13.6, 14.8)] * 3 + [(-19.95, 17.05)]),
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
    played = mechrl.evaluate(team, episodes=EPISODES)
    for own, (mean, deviation) in zip(played.by_teammate.T, returns, strict=True):
        assert_near(own, mean, deviation)
    close(played.returns, played.by_teammate[:, :3].sum(1))


def foraging(agents, folder):
    golden = load_file(agents / folder / "golden.safetensors")
    return golden, {"agent_0": golden["obs"][:, 0], "agent_1": golden["obs"][:, 1]}


@pytest.mark.parametrize(
    ("seed", "sampled"), [(1, (0.88, 0.17)), (2, (0.91, 0.15)), (3, (0.98, 0.08)), (4, (1.0, 0.0))]
)
def test_mappo(agents, seed, sampled):
    team, (golden, obs) = shared.mappo_lbf(seed), foraging(agents, "mappo-lbf")
    close(team(obs).logits, golden[f"seed{seed}.logits"])
    for index, name in enumerate(team.names):
        critic = team.critic(name)
        close(critic(critic.tree(obs)).value, golden[f"seed{seed}.value"][:, index])
    assert team.act == "sample"
    assert_near(mechrl.evaluate(team, episodes=EPISODES // 2).returns, *sampled)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_qmix(agents, seed):
    team, (golden, obs) = shared.qmix_lbf(seed), foraging(agents, "qmix-lbf")
    close(team(obs).q, golden[f"seed{seed}.q"])
    close(team(obs).value, golden[f"seed{seed}.q_tot"])
    assert_near(mechrl.evaluate(team, episodes=EPISODES).returns, 0.98, 0.14)
