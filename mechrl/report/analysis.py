"""The analyses in a report, each on a budget that keeps the whole near a minute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from mechrl import patching, probes, steering
from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.patching import Effects
from mechrl.probes import ProbeScores
from mechrl.report import panels
from mechrl.report.frames import draw_frames
from mechrl.report.page import Panel, Report
from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.evaluation import evaluate
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout

FRAMES, PAIRS, MOST_SITES, MOST_FEATURES = 6, 128, 8, 512
# An observation with more entries than this is taken for a picture, which is slow to make and read.
LARGEST_VECTOR = 2000
# Where the agent is: the concepts in which steering shows most plainly.
OWN_POSITION = ("player_y", "player_x", "cart_position")


@dataclass(frozen=True)
class Budget:
    steps: int
    episodes: int
    max_steps: int


FOR_PICTURES, FOR_VECTORS = Budget(6000, 8, 400), Budget(20_000, 20, 1000)


def analyse(
    agent: Agent,
    env: EnvSource = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    max_steps: int | None = None,
    site: str | None = None,
    concept: str | None = None,
    seed: int = 0,
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    """Probe, patch and steer an agent, and check the last two by playing.

    Args:
        steps, episodes, max_steps: How many steps to record, how many episodes to play for each
            intervention, and where to cut episodes. The defaults depend on the observation's size.
        site, concept: Where to knock out and steer, and along what. By default the report picks.
        announce: Called with the name of each analysis as it starts.
    """
    budget = _budget(agent, steps=steps, episodes=episodes, max_steps=max_steps)
    # Interventions are chosen on one seed's episodes and tested on another's.
    play: dict[str, Any] = {
        "episodes": budget.episodes,
        "max_steps": budget.max_steps,
        "seed": seed + 1,
    }
    site = site and agent.sites.info(site).name
    skipped: dict[str, str] = {}

    @contextmanager
    def analysis(name: str) -> Iterator[None]:
        announce(name)
        try:
            yield
        except (NotApplicableError, DivergedError) as error:
            skipped[name] = str(error)

    announce("Recording")
    sites = _sites(agent, site)
    rollout = record(agent, env, budget.steps, sites=sites, max_steps=budget.max_steps, seed=seed)
    if concept is not None:
        rollout.concepts[concept]  # A misspelt name is an error now, not after the slow parts.
    shown: list[Panel] = [panels.returns(evaluate(agent, env, **play), play)]
    frames, scores, effects = [], None, None
    with analysis("Frames"):
        length = int((rollout.episode == 0).sum())
        frames = draw_frames(
            agent, env, seed, torch.linspace(0, length - 1, FRAMES + 1)[1:].long().tolist()
        )
    with analysis("Probes"):
        scores = probes.fit(rollout, max_features=MOST_FEATURES, seed=seed)
        shown.append(panels.probes(scores, MOST_FEATURES))
        skipped |= {f"Probing {name}": f"{why}." for name, why in scores.skipped.items()}
    with analysis("Patching"):
        effects = patching.sweep(agent, *patching.pairs_by_action(rollout, PAIRS, seed=seed), sites)
        where = site or _knockout_site(agent, _on_the_way_to_the_action(effects))
        channels = effects.top(where, max(effects.values[where].shape[1] // 8, 1))
        shown.append(panels.patching(effects, where, channels, seed))
        trial = patching.knockout(agent, rollout, where, channels, env, **play)
        shown.append(panels.knockout(trial, play))
    with analysis("Steering"):
        where = site or (sites if effects is None else _on_the_way_to_the_action(effects))[-1]
        concept = concept or _steering_concept(scores, where)
        direction = steering.contrast(rollout, where, *_high_and_low(rollout, concept))
        measure = None if concept in KNOWN_ONLY_AFTERWARDS else concept
        curve = steering.sweep(agent, direction, env, measure=measure, **play)
        shown.append(panels.steering(curve, concept, play))
    title = f"{agent.name} in {rollout.settings['env']}"
    return Report(
        title,
        shown,
        frames,
        panels.notes(shown, budget.max_steps),
        skipped,
        _settings(rollout, seed),
    )


def _budget(agent: Agent, **chosen: int | None) -> Budget:
    entries = sum(leaf.numel() for leaf in tree.leaves(agent.network.example.obs))
    usual = FOR_PICTURES if entries > LARGEST_VECTOR else FOR_VECTORS
    return replace(usual, **{name: value for name, value in chosen.items() if value is not None})


def _sites(agent: Agent, chosen: str | None) -> list[str]:
    """The hidden layers, thinned evenly if there are many."""
    layers = agent.sites.layers or tuple(agent.sites)[:1]
    kept = {
        layers[i] for i in torch.linspace(len(layers) - 1, 0, MOST_SITES).round().long().tolist()
    }
    return [name for name in agent.sites if name in kept or name == chosen]


def _on_the_way_to_the_action(effects: Effects) -> list[str]:
    """A layer of a separate critic has no effect at all."""
    sites = [site for site, values in effects.values.items() if values.any()]
    if not sites:
        raise NotApplicableError("Patching the hidden layers does not change the action.")
    return sites


def _knockout_site(agent: Agent, sites: list[str]) -> str:
    """The last feature map, whose few channels each do a lot, or else the last layer."""
    return ([site for site in sites if len(agent.sites[site]) == 3] or sites)[-1]


def _steering_concept(scores: ProbeScores | None, site: str) -> str:
    concepts = [] if scores is None else scores.concepts
    usable = [name for name in concepts if name not in KNOWN_ONLY_AFTERWARDS]
    if scores is None or not usable:
        raise NotApplicableError("There is no concept to steer along.")
    by_concept = dict(zip(concepts, scores.values[scores.sites.index(site)].tolist(), strict=True))
    return max(usable, key=lambda name: (name in OWN_POSITION, by_concept[name]))


def _high_and_low(rollout: Rollout, concept: str) -> tuple[torch.Tensor, torch.Tensor]:
    values = rollout.concepts[concept]
    high, low = values >= values.nanquantile(0.75), values <= values.nanquantile(0.25)
    if (high & low).any():
        raise NotApplicableError(f"{concept} has one value in most steps, so there is no contrast.")
    return high, low


def _settings(rollout: Rollout, seed: int) -> dict[str, object]:
    made = rollout.settings
    arguments = (
        f"steps={len(rollout)}, sites={made['sites']}, max_steps={made['max_steps']}, seed={seed}"
    )
    return {
        "Agent": made["agent"],
        "Environment": made["env"],
        "Actions": made["act"],
        "Recording": f"rollout = mechrl.record(agent, env, {arguments})",
        "Intervals": "95%, by episode",
        "Versions": ", ".join(
            f"{name} {version(name)}" for name in ("mechrl", "torch", "gymnasium")
        ),
    }
