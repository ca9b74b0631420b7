import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.engine.moments import Moments
from mechrl.probes import fit
from mechrl.probes.labels import Split
from mechrl.probes.ridge import solve
from tests.support.data import noise, rollout_of, walks
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of


def only_row(scores):
    (row,) = scores.to_frame().itertuples()
    return row


def by_episode(model, x, y, rollout):
    return cross_val_predict(model, x, y, groups=rollout.episode, cv=LeaveOneGroupOut())


@pytest.mark.parametrize(("steps", "width"), [(400, 12), (100, 900)])
def test_ridge_equals_scikit_learn_at_the_same_penalty(steps, width):
    x = noise(steps, width) * torch.linspace(0.1, 3, width) + 50
    y = x[:, -3:].sum(1) + noise(steps, seed=1) + 1000
    rollout, model = rollout_of(x, episodes=5), Ridge(alpha=30.0)
    scores = fit(rollout, {"y": y}, penalty=30.0)
    x, y = x.double().numpy(), y.double().numpy()
    assert only_row(scores).score == pytest.approx(
        r2_score(y, by_episode(model, x, y, rollout)), abs=1e-4
    )
    probe = scores.probe("site", "y")
    assert np.allclose(probe.weights[0], model.fit(x, y).coef_, atol=1e-4)
    assert np.allclose(probe(rollout["site"]), model.predict(x), atol=1e-2)


@pytest.mark.parametrize("classes", [2, 4])
def test_logistic_equals_scikit_learn_at_the_same_penalty(classes):
    x = noise(900, 8) @ noise(8, 8, seed=1) + 3
    y = (x[:, :classes] + noise(900, classes, seed=2) + torch.arange(classes) * 0.8).argmax(1)
    rollout = rollout_of(x, episodes=5)
    model = LogisticRegression(C=0.1, class_weight="balanced", tol=1e-9, max_iter=5000)
    scores = fit(rollout, {"y": y}, penalty=10.0)
    x, y = x.double().numpy(), y.numpy()
    expected = balanced_accuracy_score(y, by_episode(model, x, y, rollout), adjusted=True)
    assert only_row(scores).score == pytest.approx(expected, abs=0.005)
    assert np.allclose(scores.probe("site", "y").weights, model.fit(x, y).coef_, atol=0.01)


@pytest.mark.parametrize("episodes", [4, 10, 40])
def test_unrelated_random_walks_are_not_decodable_even_from_other_random_walks(episodes):
    """The hardest case: so few independent samples that some walks do line up by chance."""
    steps = 4000 // episodes
    x, unrelated = walks(episodes, steps, 64, seed=0), walks(episodes, steps, 300, seed=1)
    frame = fit(rollout_of(x, episodes), {"walk": unrelated}).to_frame()
    shuffled_frames = Ridge().fit(x[::2], unrelated[::2]).score(x[1::2], unrelated[1::2])
    assert shuffled_frames > 0.4
    assert frame["score"].median() < 0
    assert (frame["score"] > 0.05).mean() < (0.05 if episodes >= 10 else 0.1)
    assert frame["decodable"].mean() < 0.025


def test_no_unrelated_random_walk_is_decodable_from_a_trained_agent():
    rollout = mechrl.record(mechrl.load("pong"), steps=2000, max_steps=250, sites="hidden")
    labels = {"walk": walks(8, 250, 50, seed=0), "ball_y": rollout.concepts["ball_y"]}
    scores = fit(rollout, labels, untrained=0, observation=False).values[0]
    assert scores[:-1].max() <= 0.05
    assert scores[-1] > 0.7


def test_a_planted_concept_scores_its_share_of_variance_and_gives_its_direction():
    x = noise(5000, 20)
    scores = fit(rollout_of(x, 25), {"y": 2 * x[:, 3] + noise(5000, seed=1)})
    row = only_row(scores)
    assert row.low < 0.8 < row.high < row.low + 0.05
    assert abs(row.shuffled) < 0.01
    assert row.decodable
    assert np.isnan(row.untrained)
    assert row.learned is pd.NA
    direction = scores.direction("site", "y")
    assert direction.vector[3] > 0.99
    assert direction.spread == pytest.approx(20**0.5, rel=0.02)


def test_a_clock_is_exposed_by_the_shuffled_control():
    rollout = rollout_of(torch.arange(1000.0)[:, None] % 100 + noise(1000, 3))
    row = only_row(fit(rollout, {"time": rollout.step.float()}))
    assert row.score > 0.99
    assert row.shuffled > 0.99
    assert not row.decodable


def test_a_concept_in_tiny_units_is_found_and_a_rare_unit_does_no_harm():
    x = noise(2000, 10) * 100
    y = x[:, 0] + x[:, 1]
    x[:, 1] *= 1e-6
    rare = torch.zeros(2000, 10)
    rare[torch.arange(10) * 200, torch.arange(10)] = 300
    rare[torch.arange(10) * 200 + 7, torch.arange(10).roll(3)] = 0.3
    scores = fit(rollout_of(torch.cat([x, rare], 1)), {"y": y + 20 * noise(2000, seed=1)})
    assert only_row(scores).score > 0.95


def test_a_rare_class_counts_as_much_as_a_common_one():
    x = noise(6000, 5)
    labels = {"found": x[:, 0] > 2, "unrelated": noise(6000, seed=1) > 2}
    found, unrelated = fit(rollout_of(x), labels).to_frame().itertuples()
    assert found.score > 0.9
    assert abs(unrelated.score) < 0.15
    assert not unrelated.decodable


def test_missing_labels_are_the_same_as_leaving_those_steps_out():
    x, gone = noise(900, 6), noise(900, seed=1) > 0.5
    y, words = x[:, 0] + noise(900, seed=2), np.where(x[:, 1] > 0, "up", "down").astype(object)
    words[gone] = None
    rollout = rollout_of(x)
    with_gaps = fit(rollout, {"all": x[:, 2], "y": y.masked_fill(gone, torch.nan), "words": words})
    without = fit(rollout[~gone], {"y": y[~gone], "words": words[~gone].tolist()})
    assert_close(with_gaps.values[:, 1:], without.values, atol=2e-3, rtol=0)
    assert with_gaps.probe("site", "words").classes == ["down", "up"]


def test_every_spelling_of_a_missing_label_gives_the_same_probe():
    x, gone = noise(300, 3), (noise(300, seed=1) > 1).numpy()
    rollout, labels = rollout_of(x), (x[:, 0] > 0).long().numpy() + (x[:, 0] > 1).numpy()
    listed = [None if missing else int(label) for label, missing in zip(labels, gone, strict=True)]
    expected = fit(rollout, listed).values
    masked = np.ma.masked_array(np.where(gone, -999, labels), gone)
    nullable = pd.Series(listed, dtype="Int64")
    for spelling in (masked, nullable, nullable.astype("string"), nullable.to_frame("y")):
        assert_close(fit(rollout, spelling).values, expected)


def test_kinds_are_inferred_and_can_be_declared():
    x = noise(600, 3)
    labels = {
        "few": (x[:, 0] > 0).long() + (x[:, 0] > 1),
        "many": (x[:, 1] * 20).long(),
        "real": x[:, 2],
    }
    is_r2 = lambda scores: [metric == "R²" for metric in scores.metrics.values()]  # noqa: E731
    assert is_r2(fit(rollout_of(x), labels)) == [False, True, True]
    assert is_r2(fit(rollout_of(x), labels, kind={"few": "regression"})) == [True] * 3


def test_feature_maps_are_read_flat_pooled_or_by_position():
    x = noise(600, 3, 4, 5)
    rollout, labels = rollout_of(x), {"corner": x[:, 0, 0, 0], "mean": x[:, 1].mean((1, 2))}
    assert_close(fit(rollout, labels).values[0].float(), torch.ones(2), atol=1e-3, rtol=0)
    pooled = fit(rollout, labels, read="pooled")
    assert_close(pooled.values[0].float(), torch.tensor([1 / 20, 1]), atol=0.04, rtol=0)
    assert_close(pooled.direction("site", "mean").vector[1], torch.full((4, 5), 20**-0.5))

    walls = x[:, 2] > 0.5
    by_position = fit(rollout, {"walls": walls, "moved": walls.roll(1, -1)}, read="position")
    assert by_position.values[0, 0] > 0.97
    assert by_position.values[0, 1] < 0.05
    assert (by_position.probe("site", "walls")(x) == walls).float().mean() > 0.97


def test_a_wide_site_on_disk_is_read_in_batches_through_its_components(tmp_path, monkeypatch):
    latent = noise(1500, 10)
    x = latent @ noise(10, 3000, seed=1) + noise(1500, 3000, seed=2)
    labels = {"y": latent[:, 0], "sign": latent[:, 1] > 0}
    in_memory = fit(rollout_of(x), labels, max_features=32)
    for module in ("features", "crossfit"):
        monkeypatch.setattr(f"mechrl.probes.{module}.KEPT_ENTRIES", 0)
    streamed = fit(mechrl.save_rollout(rollout_of(x), tmp_path / "wide"), labels, max_features=32)
    assert_close(streamed.values, in_memory.values, atol=5e-3, rtol=0)
    assert streamed.values.min() > 0.95
    assert streamed.read["site"].startswith("32 components")
    assert_close(streamed.probe("site", "y")(x), latent[:, 0], atol=0.15, rtol=0)


def test_only_what_training_added_is_called_learned():
    net = nn.Sequential(nn.Linear(40, 16), nn.ReLU(), nn.Linear(16, 2))
    net[0].weight.data[:2, :] = 0
    net[0].weight.data[:2, 0], net[0].bias.data[:2] = torch.tensor([1.0, -1.0]), 0
    obs = noise(4000, 40)
    obs[:, 1] *= 30
    agent = mechrl.wrap(net, example=obs)
    rollout = mechrl.replay(agent, rollout_of({"unused": obs}, obs=obs))
    planted, loud = (
        fit(rollout, {"planted": obs[:, 0].abs(), "loud": obs[:, 1]}).to_frame().itertuples()
    )
    assert planted.learned
    assert planted.score > 0.99
    assert max(planted.untrained, planted.observation) < 0.1
    assert loud.decodable
    assert loud.untrained > 0.99
    assert not loud.learned


def test_a_recurrent_agents_untrained_copy_builds_its_own_memory():
    agent = agent_of(NETWORKS["gru_cell"](), act="sample")
    rollout = mechrl.record(agent, Countdown, steps=600, sites="memory")
    later = rollout[rollout.step > 1]
    row = only_row(fit(later, "obs[0]", untrained=1))
    own = fit(
        mechrl.replay(agent.untrained(0), rollout, sites="memory")[rollout.step > 1], "obs[0]"
    )
    assert row.untrained == pytest.approx(only_row(own).score, abs=1e-4)
    assert row.learned is pd.NA


@given(lengths=st.lists(st.integers(1, 9), min_size=2, max_size=12), folds=st.integers(2, 6))
def test_folds_never_share_an_episode_and_donors_come_from_another(lengths, folds):
    episode = torch.repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
    split = Split.of(episode, torch.ones_like(episode).bool(), folds, seed=0)
    assert sorted(torch.cat(split.folds).tolist()) == list(range(len(episode)))
    assert sum(len(episode[fold].unique()) for fold in split.folds) == len(lengths)
    assert (episode[split.donor] != episode).all()


@pytest.mark.parametrize(
    ("episodes", "labels", "message"),
    [
        (1, noise(100), "one episode only"),
        (5, torch.full((100,), 2.5), "never changes"),
        (5, torch.full((100,), torch.nan), "no labels"),
        (5, noise(99), r"shape \(99,\), but \(100,\) is needed"),
        (5, noise(100) / 0, "infinite labels"),
        (5, noise(100, 3, 3), "read='position'"),
    ],
)
def test_labels_that_cannot_be_probed_say_why(episodes, labels, message):
    with pytest.raises(ValueError, match=message):
        fit(rollout_of(noise(100, 3), episodes), {"y": labels})


def test_a_nan_activation_is_an_error_and_a_dead_site_scores_nothing():
    x = noise(200, 3)
    assert only_row(fit(rollout_of(x * 0), {"y": x[:, 0]})).score <= 0
    assert only_row(fit(rollout_of(x * 0), {"y": x[:, 0] > 0})).score < 0.1
    x[150, 1] = torch.nan
    with pytest.raises(mechrl.DivergedError, match="'site' hold a NaN"):
        fit(rollout_of(x), {"y": x[:, 0]})


def test_a_path_of_penalties_on_a_wide_site_equals_scikit_learn():
    x = (noise(2000, 40) @ noise(40, 300, seed=1) + noise(2000, 300, seed=2)).relu()
    x[:, :20] = 0
    y = (x[:, 50:60].sum(1) + 5 * noise(2000, seed=3)).double()
    moments, penalties = Moments.of([(x, y[:, None])]), torch.tensor([1e1, 1e2, 1e3, 1e5]).double()
    weights, _ = solve(moments, torch.ones(300).double(), penalties)
    for found, penalty in zip(weights, penalties.tolist(), strict=True):
        assert np.allclose(found[:, 0], Ridge(penalty).fit(x.double(), y).coef_, atol=1e-3)
