import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests.support import simulated_device

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def agents():
    """The folder of agents that other people trained."""
    default = Path(__file__).parents[2] / "shared" / "agents"
    folder = Path(os.environ.get("MECHRL_TEST_AGENTS", default))
    if not folder.is_dir():
        missing(f"No trained agents in {folder}. Set MECHRL_TEST_AGENTS to their folder.")
    return folder


@pytest.fixture
def browse():
    """Opens a page in Chromium. A script error or a network request fails the test."""
    from playwright.sync_api import sync_playwright

    chromium, faults = shutil.which("chromium") or missing("No chromium on the PATH."), []

    def browse(path, fragment="", width=1100):
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on(
            "request", lambda sent: sent.url.startswith(("file:", "data:")) or faults.append(sent)
        )
        page.goto(Path(path).resolve().as_uri() + fragment)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browse
        browser.close()
    assert not faults


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A folder that stands in for the repository owner/repo, and a record of what was fetched."""
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    remote = SimpleNamespace(folder=tmp_path / "remote", fetched=[], asked=[])
    remote.folder.mkdir()

    def model_info(repo, *, revision):
        if repo != "owner/repo":
            raise HFValidationError(repo)
        remote.asked.append(revision)
        files = sorted(path for path in remote.folder.rglob("*") if path.is_file())
        names = [path.relative_to(remote.folder).as_posix() for path in files]
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=n) for n in names])

    def hf_hub_download(repo, file, *, revision):
        assert (repo, revision) == ("owner/repo", "abc")
        remote.fetched.append(file)
        (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copyfile(remote.folder / file, tmp_path / "cache" / file))

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return remote


@pytest.fixture(scope="session")
def device():
    """For tests marked `device`: the GPU, or else a simulated one."""
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False
        return torch.device("cuda")
    simulated_device.install()
    torch.autograd.set_multithreading_enabled(
        False
    )  # Its threads were counted without this device.
    return torch.device(simulated_device.NAME)


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Workers inherit this, and so take a core each.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    """A simulated device changes torch for good, so test_devices.py gives it a process of its own."""
    if not torch.cuda.is_available() and config.getoption("markexpr") != "device":
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("device")])
        items[:] = [item for item in items if not item.get_closest_marker("device")]
