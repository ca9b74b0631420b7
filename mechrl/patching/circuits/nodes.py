"""The nodes of a circuit: a site's channels, units or heads."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from jaxtyping import Shaped
from torch import Tensor

from mechrl.core.agent import Agent, SiteNames

OUTPUT = "(output)"

Nodes: TypeAlias = Mapping[str, Shaped[Tensor, "*each part"]]
# By the sender's site and the receiver's.
Edges: TypeAlias = Mapping[tuple[str, str], Shaped[Tensor, "*each sender receiver"]]


def hidden_sites(agent: Agent, sites: SiteNames | None) -> list[str]:
    """The sites whose parts are nodes, in forward order and without the inputs."""
    chosen = agent.resolve(_usual_sites(agent) if sites is None else sites)
    if narrowed := [str(site) for site in chosen if site.index is not None]:
        raise ValueError(
            f"A circuit is made of whole sites, but got {narrowed[0]}. Drop the index."
        )
    names = {agent.sites.info(site.name).name for site in chosen} - {*input_sites(agent)}
    if not names:
        raise ValueError("A circuit needs at least one site besides the inputs. See agent.sites.")
    return [name for name in agent.sites if name in names]


def input_sites(agent: Agent) -> list[str]:
    return [name for name in agent.sites if agent.sites.info(name).kind == "input"]


def _usual_sites(agent: Agent) -> list[str]:
    """The hidden layers; in a transformer, what writes to the stream and not the stream itself."""

    def ending(names: tuple[str, ...], *suffixes: str) -> list[str]:
        return [name for name in names if name.partition("@")[0].endswith(suffixes)]

    everything, layers = tuple(agent.sites), agent.sites.layers
    heads = ending(everything, ".z", "hook_z")
    if not heads:
        return list(layers)
    blocks = [name for name in layers if agent.sites.info(name).kind == "TransformerEncoderLayer"]
    stream = {*blocks, *ending(layers, "hook_resid_post")}
    return [*heads, *ending(everything, "mlp.hook_post"), *(set(layers) - stream)]


def flatten(values: Nodes | Edges) -> Tensor:
    return torch.cat([each.flatten() for each in values.values()])


def edge_name(sender: str, receiver: str) -> str:
    return f"{sender} -> {receiver}"


def edges_among(nodes: Nodes, links: Edges) -> Edges:
    """The edges whose ends are both in the circuit, as the inputs and the output always are."""
    always = torch.ones(1, dtype=torch.bool)
    return {
        (sender, receiver): x.cpu()
        & nodes.get(sender, always)[:, None]
        & nodes.get(receiver, always)
        for (sender, receiver), x in links.items()
    }
