"""A smaller network that computes what the agent does with some of its channels ablated."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast, get_args

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.detour import Visitor
from mechrl.core.edits import Rows
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.network import Network
from mechrl.core.sites import SiteInfo
from mechrl.core.tree import Tree
from mechrl.engine.blocks import row_blocks, site_means
from mechrl.engine.capture import capture
from mechrl.patching import surgery
from mechrl.patching.copying import copied
from mechrl.patching.effects import Effects
from mechrl.patching.flows import Follower
from mechrl.patching.parts import along, channel_mask
from mechrl.patching.samples import sample
from mechrl.patching.surgery import Kept

Held: TypeAlias = Literal["mean", "channel_mean", "zero"]


def prune(
    agent: Agent,
    keep: Any,
    obs: Any,
    *,
    share: float | None = None,
    value: Held | None = None,
    pack: bool = False,
    states: int = 2048,
    state: Tree = None,
    seed: int = 0,
) -> Agent:
    """An agent on a smaller copy of the module, with the other channels folded into biases.

    It is checked on `obs` to equal the agent with those channels ablated. That says nothing of how
    well it plays: see `mechrl.compare`. Channels are numbered afresh, in their old order.

    `keep` is a circuit, or each site's kept channels as numbers or a mask. With `share`, that share
    of each site's channels is kept, and `keep` holds a score for each channel, or is `Effects`, whose
    score is the mean size of the effect. `obs` are observations or a rollout, of which `states` are
    drawn.

    `value` is what a removed channel is held at. "mean" is its mean over `obs` at each position, as
    in `ablate` and `knockout`; "channel_mean" is one number for all positions; or "zero". The default
    is a circuit's own constants, with which it was tested, and otherwise "mean". `pack` rewrites very
    narrow convolutions in a form that is faster for batches on a CPU.
    """
    require_positive(states=states)
    if value is not None and value not in get_args(Held):
        raise UnknownNameError("value to hold", value, get_args(Held))
    if agent.edits:
        raise ValueError("Edits refer to the old channels. Prune agent.unedited(), and edit that.")
    is_circuit = hasattr(keep, "edits_for")
    if is_circuit and share is not None:
        raise ValueError("A circuit has its own size, so leave out share=. See circuit.at(size).")
    kept = _kept(agent, keep.nodes if is_circuit else keep, share)
    inputs = agent.inputs(sample(obs, states, seed), state)
    constants: Mapping[str, Tensor] = {}
    if is_circuit and value is None:
        constants = agent.edited(*keep.edits_for(agent)).run_with_cache(inputs[:1], sites=kept)[1]
    ablations: dict[str, Visitor] = {}
    for site, channels in kept.items():
        info = agent.sites.info(site)
        held = constants[site] if constants else _held(agent, inputs, info, value or "mean")
        ablations[site] = partial(_hold, along(channels, info), held)
    whole = _copy(agent.network)
    _shrink(whole, inputs, kept, ablations)
    for layer in (
        list(filter(surgery.PackedConv.suits, whole.step.module.modules())) if pack else []
    ):
        surgery.swap(whole.step.module, layer, surgery.PackedConv(cast(nn.Conv2d, layer)))
    try:
        # A new Step, since the old one remembers which layers there were.
        small = Network(replace(whole.step), whole.example)
    except (RuntimeError, ValueError) as error:
        raise NotApplicableError(
            "The smaller network does not run. If forward has a width written into it, as in "
            f"x.view(-1, 3136), use x.flatten(1). It says: {error.__cause__ or error}"
        ) from error
    small.sites.layers = agent.sites.layers
    _require_equal(agent, ablations, small, inputs)
    return replace(agent, network=small, name=f"pruned {agent.name}")


def _kept(agent: Agent, keep: Any, share: float | None) -> dict[str, Kept]:
    """A mask for each site that loses a channel."""
    if share is not None and not 0 < share <= 1:
        raise ValueError(f"share is above 0 and at most 1, but got {share!r}.")
    if isinstance(keep, Effects):
        if keep.settings.get("by", "channel") != "channel":
            raise ValueError(f"prune needs effects by channel, but got by={keep.settings['by']!r}.")
        keep = {site: values.abs().mean(0) for site, values in keep.values.items()}
    if not isinstance(keep, Mapping):
        raise TypeError(f"keep is a circuit, Effects or a dict by site, not {type(keep).__name__}.")
    kept = {}
    for site, given in keep.items():
        info = agent.sites.info(site)
        count, given = info.shape[info.channel_axis], as_tensor(given).cpu()
        mask = _listed(site, given, count) if share is None else _best(site, given, count, share)
        if not mask.all():
            kept[info.name] = mask.to(agent.device)
    return kept


def _listed(site: str, given: Tensor, count: int) -> Kept:
    if given.numel() and given.is_floating_point():
        raise ValueError(f"{site!r} was given scores. Say how many channels to keep with share=.")
    return channel_mask(site, given, count)


def _best(site: str, scores: Tensor, count: int, share: float) -> Kept:
    if scores.shape != (count,) or scores.isnan().any():
        raise ValueError(
            f"With share=, {site!r} needs a score for each of its {count} channels and no NaN, but "
            f"got shape {tuple(scores.shape)}."
        )
    return scores.argsort(descending=True, stable=True).argsort() < max(round(share * count), 1)


def _held(agent: Agent, inputs: Inputs, info: SiteInfo, value: Held) -> Float[Tensor, "*site"]:
    if value == "zero":
        return torch.zeros((), device=agent.device)
    mean = site_means(agent, inputs, [info.name])[info.name]
    positions = [axis for axis in range(mean.ndim) if axis != info.channel_axis]
    return mean.mean(positions, keepdim=True) if value == "channel_mean" and positions else mean


def _hold(kept: Tensor, held: Tensor, rows: Rows) -> Rows:
    return rows.where(kept, held)


def _copy(network: Network) -> Network:
    module, call = copied(network.step.module, network.step.call)
    module.load_state_dict(network.step.weights or {}, strict=False)
    fresh = Network(replace(network.step, module=module, call=call, weights=None), network.example)
    if list(fresh.sites) != list(network.sites):
        raise NotApplicableError(
            "This agent's step= reaches the module through some other object, and would not call a "
            "smaller copy. Have it name the module itself, as in step=lambda obs: net(obs)."
        )
    return fresh


def _shrink(
    network: Network, inputs: Inputs, kept: Mapping[str, Kept], ablations: Mapping[str, Visitor]
) -> None:
    """Cut the network's module down in place."""
    module, graph = network.step.module, capture(network, inputs, list(kept))
    if graph is None:
        raise NotApplicableError(
            "prune follows channels through the network's torch calls, and this one branches on its "
            "data, takes one row at a time or computes outside torch. Use patching.distil."
        )
    with torch.no_grad():
        # In the ablated run, a removed channel has the constant value that its readers must add.
        values = graph.run(inputs[[0, 0]], ablations)
    flows = {site: Follower(graph, values, module, site).flow() for site in kept}
    made: dict[Any, Kept] = {}
    for site, flow in flows.items():  # A layer and its activation may both be named.
        made[flow.maker] = made.get(flow.maker, kept[site]) & kept[site]
        if not made[flow.maker].any():
            raise ValueError(
                f"{site!r} and an earlier site of its layer keep no channel in common."
            )
    maps = {}
    for flow in {flow.maker: flow for flow in flows.values()}.values():
        for reader, node in flow.readers.items():
            maps[reader] = surgery.drop_inputs(reader, made[flow.maker], values[node][:1])
        for norm in flow.norms:
            surgery.drop_outputs(norm, made[flow.maker])
    for maker, channels in made.items():
        surgery.drop_outputs(maker, channels)
    for reader, bias in maps.items():
        if bias is not None:
            own = bias[made.get(reader, slice(None))]
            surgery.swap(module, reader, surgery.BiasMap(reader, own))


def _require_equal(
    agent: Agent, ablations: Mapping[str, Visitor], small: Network, inputs: Inputs
) -> None:
    for rows in row_blocks(agent, len(inputs)):
        obs, state = inputs[rows].obs, inputs[rows].state
        ablated, pruned = agent.network.run(obs, state, ablations), small.run(obs, state, {})
        for name, part in ablated.parts().items():
            pairs = zip(tree.leaves(part), tree.leaves(getattr(pruned, name)), strict=True)
            if not all(_is_close(*pair) for pair in pairs):
                raise NotApplicableError(
                    f"The smaller network's {name} is not the ablated agent's, so something other "
                    "than a plain stack of layers uses these channels. Leave such sites out."
                )


def _is_close(expected: Tensor, found: Tensor) -> bool:
    """Equal up to rounding. A discrete action is left out, since rounding may break a tie."""
    if not expected.is_floating_point() or expected.shape != found.shape:
        return expected.shape == found.shape
    slack = torch.finfo(expected.dtype).eps ** 0.5
    typical = float(expected.abs().nan_to_num(posinf=0).median())
    return torch.allclose(found, expected, rtol=slack, atol=slack * max(typical, 0.01))
