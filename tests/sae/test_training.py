import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.sae import evaluate, firing, samples, score, train, trainer
from mechrl.sae.samples import Samples
from tests.sae.support import in_episodes, planted, recovery
from tests.support.data import noise

X, ATOMS = planted(32, 64, 3, 12_000)
TRAIN, TEST = X[:10_000], X[10_000:]
SMALL = {"features": 64, "k": 3, "samples": 100_000, "batch_size": 256}
KINDS = ["topk", "batchtopk", "jumprelu", "relu"]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_default_recovers_a_planted_dictionary(seed):
    x, atoms = planted(64, 256, 4, 30_000, seed)
    sae = train(x, features=256, k=4, samples=300_000, seed=seed)
    assert recovery(sae, atoms) > 0.98
    assert_close(sae.W_dec.norm(dim=1), torch.ones(256))


def test_noise_has_no_dictionary_to_recover():
    assert recovery(train(noise(10_000, 32), **SMALL), ATOMS) < 0.6


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_other_kinds_recover_it_at_about_the_same_sparsity(kind):
    sae = train(TRAIN, kind=kind, **SMALL | {"samples": 150_000})
    found = score(sae, TEST)
    assert recovery(sae, ATOMS) > 0.95
    assert found.l0.mean == pytest.approx(3, rel=0.5 if kind == "relu" else 0.1)
    assert found.variance_explained.mean > 0.8


def test_a_larger_fixed_penalty_makes_it_sparser():
    low, high = (train(TRAIN, kind="relu", penalty=x, **SMALL) for x in (0.02, 0.2))
    assert score(high, TEST).l0.mean < score(low, TEST).l0.mean / 1.5


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e4, 1e5)])
def test_the_scale_and_offset_of_a_site_need_no_tuning(scale, shift):
    sae = train(TRAIN * scale + shift, **SMALL)
    assert recovery(sae, ATOMS) > 0.95
    assert score(sae, TEST * scale + shift).variance_explained.mean > 0.9


def test_revival_wakes_features_that_would_stay_dead(monkeypatch):
    x, _ = planted(64, 256, 4, 20_000)
    options = {"features": 256, "k": 4, "samples": 150_000}
    revived = score(train(x, **options), x)
    monkeypatch.setattr(trainer, "REVIVING", 0)
    left = score(train(x, **options), x)
    assert (revived.frequency < 1e-3).sum() < (left.frequency < 1e-3).sum() / 2
    assert revived.variance_explained.mean > left.variance_explained.mean


def test_bfloat16_costs_little_and_is_dropped_where_it_costs_more(monkeypatch):
    monkeypatch.setattr(trainer, "_has_bfloat16", lambda _: True)
    rough, exact = (train(TRAIN, precision=x, **SMALL) for x in ("auto", "float32"))
    assert (rough.settings["bfloat16"], exact.settings["bfloat16"]) == (True, False)
    explained = [score(sae, TEST).variance_explained.mean for sae in (rough, exact)]
    assert explained[0] == pytest.approx(explained[1], abs=0.02)
    # Two points can be rebuilt exactly, so rounding is soon all of the error.
    points = noise(2, 8).repeat(500, 1)
    assert not train(points, features=2, k=1, samples=80_000, batch_size=64).settings["bfloat16"]


def test_a_transcoder_learns_what_each_planted_feature_turns_into():
    written = torch.nn.functional.normalize(noise(64, 20, seed=3))
    y = (X @ torch.linalg.pinv(ATOMS)) @ written
    sae = train(TRAIN, target=y[:10_000], **SMALL)
    assert sae(TEST).shape == (2000, 20)
    assert score(sae, TEST, target=y[10_000:]).variance_explained.mean > 0.8
    unrelated = train(TRAIN, target=noise(10_000, 20), **SMALL)
    assert score(unrelated, TEST, target=noise(2000, 20, seed=1)).variance_explained.mean < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "POOL_ENTRIES", 32 * 500)
    maps = in_episodes(X[:2400].view(600, 2, 2, 32).movedim(-1, 1), 50)
    options = {"kind": kind, "features": 96, "k": 30, "samples": 64 * 40, "batch_size": 64}
    unbroken, step, steps = train(maps, **options), trainer.Trainer.step, []

    def interrupted(self, batch):
        steps.append(self.state["step"])
        if len(steps) == 18:
            raise KeyboardInterrupt
        step(self, batch)

    monkeypatch.setattr(trainer.Trainer, "step", interrupted)
    options["checkpoint"] = tmp_path / "run.safetensors"
    with pytest.raises(KeyboardInterrupt):
        train(maps, checkpoint_seconds=0, **options)
    assert_close(train(maps, **options).tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert steps == [*range(18), *range(17, 40)]
    with pytest.raises(ValueError, match="another run, with k=30"):
        train(maps, **options | {"k": 3})
    with pytest.raises(ValueError, match="another run, with data="):
        train(maps[::2], **options)


def test_disk_and_memory_give_the_same_dictionary_and_leave_the_global_seed(tmp_path):
    rollout, before = in_episodes(X[:3000], 100), torch.get_rng_state()
    options = SMALL | {"samples": 5000}
    stored = train(mechrl.save_rollout(rollout, tmp_path), **options)
    assert_close(stored.tensors(), train(rollout, **options).tensors(), rtol=0, atol=0)
    assert not torch.equal(stored.W_dec, train(rollout, seed=1, **options).W_dec)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("positions", [1, 4])
def test_an_epoch_gives_each_sample_once_and_mixes_the_episodes(positions, monkeypatch):
    monkeypatch.setattr(samples, "POOL_ENTRIES", 400)
    numbers = torch.arange(2000.0).view(-1, positions, 1)
    data = Samples.of(in_episodes(numbers, 100 // positions), None, None, "position")
    stream = data.shuffled(100, seed=0)
    first, second = (torch.stack([next(stream).x[:, 0] for _ in range(20)]) for _ in range(2))
    for epoch in (first, second):
        assert torch.equal(epoch.flatten().sort().values, numbers.flatten())
        assert min(len((batch // 100).unique()) for batch in epoch) > 14
    assert not torch.equal(first, second)


def test_held_out_episodes_are_never_trained_on_and_alone_are_scored():
    # Each episode is one point of its own, which only memory could rebuild.
    rollout = in_episodes(noise(20, 64).repeat_interleave(50, 0), 50)
    sae = train(rollout, features=32, k=1, samples=30_000, batch_size=128, held_out=0.25)
    seen = torch.isin(rollout.episode, torch.tensor(sae.settings["episodes"]))
    assert seen.sum() == 750
    assert score(sae, rollout["x"][seen]).variance_explained.mean > 0.95
    assert score(sae, rollout).variance_explained.mean < 0.1
    assert score(sae, in_episodes(noise(1000, 64, seed=5), 50)).settings["episodes"] == 20
    with pytest.raises(NotApplicableError, match="trained on all of these episodes"):
        score(sae, rollout[seen])


@pytest.mark.parametrize(
    ("shape", "read", "features"),
    [
        ((8, 3, 5), "position", (16, 3, 5)),
        ((5, 8), "position", (5, 16)),
        ((2, 2, 2), "flat", (16,)),
    ],
)
def test_maps_and_tokens_keep_their_shape(shape, read, features):
    x = noise(200, *shape)
    sae = train(x, features=16, k=2, read=read, samples=2000)
    assert sae.W_dec.shape == (16, 8)
    assert sae.encode(x).shape == (200, *features)
    assert sae(x.numpy()).shape == x.shape
    if shape == (8, 3, 5):
        assert_close(sae.encode(x)[:, :, 1, 4], sae.encode(x[:, :, 1, 4]))


def test_the_baselines_are_scikit_learns_and_lose_to_a_sparse_dictionary():
    from scipy.optimize import nnls
    from sklearn.decomposition import PCA

    pca, theirs = train(TRAIN, kind="pca", k=3), PCA(3).fit(TRAIN.double().numpy())
    expected = theirs.inverse_transform(theirs.transform(TEST.double().numpy()))
    assert_close(pca(TEST), torch.tensor(expected).float(), rtol=0, atol=1e-3)
    assert score(pca, TEST).variance_explained.mean < 0.3
    x = noise(1000, 4).relu() @ noise(4, 16, seed=1).relu()
    nmf = train(x, kind="nmf", features=4)
    assert score(nmf, x).variance_explained.mean > 0.99
    row = noise(16, seed=2).abs()
    assert_close(
        nmf.encode(row), torch.tensor(nnls(nmf.W_dec.T, row)[0]).float(), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("kind", ["topk", "jumprelu", "relu", "pca"])
def test_the_features_that_are_judged_are_those_that_encode_gives(kind):
    x, chosen = noise(60, 5, 8), torch.tensor([3, 0, 3])
    sae = train(x, kind=kind, features=8, k=2, samples=600, batch_size=64)
    features, found = sae.encode(x), score(sae, x)
    assert_close(found.frequency, (features != 0).float().mean((0, 1)))
    unexplained = (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert found.variance_explained.mean == pytest.approx(1 - float(unexplained), abs=1e-5)
    [(_, _, *peaks)] = firing.peaks(sae, Samples.read_by(sae, x), chosen)
    assert_close(peaks, list(features[..., chosen].max(1)))
    sae.W_enc[0, 0] = torch.nan
    with pytest.raises(DivergedError, match="weights hold a NaN"):
        score(sae, x)


def test_the_score_is_the_textbook_one():
    from sklearn.metrics import r2_score

    sae = train(TRAIN, **SMALL | {"features": 256, "samples": 5000})
    found, fires = score(sae, TEST[:200]), sae.encode(TEST[:200]) > 0
    expected = r2_score(TEST[:200], sae(TEST[:200]), multioutput="variance_weighted")
    assert found.variance_explained.mean == pytest.approx(expected, abs=1e-5)
    assert found.l0.mean == pytest.approx(float(fires.sum(1).float().mean()))
    assert 0 < found.dead == pytest.approx(float((~fires.any(0)).float().mean()))


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (X, {"kind": "top-k"}, ValueError, "Did you mean 'topk'"),
        (X, {"features": 4, "k": 8}, ValueError, "cannot fire"),
        (X, {"k": 0}, ValueError, "k must be"),
        (X, {"features": 10**9}, MemoryError, "fewer features"),
        (X, {"penalty": 0.1}, ValueError, "penalty="),
        (X, {"kind": "nmf"}, NotApplicableError, "never negative"),
        (X, {"kind": "pca", "features": 33}, ValueError, "at most"),
        (X, {"target": X[:5]}, ValueError, "one row for each"),
        (X[:, 0], {}, ValueError, r"shape \(samples, \.\.\.\)"),
        (X * 0 + 0.1, {}, NotApplicableError, "never vary"),
        (X.index_fill(0, torch.tensor(7), torch.nan), {}, DivergedError, "NaN"),
        (in_episodes(X, len(X)), {}, NotApplicableError, "held_out=0"),
        (in_episodes(X, 100), {"site": "y"}, ValueError, "No recorded site"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, options, error, message):
    with pytest.raises(error, match=message):
        train(data, **options)


def test_the_training_episodes_stay_out_when_their_seed_is_played_another_way():
    agent = mechrl.wrap(
        torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)), example=noise(2, 4)
    )

    def recorded(**options):
        return mechrl.record(agent, "CartPole-v1", 100, sites=["0"], max_steps=5, **options)

    sae = train(recorded(), features=8, k=2, samples=1000, held_out=0.25)
    assert score(sae, recorded(act=mechrl.epsilon_greedy(0.01))).settings["episodes"] == 5
    assert score(sae, recorded(seed=1)).settings["episodes"] == 20
    assert evaluate(sae, recorded(), "CartPole-v1", episodes=1, max_steps=2).settings["seed"] == 1
