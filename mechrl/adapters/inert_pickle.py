"""Reading a pickle as data: nothing that it names is imported or called."""

import io
import pickle
import pickletools
from typing import Any, ClassVar

import numpy as np


class Inert:
    """Stands in for a class or function that a pickle names, and keeps what it was given."""

    path: ClassVar[str] = ""
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.items, self.state = args, {}, None
        return self

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Any) -> None:
        self.items.update(enumerate(values, len(self.items)))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"path": f"{module}.{name}"})


def loads(pickled: bytes) -> Any:
    """Plain data and NumPy numbers as themselves, and everything else as an `Inert`."""
    try:
        # The unpickler allocates whatever length or memo index it is told; this pass checks them.
        for opcode, argument, _ in pickletools.genops(pickled):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(pickled):
                raise ValueError(f"memo index {argument} is out of range")
        return _decode(_Unpickler(io.BytesIO(pickled)).load(), {})
    except Exception as error:  # Damaged input can raise almost any error in pickle.
        raise ValueError(f"not a readable pickle ({error})") from error


def name_of(value: Any) -> str:
    """The dotted name that an `Inert`, or its class, stands for."""
    path = getattr(value, "path", type(value).__name__)
    if path.endswith("._make_skeleton_class"):  # cloudpickle stores a script's own class by value.
        return f"__main__.{value.args[1]}"
    return name_of(value.args[0]) if path.endswith("._class_setstate") else path


def _decode(value: Any, seen: dict[int, Any]) -> Any:
    if id(value) not in seen:
        seen[id(value)] = (value, value)  # Ends a cycle, and keeps the id from being reused.
        seen[id(value)] = (value, _decode_new(value, seen))
    return seen[id(value)][1]


def _decode_new(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _decode(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_decode(item, seen) for item in value)
    if not isinstance(value, Inert):
        return value
    if value.path == "collections.OrderedDict":
        return _decode(value.items, seen)
    if value.path.startswith("numpy."):
        return _numbers(value)
    value.state = _decode(value.state, seen)
    return value


def _numbers(value: Inert) -> Any:
    """The array or scalar that NumPy would build, as a view of the bytes that are there."""
    axes = None
    order: Any
    match value.path.rpartition(".")[2]:
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = value.state
            order = "F" if is_fortran else "C"
        case "_frombuffer":
            data, dtype, shape, order, axes = (*value.args, None)[:5]
        case "scalar":
            (dtype, data), shape, order = value.args, (), "C"
        case _:
            return value
    dtype = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    if dtype.kind not in "biuf":
        return value
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
    if value.path.endswith("scalar"):
        return array.item()
    return array if axes is None else array.transpose(axes)
