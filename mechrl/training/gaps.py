"""How well an agent holds each concept in each task, and the weights over tasks that follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.probes import metrics
from mechrl.probes.fitting import fit
from mechrl.probes.labels import Concept, ConceptChoice, Kinds, as_choice, read_concepts
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("score", "shuffled", "untrained")


@dataclass(frozen=True, eq=False, repr=False)
class ConceptGaps(Result):
    """Held-out probe scores in each task, beside shuffled labels and an untrained copy.

    A score is 1 for a concept that is read without error, and 0 for no better than guessing among
    all tasks' labels. `errors` holds each episode's error, and the error that a score of 0 stands for.
    `skipped` says why a concept was left out.
    """

    tasks: Sequence[str]
    concepts: Sequence[str]
    errors: Float[Tensor, "episode concept arm 2"]
    task: Int[Tensor, " episode"]
    floor: float
    skipped: Mapping[str, str]

    @property
    def values(self) -> Float[Tensor, "task concept"]:
        """The scores, with NaN where a concept has no label in a task."""
        sums = self.errors.new_zeros(len(self.tasks), *self.errors.shape[1:])
        return _score(sums.index_add_(0, self.task, self.errors))[..., 0]

    @property
    def gaps(self) -> Float[Tensor, " task"]:
        """The mean of 1 - score over a task's concepts. A task with none gets the others' mean."""
        gaps = (1 - self.values).clamp(0, 1).nanmean(1)
        return gaps.where(~gaps.isnan(), gaps.nanmean())

    @property
    def weights(self) -> Float[Tensor, " task"]:
        """Each task's share of the episodes, in proportion to `floor` plus its gap."""
        need = self.floor + self.gaps
        return need / need.sum()

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task and each concept that is labelled in it."""
        import pandas as pd

        rows, weights = [], self.weights.tolist()
        for number, task in enumerate(self.tasks):
            for concept, errors in zip(
                self.concepts, self.errors[self.task == number].unbind(1), strict=True
            ):
                if len(errors := errors[errors[:, 0, 1] > 0]):
                    value, low, high = (x.tolist() for x in jackknife(errors, _score))
                    rows.append(
                        {"task": task, "concept": concept, "score": value[0]}
                        | {"low": low[0], "high": min(high[0], 1.0)}
                        | dict(zip(ARMS[1:], value[1:], strict=True))
                        | {"episodes": len(errors), "weight": weights[number]}
                    )
        return pd.DataFrame(rows)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.training.guidance_charts import gaps_chart

        return gaps_chart(
            self.to_frame(), dict(zip(self.tasks, self.weights.tolist(), strict=True))
        )


def concept_gaps(
    rollout: Rollout,
    site: str,
    concepts: ConceptChoice,
    tasks: Any,
    *,
    kind: Kinds = None,
    agent: Agent | None = None,
    floor: float = 0.1,
    seed: int = 0,
) -> ConceptGaps:
    """Score each concept in each task, to weight the tasks whose concepts `site` does not hold.

    One probe for each concept is fitted to all tasks, and scored on each one's held-out episodes.
    `tasks` has a name or a number for each step, the same throughout an episode. A concept counts
    only in the tasks where it is labelled. `concepts`, `kind` and `agent` are as in `probes.fit`.
    `floor` is the weight of a task whose concepts are all held; one that holds none has 1 more.
    """
    require_floor(floor)
    names, task = _task_of_each_episode(rollout, tasks)
    usable, skipped = _usable(rollout, concepts, kind)
    kinds: Any = {each.name: "classes" if each.classes else "regression" for each in usable}
    scores = fit(
        rollout,
        {each.name: each.values for each in usable},
        site,
        kind=kinds,
        agent=agent,
        untrained=1,
        observation=False,
        seed=seed,
        progress=False,
    )
    episode = rollout.episode.unique(return_inverse=True)[1]
    errors = torch.zeros(len(task), len(usable), len(ARMS), 2, dtype=torch.float64)
    for number, each in enumerate(usable):
        tallies = scores.tallies[each.name][:, 0, [0, 1, 3]]  # The raw observation is arm 2.
        labelled = episode[~each.values.isnan()].unique()
        errors[labelled, number] = _errors(tallies, scores.metrics[each.name])
    settings = {**scores.settings, "site": site}
    found = [each.name for each in usable]
    return ConceptGaps(names, found, errors, task, floor, skipped, settings=settings)


def require_floor(floor: float) -> None:
    if not 0 < floor < torch.inf:
        raise ValueError(
            f"floor must be above 0, but got {floor}. A task that is never played would be forgotten."
        )


def _usable(
    rollout: Rollout, concepts: ConceptChoice, kind: Kinds
) -> tuple[list[Concept], dict[str, str]]:
    """An agent that is still learning may never get to where a concept has labels."""
    chosen = None if concepts is None else as_choice(concepts)
    if chosen is None:
        raise ValueError("Name the concepts that the agent should come to hold.")
    names = [chosen] if isinstance(chosen, str) else chosen
    given = names if isinstance(names, Mapping) else {n: rollout.concepts[n] for n in names}
    if isinstance(kind, Mapping) and kind.keys() - given.keys():
        read_concepts(rollout, given, kind)  # It names the stray concept.
    usable, skipped = [], {}
    for name, labels in given.items():
        try:
            own = kind.get(name) if isinstance(kind, Mapping) else kind
            usable += read_concepts(rollout, {name: labels}, own)[0]
        except NotApplicableError as error:
            skipped[name] = str(error)
    if not usable:
        raise NotApplicableError(" ".join(skipped.values()) or "There are no concepts to probe.")
    return usable, skipped


def _task_of_each_episode(
    rollout: Rollout, tasks: Any
) -> tuple[list[str], Int[Tensor, " episode"]]:
    """The tasks' names in order of appearance, and each episode's number among them."""
    labels = np.asarray(tasks.cpu() if isinstance(tasks, Tensor) else tasks)
    if labels.shape != (len(rollout),):
        raise ValueError(
            f"tasks needs a name or a number for each of {len(rollout)} steps, not {labels.shape}."
        )
    names, first, index = np.unique(labels.astype(str), return_index=True, return_inverse=True)
    by_step = torch.from_numpy(first.argsort().argsort()[index])
    ids, episode = rollout.episode.unique(return_inverse=True)
    task = torch.zeros_like(ids).scatter_(0, episode, by_step)
    if not torch.equal(task[episode], by_step):
        raise ValueError("An episode belongs to one task, but tasks changes within an episode.")
    return names[first.argsort()].tolist(), task


def _errors(
    tallies: Float[Tensor, "episode arm statistic"], metric: str
) -> Float[Tensor, "episode arm 2"]:
    """Terms whose ratio over all episodes is 1 minus the score of `probes.fit`.

    The spread of the labels and the sizes of the classes are those of all tasks together, since a
    concept may be constant within one.
    """
    total = tallies.sum(0)
    if metric == metrics.R2:
        count, mean = total[:, 0], total[:, 1] / total[:, 0]
        variance = total[:, 2] / count - mean.square()
        return torch.stack([tallies[..., 3], tallies[..., 0] * variance], dim=-1)
    (counts, hits), sizes = tallies.chunk(2, dim=-1), total.chunk(2, dim=-1)[0]
    wrong_by_chance, sizes = 1 - 1 / (sizes > 0).sum(-1), sizes.clamp_min(1)
    misses, weight = ((counts - hits) / sizes).sum(-1), (counts / sizes).sum(-1)
    return torch.stack([misses, weight * wrong_by_chance], dim=-1)


def _score(sums: Float[Tensor, "*batch 2"]) -> Float[Tensor, "*batch"]:
    return 1 - sums[..., 0] / sums[..., 1]
