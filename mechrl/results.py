"""Opening a saved result without knowing its kind."""

import importlib
from typing import Any

from mechrl.core.files import PathLike, Stored

# A kind can be loaded once the module that defines it has been imported.
MODULES = (
    "rollouts.evaluation",
    "rollouts.trial",
    "counterfactuals",
    "patching",
    "probes.erasure",
    "probes.exemplars",
    "probes.learning",
    "probes.lenses",
    "probes.maps",
    "probes.maximisation",
    "probes.probe_set",
    "probes.scores",
    "probes.sparse_scores",
    "probes.sensitivity",
    "probes.similarity",
    "sae",
    "saliency",
    "selftalk",
    "shapley",
    "steering",
    "teams.communication.alignment",
    "teams.communication.replacement",
    "teams.credit.result",
    "teams.credit.agreement",
    "teams.structure.strategies",
    "teams.structure.subteams",
    "teams.swarm",
    "training.gaps",
    "training.history",
    "training.prediction",
    "training.sharing",
)


def load_result(path: PathLike) -> Any:
    """Load anything that was written by `.save("name.safetensors")`. No code in the file is run."""
    for module in MODULES:
        importlib.import_module(f"mechrl.{module}")
    return Stored.load(path)
