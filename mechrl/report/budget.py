"""How much a report does, so that the default one takes under a minute.

It goes by the agent's size and not by the clock, so the same seed gives the same report anywhere.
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
    """Steps to record, and episodes to play for each intervention, with their length.

    `share` scales the number of states that each analysis reads, and `entries` limits the layers that
    are read. Where steps are cheap, it is `ample`: there is time for more tests in play and more maps.
    """

    steps: int
    episodes: int
    max_steps: int
    share: float = 1.0
    ample: bool = False
    entries: float = 12_000
    coalition_steps: float = 16_000

    def some(self, count: int) -> int:
        return round(count * self.share)

    def in_full(self) -> "Budget":
        return replace(self, share=1.0, ample=True, entries=math.inf, coalition_steps=math.inf)

    def episodes_like(self, rollout: Rollout) -> int:
        """Short episodes leave time for more of them."""
        steps = self.episodes * self.max_steps
        affordable = steps * len(rollout.episode.unique()) // len(rollout)
        return min(max(affordable, self.episodes), MOST_EPISODES)


FOR_TEAMS = Budget(2500, 20, 200, ample=True)
SMALL = Budget(15_000, 12, 500, ample=True)
MEDIUM = Budget(4000, 8, 250)
LARGE = Budget(2400, 6, 200, share=0.5)
HUGE = Budget(1000, 4, 100, share=0.25)


def budget_for(agent: Agent, env: EnvSource) -> Budget:
    """A step's cost follows the number of entries that it reads and computes."""
    if isinstance(agent, Team):
        return FOR_TEAMS
    example = agent.network.example
    seen = sum(leaf[0].numel() for leaf in tree.leaves((example.obs, example.state)))
    hidden = sum(agent.sites[layer].numel() for layer in agent.sites.layers)
    if seen + hidden <= 2000:
        with EnvPool(agent, env, 1) as pool:
            return SMALL if agent.network.batched and not is_atari(pool.first) else MEDIUM
    if hidden <= 12_000 and agent.network.batched:
        return MEDIUM
    return LARGE if hidden <= 100_000 else HUGE
