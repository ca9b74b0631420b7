"""What the scores of a saliency map share: getting the map, and putting its locations in order."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mechrl.core import targets, tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.core.intervals import Estimate, grouped_mean
from mechrl.core.layout import as_planes, part_named
from mechrl.core.tree import Tree
from mechrl.saliency.boxes import Boxes
from mechrl.saliency.masking import Masker
from mechrl.saliency.methods import METHODS
from mechrl.saliency.question import Question, as_float
from mechrl.saliency.result import Saliency

# A name in METHODS, or `method(agent, obs)` giving a Saliency or maps of shape [batch, y, x].
Method: TypeAlias = str | Callable[..., Any]
Maps: TypeAlias = Float[Tensor, "batch y x"]


def edges(agent: Agent, obs: Any, *, state: Tree = None) -> Saliency:
    """A control that ignores the agent: a Sobel edge detector, or a vector's entries by size."""
    masker = Masker(Question(agent, obs, state, targets.chosen_action))
    masker.question.value = torch.zeros(len(masker.leaf))
    planes = as_planes(as_float(masker.leaf), masker.axes)
    maps = (
        planes[:, 0].abs() if masker.axes is None else torch.cat([*map(_sobel, planes.split(16))])
    )
    return masker.result("edges", maps, target="nothing", baseline=None)


def _sobel(planes: Float[Tensor, "batch plane y x"]) -> Maps:
    padded = functional.pad(planes, [1] * 4, mode="replicate")

    def slope_down(x: Tensor) -> Tensor:
        rise = x[:, :, 2:] - x[:, :, :-2]
        return (rise[..., 2:] + rise[..., :-2]).add_(rise[..., 1:-1], alpha=2).square_()

    return slope_down(padded).add_(slope_down(padded.mT).mT).sum(1).sqrt()


def method_name(method: Method) -> str:
    if isinstance(method, str):
        return method
    return getattr(getattr(method, "func", method), "__name__", "method").strip("<>")


def resolved(method: Method) -> Callable[..., Any]:
    known = {**METHODS, "edges": edges}
    if isinstance(method, str):
        if method not in known:
            raise UnknownNameError("saliency method", method, known, "A function works too.")
        return known[method]
    if not callable(method):
        raise TypeError(f"A method is a name or a function of (agent, obs), but got {method!r}.")
    return method


def run_method(method: Method, agent: Agent, obs: Any, boxes: Boxes | None = None) -> Any:
    """A method that works by object gets `boxes`, unless it was given its own."""
    options = {"objects": boxes} if boxes and wants_boxes(method) else {}
    return resolved(method)(agent, obs, **options)


def explain(method: Method, agent: Agent, obs: Any, boxes: Boxes | None = None) -> Maps:
    """A method's maps of the observation's largest part, to which masks and boxes refer."""
    found = run_method(method, agent, obs, boxes)
    maps = maps_of(found)
    if isinstance(found, Saliency):
        largest = part_named(None, tree.named_leaves("obs", found.obs))
        if largest not in found.parts:
            raise NotApplicableError(
                f"{method_name(method)} explains {found.part()}, and this scores maps of the largest "
                f"part, {largest}. For another part, use deletion and insertion."
            )
    return maps


def wants_boxes(method: Method) -> bool:
    objects = inspect.signature(resolved(method)).parameters.get("objects")
    return objects is not None and objects.default is None


def maps_of(saliency: Saliency | Any) -> Maps:
    """Maps in which more means more important. A gradient's sign says no such thing."""
    if isinstance(saliency, Saliency):
        if saliency.settings.get("site"):
            raise ValueError(f"Only a map of the observation has a score, not {saliency.part()!r}.")
        maps = saliency.maps()
        return maps.abs() if saliency.settings.get("channels") == "length" else maps
    maps = as_float(as_tensor(saliency).detach().cpu())
    if maps.ndim not in (2, 3) or not maps.sum().isfinite():
        raise ValueError(
            "Expected a Saliency, or finite maps of shape (batch, y, x) or (batch, entries), but got "
            f"shape {tuple(maps.shape)} with the sum {float(maps.sum())}."
        )
    return maps if maps.ndim == 3 else maps[:, None]


def masker_for(question: Question, maps: Maps, fill: Any, saliency: Any = None) -> Masker:
    """The default fill is the perturbation methods' own, but for vectors it is their mean."""
    place = (saliency.part(), saliency.axes()) if isinstance(saliency, Saliency) else (None, None)
    masker = Masker(question, place[0], 0.0, place[1])
    if maps.shape != (len(question), *masker.size):
        raise ValueError(
            f"These observations need maps of shape {(len(question), *masker.size)}, but got "
            f"{tuple(maps.shape)}. Pass the rows that the maps were made for."
        )
    if isinstance(saliency, Saliency):
        explained = tree.named_leaves("obs", saliency.obs)[masker.name]
        if not torch.equal(explained, masker.leaf.cpu()):
            raise ValueError(
                "These maps explain other observations. Pass the rows that they are of."
            )
    if fill is None and masker.axes is None and not masker.is_codes:
        fill = "mean"
    return Masker(question, place[0], fill, place[1])


def order_keys(maps: Maps, rng: np.random.Generator) -> Int[np.ndarray, "batch location"]:
    """Keys that sort locations from the most salient to the least, and ties at random.

    A key is a float's bits above random ones, since whole numbers sort several times as fast.
    """
    bits = (0.0 - maps.float().flatten(1)).numpy().view(np.int32).astype(np.int64)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered << 32) | rng.integers(2**32, size=bits.shape, dtype=np.uint32)


def episodes_of(obs: Any, rows: int) -> Int[Tensor, " batch"]:
    """Bare observations have none, so each counts as an episode of its own."""
    episode = getattr(obs, "episode", None)
    return torch.arange(rows) if episode is None else episode.cpu()


def by_episode(values: Float[Tensor, " batch"], episode: Int[Tensor, " batch"]) -> Estimate:
    """The mean and its interval, over the rows that have a value."""
    kept = ~values.isnan()
    if not kept.any():
        return Estimate(*[torch.nan] * 3)
    return Estimate(*map(float, grouped_mean(values[kept], episode[kept])))


def with_interval(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
