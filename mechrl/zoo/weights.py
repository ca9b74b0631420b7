"""Filling a bundled network with its trained weights."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file
from torch import nn

from mechrl.core.step import forked_random_state

Net = TypeVar("Net", bound=nn.Module)


def trained(architecture: Callable[[], Net], name: str) -> Net:
    """The network with the weights of `name`, a path in the zoo such as "memory/gru"."""
    with forked_random_state():
        network = architecture()
    network.load_state_dict(load_file(Path(__file__).parent / f"{name}.safetensors"))
    return network.eval()
