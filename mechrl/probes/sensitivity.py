"""Testing with concept activation vectors (Kim et al., 2018)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate, mean_estimate
from mechrl.core.result import Result
from mechrl.core.targets import Target
from mechrl.engine.backward import FastKernels
from mechrl.engine.blocks import row_blocks
from mechrl.engine.gradients import gradients
from mechrl.engine.moments import mean_and_spread
from mechrl.probes.features import Features
from mechrl.probes.labels import Split, one_concept
from mechrl.probes.patterns import as_one_column, pattern, standardised
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("concept", "shuffled")
FEWEST_GROUPS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    """For each group of episodes, with the concept's vector (arm 0) and a shuffled one (arm 1).

    `values` is the mean change in the target per standard deviation of the concept. `shares` is the
    share of steps at which that change is positive, a tie counting half; its mean is the TCAV score.
    """

    values: Float[Tensor, "arm group"]
    shares: Float[Tensor, "arm group"]

    @property
    def score(self) -> float:
        """The TCAV score: the share of steps at which more of the concept raises the target."""
        return float(self.shares[0].mean())

    @property
    def estimate(self) -> Estimate:
        """The mean sensitivity, with its interval over the groups."""
        return mean_estimate(self.values[0])

    @property
    def p_value(self) -> float:
        """The larger of the two-sided p-values against no effect and against the shuffled vectors."""
        from scipy.special import stdtr

        gaps = torch.stack([self.values[0], self.values[0] - self.values[1]])
        groups = gaps.shape[1]
        t = (gaps.mean(1).abs() / gaps.std(1) * groups**0.5).nan_to_num(nan=0.0).min()
        return float(2 * stdtr(groups - 1, -float(t)))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"vector": arm, "tcav": float(shares.mean())}
            | dict(zip(("sensitivity", "low", "high"), mean_estimate(values), strict=True))
            | ({"p_value": self.p_value} if arm == ARMS[0] else {})
            for arm, values, shares in zip(ARMS, self.values, self.shares, strict=True)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart

        title = "Change in the target per standard deviation of the concept"
        return samples_chart(dict(zip(ARMS, self.values, strict=True)), title)


def tcav(
    agent: Agent,
    rollout: Rollout,
    site: str,
    concept: Any,
    target: Target,
    *,
    groups: int = 10,
    seed: int = 0,
) -> Sensitivity:
    """Whether moving a site along a concept's `cav` raises a target, such as `targets.action(2)`.

    Each vector comes from its own group of episodes. Vectors refitted to the same data, as in the
    paper, share their errors, which then pass the test for a concept that the agent ignores. A concept
    that is correlated with one that the agent uses still looks used.
    """
    agent.require_own(rollout)
    features, label = Features.of(rollout, site), as_one_column(one_concept(rollout, concept))
    if features.shape != agent.sites[site]:
        raise ValueError(f"The rollout holds {site!r} pooled, and TCAV needs all of it.")
    split = Split.of(rollout.episode, ~label.isnan(), groups, seed)
    if len(split.folds) < FEWEST_GROUPS:
        raise NotApplicableError(
            f"TCAV's test needs {FEWEST_GROUPS} groups of episodes, but has {len(split.folds)}."
        )
    labels = standardised(torch.stack([label, label[split.donor]], dim=1))
    mean, _ = mean_and_spread(x for _, x in features.batches(torch.cat(split.folds)))
    vectors = torch.stack([pattern(features, group, labels, mean) for group in split.folds])
    sizes = [len(group) for group in split.folds]
    slopes = _slopes(agent, rollout[torch.cat(split.folds)], site, target, vectors, sizes).split(
        sizes
    )
    values = torch.stack([each.mean(0) for each in slopes], dim=1)
    shares = torch.stack([(each.sign().mean(0) + 1) / 2 for each in slopes], dim=1)
    return Sensitivity(values, shares, settings={"agent": agent.name, "site": site, "seed": seed})


def _slopes(
    agent: Agent,
    steps: Rollout,
    site: str,
    target: Target,
    vectors: Float[Tensor, "group arm feature"],
    sizes: list[int],
) -> Float[Tensor, "step arm"]:
    """The target's slope along the vectors of each step's own group. The groups come in turn."""
    found = []
    for span in row_blocks(agent, len(steps)):
        with FastKernels():
            ((_, by_site),) = gradients(agent, agent.inputs(steps[span]), [site], target)
        found.append(by_site[site].flatten(1).cpu().double() @ vectors.flatten(0, 1).T)
    group = torch.repeat_interleave(torch.tensor(sizes))
    return torch.cat(found).unflatten(1, vectors.shape[:2])[torch.arange(len(group)), group]
