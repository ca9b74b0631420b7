"""How much a report does, so that the default one takes under a minute.

It goes by the agent's size and not by the clock, so every machine runs the same analyses.
"""

import math
from dataclasses import dataclass, replace

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.rollouts.environments import EnvPool, EnvSource, is_atari
from mechrl.rollouts.rollout import Rollout
from mechrl.teams import Team

MOST_EPISODES = 30


@dataclass(frozen=True)
class Budget:
    """Steps to record, and episodes to play for each intervention, with their length."""

    steps: int
    episodes: int
    max_steps: int
    # Where steps are cheap, there is time for more tests in play and more saliency maps.
    ample: bool = False
    # States for each sweep, frames for the timeline, and the most entries of layers to read.
    states: int = 128
    frames: int = 200
    entries: float = 12_000
    coalition_steps: float = 16_000
    # Whether to try the saliency methods that take many passes for one map.
    perturbs: bool = True
    # Untrained copies, of which the agent must beat the best.
    copies: int = 3
    # The most episodes to play against that one, if the usual number settles nothing.
    most_against_copy: int = 300

    def in_full(self) -> "Budget":
        unlimited = Budget(self.steps, self.episodes, self.max_steps, ample=True)
        return replace(unlimited, entries=math.inf, coalition_steps=math.inf, copies=SMALL.copies)

    def episodes_like(self, rollout: Rollout) -> int:
        """Short episodes leave time for more of them."""
        steps = self.episodes * self.max_steps
        affordable = steps * len(rollout.episode.unique()) // len(rollout)
        return min(max(affordable, self.episodes), MOST_EPISODES)

    def second_look(self, length: float) -> int:
        """How many episodes of this length to play against an untrained copy."""
        return min(int(self.episodes * self.max_steps / length), self.most_against_copy)


FOR_TEAMS = Budget(2500, 20, 200, ample=True)
SMALL = Budget(15_000, 12, 500, ample=True, copies=9)
MEDIUM = Budget(4000, 8, 250)
LARGE = Budget(2400, 6, 200, states=64, frames=120)
HUGE = Budget(1000, 4, 125, states=16, frames=120, entries=4000, perturbs=False, copies=2)


def budget_for(agent: Agent, env: EnvSource) -> Budget:
    """A step's cost follows the entries that it reads and computes, and whether it takes batches."""
    if isinstance(agent, Team):
        return FOR_TEAMS
    example, is_batched = agent.network.example, agent.network.batched
    seen = sum(leaf[0].numel() for leaf in tree.leaves((example.obs, example.state)))
    hidden = sum(agent.sites[layer].numel() for layer in agent.sites.layers)
    if seen + hidden <= 2000:
        with EnvPool(agent, env, 1) as pool:
            return LARGE if not is_batched else MEDIUM if is_atari(pool.first) else SMALL
    if hidden > 100_000 or not is_batched:
        return HUGE
    return MEDIUM if hidden <= 12_000 else LARGE
