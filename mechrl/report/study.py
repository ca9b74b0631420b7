"""One recording, and what a report's analyses share about it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from mechrl.core.agent import Agent
from mechrl.probes import ProbeScores
from mechrl.report.budget import Budget
from mechrl.report.decisions import first_episodes, timeline_of
from mechrl.report.timeline import Timeline
from mechrl.report.tracing import MECHRL, Traced, given
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout
from mechrl.steering.directions import acting_layers
from mechrl.teams import Team

MOST_SITES, GLIMPSE = 8, 32


class Study:
    """`agent`, `env` and `rollout` are traced, so whatever is computed from them knows its code.

    `site` and `concept` are the user's choices, and `setup` is code that makes the agent and the env.
    """

    def __init__(
        self,
        agent: Agent,
        env: EnvSource,
        budget: Budget,
        *,
        site: str | None = None,
        concept: str | None = None,
        discount: float | None = None,
        setup: str | None = None,
        seed: int = 0,
    ) -> None:
        self.budget, self.concept, self.discount, self.seed = budget, concept, discount, seed
        self.site = site and agent.sites.info(site).name
        self.agent, self.env = given(agent, env, setup)
        self.skipped: dict[str, str] = {}
        # What later analyses build on.
        self.is_skilled: bool | None = None
        self.scores: ProbeScores | None = None
        self.channels: tuple[str, list[int]] | None = None
        self.circuit: Traced | None = None
        self.dictionary: Traced | None = None
        glimpse = record(agent, env, GLIMPSE, sites=[], seed=seed, progress=False)
        if concept is not None:
            glimpse.concepts[concept]  # A misspelt name is an error now, not after the recording.
        layers = agent.sites.layers or tuple(agent.sites)[:1]
        acting = layers if isinstance(agent, Team) else acting_layers(agent, glimpse) or layers
        self.sites = self._affordable(layers, acting)
        self.acting_sites = [x for x in self.sites if x in acting or x == self.site]
        options = {"sites": self.sites, "max_steps": budget.max_steps, "seed": seed}
        self.rollout = MECHRL.record(self.agent, self.env, budget.steps, **options).named("rollout")
        # Interventions are chosen on one seed's episodes and tested on another's.
        self.play: dict[str, Any] = {
            "episodes": budget.episodes,
            "max_steps": budget.max_steps,
            "seed": seed + 1,
        }
        self.clips = first_episodes(self.rollout.actual, budget.frames)

    @property
    def last_site(self) -> str:
        """Where to steer, erase and learn features."""
        return self.site or self.acting_sites[-1]

    @cached_property
    def timeline(self) -> Timeline:
        """Its frames are those of the `clips` at its first use."""
        agent, env, rollout = self.agent.actual, self.env.actual, self.rollout.actual
        return timeline_of(agent, env, rollout, dict(self.clips), self.discount)

    @property
    def shown(self) -> Rollout:
        return self.rollout.actual[list(self.timeline.rows)]

    def spread(self, rows: int) -> Traced:
        """About that many rows, by a stride that does not keep step with episodes of one length."""
        whole: Rollout = self.rollout.actual
        every, length = max(len(whole) // rows, 1), int(whole.step.max()) + 1
        stride = next(x for x in range(every, every + length + 1) if math.gcd(x, length) == 1)
        return self.rollout[::stride].named("rows")

    def _affordable(self, layers: Sequence[str], acting: Sequence[str]) -> list[str]:
        """The layers, thinned evenly if they are many, and the last ones if they are wide."""
        sites = self.agent.actual.sites
        spaced = torch.linspace(len(layers) - 1, 0, MOST_SITES).round().long().tolist()
        wanted = dict.fromkeys([self.site or acting[-1], *(layers[at] for at in spaced)])
        kept, entries = list[str](), 0
        for layer in sorted(wanted, key=lambda x: x not in acting and x != self.site):
            if not kept or entries + sites[layer].numel() <= self.budget.entries:
                kept.append(layer)
                entries += sites[layer].numel()
        if wide := [layer for layer in layers if layer in wanted and layer not in kept]:
            self.skipped[f"Reading {', '.join(wide)}"] = (
                "Wide layers are slow, and --full adds them."
            )
        return [name for name in sites if name in kept]
