"""mechrl's own files: safetensors with a versioned JSON header, written atomically."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

FORMAT_VERSION = 1

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once the block has ended without an error."""
    path = Path(path).resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix.lower()}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def require_readable(version: Any, newest: int, path: PathLike) -> None:
    if not isinstance(version, int) or version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this mechrl reads up to {newest}. "
            "Upgrade mechrl."
        )


@dataclass(frozen=True, eq=False)
class Stored:
    """A dataclass of tensors and plain data that saves to one file and loads without running code."""

    _kinds: ClassVar[dict[str, type["Stored"]]] = {}

    def __init_subclass__(cls) -> None:
        Stored._kinds[cls.__name__] = cls

    def save(self, path: PathLike) -> None:
        tensors: dict[str, Tensor] = {}
        header = {"format_version": FORMAT_VERSION, "content": _encode(self, tensors)}
        with replacing(path) as temporary:
            temporary.write_bytes(save(tensors, metadata={"mechrl": json.dumps(header)}))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})["mechrl"])
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or was not saved by mechrl: {error}") from error
        require_readable(header["format_version"], FORMAT_VERSION, path)
        loaded = _decode(header["content"], tensors)
        if not isinstance(loaded, cls):
            raise ValueError(f"{path} holds a {type(loaded).__name__}, not a {cls.__name__}.")
        return loaded


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Each container is tagged with its type, and tensors are moved out."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, Stored):
        content = {field.name: getattr(value, field.name) for field in fields(value)}
        return {type(value).__name__: _encode(content, tensors)}
    if isinstance(value, Mapping):
        return {"dict": {key: _encode(item, tensors) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_encode(item, tensors) for item in value]}
    return value.item() if isinstance(value, np.generic) else value


def _decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decode(item, tensors) for key, item in content.items()}
    if kind in ("tuple", "list"):
        items = [_decode(item, tensors) for item in content]
        return tuple(items) if kind == "tuple" else items
    return Stored._kinds[kind](**_decode(content, tensors))
