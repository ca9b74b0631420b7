"""A sparse autoencoder: what it keeps of a layer, its features, and how the agent plays with it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from mechrl.core.errors import NotApplicableError
from mechrl.report.cards import browser, clip_name
from mechrl.report.decisions import named_actions
from mechrl.report.page import Finding, Panel
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, Traced, finding, interval, panel
from mechrl.sae import Cards
from mechrl.sae.training import FEATURES_PER_ENTRY, USUAL_K

SAMPLES, MOST_PASSES, MOST_FEATURES = 200_000, 50, 1024
# A card's examples join the timeline, and must not outnumber its episode's frames.
FRAMES_FOR_A_CARD = 16
# A smaller share of a report's few episodes would leave one, and so no interval.
HELD_OUT = 0.25


def dictionary(study: Study) -> Iterator[Panel]:
    site, rollout = study.last_site, study.rollout
    info = study.agent.actual.sites.info(site)
    width = info.shape[info.channel_axis] if info.shape else 1
    options = {"k": min(USUAL_K, max(width // 4, 1)), "held_out": HELD_OUT, "seed": study.seed}
    size = {
        "features": min(FEATURES_PER_ENTRY * width, MOST_FEATURES),
        "samples": min(SAMPLES, MOST_PASSES * len(rollout.actual)),
    }
    study.dictionary = MECHRL.sae.train(rollout, site, **size, **options).named("sae")
    baseline = MECHRL.sae.train(rollout, site, kind="pca", **options).named("pca")
    rebuilt = MECHRL.sae.score(study.dictionary, rollout).named("rebuilt")
    control = MECHRL.sae.score(baseline, rollout).named("control")
    effects = {"Variance": rebuilt.variance_explained}
    controls = {"Variance, by PCA": control.variance_explained}
    if "same action" in rebuilt.actual.sums:
        effects["Actions"], controls["Actions, by PCA"] = rebuilt.agreement, control.agreement
    pairs = [(x.actual, y.actual) for x, y in zip(effects.values(), controls.values(), strict=True)]
    is_ahead, is_behind = (
        any(x.low > y.high for x, y in pairs),
        any(x.high < y.low for x, y in pairs),
    )
    found = finding(
        f"A dictionary of {size['features']:,} features in layer {site}, with {options['k']} active, "
        f"keeps this much on held-out episodes, beside PCA with {options['k']} components.",
        effects,
        controls,
        is_ahead and not is_behind,
        ".1%",
    )
    caption = (
        "How often each feature of a TopK sparse autoencoder fires. These scores are of single steps, "
        "and features say little about an agent that cannot play through them."
    )
    yield panel("Its sparse dictionary", [found], rebuilt, caption)
    given = (study.agent, study.env, study.dictionary, rollout)
    shown = feature_cards(
        *given, study.budget.frames // FRAMES_FOR_A_CARD, study.seed, on_timeline=True
    )
    study.clips |= {clip_name(card): card.examples["row"] for card in cast(Cards, shown.result)}
    yield shown


def dictionary_in_play(study: Study) -> Iterator[Panel]:
    if study.dictionary is None:
        raise NotApplicableError("No dictionary was trained.")
    yield fidelity(MECHRL.sae.evaluate(study.dictionary, study.rollout, study.env, **study.play))


def fidelity(evaluated: Traced) -> Panel:
    played = evaluated.named("played")
    found = played.actual
    verdict = "plays better" if found.matters else "is not shown to play better"
    claim = (
        f"With the dictionary spliced into {found.settings['site']}, it {verdict} than with that "
        "layer ablated: this is how each changes the return."
    )
    if not found.change("ablated").high < 0:
        claim += " Ablation does not surely cost anything here, so play says little about it."
    for arm, count in found.diverged.items():
        claim += f" The arm {arm!r} reaches NaN in {count} episode(s)." * bool(count)
    if found.cut.any():
        claim += f" Episodes were cut at {found.settings['max_steps']:,} steps."
    changes = {arm.capitalize(): played.change(arm) for arm in found.arms[1:]}
    effects = {arm: changes.pop(arm) for arm in list(changes) if arm.startswith("Spliced")}
    caption = (
        "The same seeds with the site replaced by its reconstruction, with an error of the same size "
        "in random directions, and held at its mean. A carried edit is also written into memory."
    )
    findings = [finding(claim, effects, changes, found.matters, "+.3g")]
    return panel("Whether it plays through the dictionary", findings, played, caption)


def feature_cards(
    agent: Traced,
    env: Traced,
    sae: Traced,
    rollout: Traced,
    count: int,
    seed: int,
    on_timeline: bool = False,
) -> Panel:
    actions = named_actions(agent.actual, env.actual)
    cards = MECHRL.sae.cards(sae, rollout, count, actions=actions, seed=seed).named("cards")
    caption = (
        "What each feature adds to each action at the steps where it fires. Its card shows the "
        "strongest steps of different episodes, then one step from each sixth of its activations."
    )
    caption += " A box marks the receptive field." * (len(cards.actual.settings["positions"]) > 1)
    caption += " Click an example to see it on the timeline." * on_timeline
    shown = panel("Its features", _best_match(cards), cards, caption)
    return replace(shown, extra=browser(cards.actual, on_timeline))


def _best_match(cards: Traced) -> list[Finding]:
    matched = [card for card in cards.actual if card.match]
    if not matched:
        return []
    best = max(matched, key=lambda card: card.match["r"])
    match, leads = cards[best.feature].match.named("match"), best.match["lead_low"] > 0
    verdict = (
        "beats" if leads else "trails" if best.match["lead_high"] < 0 else "is not shown to beat"
    )
    claim = (
        f"Of the {len(cards.actual)} strongest features, number {best.feature} follows a concept best: "
        f"{best.match['label']}. On held-out episodes it {verdict} the best unit, which may "
        "follow any range of that concept."
    )
    controls = {"Unit, same range": match["unit_r"], "Unit, any range": match["any_unit_r"]}
    return [finding(claim, {"Correlation": interval(match, "r")}, controls, leads, ".2f")]
