import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, r2_score

import mechrl
from mechrl import probes
from tests.support.data import noise, rollout_of, walks

PLANTED = [3, 17, 40]


def planted():
    x = noise(4000, 64) + 0.7 * noise(4000, 1, seed=1)
    x[:, 50:] = 0
    return x, x[:, PLANTED] @ torch.tensor([1.0, -0.8, 0.6]) + 0.2 * noise(4000, seed=2)


@pytest.mark.parametrize("kind", ["quantity", "missing", "binary", "text"])
def test_it_names_exactly_the_planted_units(kind):
    x, y = planted()
    labels = {
        "quantity": y,
        "missing": y.where(torch.arange(4000) % 3 == 0, torch.nan),
        "binary": y > 1,
        "text": ["abc"[i] if n % 4 else None for n, i in enumerate(x[:, PLANTED].argmax(1))],
    }[kind]
    rollout = rollout_of(x, 20)
    found = probes.sparse(rollout, "site", labels, units=8)
    assert sorted(found.units) == PLANTED
    frame = found.to_frame()
    assert (frame["stability"][:3] == 1).all()
    assert frame["stability"][3:].mean() < 0.9
    row = frame.iloc[2]
    assert row["score"] > 0.8 > 0.3 > row["random"]
    assert abs(row["shuffled"]) < 0.1
    assert row["full"] == pytest.approx(float(probes.fit(rollout, {"y": labels}).values), abs=1e-3)


def test_it_names_channels_whatever_their_scale_and_only_one_of_two_copies():
    x = noise(2000, 12, 3, 3)
    y = (x[:, 2] + x[:, 9]).mean((1, 2))
    x[:, 9] *= 1e-4
    x[:, 5] = x[:, 2]
    assert sorted(probes.sparse(rollout_of(x, 10), "site", y).units) in ([2, 9], [5, 9])
    by_position = probes.sparse(rollout_of(x, 10), "site", x[:, 7] > 0, read="position", units=3)
    assert by_position.units == [7]
    assert probes.sparse(rollout_of(x, 10), "site", x[:, 1, 0, 2], read="flat").units == [11]


def test_unrelated_concepts_name_nothing():
    rollout, unrelated = rollout_of(walks(10, 100, 48, seed=0), 10), walks(10, 100, 20, seed=1)
    for labels in [*unrelated.T, *(unrelated.T[:5] > 0)]:
        assert probes.sparse(rollout, "site", labels, controls=1).units == []


def test_a_clock_that_every_episode_shares_names_nothing():
    clock = torch.arange(100.0).repeat(10)
    x = noise(1000, 8) + clock[:, None]
    found = probes.sparse(rollout_of(x, 10), "site", clock + noise(1000, seed=1))
    assert found.values[0] > 0.9
    assert found.units == []


def forward_selection(x, y, count):
    order = []
    for _ in range(count):
        rest = [unit for unit in range(x.shape[1]) if unit not in order]
        tried = [x[:, [*order, unit]] for unit in rest]
        order.append(rest[np.argmax([LinearRegression().fit(z, y).score(z, y) for z in tried])])
    return order


@given(seed=st.integers(0, 1000), classes=st.booleans())
def test_scores_are_those_of_a_plain_loop_over_folds(seed, classes):
    x = (noise(300, 5, seed=seed) @ (torch.eye(5) + 0.3 * noise(5, 5, seed=1)) + 2).double().numpy()
    y = x @ noise(5, seed=seed + 1).numpy() + 3 * noise(300, seed=seed + 2).numpy()
    y = y > np.quantile(y, 0.7) if classes else y
    found = probes.sparse(rollout_of(torch.from_numpy(x), 3), "site", y, units=2, controls=1)
    model = LinearDiscriminantAnalysis(priors=[0.5, 0.5]) if classes else LinearRegression()
    guess = np.empty_like(y)
    for episode in range(3):
        held_out = np.arange(300) // 100 == episode
        z = x[:, forward_selection(x[~held_out], y[~held_out], 2)]
        guess[held_out] = model.fit(z[~held_out], y[~held_out]).predict(z[held_out])
    expected = balanced_accuracy_score(y, guess, adjusted=True) if classes else r2_score(y, guess)
    assert float(found.values[1]) == pytest.approx(expected, abs=1e-4)
    assert found.order.tolist() == forward_selection(x, y, 2)


def test_the_result_saves_and_draws_and_a_recording_on_disk_gives_the_same(tmp_path):
    x, y = planted()
    concept, rollout = {"=1</script><b>": y}, rollout_of(x, 20)
    found = probes.sparse(rollout, "site", concept, units=4)
    found.save(tmp_path / "units.safetensors")
    on_disk = probes.sparse(mechrl.save_rollout(rollout, tmp_path / "r"), "site", concept, units=4)
    for other in (mechrl.load_result(tmp_path / "units.safetensors"), on_disk):
        pd.testing.assert_frame_equal(other.to_frame(), found.to_frame())
    page = found._repr_html_()
    assert ", ".join(map(str, found.units)) in page
    assert "<b>" not in page


def test_bad_input_is_refused():
    x, y = planted()
    with pytest.raises(ValueError, match=r"one concept.*but got 2"):
        probes.sparse(rollout_of(x, 20), "site", x[:, :2])
    with pytest.raises(ValueError, match="No unit of 'site' varies"):
        probes.sparse(rollout_of(x[:, 50:], 20), "site", y)
    with pytest.raises(ValueError, match="one episode only"):
        probes.sparse(rollout_of(x, 1), "site", y)
