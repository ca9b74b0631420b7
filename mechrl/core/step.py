"""Calling a user's module as a pure step, and leaving it as it was."""

import sys
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.stateless import _reparametrize_module

from mechrl.core import tree
from mechrl.core.output import Output, read_output
from mechrl.core.tap import Tap
from mechrl.core.tree import Tree

# A step borrows the module's flags and some of torch's global ones, so steps take turns.
_ONE_STEP_AT_A_TIME = threading.RLock()
_TRACKING = ContextVar("tracking gradients", default=False)
_AS_IS = nullcontext()
WEIGHTS_SAMPLED = 4096
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Step:
    """One way of calling a module: `call(obs)`, or `call(obs, state)` where there is state.

    `state_axis` is where the module wants the batch in its state. `weights`, if given, stand in for
    the module's own during the call.
    """

    module: nn.Module
    call: Callable[..., Any]
    outputs: Sequence[str | None] | None = None
    state_axis: int = 0
    draws_random_numbers: bool = True
    weights: Mapping[str, Tensor] | None = None

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Each name that a module is registered under, to the first of them."""
        first: dict[nn.Module, str] = {}
        return {
            _public_name(name): first.setdefault(module, _public_name(name))
            for name, module in self._registered(remove_duplicate=False)
        }

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The submodules whose outputs can be sites."""
        return {_public_name(name): module for name, module in self._registered(True)}

    @cached_property
    def _all_modules(self) -> list[nn.Module]:
        return list(self.module.modules())

    def _registered(self, remove_duplicate: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, module in self.module.named_modules(remove_duplicate=remove_duplicate):
            # torch.compile's wrapper and the module inside it are one site.
            if _public_name(name) and "_orig_mod" not in module._modules:
                yield name, module

    @property
    def device(self) -> torch.device:
        for module in self._all_modules:  # Quicker than `parameters()`, which builds names.
            for parameter in module._parameters.values():
                if parameter is not None:
                    return parameter.device
        return next((buffer.device for buffer in self.module.buffers()), CPU)

    def copy_of_weights(self) -> dict[str, Tensor]:
        """The parameters and buffers that the step runs on."""
        own = dict(chain(self.module.named_parameters(), self.module.named_buffers()))
        return {name: x.detach().clone() for name, x in (own | dict(self.weights or {})).items()}

    def fingerprint(self) -> str:
        """A checksum of a sample of each weight, which tells one checkpoint from another."""
        checksum = 0
        for name, weight in self.module.named_parameters():
            flat = (self.weights or {}).get(name, weight).detach().flatten()
            sample = flat[:: len(flat) // WEIGHTS_SAMPLED + 1].float().cpu().contiguous()
            checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def run(
        self,
        obs: Tree,
        state: Tree,
        tap: Tap | None = None,
        modules: Collection[str] = (),
        operations: Collection[str] = (),
    ) -> Output:
        """One forward pass, with `tap` attached to the given modules and scopes."""

        def enter(name: str, leaf: Tensor) -> Tensor:
            # The clone protects the caller from a network that scales its input in place.
            return leaf.clone() if tap is None else tap.offer(name, leaf.clone(), "input")

        inputs = tree.leaves(obs) + tree.leaves(state)
        needs_grad = _TRACKING.get() or any(leaf.requires_grad for leaf in inputs)
        with self.borrowed(needs_grad and torch.is_grad_enabled()):
            arguments = [tree.map_named(enter, "obs", obs)]
            if state is not None:
                arguments.append(_move(tree.map_named(enter, "state", state), 0, self.state_axis))
            with _AS_IS if tap is None else tap.attached(modules, operations):
                returned = self.call(*arguments)
            output = read_output(returned, self.outputs)
            if self.state_axis == 0:
                return output
            return output.with_parts(state=_move(output.state, self.state_axis, 0))

    @contextmanager
    def borrowed(self, grad: bool) -> Iterator[None]:
        with (
            _ONE_STEP_AT_A_TIME,
            # Compiled code ignores hooks added after its first call.
            torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else _AS_IS,
            forked_random_state(self.device) if self.draws_random_numbers else _AS_IS,
            _AS_IS if self.weights is None else swapped_weights(self.module, self.weights),
            # Inference mode's tensors refuse later edits and gradients.
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IS,
        ):
            training = [module for module in self._all_modules if module.training]
            fast_path = torch.backends.mha.get_fastpath_enabled()
            before = (fast_path, Distribution._validate_args, torch.is_grad_enabled())
            try:
                # The fast path skips hooks and treats padding differently from the path with them.
                # Validation branches on the data, and a NaN is reported later with its step.
                _set_flags(training, False, fast_path=False, validate=False, grad=grad)
                yield
            finally:
                _set_flags(training, True, *before)


def _set_flags(
    modules: Sequence[nn.Module], training: bool, fast_path: bool, validate: bool, grad: bool
) -> None:
    for module in modules:
        if "training" in vars(module):  # nn.Module's own __setattr__ is slow.
            vars(module)["training"] = training
        else:
            module.training = training
    torch.backends.mha.set_fastpath_enabled(fast_path)
    Distribution.set_default_validate_args(validate)
    torch.set_grad_enabled(grad)


@contextmanager
def tracking_gradients() -> Iterator[None]:
    """Within this, agents track gradients even if no input requires them, as an edit's may."""
    token = _TRACKING.set(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        _TRACKING.reset(token)


@contextmanager
def forked_random_state(device: torch.device = CPU, seed: int | None = None) -> Iterator[None]:
    """Puts the global random state of the CPU and of `device` back afterwards.

    `seed` seeds those two alone, where `torch.manual_seed` would also seed every other GPU.
    """
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
        yield


def swapped_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> Any:
    """A context in which `module` computes with `weights`. It is what functional_call uses."""
    # Unstacked, a module that is registered under two names would be left with the stand-ins.
    return _reparametrize_module(module, dict(weights), tie_weights=True, stack_weights=True)


def _public_name(name: str) -> str:
    name = ".".join(part for part in name.split(".") if part != "_orig_mod")
    return f"net.{name}" if name.split(".")[0] in ("obs", "state") else name


def _move(state: Tree, source: int, destination: int) -> Tree:
    if source == destination:
        return state
    return tree.map_leaves(lambda leaf: leaf.movedim(source, destination).contiguous(), state)
