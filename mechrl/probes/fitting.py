"""Probing every site for every concept, beside the controls."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import require_positive
from mechrl.probes import metrics
from mechrl.probes.crossfit import Fitted, Task, cross_fit
from mechrl.probes.features import Features, Read, narrowed, require_room
from mechrl.probes.labels import (
    ConceptChoice,
    Kinds,
    Split,
    as_choice,
    by_missingness,
    read_concepts,
)
from mechrl.probes.scores import ProbeScores
from mechrl.probes.states import replayed
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.workers import require_jobs

BySite: TypeAlias = Mapping[str, Mapping[str, Fitted]]


def fit(
    rollout: Rollout,
    concepts: ConceptChoice = None,
    sites: str | Sequence[str] | None = None,
    *,
    kind: Kinds = None,
    read: Read = "flat",
    agent: Agent | None = None,
    untrained: int = 3,
    observation: bool = True,
    penalty: float | None = None,
    folds: int = 5,
    max_features: int | None = 2048,
    seed: int = 0,
    n_jobs: int = 1,
    progress: bool = True,
) -> ProbeScores:
    """Fit a linear probe for each site and concept, and score it on held-out episodes.

    A score shows that a concept can be read from a site, not that the agent uses it.

    `concepts` are labels by name, or names in `rollout.concepts`, with NaN or None for a missing
    label. By default they are all of the rollout's, and `sites` are all that were recorded. `kind` is
    "regression" or "classes", for all concepts or by name; otherwise text, two values, and integers
    with up to ten values are classes. A feature map is `read` "flat", "pooled" over positions, or by
    "position" against a map of labels. A site wider than `max_features` is read through that many
    principal components, which is exact if there are no more steps than that. `penalty` is a fixed
    `alpha` (one over `C` for classes) in place of one tuned on other episodes.

    The controls are shuffled labels, the raw `observation`, and `untrained` copies of `agent`, by
    default the recorded one. Copies differ by more than episodes do, so it takes two or more to call
    a concept learned.

    `n_jobs` spreads the moments of a recorded site over joblib's workers, if it is too long to keep
    in memory.
    """
    require_positive(folds=folds, max_features=max_features)
    require_jobs(n_jobs)
    if folds < 2 or (penalty is not None and not penalty > 0):
        raise ValueError(f"Probes need folds >= 2 and penalty > 0, but got {folds} and {penalty}.")
    names = recorded_sites(rollout, sites)
    positions = _shared_positions({site: Features.of(rollout, site, read) for site in names})
    concepts = None if concepts is None else as_choice(concepts)
    usable, skipped = read_concepts(rollout, concepts, kind, positions)
    episode = rollout.episode.repeat_interleave(positions.numel())
    split = partial(Split.of, episode, folds=folds, seed=seed)
    tasks = [Task(same, split(~same[0].values.isnan()), penalty) for same in by_missingness(usable)]
    descriptions: dict[str, str] = {}

    def probe(source: Features, shuffled: bool = False) -> dict[str, Fitted]:
        require_room(source, max_features, folds)
        source = narrowed(source, max_features, seed)
        descriptions.setdefault(source.name, source.description)
        jobs = n_jobs if shuffled else 1  # The controls may be in a folder that workers cannot see.
        return {k: v for task in tasks for k, v in cross_fit(source, task, shuffled, jobs).items()}

    agent = agent or rollout.agent
    copies = untrained if agent and "obs" in rollout.trees else 0
    with progress_bar(len(names) * (1 + copies), "site", "Probing", progress) as bar:

        def probe_sites(source: Rollout, shuffled: bool) -> BySite:
            fits = {}
            for site in names:
                if shuffled or site in source.sites:
                    fits[site] = probe(Features.of(source, site, read), shuffled)
                bar.update()
            return fits

        trained, by_copy = probe_sites(rollout, shuffled=True), []
        for copy in range(copies):
            assert agent is not None
            own = agent.resolve(s for s in names if s in agent.sites and s in rollout.sites)
            with replayed(agent.untrained(seed + copy), rollout, own) as control:
                by_copy.append(probe_sites(control, shuffled=False))
    seen = _observation(rollout, read, positions) if observation else None
    raw = {} if seen is None else probe(seen)
    return ProbeScores(
        tallies={c.name: _stack_arms(c.name, trained, raw, by_copy) for c in usable},
        metrics={c.name: metrics.BALANCED_ACCURACY if c.classes else metrics.R2 for c in usable},
        probes={
            site: {name: fit.probe for name, fit in fits.items()} for site, fits in trained.items()
        },
        read=descriptions,
        skipped=skipped,
        best_tallies={
            c.name: torch.stack([fits[c.name].best_tally for fits in trained.values()], dim=1)
            for c in usable
        },
        settings={**rollout.settings, "steps": len(rollout), "folds": folds, "probe_seed": seed},
    )


def recorded_sites(rollout: Rollout, sites: str | Sequence[str] | None) -> list[str]:
    names = [sites] if isinstance(sites, str) else list(rollout.sites if sites is None else sites)
    if not names:
        raise ValueError("There are no sites to read. Name some in record(sites=...).")
    return names


def _shared_positions(features: Mapping[str, Features]) -> torch.Size:
    shapes = {site: tuple(each.positions) for site, each in features.items()}
    first = next(iter(features.values()))
    if len(set(shapes.values())) > 1 or (first.read == "position" and not first.positions):
        raise ValueError(
            f"read='position' needs feature maps of one size, but the sites' are {shapes}. Name the "
            "sites that match the labels."
        )
    return first.positions


def _observation(rollout: Rollout, read: Read, positions: torch.Size) -> Features | None:
    """The raw observation is never pooled, which would weaken it as a control."""
    if "obs" not in rollout.trees or (positions and not isinstance(rollout.trees["obs"], str)):
        return None
    features = Features.of(rollout, "obs", read if positions else "flat")
    return features if features.positions == positions else None


def _stack_arms(
    concept: str, trained: BySite, observation: Mapping[str, Fitted], untrained: Sequence[BySite]
) -> Tensor:
    by_site = []
    for site, fits in trained.items():
        own, controls = (
            fits[concept],
            [observation, *(copy.get(site) for copy in untrained or [{}])],
        )
        tallies = [
            own.tally,
            own.shuffled_tally,
            *(c[concept].best_tally if c else None for c in controls),
        ]
        by_site.append(
            torch.stack([own.tally * torch.nan if x is None else x for x in tallies], dim=1)
        )
    return torch.stack(by_site, dim=1)
