"""Finding a network's sites, by watching it run at two batch sizes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.inputs import Inputs
from mechrl.core.lens import PER_HEAD_HOOKS, with_lens_names
from mechrl.core.sites import Place, SiteInfo, Sites
from mechrl.core.step import Step
from mechrl.core.tap import ACTIVATIONS, Tap

RECURRENT_KINDS = frozenset({"RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"})
CHANNELS_FIRST_KINDS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "MaxPool", "AvgPool")
CHANNELS_LAST_KINDS = ("Linear", "LayerNorm", "RMSNorm", "Embedding", "Multihead", "GRU", "LSTM")
_ACTIVATION_KINDS = frozenset(name.replace("_", "") for name in ACTIVATIONS)


class Firing(NamedTuple):
    tensor: Tensor
    kind: str
    module: str | None


def survey(step: Step, example: Inputs, batched: bool) -> Sites:
    """List what fires in `step`. The axis that grows with the batch is the batch axis."""
    sizes = (2, 3) if batched else (1, 1)
    small, large = (_watch(step, example, size) for size in sizes)
    calls = Counter(place.name for place in large)
    if calls != Counter(place.name for place in small):
        raise ValueError("The network runs different layers at different batch sizes.")
    infos: list[SiteInfo] = []
    for place, (tensor, kind, module) in large.items():
        layout = _layout(small[place].tensor, tensor, sizes[1]) if batched else _single_row(tensor)
        if layout is not None:
            outer, shape = layout
            name = place.name if calls[place.name] == 1 else f"{place.name}@{place.call}"
            infos.append(SiteInfo(name, place, shape, kind, module, calls[place.name], outer))
    silent = step.modules.keys() - {info.module for info in infos}
    infos, aliases = with_lens_names(step, infos, {at: each.tensor for at, each in large.items()})
    for position, info in enumerate(infos):
        infos[position] = replace(info, channel_axis=_channel_axis(info, infos[:position]))
    return Sites(infos, _layers(infos), aliases, silent)


def _watch(step: Step, example: Inputs, size: int) -> dict[Place, Firing]:
    firings = {}

    def note(place: Place, tensor: Tensor, kind: str, module: str | None) -> Tensor:
        firings[place] = Firing(tensor.detach().clone(), kind, module)
        return tensor

    obs, state = tree.take((example.obs, example.state), [0] * size)
    step.run(obs, state, Tap(step.modules, note), step.modules, {"", *step.modules})
    return firings


def _layout(small: Tensor, large: Tensor, batch: int) -> tuple[int, torch.Size] | None:
    """The entries ahead of the batch axis and a row's shape; None where there is no batch axis."""
    grown = [
        axis for axis, (a, b) in enumerate(zip(small.shape, large.shape, strict=False)) if a != b
    ]
    if len(grown) != 1 or small.ndim != large.ndim or large.shape[grown[0]] % batch:
        return None
    axis = grown[0]
    before, after, folded = large.shape[:axis], large.shape[axis + 1 :], large.shape[axis] // batch
    shape = torch.Size([*before, *[folded] * (folded > 1), *after])
    # An axis of batch * tokens can be folded either way round. The rows here are all equal, which
    # shows only under the right reading.
    for outer in (before.numel(), before.numel() * folded):
        rows = large.reshape(outer, batch, -1).double()
        if folded == 1 or torch.allclose(rows[:, :1], rows, rtol=1e-4, atol=1e-5, equal_nan=True):
            return outer, shape
    return None


def _single_row(tensor: Tensor) -> tuple[int, torch.Size]:
    return 1, tensor.shape[1:] if tensor.shape[:1] == (1,) else tensor.shape


def _channel_axis(info: SiteInfo, earlier: Sequence[SiteInfo]) -> int:
    """The axis of a row that holds features, as against positions or tokens; heads in attention."""
    last = max(len(info.shape) - 1, 0)
    name = info.name.partition("@")[0]
    if info.kind.startswith(CHANNELS_FIRST_KINDS):
        # A 2-D layer that is run on every step of a window has the steps ahead of its channels.
        return int(info.kind.endswith("2d") and len(info.shape) == 4)
    if name.endswith(("pattern", "scores")):
        return 0
    if name.endswith((".z", *PER_HEAD_HOOKS)):
        return min(1, last)
    if info.kind.startswith(CHANNELS_LAST_KINDS):
        return last
    if info.kind == "input":  # A window holds several steps of an observation.
        steps_of = [x for x in earlier if x.name.startswith("obs") and x.shape == info.shape[1:]]
        if name.startswith("state") and steps_of and len(info.shape) > 1:
            return steps_of[0].channel_axis + 1
    same_shape = [other.channel_axis for other in earlier if other.shape == info.shape]
    return same_shape[-1] if same_shape else (0 if len(info.shape) == 3 else last)


def _layers(infos: Sequence[SiteInfo]) -> list[str]:
    """The hidden layers' outputs: the residual stream, or else activations and recurrent layers."""
    hidden = [info for info in infos if info.kind != "input" and info.shape.numel() > 1]
    choices = (
        [info for info in hidden if info.name.endswith("hook_resid_post")],
        [info for info in hidden if _ends_a_layer(info.kind)],
        [info for info in hidden if info.module is not None],
    )
    return [info.name for info in next(filter(None, choices), [])]


def _ends_a_layer(kind: str) -> bool:
    is_activation = kind.replace("_", "").lower() in _ACTIVATION_KINDS
    return is_activation or kind in RECURRENT_KINDS or kind == "TransformerEncoderLayer"
