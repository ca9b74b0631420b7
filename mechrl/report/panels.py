"""Putting each result into words that claim no more than its controls allow."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.patching import Circuit, Effects
from mechrl.probes import ProbeScores
from mechrl.probes.lenses import LensScores
from mechrl.report.page import Panel, keywords
from mechrl.rollouts.evaluation import Evaluation
from mechrl.rollouts.trial import Trial
from mechrl.steering import SteeringCurve

MOST_NAMED = 4


def returns(evaluation: Evaluation, play: Mapping[str, Any]) -> Panel:
    cut = f" within {play['max_steps']} steps" if evaluation.cut.any() else ""
    finding = (
        f"The agent scores {evaluation.estimate}{cut}, over {len(evaluation.returns)} episodes."
    )
    caption = "Each episode's return, with their mean and its interval."
    return Panel(
        "Return", [finding], evaluation, caption, f"mechrl.evaluate(agent, env, {keywords(play)})"
    )


def probes(scores: ProbeScores, max_features: int) -> Panel:
    frame = scores.to_frame()
    learned = (
        frame[frame["learned"]].sort_values("gain", ascending=False).drop_duplicates("concept")
    )
    others = frame[frame["decodable"] & ~frame["concept"].isin(learned["concept"])]
    others = others.sort_values("score", ascending=False).drop_duplicates("concept")
    absent = [
        name for name in scores.concepts if name not in {*frame[frame["decodable"]]["concept"]}
    ]
    findings = []
    if len(learned):
        best = learned.iloc[0]
        rest = [
            f"{x.concept} at {x.site} ({x.score:.2f} against {x.untrained:.2f})"
            for x in learned[1:].itertuples()
        ]
        findings.append(
            f"Training made {best.concept} easier to read at {best.site}: a probe scores "
            f"{Estimate(best.score, best.low, best.high):.2f}, against {best.untrained:.2f} in "
            f"untrained copies, {best.observation:.2f} from the raw observation and "
            f"{best.shuffled:.2f} with shuffled episodes."
            + (f" So too {_listed(rest)}." if rest else "")
        )
    if len(others):
        named = [
            f"{x.concept} ({x.score:.2f} against {x.untrained:.2f} ± {x.luck:.2f})"
            for x in others.itertuples()
        ]
        findings.append(
            f"Readable, but not surely more so than in untrained copies: {_listed(named)}."
        )
    if absent:
        findings.append(
            f"No probe surely beats both chance and shuffled episodes for {_listed(absent)}."
        )
    caption = (
        "Linear probes, scored on held-out episodes: 0 is chance and 1 is perfect. A concept that "
        "untrained copies show as well was not put there by training, and one that can be read need "
        f"not be used. A wide site is read through {max_features} principal components."
    )
    seed = scores.settings["probe_seed"]
    code = f"mechrl.probes.fit(rollout, max_features={max_features}, seed={seed})"
    return Panel("What the agent represents", findings, scores, caption, code)


def patching(effects: Effects, site: str, channels: Sequence[int], seed: int) -> Panel:
    values, pairs = effects.values[site], len(effects.values[site])
    share = Estimate(*map(float, effects.share(values[:, channels].sum(1))))
    typical = effects.share(values.mean(1) * len(channels))[0]
    finding = (
        f"At {site}, the strongest {len(channels)} of {values.shape[1]} channels "
        f"({_listed([str(each) for each in channels])}), patched one at a time, add up to {share:.0%} "
        f"of what turns one action into another. As many average channels add up to {typical:.0%}."
    )
    caption = (
        f"{pairs} pairs of similar states in which the agent acts differently. Each cell takes one "
        "channel from the other state, and shows how far that moves the agent toward the other "
        f"action. The strongest channels are "
        "picked on these same pairs, so their test is the knockout below."
    )
    code = (
        f"clean, corrupt = mechrl.patching.pairs_by_action(rollout, {pairs}, seed={seed})\n"
        f"mechrl.patching.sweep(agent, clean, corrupt, sites={list(effects.values)})"
    )
    return Panel("Which channels drive its actions", [finding], effects, caption, code)


def knockout(trial: Trial, play: Mapping[str, Any]) -> Panel:
    site, channels, (_, chosen, random) = (
        trial.settings["site"],
        trial.settings["channels"],
        trial.arms,
    )
    verdict = (
        "The agent needs them more than others" if trial.matters else "That does not set them apart"
    )
    finding = (
        f"Holding those channels at their mean changes the return by {trial.change(chosen):+.3g}; "
        f"holding as many random ones, by {trial.change(random):+.3g}. {verdict}."
    )
    caption = (
        f"The same seeds, intact and with {len(channels)} channels of {site} held at their mean."
    )
    code = f"mechrl.patching.knockout(agent, rollout, {site!r}, {channels}, env, {keywords(play)})"
    return Panel("Whether it needs them", [finding], trial, caption, code)


def steering(curve: SteeringCurve, concept: str, play: Mapping[str, Any]) -> Panel:
    site, measure, strongest = (
        curve.settings["site"],
        curve.settings["measure"],
        curve.strengths[-1],
    )
    returns, random = (curve.change(curve.returns, arm, -1) for arm in (0, 1))
    moved = ""
    if curve.measured is not None:
        up, down = (curve.change(curve.measured, 0, level) for level in (-1, 0))
        beats = "steeper" if curve.slope_over_control().low > 0 else "not shown to be steeper"
        moved = (
            f" Its mean {concept} changes by {up:+.3g}, and by {down:+.3g} the other way: {beats} "
            "than for random directions."
        )
        if up.high < 0 or down.low > 0:
            moved += " That is against the push, as if the agent corrected for what it is told."
    finding = (
        f"Steering {site} toward high {concept} at strength {strongest:g} changes the return by "
        f"{returns:+.3g}; random directions of that size change it by {random:+.3g}.{moved}"
    )
    caption = (
        f"The direction runs from the mean activation where {concept} is in its lowest quarter to that "
        "in its highest. An agent that is told that a quantity is high may well act to lower it. Bands "
        "are intervals of the paired change from strength 0."
    )
    code = (
        f"high, low = mechrl.steering.quartiles(rollout, {concept!r})\n"
        f"direction = mechrl.steering.contrast(rollout, {site!r}, high, low)\n"
        f"mechrl.steering.sweep(agent, direction, env, measure={measure!r}, {keywords(play)})"
    )
    return Panel("What steering does", curve.notes or [finding], curve, caption, code)


def erasure(trial: Trial, play: Mapping[str, Any]) -> Panel:
    site, concept, (_, erased, _, same_size) = (
        trial.settings["site"],
        trial.settings["concept"],
        trial.arms,
    )
    verdict = (
        "The agent uses it there" if trial.matters else "That does not show that the agent uses it"
    )
    finding = (
        f"Erasing {concept} from {site} changes the return by {trial.change(erased):+.3g}; a random "
        f"change of the same size, by {trial.change(same_size):+.3g}. {verdict}."
    )
    caption = (
        "The same seeds: intact, with the concept erased by LEACE, with a random subspace of the same "
        "rank erased, and with a change of the erasure's size along that subspace."
    )
    code = f"mechrl.probes.amnesic(agent, rollout, {site!r}, {concept!r}, env, {keywords(play)})"
    return Panel(f"Whether it uses {concept}", [finding], trial, caption, code)


def lens(scores: LensScores, options: Mapping[str, Any]) -> Panel:
    shares = [f"{row.explained:.0%} from {row.site}" for row in scores.to_frame()[:-1].itertuples()]
    finding = f"A linear map recovers this much of the decision: {', '.join(shares)}."
    caption = "A tuned lens at each layer, scored on held-out episodes beside a constant guess."
    code = f"mechrl.probes.tuned_lens(rollout, {list(scores.sites)}, {keywords(options)})"
    return Panel("Where the decision forms", [finding], scores, caption, code)


def state_map(states: Result, site: str, options: Mapping[str, Any]) -> Panel:
    caption = f"States on the first two principal components of {site}, coloured by action."
    code = f"mechrl.probes.state_map(rollout, {site!r}, {keywords(options)})"
    return Panel("A map of its states", [], states, caption, code)


def circuit(found: Circuit, arguments: str) -> Panel:
    caption = (
        "Channels ranked by attribution on some episodes, with the others held at their mean. The "
        "curve is from the other episodes, beside random circuits of each size."
    )
    code = f"circuit = mechrl.patching.find_circuit(agent, {arguments})"
    return Panel("Its circuit", [found.summary()], found, caption, code)


def circuit_play(trial: Trial, play: Mapping[str, Any]) -> Panel:
    _, own, random, _ = trial.arms
    verdict = "It plays better" if trial.matters else "It is not shown to play better"
    finding = (
        f"Playing with that circuit alone changes the return by {trial.change(own):+.3g}; with random "
        f"circuits of its size, by {trial.change(random):+.3g}. {verdict} than both those and random "
        "actions."
    )
    caption = (
        "The same seeds: intact, with each kind of circuit, and with uniformly random actions."
    )
    code = f"mechrl.patching.play_circuit(agent, circuit, env, {keywords(play)})"
    return Panel("Whether the circuit can play", [finding], trial, caption, code)


def notes(shown: Sequence[Panel], max_steps: int) -> list[str]:
    if not any(getattr(panel.result, "cut", torch.zeros(0)).any() for panel in shown):
        return []
    return [
        f"Episodes are shortened: each is cut at {max_steps} steps to keep the report quick. Returns "
        "count only those steps, so they are not whole games' scores. --max-steps raises the limit."
    ]


def _listed(names: Sequence[str]) -> str:
    shown = (
        [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED} more"]
        if len(names) > MOST_NAMED
        else names
    )
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
