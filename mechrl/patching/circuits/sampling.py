"""What both searches need to be tested fairly: held-out episodes, sizes and random circuits."""

from collections.abc import Sequence
from numbers import Integral

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import Inputs
from mechrl.engine.acting import acting_sites
from mechrl.patching.circuits.nodes import hidden_sites

ROUNDING = 1e-6


def split(
    episodes: Sequence[Int[Tensor, " state"]], share: float, generator: torch.Generator
) -> tuple[Int[Tensor, " fitted"], Int[Tensor, " held_out"]]:
    """Rows to search on and rows to test on. A pair with a state on each side is left out."""
    if not 0 < share < 1:
        raise ValueError(f"held_out is a share between 0 and 1, but got {share!r}.")
    both = torch.stack(list(episodes)).cpu()
    ids = both.unique()
    count = min(max(round(share * len(ids)), 1), len(ids) - 1)
    is_held_out = torch.isin(both, ids[torch.randperm(len(ids), generator=generator)[:count]])
    fitted, held_out = (~is_held_out).all(0).nonzero()[:, 0], is_held_out.all(0).nonzero()[:, 0]
    if min(len(fitted), len(held_out)) < 2:
        raise NotApplicableError(
            f"A circuit is found on some episodes and tested on others, but {both.shape[1]} states "
            f"from {len(ids)} episode(s) leave {len(fitted)} and {len(held_out)}. Use more states "
            "from more episodes; record(max_steps=...) gives more episodes."
        )
    return fitted, held_out


def as_count(size: float, total: int, what: str) -> int:
    """A whole number is a count, and any other a share, rounded down."""
    count = int(size if isinstance(size, Integral) else size * total + 1e-9)
    if not 1 <= count <= total:
        raise ValueError(
            f"size is a number of {what}s from 1 to {total}, or a share of them, but got {size!r}."
        )
    return count


def policy_sites(agent: Agent, inputs: Inputs) -> list[str]:
    """The default sites, less those that do not move the policy.

    A critic's own layers would count among the nodes, and make any circuit look a smaller share.
    """
    sites = hidden_sites(agent, None)
    # With none, the search says that there is no circuit to find.
    return acting_sites(agent, inputs, sites, carry=True) or sites


def random_places(
    preference: Tensor, draws: int, generator: torch.Generator
) -> Int[Tensor, "draw *part"]:
    """Random orders, in which `place < count` picks from the most preferred first.

    A random circuit of dead nodes would flatter the real one.
    """
    keys = torch.rand(draws, preference.numel(), generator=generator) + preference.flatten().cpu()
    return keys.argsort(descending=True).argsort().view(draws, *preference.shape)


def with_controls(
    kept: Bool[Tensor, " *part"], places: Int[Tensor, "draw *part"]
) -> Bool[Tensor, "arm *part"]:
    return torch.cat([kept[None].cpu(), places < int(kept.sum())])


def require_gap(empty: Tensor, what: str) -> None:
    """`empty` is the distance of the circuit that has nothing in it."""
    if not empty.mean() > ROUNDING:
        raise NotApplicableError(
            f"Ablating every {what} changes nothing here, so there is no circuit to find. Use "
            "states in which the agent behaves differently."
        )
