"""Finding a training run's checkpoints, putting them in order and opening them one at a time."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from os import PathLike as PathObject
from pathlib import Path
from typing import Any, TypeAlias

import torch

from mechrl.core.agent import Agent
from mechrl.core.files import PathLike
from mechrl.core.step import swapped_weights

Checkpoints: TypeAlias = PathLike | Sequence[PathLike] | Mapping[Any, Agent | PathLike]
Loader: TypeAlias = Callable[[Path], Agent]

SUFFIXES = (".zip", ".pt", ".pth", ".safetensors", ".ckpt", ".tar", ".bin", ".cleanrl_model")
MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}
NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kmbg])(?![a-z])|(\d+(?:\.\d+)?e\+?\d+|\d+)", re.IGNORECASE)


def find_checkpoints(
    given: Checkpoints, pattern: str | None
) -> tuple[dict[str, Agent | Path], dict[str, str]]:
    """The checkpoints by name in order, and why each other weights file in a folder is left out."""
    skipped: dict[str, str] = {}
    if isinstance(given, str | PathObject):
        given, skipped = _in_folder(Path(given).expanduser(), pattern)
    if not isinstance(given, Mapping):
        if not all(isinstance(path, str | PathObject) for path in given):
            raise TypeError("A list of checkpoints holds paths. Give agents by name, in a dict.")
        stems = [Path(path).stem for path in given]
        names = stems if len(set(stems)) == len(stems) else map(str, given)
        given = dict(zip(names, given, strict=True))
    if not given:
        raise ValueError("There are no checkpoints to probe.")
    for name, x in given.items():
        if not isinstance(x, Agent | str | PathObject):
            raise TypeError(
                f"The checkpoint {name!r} is a {type(x).__name__}. Pass a path, or mechrl.wrap it."
            )
    found = {str(name): x if isinstance(x, Agent) else Path(x) for name, x in given.items()}
    for path in found.values():
        if isinstance(path, Path) and not path.exists():
            raise FileNotFoundError(f"There is no checkpoint at {path}.")
    return found, skipped


def open_checkpoint(
    source: Agent | Path, like: Agent | None, load: Loader | None, key: str | None
) -> Agent:
    if isinstance(source, Agent):
        return source
    if load is not None:
        agent = load(source)
        if not isinstance(agent, Agent):
            raise TypeError(f"load= must return an Agent, but returned {type(agent).__name__}.")
        return agent
    if source.suffix == ".zip":
        from mechrl.adapters import sb3_zip

        return sb3_zip.load(source)
    if not isinstance(like, Agent):
        raise ValueError(
            f"{source.name} is a state dict, which needs its network. Pass agent=mechrl.wrap(net, "
            "...), or load=, a function from a path to an agent."
        )
    return _with_weights(like, source, key)


def _with_weights(agent: Agent, path: Path, key: str | None) -> Agent:
    """The agent with a file's weights standing in for its module's, which stay as they are."""
    from mechrl.adapters.state_dicts import fill

    module = agent.module
    if any(name.endswith("_extra_state") for name in module.state_dict()):
        raise ValueError(
            "The module has extra state, which a checkpoint would overwrite. Pass load=, a function "
            "that builds a new module for a path and returns its agent."
        )
    weights = agent.network.step.copy_of_weights()
    with torch.no_grad(), swapped_weights(module, weights):
        fill(module, path, key)
    return replace(agent.with_weights(weights), name=path.stem)


def _in_folder(folder: Path, pattern: str | None) -> tuple[list[Path], dict[str, str]]:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder of checkpoints at {folder}.")
    paths = [
        path for path in sorted(folder.glob(pattern or "*")) if pattern or path.suffix in SUFFIXES
    ]
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    numbers = {path: _numbers(name) for path, name in names.items()}
    skipped = {names[path]: "its name has no number" for path in paths if not numbers[path]}
    ordered = sorted(filter(numbers.get, paths), key=numbers.__getitem__)
    if not ordered:
        raise FileNotFoundError(
            f"{folder} has no {pattern or ', '.join(SUFFIXES)} file with a number in its name. Pass "
            "pattern=, or a list of paths in order."
        )
    blanked = partial(NUMBER.sub, "#")
    for early, late in pairwise(ordered):
        falls = any(a > b for a, b in zip(numbers[early], numbers[late], strict=False))
        if falls or blanked(names[early]) != blanked(names[late]):
            raise ValueError(
                f"{names[early]} and {names[late]} do not look like one run, so their order is "
                "unclear. Pick one run with pattern=, or pass a list of paths in order."
            )
    return ordered, skipped


def _numbers(name: str) -> list[float]:
    """The numbers in a name, with 500k and 1.5M written out."""
    found = NUMBER.findall(name)
    return [float(plain or short) * MULTIPLES.get(unit.lower(), 1) for short, unit, plain in found]
