"""A rollout's states, run again through the agent that was recorded or through another."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from mechrl.core.agent import Agent, SiteNames
from mechrl.core.inputs import Inputs
from mechrl.core.sites import Site
from mechrl.engine.blocks import row_blocks
from mechrl.probes.features import Features, Read
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout

# Beyond this size, replayed activations go to a temporary folder.
REPLAYED_IN_MEMORY_BYTES = 1_000_000_000


def with_agent(rollout: Rollout, agent: Agent | None) -> tuple[Rollout, Agent]:
    """The agent to run, by default the recorded one, and the steps with that agent's own memory."""
    agent = agent or rollout.agent
    if agent is None:
        raise ValueError("This runs the network, and the rollout has none. Pass agent=.")
    if len(rollout) == 0:
        raise ValueError("The rollout has no steps: the mask or slice left none.")
    if agent is rollout.agent:  # Its module may have been trained further since.
        agent.require_own(rollout)
    elif agent.recurrent:
        rollout = replay(agent, rollout, sites=[], progress=False)
    return rollout, agent


def inputs_of(agent: Agent, rollout: Rollout) -> Inputs:
    state = rollout.state if agent.recurrent else None
    mask = rollout.mask if agent.actions.masked else None
    return agent.inputs(Inputs(rollout.obs, state, mask, rollout.step))


def input_blocks(agent: Agent, rollout: Rollout) -> Iterator[tuple[slice, Inputs]]:
    """All of the steps, read a block at a time."""
    return ((rows, inputs_of(agent, rollout[rows])) for rows in row_blocks(agent, len(rollout)))


def matching_sites(agent: Agent, rollout: Rollout, sites: SiteNames | None) -> list[Site]:
    """`sites`; by default the recorded ones if this agent has them all, or else its hidden layers."""
    if sites is None and rollout.sites and all(name in agent.sites for name in rollout.sites):
        return agent.resolve(rollout.sites)
    return agent.resolve(sites)


@contextmanager
def replayed(agent: Agent, rollout: Rollout, sites: list[Site]) -> Iterator[Rollout]:
    """`agent` on the same states, pooled where the recording is, and on disk if it is large."""
    pooled = [site for site in sites if str(site) in rollout.settings.get("pooled", ())]
    shapes = [rollout.sites.get(str(s)) or s.part_shape(agent.sites[s.name]) for s in sites]
    size = 4 * len(rollout) * sum(shape.numel() for shape in shapes)
    with tempfile.TemporaryDirectory() as folder:
        path = folder if size > REPLAYED_IN_MEMORY_BYTES else None
        yield replay(agent, rollout, sites=sites, pool=pooled, path=path, progress=False)


def whole_steps(rollout: Rollout, site: str, read: Read) -> Features:
    """A recorded site with one sample for each step."""
    if read == "position":
        raise ValueError("This compares whole steps, so read= is 'flat' or 'pooled'.")
    return Features.of(rollout, site, read)
