"""The two ways in: `wrap` for an object in memory, and `load` for a name or a file."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mechrl import zoo
from mechrl.core.agent import Agent
from mechrl.core.files import PathLike
from mechrl.core.wrap import wrap_module

# The adapter for each library's objects, found by the name of a class or of one of its bases.
ADAPTERS = {
    "BaseAlgorithm": "sb3",
    "BasePolicy": "sb3",
    "TensorDictModuleBase": "torchrl",
    "DecisionTransformerModel": "decision_transformer",
}


def wrap(policy: Any, example: Any = None, **options: Any) -> Agent:
    """Make an Agent of a policy, which is neither copied nor changed.

    A Stable-Baselines3 model needs nothing more. A PyTorch module needs `example=`, a batch of
    observations, and may need the options of `mechrl.core.wrap.wrap_module`.
    """
    return _wrapper_for(policy, options)(policy, example, **options)


def load(
    source: PathLike,
    module: nn.Module | None = None,
    *,
    device: str | torch.device | None = None,
    **options: Any,
) -> Agent:
    """Load an agent without running any code from its files.

    `source` is a bundled agent's name, a Stable-Baselines3 zip or "hf://owner/repo". With `module`,
    an instance of your own class, it is a state dict to fill that with, found under `key=` if need
    be. The network is moved to `device`, and every method then runs it there. Other options go to
    `wrap`.
    """
    if device is not None:
        require_device(device)
    agent = _load(source, module, options)
    agent.module.to(device)
    return agent


def _load(source: PathLike, module: nn.Module | None, options: dict[str, Any]) -> Agent:
    if module is None and source in zoo.NAMES:
        return zoo.load_bundled(str(source), **options)
    path = _local_file(source, "zip" if module is None else "weights")
    if module is None:
        return _adapter("sb3_zip").load(path, **options)
    key = options.pop("key", None)
    wrap(module, **options)  # A bad option must fail before the module's weights are replaced.
    _adapter("state_dicts").fill(module, path, key)
    return wrap(module, **options)


def require_device(device: str | torch.device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise ValueError(f"The device {device!r} cannot be used here: {error}") from error


def _local_file(source: PathLike, kind: str) -> Path:
    if str(source).startswith("hf://"):
        return _adapter("hub").download(str(source), kind)
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint file at {source}. Give a path, hf://owner/repo, or a bundled "
            f"agent: {', '.join(zoo.NAMES)}."
        )
    return path


def _wrapper_for(policy: Any, options: dict[str, Any]) -> Callable[..., Agent]:
    if "step" in options:
        return wrap_module
    for kind in type(policy).__mro__:
        if kind.__name__ in ADAPTERS:
            return _adapter(ADAPTERS[kind.__name__]).wrap
    has_no_forward = getattr(getattr(policy, "forward", None), "__func__", 0) is nn.Module.forward
    # CleanRL's SAC actors have a forward, but keep their scaling and squashing in get_action.
    acts_by_method = hasattr(policy, "get_action") and not {"outputs", "window"} & options.keys()
    if has_no_forward or acts_by_method:
        return _adapter("cleanrl").wrap
    return wrap_module


def _adapter(name: str) -> Any:
    return importlib.import_module(f"mechrl.adapters.{name}")
