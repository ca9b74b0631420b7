"""State that a snapshot cannot hold: the closures, globals and class attributes of a user's code.

It is not copied, since other code may share it. Its checksums tell whether it has changed.
"""

import dis
import io
import pickle
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import torch

from mechrl.rollouts.replayable import checksum

Outside: TypeAlias = list[tuple[str, int]]

NEVER_COPIED = (FunctionType, ModuleType, type, gym.Space, torch.nn.Module)
NOT_IN_PLAY = ("__init__", "render", "close")
# In bytes. A larger array is taken for a table that is only read.
LARGEST_WATCHED = 1_000_000


def outside_state(layers: Sequence[Any], shared: Sequence[Any]) -> Outside:
    """A checksum for each variable outside the layers' attributes that their code can reach."""
    walk = _Walk(layers, [*map(type, layers), *shared])
    return [(name, walk.digest(value)) for name, value in walk.variables()]


@cache
def _is_users(module: str | None) -> bool:
    """Installed libraries keep caches in their globals, so only a rehearsal can judge them."""
    if module is None or module.partition(".")[0] in {"mechrl", *sys.stdlib_module_names}:
        return False
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return not path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))


@cache
def _names_in(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that some code uses, and all of its names."""
    uses = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    names = set(code.co_names)
    for inner in (_names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        uses, names = uses + inner[0], names | inner[1]
    return list(dict.fromkeys(uses)), names


class _Walk:
    """Goes from code to the values that it uses, and from those to the code that they hold."""

    def __init__(self, layers: Sequence[Any], code: Sequence[Any]) -> None:
        self._layers, self._waiting = layers, list(code)
        self._places = {id(layer): place for place, layer in enumerate(layers)}
        self._seen: set[int] = set()
        self._names: set[str] = set()
        self._of_classes: list[tuple[type, str, Any]] = []

    def variables(self) -> Iterator[tuple[str, Any]]:
        for layer in self._layers:
            for name, value in sorted(vars(layer).items()):
                if isinstance(value, FunctionType) and name not in NOT_IN_PLAY:
                    yield f"{type(layer).__name__}.{name}", value
        while self._waiting or self._of_classes:
            if not self._waiting:
                yield from self._in_classes()
            elif id(code := self._waiting.pop()) not in self._seen:
                self._seen.add(id(code))
                if isinstance(code, FunctionType):
                    yield from self._in_function(code)
                elif isinstance(code, type):
                    self._note_class(code)

    def _in_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, held = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                held[name] = cell.cell_contents
        if not _is_users(function.__globals__.get("__name__")):
            self._waiting += [x for x in held.values() if isinstance(x, FunctionType)]
            return
        uses, names = _names_in(code)
        self._names |= names
        held |= {name: function.__globals__.get(name) for name in uses}
        held["a default argument"] = (function.__defaults__, function.__kwdefaults__)
        for name, value in held.items():
            yield f"{name} in {function.__qualname__}", value

    def _note_class(self, kind: type) -> None:
        self._waiting += kind.__bases__
        for name, value in vars(kind).items() if _is_users(kind.__module__) else ():
            method = value.fget if isinstance(value, property) else value
            method = value.__func__ if isinstance(value, staticmethod | classmethod) else method
            if not isinstance(method, FunctionType):
                self._of_classes.append((kind, name, value))
            elif name not in NOT_IN_PLAY:
                self._waiting.append(method)

    def _in_classes(self) -> Iterator[tuple[str, Any]]:
        """Only the attributes that are used in play, so that a count of instances is not."""
        found, self._of_classes = self._of_classes, []
        for kind, name, value in found:
            if isinstance(value, MemberDescriptorType):
                value = [getattr(x, name, None) for x in self._layers if isinstance(x, kind)]
            if name in self._names and not name.startswith("__"):
                yield f"{kind.__name__}.{name}", value

    def digest(self, value: Any) -> int:
        file = io.BytesIO()
        writer = _Digester(file, self)
        try:
            writer.dump(value)
        except Exception:  # A file or a lock, say, of which nothing can be told.
            return 0
        return zlib.crc32(file.getvalue())

    def stand_in(self, value: Any) -> int | str | None:
        """What counts of a value that is not to be read through. None if all of it counts."""
        if id(value) in self._places:
            return self._places[id(value)]
        if isinstance(value, FunctionType | type):
            self._waiting.append(value)
            return f"{value.__qualname__} {getattr(getattr(value, '__code__', 0), 'co_code', '')}"
        if isinstance(value, np.ndarray | torch.Tensor):
            if value.nbytes > LARGEST_WATCHED:
                return str(value.shape)
            return checksum(value.numpy(force=True)) if torch.is_tensor(value) else None
        is_opaque = isinstance(value, NEVER_COPIED) or type(value).__module__.startswith("mechrl.")
        return type(value).__name__ if is_opaque else None


class _Digester(pickle.Pickler):
    def __init__(self, file: io.BytesIO, walk: _Walk) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._walk, self.fast = walk, True

    def persistent_id(self, value: Any) -> int | str | None:
        return self._walk.stand_in(value)
