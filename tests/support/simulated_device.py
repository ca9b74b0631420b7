"""A second device for machines without a GPU: it computes on the CPU, under CUDA's rules.

Mixing its tensors with CPU tensors, drawing on it from a CPU generator, and reading it into NumPy
all fail, as they do on a GPU. It says nothing of a GPU's kernels, rounding, memory or speed.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
COPIES = {
    aten.copy_,
    aten._to_copy,
    aten._copy_from,
    aten.to,
    aten._has_compatible_shallow_copy_type,
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_registrations = []


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(held.is_inference()):
            remote = cls._make_wrapper_subclass(
                cls, held.shape, dtype=held.dtype, device=f"{NAME}:0", **layout
            )
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held!r})"

    def __format__(self, spec):
        return format(self.held, spec)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert a {NAME} tensor to numpy. Use Tensor.cpu() first.")
        return self.held.numpy(force=True).copy()

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __deepcopy__(self, memo):
        twin = Remote(self.held.clone()).requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), twin)

    @property
    def data(self):
        return Remote(self.held)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **(kwargs or {}))


def run(op, *args, **kwargs):
    refuse_mixing(op, args, kwargs)
    stays = torch.device(kwargs.get("device") or NAME).type == NAME
    given = {id(on_cpu(x)): x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
    result = op(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
    if op._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda x: updated(given.get(id(x)), x), result)
    return tree_map_only(torch.Tensor, Remote, result) if stays else result


def updated(argument, held):
    """The argument that an operation wrote into, with the shape that it has now."""
    if argument is None:
        return Remote(held)
    layout = (held.shape, held.stride(), held.storage_offset())
    if (argument.shape, argument.stride(), argument.storage_offset()) != layout:
        torch.Tensor.data.__set__(argument, Remote(held))
    return argument


def on_cpu(x):
    if isinstance(x, Remote):
        return x.held
    return torch.device("cpu") if isinstance(x, torch.device) else x


def refuse_mixing(op, args, kwargs):
    if op.overloadpacket in COPIES:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} draws on the device from a CPU generator.")
    # A device's tensor may be indexed from the CPU, and a CPU scalar may be read but not written.
    operands = (args[0], args[2:]) if op.overloadpacket in INDEXING else (args, kwargs)
    local = [x for x in tree_leaves(operands) if torch.is_tensor(x) and x.is_cpu]
    if any(x.ndim or (op._schema.is_mutable and x is args[0]) for x in local):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")


def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    inputs = (from_input if input_bias is None else from_input + input_bias).chunk(3, 1)
    states = (from_state if state_bias is None else from_state + state_bias).chunk(3, 1)
    reset, update = ((inputs[gate] + states[gate]).sigmoid() for gate in range(2))
    return torch.lerp((inputs[2] + reset * states[2]).tanh(), state, update), state.new_empty(0)


def lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state + (0 if input_bias is None else input_bias + state_bias)
    write, forget, candidate, read = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def copy(source, destination, non_blocking=False):
    on_cpu(destination).copy_(on_cpu(source))
    return destination


def install():
    """Register the device with torch, for the rest of the process."""
    _setup_privateuseone_for_python_backend(NAME)
    device_module = getattr(torch, NAME)  # It draws from the CPU's generator.
    device_module.get_rng_state = lambda device: torch.get_rng_state()
    device_module.set_rng_state = lambda state, device: torch.set_rng_state(state)
    device_module.synchronize = lambda device=None: None
    kernels = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        kernels.impl(factory, lambda *a, op=factory, **k: run(op, *a, **k), "PrivateUse1")
    kernels.impl("_copy_from", copy, "PrivateUse1")
    # Torch expects any accelerator to bring these two kernels.
    kernels.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    _registrations.append(kernels)
