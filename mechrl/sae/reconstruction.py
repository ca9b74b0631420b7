"""How well a dictionary rebuilds activations that it was not trained on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.engine.moments import mean_and_spread
from mechrl.probes.states import input_blocks
from mechrl.rollouts.rollout import Rollout
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.firing import firings
from mechrl.sae.samples import Samples
from mechrl.steering.divergence import Divergence

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

DENSE = 0.1
STEPS_FOR_KL = 2000
# Few episodes give intervals that would reach past what a measure can be.
POSSIBLE = {
    "variance explained": (None, 1),
    "L0": (0, None),
    "action KL": (0, None),
    "same action": (0, 1),
}


@dataclass(frozen=True, eq=False, repr=False)
class Reconstruction(Result):
    """Each measure as a numerator and a denominator for every episode, and how often features fire."""

    sums: dict[str, Float[Tensor, "episode 2"]]
    frequency: Float[Tensor, " feature"]

    @property
    def values(self) -> Float[Tensor, " episode"]:
        """The variance explained in each episode."""
        return _ratio(self.sums["variance explained"])

    @property
    def variance_explained(self) -> Estimate:
        """Of the variance about the site's mean row, so that a position's own mean earns nothing."""
        return self._estimate("variance explained")

    @property
    def l0(self) -> Estimate:
        """How many features fire in a sample."""
        return self._estimate("L0")

    @property
    def kl(self) -> Estimate:
        """From the agent's policy to the spliced one's, in nats, for one step from the true state."""
        return self._estimate("action KL")

    @property
    def agreement(self) -> Estimate:
        """The share of steps at which splicing leaves the greedy action as it is."""
        return self._estimate("same action")

    @property
    def dead(self) -> float:
        """The share of features that never fire here. Few samples make rare ones look dead."""
        return float((self.frequency == 0).double().mean())

    @property
    def dense(self) -> float:
        """The share of features that fire in more than a tenth of the samples."""
        return float((self.frequency > DENSE).double().mean())

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        rows = [(name, *self._estimate(name)) for name in self.sums]
        rows += [
            (f"{x} features", getattr(self, x), torch.nan, torch.nan) for x in ("dead", "dense")
        ]
        return pd.DataFrame(rows, columns=["measure", "value", "low", "high"])

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.sae.charts import frequency_chart

        return frequency_chart(self)

    def _estimate(self, name: str) -> Estimate:
        if name not in self.sums:
            raise NotApplicableError(
                f"There is no {name!r} here. It takes a rollout with its observations and its agent "
                "(agent=), and agreement takes discrete actions."
            )
        found = torch.stack(jackknife(self.sums[name], _ratio))
        return Estimate(*found.clamp(*POSSIBLE[name]).tolist())


@torch.no_grad()
def score(
    sae: Dictionary, activations: Any, *, target: Any = None, agent: Agent | None = None
) -> Reconstruction:
    """Variance explained, L0, dead and dense features and, given an agent, the action KL.

    The episodes that the dictionary was trained on are left out, of its own rollout and of any
    other with that environment and seed. A tensor is taken as it is, and gives no intervals; nor is
    anything left out for a dictionary that was trained on one. With a tensor, a transcoder needs
    the `target` activations too. `agent` defaults to the rollout's.
    """
    data = Samples.read_by(sae, activations, target)
    data = data.unseen_by(sae) if isinstance(activations, Rollout) else data
    rollout, each = data.rollout, data.source.positions.numel()
    mean, _ = mean_and_spread(x.y.view(-1, each, x.y.shape[1]) for _, x in data.in_order())
    fired, by_step, decoder = torch.zeros(len(sae), dtype=torch.long), [], sae.W_dec.float()
    for _, batch, found in firings(sae, data):
        error = (found.times(decoder, len(batch.x)) + sae.b_dec).cpu() - batch.y
        variance = (batch.y.view(-1, *mean.shape) - mean).square().sum((1, 2)).double()
        explained = variance - error.view(len(variance), -1).square().sum(1)
        active = (found.row.cpu() // each).bincount(minlength=len(variance))
        by_step.append(torch.stack([explained, variance, active, 0 * active + each], dim=1))
        fired += found.column.cpu().bincount(minlength=len(sae))
    totals = sum_by(torch.cat(by_step), rollout.episode)
    sums = {"variance explained": totals[:, :2], "L0": totals[:, 2:]}
    settings = {"dictionary": repr(sae), "samples": len(data), "episodes": len(totals)}
    agent = agent or rollout.agent
    can_splice = "obs" in rollout.trees and not sae.settings.get("pooled")
    if agent is not None and can_splice and agent.run(agent.network.example).action is not None:
        agent.require_own(rollout)
        placed = sae.at(*[str(data.source.site), str(data.target.site)][: 1 + sae.is_transcoder])
        sums |= _policy_sums(agent, placed, rollout[:: -(-len(rollout) // STEPS_FOR_KL)])
    return Reconstruction(sums, fired / len(data), settings=settings)


def _policy_sums(agent: Agent, sae: Dictionary, rollout: Rollout) -> dict[str, Tensor]:
    spliced, blocks = agent.edited(sae.splice()), list[dict[str, Tensor]]()
    divergence = None
    for _, inputs in input_blocks(agent, rollout):
        before, after = agent.run(inputs), spliced.run(inputs)
        divergence = divergence or Divergence.of(before)
        blocks.append({"action KL": divergence(before, after)})
        if before.action is not None and not before.action.is_floating_point():
            same = torch.as_tensor(before.action == after.action)
            blocks[-1]["same action"] = same.reshape(len(inputs), -1).all(1)
    by_step = {name: torch.cat([x[name] for x in blocks]).cpu().double() for name in blocks[0]}
    return {
        name: sum_by(torch.stack([x, torch.ones_like(x)], dim=1), rollout.episode)
        for name, x in by_step.items()
    }


def _ratio(sums: Float[Tensor, "*each 2"]) -> Float[Tensor, "*each"]:
    return sums[..., 0] / sums[..., 1]
