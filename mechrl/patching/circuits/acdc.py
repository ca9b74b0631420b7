"""ACDC (Conmy et al. 2023): removing edges one by one, from the output back to the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mechrl.core.errors import require_memory
from mechrl.core.targets import Target
from mechrl.patching.circuits.nodes import OUTPUT, Edges, flatten
from mechrl.patching.circuits.runs import Pairs, Run
from mechrl.patching.circuits.stages import Stage
from mechrl.patching.parts import along
from mechrl.rollouts.play import progress_bar


@torch.no_grad()
def prune_edges(pairs: Pairs, target: Target, threshold: float, progress: bool) -> Edges:
    """For each edge, how much further from the model its removal took the circuit at its turn.

    That is a share of the empty circuit's distance. An edge that scores under `threshold` stays out.
    One whose receiver no longer reaches the output is dropped untried, and scores zero.
    """
    size = sum(pairs.agent.sites[site].numel() for site in pairs.sites)
    require_memory(16 * size * len(pairs), "ACDC", "Use fewer pairs.")
    search = _Search(pairs, target)
    scores = {sites: torch.zeros(links.shape) for sites, links in pairs.links.items()}
    with progress_bar(int(flatten(pairs.links).sum()), "edge", "ACDC", progress) as bar:
        for position, stage in reversed(list(enumerate(pairs.stages))):
            for part in reversed(range(stage.parts)):
                is_read = search.reaches_output(stage.receiver, part)
                for sender, links in reversed(list(stage.links.items())):
                    sites, senders = (sender, stage.receiver), links[:, part].nonzero()[:, 0]
                    if not is_read:
                        search.kept[sites][:, part] = False
                    for each in senders.tolist() * is_read:
                        score = search.try_without(position, sender, each, part, threshold)
                        scores[sites][each, part] = score
                    bar.update(len(senders))
    return scores


class _Search:
    """The circuit so far, with every site's values under it."""

    def __init__(self, pairs: Pairs, target: Target) -> None:
        self.pairs, self.target, self.runs = pairs, target, list(pairs.runs())
        self.kept = {sites: links.clone() for sites, links in pairs.links.items()}
        self.values = [run.with_edges(self.kept) for run in self.runs]
        self.before = [run.measure(target, run.output) for run in self.runs]
        self.empty = sum(float(run.gap(target).abs().sum()) for run in self.runs)
        self.distance = self._distance(self.values)

    def reaches_output(self, site: str, part: int) -> bool:
        outgoing = (kept[part].any() for (sender, _), kept in self.kept.items() if sender == site)
        return site == OUTPUT or any(outgoing)

    def try_without(
        self, position: int, sender: str, part: int, receiver: int, threshold: float
    ) -> float:
        stage, *later = self.pairs.stages[position:]
        kept = self.kept[sender, stage.receiver]
        kept[part, receiver] = False
        blocks = zip(self.runs, self.values, strict=True)
        values = [self._rerun(run, now, stage, receiver, later) for run, now in blocks]
        distance = self._distance(values)
        score = distance - self.distance
        if score < threshold:
            self.values, self.distance = values, distance
        else:
            kept[part, receiver] = True
        return score

    def _rerun(
        self, run: Run, now: dict[str, Any], stage: Stage, part: int, later: Sequence[Stage]
    ) -> dict[str, Any]:
        site = stage.receiver
        seen = {sender: self.kept[sender, site][:, part] for sender in stage.links}
        new = stage.seen_by(run.inputs, now, run.ablated, seen)
        if site != OUTPUT:
            is_part = torch.arange(stage.parts, device=new.device) == part
            new = torch.where(along(is_part, stage.agent.sites.info(site)), new, now[site])
            if torch.equal(new, now[site]):
                return now
        return run.with_edges(self.kept, now | {site: new}, later)

    def _distance(self, values: Sequence[dict[str, Any]]) -> float:
        total: Tensor | float = 0.0
        for run, before, found in zip(self.runs, self.before, values, strict=True):
            total += (run.measure(self.target, found[OUTPUT]) - before).abs().sum()
        return float(total) / self.empty
