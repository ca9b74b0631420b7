"""Class activation maps: a weighted sum of a convolutional layer's channels."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.layout import Axes
from mechrl.core.targets import Target, sites_read_by
from mechrl.core.tree import Tree
from mechrl.engine.masks import Enlarged
from mechrl.saliency.fields import Field, Grid, fields_of, laying
from mechrl.saliency.filters import filtered
from mechrl.saliency.gradients import is_connected, real_gradients
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question
from mechrl.saliency.result import Saliency


def grad_cam(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    signed: bool = False,
    stretch: bool = False,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """Each channel times its mean gradient (Selvaraju et al. 2017).

    It assumes that a channel means the same everywhere. A policy that flattens its last map, as most
    Atari networks do, may read the same channel as "up" in one place and "down" in another.

    `site` is a feature map, by default the last between the picture and the target. `signed` keeps
    the negative part too. Each cell is drawn at the centre of its receptive field, unless `stretch`
    stretches the map over the picture, as the paper does. `part` and `axes` are as in `occlusion`.
    """
    layer = _Layer(Masker(Question(agent, obs, state, target), part, 0, axes), site, stretch)
    return layer.result("grad_cam", layer.gradients.mean((2, 3)), signed=signed, baseline=None)


def grad_cam_plus_plus(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    stretch: bool = False,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """Grad-CAM with weights from the positive gradients alone (Chattopadhay et al. 2018).

    This is the paper's closed form for the exponential of the target, without that factor. The
    options and the blind spot are `grad_cam`'s.
    """
    layer = _Layer(Masker(Question(agent, obs, state, target), part, 0, axes), site, stretch)
    rising = layer.gradients.relu()
    divisor = 2 + layer.maps.sum((2, 3), keepdim=True) * rising
    weights = torch.where(divisor != 0, rising / divisor, 0).sum((2, 3))
    return layer.result("grad_cam_plus_plus", weights, baseline=None)


def score_cam(
    agent: Agent,
    obs: Any,
    *,
    target: Target = targets.chosen_action,
    state: Tree = None,
    site: str | None = None,
    fill: Any = None,
    signed: bool = False,
    stretch: bool = False,
    part: str | None = None,
    axes: Axes | None = None,
) -> Saliency:
    """Each channel times the target's gain from showing only what it lights up (Wang et al. 2020).

    The gain is over the fill alone. It needs no gradient. The gains are not put through a softmax,
    which would make them all alike for a target on a small scale, such as a value. It is as coarse as
    the layer. `fill` is as in `occlusion`, and the other options are `grad_cam`'s.
    """
    masker = Masker(Question(agent, obs, state, target), part, fill, axes)
    masker.require_picture("Score-CAM")
    layer = _Layer(masker, site, stretch, gradients=False)
    low, high = (ends(layer.maps, (2, 3), keepdim=True) for ends in (torch.amin, torch.amax))
    shown = torch.where(high > low, (layer.maps - low) / (high - low), 0)
    hidden = torch.cat([1 - shown, torch.ones_like(shown[:, :1])], dim=1)
    effects = masker.effects(Enlarged(hidden, layer.down.to(hidden), layer.across.to(hidden)))
    gains = effects[:, :-1] - effects[:, -1:]
    return layer.result("score_cam", gains, signed=signed, baseline=masker.fill_name)


class _Layer:
    """A feature map on the real observations, and the matrices that lay it over the picture."""

    def __init__(
        self, masker: Masker, site: str | None, stretch: bool, gradients: bool = True
    ) -> None:
        self.masker, (self.site, field) = masker, _feature_map(masker, site)
        centres = None if stretch else field.centres
        self.is_stretched, self.is_swapped = centres is None, bool(centres and centres[2])
        if gradients:
            both = real_gradients(masker.question, self.site)
            self.maps, self.gradients = (self._upright(each[self.site]) for each in both)
        else:
            self.maps = self._upright(masker.question.activations(self.site))
        sizes = list(zip(masker.size, self.maps.shape[2:], strict=True))
        grids = [Grid((pixels / cells - 1) / 2, pixels / cells) for pixels, cells in sizes]
        if centres is not None:
            grids = [centres[1], centres[0]] if self.is_swapped else [centres[0], centres[1]]
        self.down, self.across = (
            laying(grid, *size) for size, grid in zip(sizes, grids, strict=True)
        )

    def result(
        self,
        method: str,
        weights: Float[Tensor, "batch channel"],
        signed: bool = False,
        **more: Any,
    ) -> Saliency:
        coarse = torch.einsum("bc,bcyx->byx", weights.to(self.maps), self.maps)
        maps = filtered(coarse if signed else coarse.relu(), self.down, self.across)
        return self.masker.result(method, maps, layer=self.site, stretch=self.is_stretched, **more)

    def _upright(self, maps: Tensor) -> Tensor:
        return maps.mT if self.is_swapped else maps


def _feature_map(masker: Masker, site: str | None) -> tuple[str, Field]:
    question = masker.question
    fields = fields_of(masker, _candidates(masker, site))
    if not fields:
        raise NotApplicableError(
            f"{repr(site) if site else 'Each feature map'} is computed without {masker.name}. Name "
            "the picture that the network convolves with part=, or use occlusion."
        )
    *_, last = fields
    if sites_read_by(question.target) or sum(field.is_end for field in fields.values()) > 1:
        # The last map may be a critic's own, or come after the unit that is the target.
        blanks = {name: torch.zeros(1, *question.agent.sites[name]) for name in reversed(fields)}
        device = question.agent.device
        last = next((n for n, x in blanks.items() if is_connected(question, n, x.to(device))), last)
    return last, fields[last]


def _candidates(masker: Masker, site: str | None) -> list[str]:
    sites = masker.question.agent.sites
    infos = [sites.info(name) for name in sites]
    maps = [x for x in infos if len(x.shape) == 3 and x.kind != "input" and max(x.shape[1:]) > 1]
    if masker.axes is None:
        raise NotApplicableError(
            f"Class activation maps need a picture, and {masker.name} is a vector. Use occlusion."
        )
    if site is not None:
        if sites.info(site) not in maps:
            raise NotApplicableError(
                f"{site!r} has shape {tuple(sites[site])}, and a feature map has channels, a height "
                "and a width."
            )
        return [sites.info(site).name]
    widths = {info.shape[0] for info in maps if info.kind == "Conv2d"}
    names = [
        x.name for x in maps if x.shape[0] in widths and not x.name.endswith(("pattern", "scores"))
    ]
    if not names:
        raise NotApplicableError(
            "Class activation maps need a Conv2d layer over the present observation, and this agent "
            "has none. Name a feature map with site=, or use occlusion."
        )
    return names
