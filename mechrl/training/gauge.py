"""Measuring a network's weights on fixed states: probes, drift, idle units and credit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.sites import Site
from mechrl.probes.features import Read
from mechrl.probes.fitting import fit
from mechrl.probes.labels import Kinds, read_concepts
from mechrl.probes.learning import with_controls
from mechrl.probes.scores import ProbeScores
from mechrl.probes.similarity import FEWEST_EPISODES, Similarity, cka
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout
from mechrl.teams import Credit, Team, attribute
from mechrl.teams.credit.baselines import has_no_op
from mechrl.teams.roster import CRITIC
from mechrl.training.measurement import ALONE, Measurement, Reading

# A range this far below a layer's largest activation is rounding.
ROUNDING = 1e-6
DORMANT_BELOW = 0.1
CKA_BATCH, CREDIT_STATES, CREDIT_DRAWS = 128, 128, 8


@dataclass(frozen=True)
class Probing:
    """`names` is None for the recorded labels, or for all of a rollout's concepts if it has none."""

    names: Sequence[str] | None
    kind: Kinds
    read: Read
    max_features: int | None
    seed: int

    def kinds_of(self, names: Sequence[str]) -> Kinds:
        if not isinstance(self.kind, Mapping):
            return self.kind
        return {name: kind for name, kind in self.kind.items() if name in names}

    def labels(self, steps: Rollout) -> dict[str, Tensor]:
        known = steps.concepts
        if self.names is not None:
            return {name: known[name] for name in self.names if name in known}
        flat = {name: x for name, x in known.items() if x.ndim <= 2}
        return {name: x for name, x in flat.items() if f"concepts/{name}" in steps.columns} or flat

    def check(self, parts: Mapping[str, Rollout]) -> None:
        known = {name: x for part in parts.values() for name, x in part.concepts.items()}
        for name in [*(self.names or ()), *(self.kind if isinstance(self.kind, Mapping) else ())]:
            if name not in known:
                raise UnknownNameError("concept", name, known, "A function of (env) works too.")
            if known[name].ndim > 2:
                raise ValueError(f"{name!r} is a map, and the monitor probes numbers and vectors.")


class Gauge:
    """Measures any weights of one architecture on the same states, against the `first` ones."""

    def __init__(
        self, first: Agent, states: Rollout, sites: Sequence[Site], probing: Probing
    ) -> None:
        self.states, self.sites, self.probing = states, sites, probing
        self.skipped: dict[str, str] = {}
        self._first = parts_of(first, self._replay(first))
        self._labels = {name: self._usable(name, part) for name, part in self._first.items()}
        self._alive_at_first = {
            name: {site for site in part.sites if idle_units(part, site)[0] < 1}
            for name, part in self._first.items()
        }
        self._raw: dict[str, ProbeScores] = {}

    def measure(self, agent: Agent, untrained: Sequence[Measurement] = ()) -> Measurement:
        """`untrained` are earlier measurements of the copies that are this agent's controls."""
        steps, readings = self._replay(agent), {}
        for name, part in parts_of(agent, steps).items():
            idle = {site: idle_units(part, site) for site in part.sites}
            readings[name] = Reading(
                self._probes(name, part, [copy.readings[name].probes for copy in untrained]),
                self._drift(name, part, [site for site, (dead, _) in idle.items() if dead < 1]),
                {site: dead for site, (dead, _) in idle.items()},
                {site: dormant for site, (_, dormant) in idle.items()},
            )
        return Measurement(readings, self._credit(agent, steps), list(map(_lean, untrained)))

    def _replay(self, agent: Agent) -> Rollout:
        return replay(agent, self.states, sites=self.sites, progress=False)

    def _usable(self, agent: str, steps: Rollout) -> dict[str, Tensor]:
        usable = {}
        for name, labels in self.probing.labels(steps).items():
            try:
                read_concepts(steps, {name: labels}, self.probing.kinds_of([name]))
                usable[name] = labels
            except NotApplicableError as error:
                self.skipped[name if len(self._first) == 1 else f"{name} in {agent}"] = str(error)
        return usable

    def _probes(
        self, agent: str, steps: Rollout, copies: Sequence[ProbeScores | None]
    ) -> ProbeScores | None:
        labels, probing = self._labels[agent], self.probing
        if not labels:
            return None
        own = fit(
            steps,
            labels,
            kind=probing.kinds_of(list(labels)),
            read=probing.read,
            untrained=0,
            observation=agent not in self._raw,
            max_features=probing.max_features,
            seed=probing.seed,
            progress=False,
        )
        return with_controls(own, self._raw.setdefault(agent, own), list(filter(None, copies)))

    def _drift(self, agent: str, steps: Rollout, alive: Sequence[str]) -> dict[str, Similarity]:
        """A site that never changes has no CKA."""
        first, sites = self._first[agent], [x for x in alive if x in self._alive_at_first[agent]]
        if not sites or len(steps.episode.unique()) < FEWEST_EPISODES:
            return {}
        read, seed = self.probing.read, self.probing.seed
        pairs = cka(first, steps, sites=sites, read=read, batch_size=CKA_BATCH, seed=seed)
        return {
            site: Similarity(pairs.sums[:, [at]][:, :, [at]], [site], [site])
            for at, site in enumerate(sites)
        }

    def _credit(self, team: Agent, steps: Rollout) -> Credit | None:
        if not isinstance(team, Team) or not team.roster.critics:
            return None
        generator = torch.Generator().manual_seed(self.probing.seed)
        rows = torch.randperm(len(steps), generator=generator)[:CREDIT_STATES].sort().values
        if has_no_op(team, steps):
            return attribute(team, steps[rows], baseline="noop", seed=self.probing.seed)
        return attribute(team, steps[rows], draws=CREDIT_DRAWS, seed=self.probing.seed)


def parts_of(agent: Agent, steps: Rollout) -> dict[str, Rollout]:
    """The steps and sites of each teammate and of the critic; or those of the one agent."""
    if not isinstance(agent, Team):
        return {ALONE: steps}
    teammates = tuple(f"sites/{name}." for name in agent.names)
    rest = {key: x for key, x in steps.columns.items() if not key.startswith(teammates)}
    parts = {name: agent[name].view(steps) for name in agent.names}
    parts[CRITIC] = replace(steps, columns=rest)
    return {name: part for name, part in parts.items() if part.sites}


def idle_units(steps: Rollout, site: str) -> tuple[float, float]:
    """The shares of a site's units, or channels, that are dead and that are dormant.

    A dead one is the same in every state. A dormant one's mean size is at most a tenth of its
    layer's (Sokar et al., 2023).
    """
    rows = steps[site].float()
    rows = rows[:, None] if rows.ndim == 1 else rows
    axis = steps.channel_axis(steps.site_column(site))

    def by_unit(entries: Tensor) -> Tensor:
        return entries.movedim(axis, 0).reshape(entries.shape[axis], -1)

    highest, lowest = by_unit(rows.amax(0)), by_unit(rows.amin(0))
    sizes = by_unit(torch.linalg.vector_norm(rows, 1, dim=0)).mean(1)
    if not sizes.isfinite().all():
        raise DivergedError(f"The activations at {site!r} hold a NaN or an infinity.")
    is_dead = (highest - lowest).amax(1) <= ROUNDING * highest.maximum(-lowest).max()
    is_dormant = sizes <= DORMANT_BELOW * sizes.mean()
    return float(is_dead.double().mean()), float(is_dormant.double().mean())


def _lean(copy: Measurement) -> Measurement:
    """A copy's probe scores are among the controls of the agent's own already."""
    readings = {name: replace(each, probes=None) for name, each in copy.readings.items()}
    return replace(copy, readings=readings)
