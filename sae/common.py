"""The recordings and dictionaries that the studies share. A second run finds them on disk."""

import os
import tempfile
from pathlib import Path

import mechrl
from tests.support.a3c import load_a3c

KEPT = Path(tempfile.gettempdir()) / "mechrl-sae-studies"


def recording(name):
    if name == "pong":
        agent, sites, steps = mechrl.load("pong"), ["hidden", "relu3"], 40_000
    else:
        agents = Path(os.environ.get("MECHRL_TEST_AGENTS", "../shared/agents"))
        agent, sites, steps = load_a3c(agents), ["conv4", "gru"], 30_000
    return mechrl.record(agent, steps=steps, sites=sites, max_steps=1000, path=KEPT / name)


def dictionary(rollout, site):
    """Every option is at its default."""
    return mechrl.sae.train(rollout, site, checkpoint=KEPT / f"{site}.safetensors")
