import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, LeaveOneGroupOut, cross_val_predict
from sklearn.utils import estimator_checks
from torch.testing import assert_close

import mechrl
from mechrl.probes import LogisticProbe, Probe, RidgeProbe, fit, logistic, ridge
from tests.support.data import noise, rollout_of, walks

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def exact_logistic(C, **options):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-13, max_iter=200, **options)


def correlated(rows, width, seed=0):
    return (noise(rows, width, seed=seed) @ noise(width, width, seed=1) / width**0.5 + 1).double()


def distance(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@estimator_checks.parametrize_with_checks(
    [RidgeProbe(), RidgeProbe(1.0), LogisticProbe(), LogisticProbe(1.0)]
)
def test_scikit_learns_own_checks(estimator, check, monkeypatch):
    # Without it the array API check skips. SciPy's own support is not needed for NumPy input.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


@given(
    shape=st.sampled_from([(200, 10), (30, 80), (40, 600)]),
    targets=st.sampled_from([(), (1,), (5,)]),
    alpha=st.floats(1e-3, 1e3),
)
def test_ridge_equals_scikit_learn(shape, targets, alpha):
    x, y = correlated(*shape).numpy(), noise(shape[0], *targets, seed=2).double().numpy() + 5
    ours, theirs = RidgeProbe(alpha).fit(x, y), Ridge(alpha).fit(x, y)
    assert distance(ours.coef_, theirs.coef_) < 1e-8
    assert distance(ours.predict(x[::-1] + 1), theirs.predict(x[::-1] + 1)) < 1e-8


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5.0}])
@pytest.mark.parametrize(("rows", "width", "classes"), [(300, 8, 2), (400, 12, 7), (40, 520, 2)])
def test_logistic_equals_scikit_learn(rows, width, classes, class_weight):
    x = correlated(rows, width).numpy()
    y = (x[:, :classes] + noise(rows, classes, seed=2).numpy() + np.arange(classes) / 4).argmax(1)
    ours = LogisticProbe(0.7, class_weight=class_weight).fit(x, y)
    theirs = exact_logistic(0.7, class_weight=class_weight).fit(x, y)
    assert distance(ours.coef_, theirs.coef_) < 1e-6
    assert distance(ours.predict_proba(x), theirs.predict_proba(x)) < 1e-6


@pytest.mark.parametrize(("dtype", "limit"), [(np.float64, 1e-6), (np.float32, 2e-3)])
@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_logistic_converges_on_nearly_separable_features_of_wild_scales(load, dtype, limit):
    x, y = load(return_X_y=True)
    ours = LogisticProbe(1e3).fit(x.astype(dtype), y)
    assert distance(ours.coef_, exact_logistic(1e3).fit(x, y).coef_) < limit


def test_fit_finds_the_real_minimum_on_separable_data():
    x = correlated(500, 10).float()
    y = x[:, 0] > x[:, 1]
    weights = fit(rollout_of(x, 5), {"y": y}, penalty=1e-4).probe("site", "y").weights
    expected = exact_logistic(1e4, class_weight="balanced").fit(x.double().numpy(), y.numpy())
    assert distance(weights.numpy(), expected.coef_) < 0.02


def test_a_fit_that_is_cut_short_warns(monkeypatch):
    monkeypatch.setattr(logistic, "MOST_PASSES", 2)
    x = correlated(200, 6)
    y = x[:, 0] > 1
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not LogisticProbe(1.0).fit(x, y).converged_
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        fit(rollout_of(x, 5), {"y": y})


def test_many_concepts_at_once_equal_a_fit_for_each():
    x = correlated(400, 20)
    y = x[:, :3] + noise(400, 3, seed=2) * torch.tensor([0.05, 1, 30]) > 1
    together = LogisticProbe(class_weight="balanced").fit(x, y)
    assert len(set(together.C_)) == 3
    for concept, C in enumerate(together.C_):
        alone = exact_logistic(C, class_weight="balanced").fit(x.numpy(), y[:, concept].numpy())
        assert distance(together.coef_[concept], alone.coef_[0]) < 1e-6
        assert (together.predict(x)[:, concept] == alone.predict(x.numpy())).all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_alpha_is_the_best_on_held_out_groups_or_blocks(interleaved):
    x = walks(5, 60, 30, seed=0).double().numpy()
    y, groups = x[:, 0] + walks(5, 60, 1, seed=1).numpy()[:, 0], np.arange(300) // 60
    if interleaved:
        x, y, groups = (part[np.argsort(np.arange(300) % 60)] for part in (x, y, groups))
    alphas = ridge.PENALTIES.numpy() * x.var(0).mean() * len(x)

    def best(cv, **options):
        guesses = [cross_val_predict(Ridge(a), x, y, cv=cv, **options) for a in alphas]
        return alphas[np.square(guesses - y).sum(1).argmin()]

    expected = best(LeaveOneGroupOut(), groups=groups)
    assert expected > 2 * best(KFold(shuffle=True, random_state=0))  # Shuffling would show.
    probe = RidgeProbe().fit(x, y, groups=groups if interleaved else None)
    assert probe.alpha_ == pytest.approx(expected)
    assert distance(probe.coef_, Ridge(expected).fit(x, y).coef_) < 1e-8


def test_logistic_does_not_trust_a_label_that_only_names_the_episode():
    episode = torch.arange(1000) % 20
    x, y = noise(20, 40)[episode] + 0.1 * noise(1000, 40, seed=1), episode % 2
    by_episode, leaky = LogisticProbe().fit(x, y, groups=episode), LogisticProbe().fit(x, y)
    assert by_episode.C_[0] < leaky.C_[0] / 50


@pytest.mark.parametrize(
    ("estimator", "labels"),
    [
        (RidgeProbe, lambda x: x[:, 0]),
        (RidgeProbe, lambda x: x[:, :3]),
        (LogisticProbe, lambda x: np.array(["a", "b", "c"])[x[:, :3].argmax(1).numpy()]),
        (LogisticProbe, lambda x: x[:, :2] > 0),
    ],
)
def test_feature_maps_go_in_and_a_file_and_a_direction_come_out(estimator, labels, tmp_path):
    x = noise(200, 2, 3, 3).bfloat16().requires_grad_()
    y = labels(x.flatten(1))
    fitted = estimator(site="conv").fit(x, y)
    fitted.save(tmp_path / "probe.safetensors")
    loaded = estimator.load(tmp_path / "probe.safetensors")
    assert (loaded.predict(x) == fitted.predict(x.flatten(1))).all()
    assert loaded.score(x, y) > 0.9
    direction = loaded.direction()
    assert (direction.site, direction.basis.shape[1:]) == ("conv", (2, 3, 3))
    assert direction.basis.flatten(1)[:, :3].square().sum(1).min() > 0.8
    with pytest.raises(ValueError, match="reads rows of shape"):
        loaded.predict(x.movedim(1, -1))


def test_files_pass_between_estimators_and_fit(tmp_path):
    x, path = noise(200, 4, 3, 3), tmp_path / "probe.safetensors"
    y = x[:, 1].mean((1, 2))
    probe = fit(rollout_of(x, 5), {"y": y}, read="pooled").probe("site", "y")
    probe.save(path)
    assert_close(torch.from_numpy(RidgeProbe.load(path).predict(x)), probe(x))
    with pytest.raises(ValueError, match="a quantity"):
        LogisticProbe.load(path)
    RidgeProbe(1e-3).fit(x, y).save(path)
    assert_close(Probe.load(path)(x), y, atol=1e-4, rtol=0)
    probe.direction().save(path)
    with pytest.raises(ValueError, match="holds a Direction"):
        RidgeProbe.load(path)
    assert isinstance(mechrl.load_result(path), mechrl.Direction)


@pytest.mark.parametrize(
    ("estimator", "groups", "message"),
    [
        (RidgeProbe(0), None, "alpha must be a number above zero"),
        (LogisticProbe(np.inf), None, "C must be a number above zero"),
        (LogisticProbe(class_weight="even"), None, "class_weight"),
        (RidgeProbe(), [7] * 40, "needs two groups"),
        (RidgeProbe(folds=1), None, "two folds"),
        (RidgeProbe(), [1, 2], "inconsistent numbers of samples"),
    ],
)
def test_bad_settings_are_refused(estimator, groups, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(noise(40, 3), torch.arange(40) % 2, groups=groups)
