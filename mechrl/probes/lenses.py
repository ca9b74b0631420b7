"""Reading the decision off earlier sites, to see at which depth it forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core.agent import Agent
from mechrl.core.edits import Patch
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import Inputs
from mechrl.core.intervals import jackknife, sum_by
from mechrl.core.output import Output
from mechrl.core.result import Result
from mechrl.engine.acting import acting_sites, spaced
from mechrl.engine.backward import FastKernels
from mechrl.probes.decisions import Decisions
from mechrl.probes.features import Features, Read, narrowed, require_room
from mechrl.probes.fitting import recorded_sites
from mechrl.probes.labels import Split
from mechrl.probes.lens_fit import constant_tally, held_out_tally, repeated_share
from mechrl.probes.states import input_blocks, inputs_of, whole_steps, with_agent
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class LensScores(Result):
    """How near the decision read off each site is to the real one.

    `tallies` holds each episode's steps, summed error and agreements. Its arms are the `sites` and
    then the `controls`, of which the last is the constant guess. `skipped` says why a site has none.
    `repeated` is the share of a fitted arm's held-out steps whose activations it had been fitted to.
    """

    tallies: Float[Tensor, "episode arm statistic"]
    sites: Sequence[str]
    controls: Sequence[str]
    metric: str
    read: Sequence[str]
    skipped: Mapping[str, str]
    repeated: Mapping[str, float]

    @property
    def values(self) -> Float[Tensor, " site"]:
        """The mean error at each site."""
        steps, error, _ = self.tallies.sum(0)[: len(self.sites)].unbind(-1)
        return error / steps

    def to_frame(self) -> "pd.DataFrame":
        """A row for each site and control. `explained` is the share of the constant's error saved."""
        import pandas as pd

        def statistics(sums: Tensor) -> Tensor:
            steps, error, agreements = sums.unbind(-1)
            return torch.stack([error / steps, agreements / steps, error / error[..., -1:]], dim=-1)

        error, agreement, left = torch.stack(jackknife(self.tallies, statistics)).unbind(-1)
        estimates = {
            "error": _on_log_scale(error),
            "agreement": agreement.clamp(0, 1),
            "explained": 1 - _on_log_scale(left)[[0, 2, 1]],
        }
        columns = {
            name + end: column.numpy()
            for name, estimate in estimates.items()
            for end, column in zip(("", "_low", "_high"), estimate, strict=True)
        }
        is_control = [False] * len(self.sites) + [True] * len(self.controls)
        frame = pd.DataFrame(
            {"site": [*self.sites, *self.controls], "control": is_control} | columns
        )
        frame["repeated"] = frame["site"].map(self.repeated)
        return frame.assign(metric=self.metric, episodes=len(self.tallies), read=self.read)

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.representation_charts import lens_chart

        return lens_chart(self.to_frame(), self.settings["lens"], self.skipped)

    def __repr__(self) -> str:
        reasons = [f"Skipped {site}: {reason}." for site, reason in self.skipped.items()]
        return "\n".join([super().__repr__(), *reasons])


def head_lens(
    rollout: Rollout,
    sites: str | Sequence[str] | None = None,
    *,
    into: str | None = None,
    agent: Agent | None = None,
    seed: int = 0,
) -> LensScores:
    """Patch each site in at the last hidden site, and let the policy's own head read it.

    This is the logit lens. Outside a residual stream, layers of one width need not share a basis, so
    a poor score does not show that the decision is absent: ask `tuned_lens`.

    `sites` are by default the hidden layers, and need not be recorded. They go in at `into`, by
    default the last hidden layer through which all of the decision passes. Whatever follows it still
    runs, a transformer's final norm included. `agent` is by default the recorded one.
    """
    rollout, agent = with_agent(rollout, agent)
    split = _split(rollout, 5, seed)
    trial = replace(inputs_of(agent, rollout[spaced(len(rollout))]), mask=None)
    into = _head_input(agent, trial, into)
    asked = [str(site) for site in agent.resolve(sites)]
    acting = acting_sites(agent, trial, asked, carry=False)
    reasons = {site: _why_not(agent, site, into, acting) for site in asked}
    names = [site for site, reason in reasons.items() if reason is None]
    skipped = {site: reason for site, reason in reasons.items() if reason is not None}
    if not names:
        listed = "; ".join(f"{site}: {reason}" for site, reason in skipped.items())
        raise NotApplicableError(f"The head cannot read {listed}. Use tuned_lens.")
    outputs, tallies = [], []
    for _, inputs in input_blocks(agent, rollout):
        with FastKernels():
            output, cache = agent.run_with_cache(inputs, sites=names)
            read = [
                output if s == into else agent.edited(Patch(into, cache[s])).run(inputs)
                for s in names
            ]
        guesses = list(map(Decisions.of, read))
        outputs.append(replace(output, state=None, cache=None))
        tallies.append(Decisions.of(output).tally(torch.stack([g.values for g in guesses], dim=1)))
    constant = constant_tally(Decisions.of(Output.concatenate(outputs)), split)
    return LensScores(
        sum_by(torch.cat([torch.cat(tallies), constant[:, None]], dim=1), split.episode),
        names,
        ["constant"],
        Decisions.of(outputs[0]).metric,
        [f"as {into}"] * len(names) + ["nothing"],
        skipped,
        {},
        settings={**rollout.settings, "lens": "head", "into": into, "probe_seed": seed},
    )


def tuned_lens(
    rollout: Rollout,
    sites: str | Sequence[str] | None = None,
    *,
    policy: Output | None = None,
    read: Read = "flat",
    observation: bool = True,
    folds: int = 5,
    max_features: int | None = 1024,
    seed: int = 0,
    progress: bool = True,
) -> LensScores:
    """Fit an affine map from each site to the policy, and score it on held-out episodes.

    It shows where the decision can first be read linearly, not that the agent reads it there.

    The intervals cannot cover kinds of episode that the rollout lacks, so record many.

    `sites` are by default all that were recorded, and the raw `observation` gets a lens too. `policy`
    holds the outputs to predict, a row for each step; by default, the recorded agent's. A feature map
    is `read` "flat" or "pooled" over positions, and a site wider than `max_features` through that
    many principal components.
    """
    require_positive(max_features=max_features)
    sources = [whole_steps(rollout, site, read) for site in recorded_sites(rollout, sites)]
    controls = [Features.of(rollout, "obs")] if observation and "obs" in rollout.trees else []
    split = _split(rollout, folds, seed)
    decisions = Decisions.of(policy or _policy(rollout)).with_clipping()
    if len(decisions.values) != len(rollout):
        raise ValueError(f"policy= has {len(decisions.values)} rows, for {len(rollout)} steps.")
    tallies, descriptions, repeated = [], [], []
    with progress_bar(len(sources + controls), "site", "Fitting lenses", progress) as bar:
        for source in sources + controls:
            require_room(source, max_features, folds)
            features = narrowed(source, max_features, seed)
            tallies.append(held_out_tally(features, decisions, split))
            descriptions.append(features.description)
            repeated.append(repeated_share(features, split))
            bar.update()
    names, raw = [source.name for source in sources], ["observation"] * len(controls)
    return LensScores(
        sum_by(torch.stack([*tallies, constant_tally(decisions, split)], dim=1), split.episode),
        names,
        [*raw, "constant"],
        decisions.metric,
        [*descriptions, "nothing"],
        {},
        dict(zip(names + raw, repeated, strict=True)),
        settings={**rollout.settings, "lens": "tuned", "folds": folds, "probe_seed": seed},
    )


def _on_log_scale(estimates: Float[Tensor, "3 arm"]) -> Float[Tensor, "3 arm"]:
    """Most of an error comes from a few episodes, so its interval must reach further up than down."""
    value, _, high = estimates
    factor = ((high - value) / value).where(value > 0, 0.0).exp()
    return torch.stack([value, value / factor, value * factor])


def _split(rollout: Rollout, folds: int, seed: int) -> Split:
    require_positive(folds=folds)
    episodes = len(rollout.episode.unique())
    if min(folds, episodes) < 2:
        raise NotApplicableError(
            "A lens and its baseline are scored on held-out episodes, which takes two folds and two "
            f"episodes, but got {folds} and {episodes}. Record more steps, or pass max_steps=."
        )
    return Split.of(rollout.episode, torch.ones(len(rollout), dtype=torch.bool), folds, seed)


def _policy(rollout: Rollout) -> Output:
    """The recorded actions will not do for a deterministic actor: they may be another agent's."""
    outputs, agent = rollout.outputs, rollout.agent
    if outputs.scores is not None or outputs.mean is not None or agent is None:
        return outputs
    actions = [Output(action=agent.run(x).action) for _, x in input_blocks(agent, rollout)]
    return Output.concatenate(actions)


def _sets_decision(agent: Agent, trial: Inputs, site: str) -> bool:
    """Whether, with `site` taken from other states, the decision is theirs."""
    output, cache = agent.run_with_cache(trial, sites=site)
    usual = Decisions.of(output).values
    swapped = Decisions.of(agent.edited(Patch(site, cache[site].roll(1, 0))).run(trial)).values
    theirs = usual.roll(1, 0)
    moved, missed = ((swapped - other).abs().max() for other in (usual, theirs))
    return bool(missed < 1e-3 * moved)


def _head_input(agent: Agent, trial: Inputs, into: str | None) -> str:
    """A site that the decision bypasses would let the real answer through to the head."""
    candidates = list(reversed(agent.sites.layers)) if into is None else [into]
    output = agent.run(trial)
    if into is None and output.scores is None and output.action is not None:
        # The tanh that squashes a continuous action is part of the head.
        candidates = [site for site in candidates if agent.sites[site] != output.action.shape[1:]]
    for site in candidates:
        if _sets_decision(agent, trial, site):
            return agent.sites.info(site).name
    raise NotApplicableError(
        "The head lens needs a site that alone sets the decision, and on these states "
        f"{'no hidden layer does' if into is None else f'{into!r} does not'}. Name the head's input "
        "with into=, or use tuned_lens."
    )


def _why_not(agent: Agent, site: str, into: str, acting: Sequence[str]) -> str | None:
    order, shape = list(agent.sites), agent.sites[into]
    if site not in acting:
        return "the policy does not read it"
    if order.index(agent.sites.info(site).name) > order.index(into):
        return f"it comes after {into}"
    if agent.sites[site] != shape:
        return (
            f"its shape is {tuple(agent.sites[site])}, and the head reads {tuple(shape)} at {into}"
        )
    return None
