import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import probes, steering, targets
from tests.support.data import noise, rollout_of
from tests.support.networks import Mlp, agent_of
from tests.support.planted import pointer_agent

MIXING = noise(8, 8) + 3 * torch.eye(8)


def test_a_pair_isolates_the_object_and_has_the_sites_spread():
    agent, without = pointer_agent(MIXING), noise(300, 8, seed=1)
    with_, typical = without + 2 * torch.eye(8)[3], mechrl.record(agent, steps=200)
    assert_close(steering.difference(agent, "0", with_, without), 2 * MIXING[:, 3])
    direction = steering.paired(agent, "0", with_, without)
    assert_close(direction.vector, MIXING[:, 3] / MIXING[:, 3].norm())
    both = torch.cat([with_, without]) @ MIXING.T
    assert direction.spread == pytest.approx(float(both.var(0, correction=0).sum().sqrt()), 1e-4)
    one = steering.paired(agent, "0", with_[:1], without[:1], typical=typical)
    assert one.spread == pytest.approx(
        steering.contrast(typical, "0", typical.step > 4).spread, 1e-4
    )
    with pytest.raises(ValueError, match="got 300 with the object and 5 without"):
        steering.paired(agent, "0", with_, without[:5])
    with pytest.raises(ValueError, match="same mean with the object and without"):
        steering.paired(agent, "0", typical, typical.obs)


def test_a_pooled_pair_moves_a_map_by_one_spread_like_any_direction():
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(60, 2))
    without = noise(40, 2, 4, 5)
    agent, with_ = mechrl.wrap(net, example=without), without.clone()
    with_[torch.arange(40), 1, torch.arange(40) % 4, torch.arange(40) % 5] += 1
    pooled, flat = (
        steering.paired(agent, "0", with_, without, pool=pool) for pool in (True, False)
    )
    weights = net[0].weight.detach()[:, 1, 0, 0]
    assert_close(pooled.vector, weights / weights.norm())
    before, after = (
        each.run_with_cache(without[:1], sites="0")[1]["0"]
        for each in (agent, agent.edited(mechrl.Steer(pooled)))
    )
    assert float((after - before).norm()) == pytest.approx(flat.spread, 1e-4)


@pytest.mark.parametrize("kind", ["probe", "cav"])
def test_a_probes_direction_steers_only_if_the_agent_uses_the_concept(kind):
    agent = pointer_agent(torch.linalg.qr(MIXING).Q)
    rollout = mechrl.record(agent, steps=3000, sites="0")
    scores = probes.fit(rollout, ["obs[0]", "obs[1]"], untrained=0)
    find = scores.direction if kind == "probe" else lambda *where: probes.cav(rollout, *where)
    used, unused = (
        steering.sweep(agent, find("0", concept), measure=lambda env: env.pointed)
        for concept in ("obs[0]", "obs[1]")
    )
    assert used.slopes()[0].mean() == pytest.approx(8**0.5, rel=0.05)
    assert used.slope_over_control().low > 0
    assert unused.slope_over_control().high < 0


def test_the_optimum_of_a_linear_policy_is_the_natural_gradient():
    """With actions W x, the KL is |W v|^2 / 2, so the best v for action 0 has W v along that axis."""
    weights = noise(4, 4) + torch.diag(torch.tensor([1.0, 3, 4, 5]))
    net = nn.Sequential(nn.Identity(), nn.Linear(4, 4, bias=False))
    net[1].weight.data = weights
    agent, obs = mechrl.wrap(net, torch.zeros(1, 4), outputs="action"), noise(64, 4, seed=1)
    found = steering.optimise(agent, obs, "0", targets.action(0), kl=0.08)
    assert_close(weights @ found.edit().values, 0.4 * torch.eye(4)[0], atol=0.01, rtol=0)
    gain, control = found.gains.mean(1)
    assert gain == pytest.approx(0.4, rel=0.005)
    assert control < 0.95 * gain
    assert 0.079 < found.kl[0].mean() <= 0.08
    assert net[1].weight.grad is None


def test_an_optimum_is_scored_on_other_episodes_and_bounded_where_the_kl_is_blind():
    agent = pointer_agent()
    rollout = mechrl.record(agent, steps=100)
    found = steering.optimise(agent, rollout, "0", targets.unit("0", 5), max_strength=2, steps=10)
    assert found.strength == pytest.approx(2)
    assert_close(found.direction.vector, torch.eye(8)[5])
    assert found.settings["held_out"]
    assert found.episode.unique().tolist() == [1, 3, 5, 7, 9]
    with pytest.raises(ValueError, match="The target has no gradient at '1'"):
        steering.optimise(agent, rollout, "1", targets.unit("0", 5))


def test_an_optimum_and_a_search_come_back_from_their_files(tmp_path):
    agent = pointer_agent()
    optimum = steering.optimise(agent, noise(9, 8), "0", targets.action(0), steps=3)
    for result in (optimum, steering.search(agent, [optimum.direction], goal="low", episodes=3)):
        result.save(tmp_path / "result.safetensors")
        loaded = mechrl.load_result(tmp_path / "result.safetensors")
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert_close(loaded.edit().values, result.edit().values)
        assert "<svg" in loaded._repr_html_()


def test_an_optimum_owes_nothing_to_the_episodes_that_score_it():
    agent, obs = agent_of(Mlp()), noise(40, 4)
    other = obs.where(torch.arange(40)[:, None] // 10 % 2 == 0, noise(40, 4, seed=1))
    first, second = (
        steering.optimise(agent, rollout_of(x, 4, obs=x), "act1", mechrl.targets.value, steps=3)
        for x in (obs, other)
    )
    assert torch.equal(first.direction.vector, second.direction.vector)
    assert not torch.equal(first.gains, second.gains)
