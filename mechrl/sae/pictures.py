"""Observations as small pictures, with the part that one position of a site can see."""

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.engine.blocks import row_blocks
from mechrl.engine.gradients import value_and_gradient
from mechrl.probes.exemplars import Leaf
from mechrl.sae.layout import SiteLayout

OUTLINE = (230, 159, 0)
TRAIL = 0.45
# A closed ReLU hides a pixel from one input's gradient, but hardly from all of these.
NOISY_INPUTS = 2


def drawn(obs: Float[Tensor, "state *picture"], leaf: Leaf) -> UInt8[Tensor, "state y x 3"]:
    """Three channels are colours. Any others are taken for stacked frames, the last over a trail."""
    low, high = leaf.low.min(), leaf.high.max()
    planes, usual = (
        _planes((x.float() - low) / (float(high - low) or 1.0), leaf)
        for x in (obs, leaf.mean[None])
    )
    if planes.shape[1] != 3:
        weights = torch.tensor([TRAIL] * (planes.shape[1] - 1) + [1.0]).view(-1, 1, 1)
        unusual = (planes - usual) * weights
        planes = usual[:, -1:] + unusual.gather(1, unusual.abs().argmax(1, keepdim=True))
    return (255 * planes.clamp(0, 1)).round().byte().expand(-1, 3, -1, -1).movedim(1, -1).clone()


def outline(pictures: UInt8[Tensor, "state y x 3"], fields: Bool[Tensor, "state y x"]) -> None:
    """Draw a box just around each field."""
    for picture, field in zip(pictures, fields, strict=True):
        if field.any() and not field.all():
            seen = field.nonzero()
            top, left = (seen.amin(0) - 1).clamp_min(0).tolist()
            bottom, right = (seen.amax(0) + 1).minimum(torch.tensor(field.shape) - 1).tolist()
            colour = torch.tensor(OUTLINE, dtype=torch.uint8)
            picture[[top, bottom], left : right + 1] = colour
            picture[top : bottom + 1, [left, right]] = colour


def receptive_fields(
    agent: Agent, layout: SiteLayout, positions: Int[Tensor, " state"], name: str, leaf: Leaf
) -> Bool[Tensor, "state y x"]:
    """The pixels of one picture in the observation from which a gradient reaches each position.

    It is empty where there is no gradient, as when the network reads the picture as codes.
    """
    distinct, which = positions.unique(return_inverse=True)
    wanted, site = distinct.repeat_interleave(NOISY_INPUTS), str(layout.site)
    generator, blocks = torch.Generator().manual_seed(0), []
    for rows in row_blocks(agent, len(wanted)):
        inputs, at = agent.network.example[[0] * len(wanted[rows])], wanted[rows]
        noise = torch.rand(len(at), *leaf.low.shape, generator=generator)
        noise = (leaf.low.min() + noise * (leaf.high.max() - leaf.low.min())).float()

        def read(picture: Tensor, inputs: Inputs = inputs, at: Tensor = at) -> Tensor:
            obs = tree.map_named(lambda key, x: picture if key == name else x, "obs", inputs.obs)
            cache = agent.run(Inputs(obs, inputs.state, inputs.mask), [site]).cache or {}
            vectors = layout.vectors(cache[site]).reshape(len(at), -1, layout.width)
            return vectors[torch.arange(len(at)), at].square().sum(1)

        try:
            gradient = value_and_gradient(read, noise.to(agent.device))[1]
        except (RuntimeError, IndexError, TypeError):  # It is an index, or leaves torch.
            gradient = None
        blocks.append(_planes(0 * noise if gradient is None else gradient.cpu(), leaf).ne(0).any(1))
    return torch.cat(blocks).unflatten(0, (-1, NOISY_INPUTS)).any(1)[which]


def _planes(obs: Tensor, leaf: Leaf) -> Float[Tensor, "state plane y x"]:
    if obs.ndim == 3:
        return obs[:, None]
    if obs.ndim == 4:
        return obs.movedim(leaf.channel_axis + 1, 1)
    # A stack of pictures, whose colours may come last.
    return (obs.movedim(-1, 2) if obs.shape[-1] <= 4 else obs).flatten(1, -3)
