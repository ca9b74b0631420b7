"""Probing a series of checkpoints on the same states, to see when each concept appears or fades."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb, isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent, SiteNames
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.probes.checkpoints import Checkpoints, Loader, find_checkpoints, open_checkpoint
from mechrl.probes.features import Read
from mechrl.probes.fitting import fit
from mechrl.probes.labels import Concept, ConceptChoice, Kind, Kinds, read_concepts
from mechrl.probes.metrics import score
from mechrl.probes.scores import SMALLEST_GAP, ProbeScores
from mechrl.probes.states import matching_sites, replayed
from mechrl.rollouts.play import counted
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.workers import Workers

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Dynamics(Result):
    """Each checkpoint's probe `scores`, in order. `skipped` says why a file or concept has none."""

    scores: Mapping[str, ProbeScores]
    skipped: Mapping[str, str]

    @property
    def values(self) -> Float[Tensor, "checkpoint site concept"]:
        return torch.stack([scores.values for scores in self.scores.values()])

    def to_frame(self) -> "pd.DataFrame":
        """The rows of `ProbeScores.to_frame` for each checkpoint, and the `change` from the last."""
        import pandas as pd

        frames = []
        changes = torch.stack(self._differences(tests=1))
        for at, (name, scores) in enumerate(self.scores.items()):
            change, low, high = changes[:, at, at - 1].numpy() * (1 if at else torch.nan)
            frames.append(scores.to_frame().assign(change=change, change_low=low, change_high=high))
            frames[-1].insert(0, "checkpoint", name)
        return pd.concat(frames, ignore_index=True)

    def milestones(self) -> "pd.DataFrame":
        """For each site and concept, the checkpoint from which it stays `decodable` or `learned` up
        to its `peak`, and the one from which it stays surely below that peak (`faded`).

        The fall is tested on paired episodes, allowing for every pair of checkpoints and every site.
        """
        import pandas as pd

        names, rows = list(self.scores), []
        change, _, high = self._differences(max(comb(len(names), 2), 1) * self.values.shape[1])
        is_below = (high < 0) & (change < -SMALLEST_GAP)
        groups = self.to_frame().groupby(["site", "concept"], sort=False)
        for cell, ((site, concept), curve) in enumerate(groups):
            peak = int(curve["score"].argmax())
            flags = {
                x: curve[x].fillna(False).tolist()[: peak + 1] for x in ("decodable", "learned")
            }
            flags["faded"] = is_below[:, peak, cell].tolist()
            since = {flag: _since(names, holds) for flag, holds in flags.items()}
            rows.append({"site": site, "concept": concept, "peak": names[peak], **since})
        return pd.DataFrame(rows)[["site", "concept", "decodable", "learned", "peak", "faded"]]

    def _differences(self, tests: int) -> tuple[Tensor, ...]:
        """Each checkpoint's score minus each other's, with its interval, by row of their tables."""
        estimates = []
        for concept, metric in next(iter(self.scores.values())).metrics.items():

            def differences(sums: Tensor, metric: str = metric) -> Tensor:
                scores = score(sums, metric)
                return scores.unsqueeze(-2) - scores.unsqueeze(-3)

            sums = [each.tallies[concept][:, :, 0] for each in self.scores.values()]
            estimates.append(torch.stack(jackknife(torch.stack(sums, dim=1), differences, tests)))
        return torch.cat(estimates, dim=-1).unbind()

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.representation_charts import dynamics_chart

        return dynamics_chart(self.to_frame())

    def __repr__(self) -> str:
        reasons = [f"Skipped {name}: {reason}." for name, reason in self.skipped.items()]
        return "\n".join([super().__repr__(), *reasons])


def dynamics(
    checkpoints: Checkpoints,
    rollout: Rollout,
    concepts: ConceptChoice = None,
    sites: SiteNames | None = None,
    *,
    agent: Agent | None = None,
    load: Loader | None = None,
    key: str | None = None,
    pattern: str | None = None,
    kind: Kinds = None,
    read: Read = "flat",
    untrained: int = 3,
    observation: bool = True,
    folds: int = 5,
    max_features: int | None = 2048,
    seed: int = 0,
    n_jobs: int = 1,
    progress: bool = True,
) -> Dynamics:
    """Replay every checkpoint on the rollout's states, and probe them all with the same folds.

    The states are fixed, so a change in score is a change in the network and not in where it goes.

    `checkpoints` is a folder, ordered by the numbers in its files' names and narrowed by the glob
    `pattern`; or, in your own order, a list of paths or a dict of agents or paths. State dicts are
    fitted to `agent`, by default the recorded one, which is not changed; `key` is as in
    `mechrl.load`. `load`, a function from a path to an agent, replaces that and the reading of SB3
    zips. `sites` are by default the recorded ones, or else the hidden layers.

    `n_jobs` spreads the checkpoints and the untrained copies over joblib's workers, which open the
    files themselves. `read` is "flat" or "pooled", and the other options are `fit`'s.
    """
    found, unnumbered = find_checkpoints(checkpoints, pattern)
    # Labels such as the return-to-go come from steps that a replay of rollout[rows] would lack.
    usable, unusable = read_concepts(rollout, concepts, kind)
    labels = {concept.name: _labels(concept) for concept in usable}
    kinds: dict[str, Kind] = {c.name: "classes" if c.classes else "regression" for c in usable}
    options: dict[str, Any] = {"folds": folds, "max_features": max_features, "seed": seed}
    options |= {"kind": kinds, "read": read, "progress": False}
    like = rollout.agent if agent is None else agent
    sources = [x.absolute() if isinstance(x, Path) else x for x in found.values()]
    sources[0] = first = open_checkpoint(sources[0], like, load, key)
    chosen = matching_sites(first, rollout, sites)

    def probe(parts: Sequence[tuple[int, int | None]]) -> Iterator[tuple[str, ProbeScores]]:
        """For each checkpoint, or its nth untrained copy, the architecture and the scores."""
        for at, copy in parts:
            network = open_checkpoint(sources[at], like, load, key)
            shape = f"{type(network.module).__qualname__} {network.sites!r}"
            network = network if copy is None else network.untrained(seed + copy)
            raw = observation and at == 0 and copy is None
            with replayed(network, rollout, chosen) as steps:
                yield shape, fit(steps, labels, untrained=0, observation=raw, **options)

    with Workers(n_jobs) as workers:
        trained = workers.map(probe, [(at, None) for at in range(len(found))])
        shapes, own = zip(
            *counted(trained, len(found), "checkpoint", "Probing", progress), strict=True
        )
        # Agents of different architectures each get their own untrained copies.
        fresh = [(shapes.index(x), n) for x in dict.fromkeys(shapes) for n in range(untrained)]
        copies = list(counted(workers.map(probe, fresh), len(fresh), "copy", "Controls", progress))
    scores = {
        name: with_controls(each, own[0], [copy for of, copy in copies if of == shape])
        for name, shape, each in zip(found, shapes, own, strict=True)
    }
    settings = {**rollout.settings, "steps": len(rollout), "folds": folds, "probe_seed": seed}
    return Dynamics(scores, unnumbered | unusable, settings=settings)


def _labels(concept: Concept) -> Any:
    if concept.classes is None:
        return concept.values
    return [None if isnan(x) else concept.classes[int(x)] for x in concept.values.tolist()]


def with_controls(own: ProbeScores, first: ProbeScores, copies: list[ProbeScores]) -> ProbeScores:
    """`own`, with the first checkpoint's arm for the observation and an arm for each copy."""
    tallies = {}
    for name, arms in own.tallies.items():
        fresh = [copy.best_tallies[name][:, :, None] for copy in copies] or [arms[:, :, 3:]]
        tallies[name] = torch.cat([arms[:, :, :2], first.tallies[name][:, :, 2:3], *fresh], dim=2)
    return replace(own, tallies=tallies)


def _since(names: list[str], holds: list[bool]) -> str | None:
    """Where the closing run of true values begins."""
    start = max((at + 1 for at, flag in enumerate(holds) if not flag), default=0)
    return names[start] if start < len(holds) else None
