"""Taking an agent's weights out of mechrl."""

import importlib
import io
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.files import PathLike, replacing
from mechrl.core.step import swapped_weights

SUFFIXES = (".safetensors", ".pt", ".pth", ".zip")


def state_dict(agent: Agent) -> dict[str, Tensor]:
    """The weights that the agent runs on, for `load_state_dict` on a module of the same class."""
    weights = _weights(agent)
    if _is_sb3(agent):
        _sb3().warn_if_normalised(agent)
    return weights


def export(
    agent: Agent, path: PathLike, source: Any = None, *, vecnormalize: Any = None
) -> list[Path]:
    """Write a state dict (.safetensors, .pt, .pth) or a Stable-Baselines3 zip, and list the files.

    No file that exists is written over.

    For a zip, `source` is the model that was wrapped or the zip that was loaded, and `vecnormalize`
    is the VecNormalize or file that the agent was given, if not the source's own.
    """
    path = Path(path).expanduser()
    if path.suffix not in SUFFIXES:
        raise ValueError(f"Cannot export to {path}: its name must end in {', '.join(SUFFIXES)}.")
    if path.suffix == ".zip":
        if not _is_sb3(agent):
            raise ValueError(f"{agent.name} is no Stable-Baselines3 policy. Export a .safetensors.")
        files = _sb3().files(agent, _weights(agent), path, source, vecnormalize)
    else:
        files = {path: _serialised(state_dict(agent), path.suffix)}
    for taken in filter(Path.exists, files):
        raise FileExistsError(f"{taken} exists, and export writes over nothing. Pick a new name.")
    # The checkpoint comes last, so that it is never there without its statistics.
    for file, content in reversed(files.items()):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as temporary:
            temporary.write_bytes(content)
    return list(files)


def _weights(agent: Agent) -> dict[str, Tensor]:
    if agent.edits:
        raise ValueError(
            f"The edits {list(agent.edits)} are not in the weights, so they would be lost. Call "
            "steering.fold(agent, rollout) first."
        )
    with swapped_weights(agent.module, agent.network.step.copy_of_weights()):
        found = agent.module.state_dict()
    return {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in found.items()}


def _serialised(weights: dict[str, Tensor], suffix: str) -> bytes:
    if suffix == ".safetensors":
        return save(weights)
    torch.save(weights, buffer := io.BytesIO())
    return buffer.getvalue()


def _is_sb3(agent: Agent) -> bool:
    return any(kind.__name__ == "BasePolicy" for kind in type(agent.module).__mro__)


def _sb3() -> Any:
    return importlib.import_module("mechrl.adapters.sb3_export")
