import argparse
import copy
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.adapters.state_dicts import MAX_UNPACKED_BYTES


def network(actions=2):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, actions))


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def load(path, module=None, **options):
    return mechrl.load(path, module or network(), example=torch.zeros(1, 4), **options).module


@dataclass
class Settings:
    folder: Path


@pytest.fixture
def weights():
    return network().state_dict()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="agent.pt", **options):
        path = tmp_path / name
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path, **options)
        return path

    return save


@pytest.mark.parametrize("name", ["agent.pt", "agent.pth", "agent.safetensors"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_weights_arrive_whatever_wrapped_the_module(saved, weights, name, prefix):
    assert_close(load(saved(prefixed(prefix, weights), name)).state_dict(), weights)


@pytest.mark.parametrize("archive", [True, False])
def test_extras_beside_the_weights_are_skipped(saved, weights, archive):
    optimiser = torch.optim.Adam(network().parameters()).state_dict()
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(3), "curve": np.arange(3)}
    if archive:
        extras |= {"settings": Settings(Path("runs")), "generator": np.random.default_rng(0)}
    content = {"agent": {"model": weights, "optimiser": optimiser}, "step": torch.ones(1), **extras}
    allowed = set(torch.serialization.get_safe_globals())

    path = saved(content, _use_new_zipfile_serialization=archive)
    assert_close(load(path).state_dict(), weights)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_two_that_fit_need_a_key(saved, weights):
    path = saved({"online": weights, "target": network().state_dict()})

    with pytest.raises(ValueError, match="key='online' or key='target'"):
        load(path)
    with pytest.raises(KeyError, match="Did you mean 'online'"):
        load(path, key="onlin")
    assert_close(load(path, key="online").state_dict(), weights)
    assert_close(load(saved((network().state_dict(), weights)), key=1).state_dict(), weights)


def test_a_part_of_a_larger_network_is_taken_only_when_named(saved, weights):
    path = saved(prefixed("actor.", weights) | {"obs_mean": torch.ones(4)}, "all.safetensors")

    with pytest.raises(ValueError, match=r"Unexpected: .*actor\..*key="):
        load(path)
    assert_close(load(path, key="actor").state_dict(), weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.bias": None}, r"Missing: 3\.bias"),
        ({"log_std": torch.ones(2)}, "Unexpected: log_std"),
        ({"3.bias": torch.ones(5)}, r"3\.bias is \(5,\), not \(2,\)"),
        ({"3.bias": torch.ones(2, device="meta")}, "cannot be loaded"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(saved, weights, change, message):
    module = network()
    before = copy.deepcopy(module.state_dict())
    content = {name: x for name, x in (weights | change).items() if x is not None}

    with pytest.raises(ValueError, match=message):
        load(saved(content), module)
    assert_close(module.state_dict(), before)


def test_a_whole_pickled_model_is_refused(saved):
    with pytest.raises(ValueError, match=r"model\.state_dict\(\)"):
        load(saved(network()))


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickle_that_would_write_a_file_does_not(saved, weights, tmp_path, archive):
    marker = tmp_path / "written"

    class Writes:
        def __reduce__(self):
            return np.savetxt, (str(marker), [1])

    path = saved({"model": weights, "note": Writes()}, _use_new_zipfile_serialization=archive)
    with pytest.raises(ValueError, match="without running code"):
        load(path)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("name", ["agent.pt", "agent.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file_gives_one_message(saved, weights, name, kept):
    path = saved(weights, name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load(path)


def test_an_archive_that_unpacks_beyond_the_limit_is_not_opened(saved, weights):
    path = saved(weights)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for part in range(100):
            archive.writestr(f"agent/padding/{part}", bytes(MAX_UNPACKED_BYTES // 100))
    with pytest.raises(MemoryError, match=r"limit .* 500 MB"):
        load(path)
