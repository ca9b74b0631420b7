import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from torch.testing import assert_close

import mechrl
from mechrl import probes
from tests.support.data import noise, rollout_of, walks
from tests.support.environments import Countdown
from tests.support.networks import RECURRENT, agent_of


def unbiased_hsic(x, y):
    """The estimator of Song et al. (2012), up to a constant factor."""
    a, b = ((z.double() @ z.double().T).fill_diagonal_(0) for z in (x, y))
    n = len(x)
    return (a @ b).trace() + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * (a @ b).sum() / (n - 2)


def test_with_one_step_to_an_episode_cka_is_the_unbiased_estimator():
    x = noise(60, 5) + 3
    y = x @ noise(5, 90, seed=1) + 3 * noise(60, 90, seed=2)
    expected = unbiased_hsic(x, y) / (unbiased_hsic(x, x) * unbiased_hsic(y, y)).sqrt()
    found = probes.cka(rollout_of({"x": x, "y": y}, episodes=60)).values
    assert found[0, 1].item() == pytest.approx(expected.item(), abs=1e-5)


@given(st.integers(0, 100), st.floats(1e-3, 1e3), st.integers(4, 12))
def test_cka_ignores_rotation_scale_and_shift(seed, scale, episodes):
    x, rotation = noise(100, 6, seed=seed), torch.linalg.qr(noise(6, 6, seed=seed + 1)).Q
    rollout = rollout_of({"x": x, "y": scale * (x @ rotation + 5)}, episodes)
    assert_close(probes.cka(rollout, batch_size=40).values.float(), torch.ones(2, 2))


def test_unrelated_wide_smooth_sites_score_near_zero():
    x, y = walks(12, 50, 3000, seed=0), walks(12, 50, 3000, seed=1)
    assert unbiased_hsic(x, y) / unbiased_hsic(x, x) > 0.9
    pair = probes.cka(rollout_of({"x": x, "y": y}, 12)).to_frame().iloc[1]
    assert pair.low < 0 < pair.high
    assert abs(pair.cka) < 0.2


def test_the_shuffled_control_keeps_what_only_the_clock_explains():
    clock = (torch.arange(600) % 50).float()[:, None] + 0.1 * noise(600, 2)
    found = probes.cka(rollout_of({"clock": clock, "seen": noise(600, 2, seed=1)}, 12)).to_frame()
    assert found.shuffled[0] > 0.99
    assert abs(found.shuffled[3]) < 0.05 < 0.9 < found.gap_low[3]


def test_batches_estimate_the_same_cka_and_the_interval_matches_leaving_episodes_out():
    x = walks(20, 30, 4, seed=0)
    rollout = rollout_of({"x": x, "y": x + walks(20, 30, 4, seed=1)}, 20)
    whole = probes.cka(rollout).to_frame().iloc[1]
    assert probes.cka(rollout, batch_size=128).values[0, 1] == pytest.approx(whole.cka, abs=0.03)
    left_out = torch.stack(
        [probes.cka(rollout[rollout.episode != n]).values[0, 1] for n in range(20)]
    )
    margin = 2.093 * (19 * left_out.var(correction=0)).sqrt().item()
    assert whole.cka - whole.low == pytest.approx(margin, rel=0.15)


def test_another_agent_is_replayed_on_the_same_states_with_its_own_memory(tmp_path):
    first, second = (agent_of(RECURRENT["gru_cell"](), env=Countdown) for _ in range(2))
    rollout = mechrl.record(first, steps=120, sites="memory", path=tmp_path / "run")
    state, memories = None, []
    for obs, step in zip(rollout.obs, rollout.step, strict=True):
        memories.append(state := second(obs[None], state if step else None).state)
    by_hand = mechrl.Rollout.from_tensors({"memory": torch.cat(memories)}, rollout.episode)
    found = probes.cka(rollout, second).values
    assert_close(found, probes.cka(rollout, by_hand).values, atol=1e-4, rtol=0)
    assert found < 0.999
    with pytest.raises(ValueError, match="same states"):
        probes.cka(rollout, mechrl.record(second, steps=120, seed=1))


def test_a_constant_site_is_refused():
    rollout = rollout_of({"x": noise(40, 3), "dead": torch.ones(40, 3)})
    for method in (probes.cka, lambda steps: probes.state_map(steps, "dead", "step")):
        with pytest.raises(ValueError, match="'dead' never changes"):
            method(rollout)


@pytest.mark.parametrize("width", [6, 1500])
def test_the_map_is_scikit_learns_pca(width):
    x = noise(400, 3) * torch.tensor([5, 3, 1]) @ noise(3, width, seed=1) + noise(
        400, width, seed=2
    )
    found = probes.state_map(rollout_of(x), "site", x[:, 0], points=100)
    peer = PCA(2, svd_solver="full").fit(x.double())
    expected = torch.tensor(peer.transform(x.double()))[found.rows]
    assert_close(found.values.abs(), expected.abs(), atol=0.02, rtol=0)
    assert found.variance == pytest.approx(peer.explained_variance_ratio_, abs=1e-4)
    assert_close(found.colour, x[found.rows, 0].double())


def test_tsne_separates_planted_classes_and_no_others():
    side = torch.arange(90) % 2
    rollout = rollout_of(noise(90, 5) + 6 * side[:, None], actions=side)
    found = probes.state_map(rollout, "site", method="tsne")
    assert found.classes == [0, 1]
    assert silhouette_score(found.values, found.colour) > 0.6
    assert silhouette_score(found.values, found.rows % 3) < 0.05
