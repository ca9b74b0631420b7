"""mechrl's own files, SAELens's in both directions, and the command that writes them."""

import json
import re
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import mechrl
from mechrl.cli.sae import sae as command
from mechrl.sae import load, train
from tests.sae.support import in_episodes, planted
from tests.support.data import noise

X = planted(16, 32, 3, 1000)[0] * 3 + 1
QUICK = {"features": 32, "k": 3, "samples": 4000, "batch_size": 128}
DATA = Path(__file__).parents[1] / "data" / "sae-v1"


def assert_same_code(ours, theirs, x):
    with torch.no_grad():
        features = theirs.encode(x)
        assert 0 < (features > 0).float().mean() < 1
        assert_close(ours.encode(x), features, rtol=0, atol=1e-5)
        assert_close(ours.decode(features), theirs.decode(features), rtol=0, atol=1e-5)


@pytest.mark.parametrize("target", [None, X[:, :5].tanh()], ids=["sae", "transcoder"])
@pytest.mark.parametrize("kind", ["topk", "batchtopk", "jumprelu", "relu"])
def test_saelens_loads_our_folders(kind, target, tmp_path):
    from sae_lens import SAE

    ours = train(X, "fc", kind=kind, target=target, **QUICK)
    ours.save_saelens(tmp_path)
    theirs = SAE.load_from_disk(tmp_path)
    assert theirs.cfg.metadata.hook_name == "fc"
    assert_same_code(ours, theirs, X)
    assert torch.equal(load(tmp_path)(X), ours(X))


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("name", ["Standard", "TopK", "BatchTopK", "JumpReLU"])
def test_we_load_what_saelens_trains(name, centred, tmp_path):
    import sae_lens
    from sae_lens.config import SAETrainerConfig

    options = {"d_in": 16, "d_sae": 32, "apply_b_dec_to_input": centred}
    options["normalize_activations"] = "expected_average_only_in"
    options |= {"k": 3} if "TopK" in name else {}
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(**options)
    schedule = SAETrainerConfig(1000, 100, lr=0.01, lr_end=0.01, n_batches_for_norm_estimate=1)
    model = getattr(sae_lens, f"{name}TrainingSAE")(config)
    sae_lens.SAETrainer(schedule, model, iter(X.split(100) * 2)).fit().save_inference_model(
        tmp_path
    )
    assert_same_code(load(tmp_path), sae_lens.SAE.load_from_disk(tmp_path), X)


def test_a_dictionary_remembers_its_site_and_episodes_in_both_formats(tmp_path):
    maps = in_episodes(X.view(250, 2, 2, 16).movedim(-1, 1), 25)
    sae = train(maps, **QUICK)
    sae.save(tmp_path / "sae.safetensors")
    sae.save_saelens(tmp_path / "folder")
    for loaded in (load(tmp_path / "sae.safetensors"), load(tmp_path / "folder")):
        assert torch.equal(loaded.encode(maps["x"]), sae.encode(maps["x"]))
        assert (loaded.source, loaded.spread) == (sae.source, sae.spread)
        assert mechrl.sae.score(loaded, maps).settings["episodes"] == 1


@pytest.mark.parametrize("name", ["dictionary.safetensors", "saelens"])
def test_files_of_format_version_1_open(name):
    expected = load_file(DATA / "expected.safetensors")
    assert_close(load(DATA / name).encode(expected["x"]), expected["features"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gated"}, "architecture 'gated'"),
        ({"normalize_activations": "layer_norm"}, "normalises each input"),
        ({"d_sae": 31}, "should hold tensors"),
        ({"metadata": 3}, "damaged"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(change, message, tmp_path):
    train(noise(100, 16), **QUICK).save_saelens(tmp_path)
    config = tmp_path / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_the_command_trains_judges_and_judges_again_from_the_saved_folder(agents, tmp_path):
    app = typer.Typer()
    app.command()(command)
    (checkpoint,) = (agents / "sb3-ppo-CartPole-v1").glob("*.zip")

    def run(*options):
        common = ["--env", "CartPole-v1", "--steps", 600, "--episodes", 3, "--max-steps", 60]
        return CliRunner().invoke(app, list(map(str, [checkpoint, *common, *options])))

    page, folder = tmp_path / "features.html", tmp_path / "sae"
    first = run(
        "--samples", 20_000, "--cards", 2, "-o", page, "--save", folder, "--work", tmp_path / "w"
    )
    assert first.exit_code == 0, first.exception
    assert "policy_net" in load(folder).source.site
    assert re.search(
        r"Spliced</th>\s*<td[^>]*>\+0\.0</td>\s*<td[^>]*> in every episode", page.read_text()
    )
    assert page.read_text().count("<article") == 2
    assert run("--load", folder).stdout.partition("Fidelity")[2] in first.stdout
    assert "left as it is" in str(run("--save", tmp_path).exception)
