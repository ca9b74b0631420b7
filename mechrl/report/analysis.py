"""Running a report's analyses, in the order of the page."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

import torch

from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.report.budget import budget_for
from mechrl.report.page import Panel, Report
from mechrl.report.panels import (
    circuits,
    credit,
    features,
    maps,
    memory,
    messages,
    play,
    probes,
    shapley,
    steering,
    teamwork,
)
from mechrl.report.study import Study
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.replayable import InexactError
from mechrl.teams import Team

UNSKILLED = (
    "It is not shown to play better than untrained copies, and they too have strong channels, circuits "
    'and faithful maps. So an effect that passes its own control is marked "May need no training". If '
    "it is trained, check its preprocessing, or raise --episodes and --max-steps."
)


class Analysis(NamedTuple):
    name: str
    run: Callable[[Study], Iterable[Panel]]
    cost: Literal["quick", "plays", "slow"] = "quick"


# Later analyses build on earlier ones. Those that draw on the timeline follow the last to add a clip.
FOR_AGENTS = [
    Analysis("Return", play.returns),
    Analysis("Probes", probes.scores),
    Analysis("Erasure", probes.erasure, "slow"),
    Analysis("Lens", probes.lens, "slow"),
    Analysis("State map", probes.state_map, "slow"),
    Analysis("Patching", circuits.channels),
    Analysis("Playing without the strongest channels", circuits.knockout, "plays"),
    Analysis("Circuit", circuits.circuit),
    Analysis("Playing with the circuit alone", circuits.circuit_in_play, "plays"),
    Analysis("Steering", steering.curve),
    Analysis("Sparse autoencoder", features.dictionary),
    Analysis("Playing through the autoencoder", features.dictionary_in_play, "plays"),
    Analysis("Pictures", play.pictures),
    Analysis("Saliency", maps.ranked_maps),
    Analysis("Memory", memory.horizon),
    Analysis("Self-talk", messages.faithfulness),
    Analysis("Shapley values", shapley.shapley_values, "slow"),
]
FOR_TEAMS = [
    Analysis("Return", play.returns),
    Analysis("Pictures", play.pictures),
    Analysis("Credit", credit.from_the_critic),
    Analysis("Shares of the return", credit.from_play),
    Analysis("Agreement", credit.agreement),
    Analysis("Interactions", teamwork.interactions),
    Analysis("Attention", teamwork.attention),
    Analysis("Reactions", teamwork.reactions),
    Analysis("Sub-teams", teamwork.groups),
    Analysis("Saliency", maps.teammates_maps),
    Analysis("Relevance clusters", teamwork.strategies, "slow"),
    Analysis("Probes", probes.scores, "slow"),
]


def analyse(
    agent: Agent,
    env: EnvSource = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    max_steps: int | None = None,
    site: str | None = None,
    concept: str | None = None,
    discount: float | None = None,
    full: bool = False,
    setup: str | None = None,
    seed: int = 0,
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    """Probe, patch, steer and explain an agent, or share out a team's credit, and check by playing.

    It records `steps` steps, plays `episodes` episodes for each intervention, and cuts them at
    `max_steps`. The defaults follow the agent's size, and settle only large effects on the return.
    `site` and `concept` say where to intervene and along what, and `full` adds the slow analyses.
    Given the `discount` that the critic was trained with, the timeline shows the advantage.

    Each finding's code starts with `setup`, which should define `agent` and `env`. `announce` is
    called with the name of each analysis as it starts.
    """
    chosen: dict[str, Any] = {"steps": steps, "episodes": episodes, "max_steps": max_steps}
    require_positive(**chosen)
    if discount is not None and not 0 <= discount <= 1:
        raise ValueError(f"discount is between 0 and 1, but got {discount!r}.")
    if isinstance(agent, Team) and concept:
        raise ValueError("A team's report does not steer, so it takes no concept. Pick a teammate.")
    usual = budget_for(agent, env).in_full() if full else budget_for(agent, env)
    budget = replace(usual, **{name: x for name, x in chosen.items() if x is not None})
    budget = replace(budget, most_against_copy=episodes or budget.most_against_copy)
    announce("Recording")
    study = Study(
        agent, env, budget, site=site, concept=concept, discount=discount, setup=setup, seed=seed
    )
    study.play["episodes"] = episodes or usual.episodes_like(study.rollout.actual)
    panels, slow = list[Panel](), []
    for name, run, cost in FOR_TEAMS if isinstance(agent, Team) else FOR_AGENTS:
        if not {"quick": True, "plays": budget.ample, "slow": full}[cost]:
            slow.append(name)
            continue
        announce(name)
        try:
            for panel in run(study):  # One that fails later keeps its earlier panels.
                is_in_doubt = study.is_skilled is False and run is not probes.scores
                panels.append(_in_doubt(panel) if is_in_doubt else panel)
        except (NotApplicableError, DivergedError, InexactError, MemoryError) as error:
            study.skipped[name] = str(error)
    skipped = study.skipped | _never_tried(study)
    skipped |= {"; ".join(slow): "These are slow, and --full adds them."} if slow else {}
    game = study.rollout.actual.settings["env"]
    title = f"An agent in {game}" if agent.name == game else f"{agent.name} in {game}"
    notes = [UNSKILLED] * (study.is_skilled is False) + _notes(panels, budget.max_steps)
    return Report(title, panels, study.timeline, notes, skipped, _settings(study))


def _in_doubt(panel: Panel) -> Panel:
    """Probes have untrained copies for controls. Any network may beat the other analyses' controls."""
    findings = [x if isinstance(x, str) else replace(x, may_be_innate=True) for x in panel.findings]
    return replace(panel, findings=findings)


def _never_tried(study: Study) -> dict[str, str]:
    skipped = {"Teammate credit": "This is one agent, and credit is shared out in a team."}
    if isinstance(study.agent.actual, Team):
        skipped = {
            "Patching, the circuit, steering and sparse features": "These study one network. For a "
            f"teammate's, add --teammate {study.agent.actual.names[0]}."
        }
    if "Value" not in study.timeline.lines:
        skipped["Value and advantage"] = "The agent gives no single value for a state."
    elif study.discount is None:
        skipped["Advantage"] = (
            "It takes the discount that the critic was trained with, which --discount gives, and a "
            "critic that was trained on the rewards as they are."
        )
    return skipped


def _notes(panels: Iterable[Panel], max_steps: int) -> list[str]:
    if not any(getattr(panel.result, "cut", torch.zeros(0)).any() for panel in panels):
        return []
    return [
        f"Episodes are shortened: each is cut at {max_steps} steps to keep the report quick. Returns "
        "count only those steps, so they are not whole games' scores. --max-steps raises the limit."
    ]


def _settings(study: Study) -> dict[str, object]:
    rollout, packages = study.rollout.actual, ("mechrl", "torch", "gymnasium")
    made, episodes = rollout.settings, len(rollout.episode.unique())
    return {
        "Agent": f"{made['agent']}, with weights {made['weights']}",
        "Environment": made["env"],
        "Actions": made["act"],
        "Recording": f"{len(rollout):,} steps of {episodes:,} episodes, on seed {study.seed}",
        "Tests in play": "{episodes} episodes for each arm, on seed {seed}".format(**study.play),
        "Intervals": "95%, by episode",
        "Versions": ", ".join(f"{name} {version(name)}" for name in packages),
    }
