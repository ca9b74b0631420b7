"""Running a report's analyses, on a budget that keeps the quick ones under a minute."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError
from mechrl.report import features, maps, memory, panels, shapley, team
from mechrl.report.page import Report
from mechrl.report.study import Budget, Study
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.teams import Team

# Later analyses build on what earlier ones found.
QUICK = {
    "Return": Study.returns,
    "Pictures": Study.draw,
    "Probes": Study.probe,
    "Patching": Study.patch,
    "Steering": Study.steer,
    "Saliency": maps.ranked_maps,
    "Memory": memory.horizon,
}
SLOW = {
    "Erasure": Study.erase,
    "Lens": Study.lens,
    "State map": Study.map_states,
    "Circuit": Study.find_circuit,
    "Shapley values": shapley.shapley_values,
    "Sparse autoencoder": features.dictionary,
}

# An observation with more entries than this is taken for a picture, which is slow to make and read.
LARGEST_VECTOR = 2000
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
    full: bool = False,
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    """Probe, patch, steer and explain an agent, or share out a team's credit, and check by playing.

    Args:
        steps, episodes, max_steps: How many steps to record, how many episodes to play for each
            intervention, and where to cut episodes. The defaults depend on the observation's size.
        site, concept: Where to knock out and steer, and along what. By default the report picks.
        full: Whether to add the slow analyses.
        announce: Called with the name of each analysis as it starts.
    """
    budget = _budget(agent, steps=steps, episodes=episodes, max_steps=max_steps)
    announce("Recording")
    study = Study(agent, env, budget, site and agent.sites.info(site).name, concept, seed)
    quick, slow = (team.QUICK, team.SLOW) if isinstance(agent, Team) else (QUICK, SLOW)
    for name, analysis in (quick | slow if full else quick).items():
        announce(name)
        try:
            for panel in analysis(study):
                study.panels.append(panel)
        except (NotApplicableError, DivergedError) as error:
            study.skipped[name] = str(error)
    if not full:
        study.skipped[", ".join(slow)] = "These are slow, and --full adds them."
    env_id = study.rollout.settings["env"]
    title = f"An agent in {env_id}" if agent.name == env_id else f"{agent.name} in {env_id}"
    notes = panels.notes(study.panels, budget.max_steps)
    return Report(
        title, study.panels, study.timeline, notes, study.skipped, _settings(study.rollout, seed)
    )


def _budget(agent: Agent, **chosen: int | None) -> Budget:
    entries = sum(leaf.numel() for leaf in tree.leaves(agent.network.example.obs))
    usual = FOR_PICTURES if entries > LARGEST_VECTOR else FOR_VECTORS
    usual = team.BUDGET if isinstance(agent, Team) else usual
    return replace(usual, **{name: value for name, value in chosen.items() if value is not None})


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
