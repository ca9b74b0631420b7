"""The analyses in a report, and the choices that each makes from what the others found."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from mechrl import patching, probes, steering
from mechrl.core.agent import Agent
from mechrl.core.edits import Steer
from mechrl.core.errors import NotApplicableError
from mechrl.probes import ProbeScores
from mechrl.report import panels
from mechrl.report.page import Panel
from mechrl.report.timeline import timeline_of
from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.evaluation import evaluate
from mechrl.rollouts.recording import record
from mechrl.rollouts.video import pictures_of

SHOWN, PAIRS, MOST_SITES, MOST_FEATURES, MOST_ERASED, MAP_POINTS = 200, 128, 8, 512, 2, 1000
CIRCUIT_STATES, CIRCUIT_SHARE = 256, 0.25
# Where the agent is: the concepts in which steering shows most plainly.
OWN_POSITION = ("player_y", "player_x", "cart_position")


@dataclass(frozen=True)
class Budget:
    steps: int
    episodes: int
    max_steps: int


class Study:
    """One recording, and what has been found in it so far. `site` and `concept` are the user's."""

    def __init__(
        self,
        agent: Agent,
        env: EnvSource,
        budget: Budget,
        site: str | None,
        concept: str | None,
        seed: int,
    ) -> None:
        self.agent, self.env, self.site, self.concept, self.seed = agent, env, site, concept, seed
        self.sites = _spread_of_layers(agent, site)
        self.rollout = record(
            agent, env, budget.steps, sites=self.sites, max_steps=budget.max_steps, seed=seed
        )
        if concept is not None:
            self.rollout.concepts[concept]  # A misspelt name is an error now, not after a minute.
        # Interventions are chosen on one seed's episodes and tested on another's.
        self.play: dict[str, Any] = {
            "episodes": budget.episodes,
            "max_steps": budget.max_steps,
            "seed": seed + 1,
        }
        self.panels: list[Panel] = []
        self.shown = self.rollout[: min(int((self.rollout.episode == 0).sum()), SHOWN)]
        self.timeline = timeline_of(agent, env, self.shown)
        self.skipped: dict[str, str] = {}
        self.scores: ProbeScores | None = None
        self.policy_sites = self.sites

    def returns(self) -> Iterator[Panel]:
        yield panels.returns(evaluate(self.agent, self.env, **self.play), self.play)

    def draw(self) -> Iterator[Panel]:
        self.timeline.pictures = pictures_of(self.agent, self.env, self.shown)
        yield from ()

    def probe(self) -> Iterator[Panel]:
        self.scores = probes.fit(self.rollout, max_features=MOST_FEATURES, seed=self.seed)
        self.skipped |= {f"Probing {name}": f"{why}." for name, why in self.scores.skipped.items()}
        yield panels.probes(self.scores, MOST_FEATURES)

    def patch(self) -> Iterator[Panel]:
        pairs = patching.pairs_by_action(self.rollout, PAIRS, seed=self.seed)
        effects = patching.sweep(self.agent, *pairs, self.sites)
        # A layer of a separate critic has no effect at all.
        matter = [site for site, values in effects.values.items() if values.any()]
        if not matter:
            raise NotApplicableError("Patching the hidden layers does not change the action.")
        self.policy_sites = matter
        # A feature map has few channels, and each does a lot.
        maps = [site for site in matter if len(self.agent.sites[site]) == 3]
        site = self.site or (maps or matter)[-1]
        channels = effects.top(site, max(effects.values[site].shape[1] // 8, 1))
        yield panels.patching(effects, site, channels, self.seed)
        trial = patching.knockout(self.agent, self.rollout, site, channels, self.env, **self.play)
        yield panels.knockout(trial, self.play)

    def steer(self) -> Iterator[Panel]:
        concept = self.concept or min(self._best_read(), key=lambda name: name not in OWN_POSITION)
        high, low = steering.quartiles(self.rollout, concept)
        direction = steering.contrast(self.rollout, self._last_site, high, low)
        measure = None if concept in KNOWN_ONLY_AFTERWARDS else concept
        curve = steering.sweep(self.agent, direction, self.env, measure=measure, **self.play)
        panel = panels.steering(curve, concept, self.play)
        if self.timeline.pictures and not curve.diverged[0, -1]:
            steered = self.agent.edited(Steer(direction, strength=float(curve.strengths[-1])))
            video = steering.preview(self.agent, steered, self.env, seed=self.play["seed"])
            panel = replace(panel, video=video.data_uri)
        yield panel

    def erase(self) -> Iterator[Panel]:
        for concept in [self.concept] if self.concept else self._best_read()[:MOST_ERASED]:
            trial = probes.amnesic(
                self.agent, self.rollout, self._last_site, concept, self.env, **self.play
            )
            yield panels.erasure(trial, self.play)

    def lens(self) -> Iterator[Panel]:
        options: dict[str, Any] = {"max_features": MOST_FEATURES, "seed": self.seed}
        yield panels.lens(probes.tuned_lens(self.rollout, self.policy_sites, **options), options)

    def map_states(self) -> Iterator[Panel]:
        options: dict[str, Any] = {"points": MAP_POINTS, "seed": self.seed}
        states = probes.state_map(self.rollout, self._last_site, **options)
        yield panels.state_map(states, self._last_site, options)

    def find_circuit(self) -> Iterator[Panel]:
        every = max(len(self.rollout) // CIRCUIT_STATES, 1)
        circuit = patching.find_circuit(
            self.agent, self.rollout[::every], by="node", size=CIRCUIT_SHARE, seed=self.seed
        )
        yield panels.circuit(
            circuit, f"rollout[::{every}], by='node', size={CIRCUIT_SHARE}, seed={self.seed}"
        )
        trial = patching.play_circuit(self.agent, circuit, self.env, **self.play)
        yield panels.circuit_play(trial, self.play)

    @property
    def _last_site(self) -> str:
        return self.site or self.policy_sites[-1]

    def _best_read(self) -> list[str]:
        """The concepts that can be measured in play, by their score at the last site."""
        scores = self.scores
        if scores is None or {*scores.concepts} <= {*KNOWN_ONLY_AFTERWARDS}:
            raise NotApplicableError("This environment has no concepts to work with.")
        order = scores.values[scores.sites.index(self._last_site)].argsort(descending=True)
        return [
            scores.concepts[i] for i in order if scores.concepts[i] not in KNOWN_ONLY_AFTERWARDS
        ]


def _spread_of_layers(agent: Agent, chosen: str | None) -> list[str]:
    """The hidden layers, thinned evenly if there are many."""
    layers = agent.sites.layers or tuple(agent.sites)[:1]
    kept = {
        layers[i] for i in torch.linspace(len(layers) - 1, 0, MOST_SITES).round().long().tolist()
    }
    return [name for name in agent.sites if name in kept or name == chosen]
