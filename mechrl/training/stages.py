"""Keeping a network as it was at one step of training, and telling whether that has worked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.sites import Site


def frozen(agent: Agent) -> Agent:
    return agent.with_weights(agent.network.step.copy_of_weights())


def same_statistics(first: Agent, second: Agent) -> bool:
    """Whether two frozen stages agree in the buffers that untrained copies keep, as a normaliser's."""
    before, after = first.network.step.weights or {}, second.network.step.weights or {}
    return all(
        torch.equal(before[name], after[name])
        for prefix, layer in second.module.named_modules()
        if not hasattr(layer, "reset_parameters")
        for name, _ in layer.named_buffers(prefix, recurse=False)
        if name in before
    )


class Witness:
    """What a frozen agent computed once. That changes only if it reads more than its own module."""

    def __init__(self, agent: Agent, inputs: Inputs, sites: Sequence[Site]) -> None:
        # The first layer shows a change in the inputs that a saturated one would hide.
        first = [name for name in agent.sites if agent.sites.info(name).kind != "input"][:1]
        self._agent, self._inputs, self._sites = agent, inputs, [*agent.resolve(first), *sites]
        self._computed = self._compute()

    def agrees(self) -> bool:
        pairs = zip(self._computed, self._compute(), strict=True)
        return all(torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)

    def has_the_weights_of(self, agent: Agent) -> bool:
        own, now = self._agent.network.step.weights or {}, agent.network.step.copy_of_weights()
        return all(torch.equal(weight, now[name]) for name, weight in own.items())

    def _compute(self) -> list[Tensor]:
        output, cache = self._agent.run_with_cache(self._inputs, sites=self._sites)
        return [x.double() for x in (*tree.leaves(output.parts()), *cache.values())]
