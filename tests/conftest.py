import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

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
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"No trained agents in {folder}. Set MECHRL_TEST_AGENTS to their folder.")
    return folder


def pytest_collection_modifyitems(config, items):
    """Without a GPU, tests marked `cuda` are not part of the suite."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
