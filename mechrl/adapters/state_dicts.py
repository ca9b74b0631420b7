"""Filling the user's own module from a checkpoint, without running any code from the file."""

import copy
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mechrl.core.errors import UnknownNameError, require_memory

Weights: TypeAlias = dict[str, Any]

# torch.save does not compress, so its own archives never unpack to more than their size.
MAX_UNPACKED_BYTES = 500_000_000
NAMES_SHOWN = 4

# What pickle calls to rebuild the data that often lies beside weights.
DATA_BUILDERS = (
    *("numpy.dtype", "numpy.core.multiarray.", "numpy._core.multiarray.", "numpy.random."),
    *("pathlib.PosixPath", "pathlib.WindowsPath", "datetime."),
)
# Files from before torch 1.6 cannot be searched for the names that they use.
USUAL_EXTRAS = (
    *("argparse.Namespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
)


def fill(module: nn.Module, path: Path, key: str | int | None = None) -> None:
    """Load the one state dict in the file that fits `module` exactly, or leave `module` as it is.

    `key` says where to look: a dict key, a position in a tuple, a prefix of the names, or several
    of those joined by dots.
    """
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    own = module.state_dict()
    needed = {_uncompiled(name): value for name, value in own.items()}
    found = dict(_state_dicts(_read(path), "", set()))
    if not found:
        raise ValueError(
            f"{path} holds no state dict. If it is a whole pickled model, which cannot be loaded "
            "without running its code, save it again with torch.save(model.state_dict(), path)."
        )
    candidates = found if key is None else _under(str(key), found)
    weights = _only_fit({at: _bare(part, needed) for at, part in candidates.items()}, needed, path)
    before = {name: copy.deepcopy(value) for name, value in own.items() if not is_lazy(value)}
    try:
        module.load_state_dict({name: weights[_uncompiled(name)] for name in own})
    except RuntimeError as error:
        module.load_state_dict(before, strict=False)
        raise ValueError(f"The weights in {path} cannot be loaded: {error}") from error


class _Skipped:
    """Stands in for an object in a pickle, and keeps nothing of it."""

    def __new__(cls, *_: Any) -> "_Skipped":
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None:
        pass


class _CodeInCheckpointError(Exception):
    pass


def _stand_in(name: str) -> tuple[type, str]:
    """Pickle rebuilds a plain object without calling its class, so any other call is code."""

    def call(*_: Any) -> None:
        if not name.startswith(DATA_BUILDERS):
            raise _CodeInCheckpointError(name)

    return type("Skipped", (_Skipped,), {"__init__": call}), name


def _read(path: Path) -> Any:
    try:
        return load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except (MemoryError, PermissionError):
        raise
    except (_CodeInCheckpointError, pickle.UnpicklingError) as error:
        reason = f"a call to {error}" if isinstance(error, _CodeInCheckpointError) else "other data"
        raise ValueError(
            f"{path} is damaged, or holds {reason} that cannot be loaded without running code. If "
            "you trust it, load it with torch.load(weights_only=False) and use mechrl.wrap."
        ) from None  # torch's own message is a page long.
    except Exception as error:  # Where a file is cut decides which error a reader raises.
        raise ValueError(
            f"{path} is damaged, cut short, or not a state dict saved by torch.save or "
            "safetensors. Copy or save it again."
        ) from error


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"  # torch.load's own test
    if is_archive:
        _require_bounded(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else ()
    with torch.serialization.safe_globals([_stand_in(name) for name in names or USUAL_EXTRAS]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _require_bounded(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(MAX_UNPACKED_BYTES, path.stat().st_size):
        raise MemoryError(
            f"{path} unpacks to {unpacked / 1e6:,.0f} MB, and the limit for a compressed archive is "
            f"{MAX_UNPACKED_BYTES / 1e6:,.0f} MB. torch.save does not compress; use its own file."
        )
    require_memory(unpacked, f"Reading {path}", "Save the policy's state dict on its own.")


def _state_dicts(content: Any, at: str, opened: set[int]) -> Iterator[tuple[str, Weights]]:
    """Each mapping that holds tensors, with the keys that lead to it."""
    if not isinstance(content, Mapping | tuple | list):
        return
    items = content.items() if isinstance(content, Mapping) else enumerate(content)
    entries = {str(name): value for name, value in items}
    if isinstance(content, Mapping) and any(isinstance(x, Tensor) for x in entries.values()):
        yield at, {_uncompiled(name): value for name, value in entries.items()}
    if id(content) not in opened:  # A pickle may contain itself.
        opened.add(id(content))
        for name, value in entries.items():
            yield from _state_dicts(value, f"{at}.{name}".lstrip("."), opened)


def _under(key: str, found: Mapping[str, Weights]) -> dict[str, Weights]:
    chosen = {at: part for at, part in found.items() if f"{at}.".startswith(f"{key}.")}
    if chosen:
        return chosen
    flat = {f"{at}.{name}".lstrip("."): x for at in found for name, x in found[at].items()}
    part = {name.removeprefix(f"{key}."): flat[name] for name in flat if name.startswith(f"{key}.")}
    if not part:
        places = dict.fromkeys(at or name.partition(".")[0] for at in found for name in found[at])
        raise UnknownNameError("part of the checkpoint", key, places)
    return {key: part}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _bare(weights: Weights, needed: Weights) -> Weights:
    """The tensors and the module's extra state, without the prefix that DataParallel adds."""
    kept = {name: x for name, x in weights.items() if isinstance(x, Tensor) or name in needed}
    if kept.keys() != needed.keys() and all(name.startswith("module.") for name in kept):
        return {name.removeprefix("module."): value for name, value in kept.items()}
    return kept


def _only_fit(candidates: Mapping[str, Weights], needed: Weights, path: Path) -> Weights:
    faults = {at: _faults(weights, needed) for at, weights in candidates.items()}
    fitting = [at for at in candidates if not any(faults[at].values())]
    if len(fitting) == 1:
        return candidates[fitting[0]]
    if fitting:
        raise ValueError(
            f"{path} holds {len(fitting)} state dicts that fit the module. Choose one with "
            f"{' or '.join(f'key={at!r}' for at in fitting)}."
        )
    nearest = max(candidates, key=lambda at: len(candidates[at].keys() & needed.keys()))
    listed = [f"{kind}: {_some(names)}" for kind, names in faults[nearest].items() if names]
    raise ValueError(
        f"The weights in {path}{nearest and f' under {nearest!r}'} do not fit the module. "
        f"{'. '.join(listed)}. Build the module as it was in training, or pick a part of the file "
        "with key=."
    )


def _faults(weights: Weights, needed: Weights) -> dict[str, list[str]]:
    shapes = {
        name: (tuple(getattr(weights[name], "shape", ())), tuple(own.shape))
        for name, own in needed.items()
        if name in weights and isinstance(own, Tensor) and not is_lazy(own)
    }
    return {
        "Missing": [name for name in needed if name not in weights],
        "Unexpected": [name for name in weights if name not in needed],
        "Wrong shape": [f"{name} is {a}, not {b}" for name, (a, b) in shapes.items() if a != b],
    }


def _some(names: list[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return "; ".join(names[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
